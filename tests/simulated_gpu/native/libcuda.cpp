// A stand-in for NVIDIA's driver. Its modules are PTX, and a launch has ended when it returns.
#include <cuda.h>

#include "scheduler.h"

using namespace simulator;

namespace {

std::string last_error;

template <class Work>
CUresult attempt(Work work) {
  try {
    work();
    return CUDA_SUCCESS;
  } catch (const std::exception& error) {
    last_error = error.what();
    return CUDA_ERROR_LAUNCH_FAILED;
  }
}

template <class T, class Value>
CUresult answer(T* place, Value value) {
  *place = T(value);
  return CUDA_SUCCESS;
}

// The requirements are those that cuda.h gives for cuTensorMapEncodeTiled.
bool is_valid(const TensorMap& map) {
  int row_bytes = map.box[0] * map.element_bytes;
  bool valid = map.base % 16 == 0 && row_bytes % 16 == 0 &&
               (!map.swizzle_bytes || row_bytes <= map.swizzle_bytes);
  for (int dim = 0; dim < map.rank; dim++) {
    valid &= map.sizes[dim] > 0 && map.sizes[dim] <= 1ull << 32 && map.box[dim] > 0 &&
             map.box[dim] <= 256;
    valid &= dim == 0 || (map.strides[dim] % 16 == 0 && map.strides[dim] < 1ull << 40);
  }
  return valid;
}

}  // namespace

extern "C" {

void simulator_allow(const u64* ends, int count) { global_memory.allow(ends, count); }

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char** text) { return answer(text, last_error.c_str()); }
CUresult cuDriverGetVersion(int* version) { return answer(version, DRIVER_VERSION); }
CUresult cuDeviceGet(CUdevice* found, int index) { return answer(found, index); }
CUresult cuDeviceGetCount(int* count) { return answer(count, 1); }
CUresult cuCtxGetCurrent(CUcontext* context) { return answer(context, 1ul); }
CUresult cuCtxSetCurrent(CUcontext) { return CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* found) { return answer(found, 0); }
CUresult cuCtxGetLimit(size_t* limit, CUlimit) { return answer(limit, 0); }
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return answer(context, 1ul); }
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0;
  return answer(is_active, 1);
}
CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) {
  return answer(status, CU_STREAM_CAPTURE_STATUS_NONE);
}
CUresult cuPointerGetAttribute(void* found, CUpointer_attribute, CUdeviceptr pointer) {
  return answer(static_cast<CUdeviceptr*>(found), pointer);
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return answer(value, device().major());
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return answer(value, device().minor());
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return answer(value, device().processors);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return answer(value, device().shared_bytes);
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
      return answer(value, WARP_SIZE);
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
      return answer(value, REGISTERS);
    default:
      return answer(value, 1000);  // clock rates and the like, on which no result depends
  }
}

CUresult cuModuleLoadData(CUmodule* module, const void* ptx) {
  return attempt(
      [&] { *module = reinterpret_cast<CUmodule>(new Kernel(static_cast<const char*>(ptx))); });
}
CUresult cuModuleUnload(CUmodule module) {
  return attempt([&] { delete reinterpret_cast<Kernel*>(module); });
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  return answer(function, module);
}
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

// Only ptxas knows how many registers a kernel takes, and whether it spills.
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) return answer(value, MOST_THREADS);
  return answer(value, attribute == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void**) {
  LaunchShape shape{{config->gridDimX, config->gridDimY, config->gridDimZ},
                    int(config->blockDimX),
                    config->sharedMemBytes};
  return attempt([&] { launch(*reinterpret_cast<Kernel*>(function), shape, arguments); });
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* result, CUtensorMapDataType type, cuuint32_t rank,
                                void* base, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t*, CUtensorMapInterleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill) {
  constexpr std::array ELEMENT_BYTES = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};  // by `type`
  return attempt([&] {
    if (rank < 1 || rank > 5) throw Fault("an invalid tensor map");
    TensorMap map{};
    map.base = reinterpret_cast<u64>(base);
    map.rank = rank;
    map.element_bytes = ELEMENT_BYTES.at(type);
    map.swizzle_bytes = swizzle ? 16 << swizzle : 0;
    for (u32 dim = 0; dim < rank; dim++) {
      map.sizes[dim] = sizes[dim];
      map.strides[dim] = dim ? strides[dim - 1] : map.element_bytes;
      map.box[dim] = box[dim];
    }
    if (!is_valid(map)) throw Fault("an invalid tensor map");
    static_assert(sizeof map <= sizeof *result);
    std::memcpy(result, &map, sizeof map);
  });
}

}  // extern "C"
