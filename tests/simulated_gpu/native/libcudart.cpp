// A stand-in for CUDA's runtime, preloaded under a CUDA build of PyTorch. The device's memory is
// the host's, and all work has ended when its call returns. graphs.py records and replays CUDA
// graphs.
#include <cuda_runtime_api.h>

#include <cstring>
#include <utility>

#include "device.h"

using namespace simulator;

namespace {

constexpr size_t MEMORY_BYTES = 16ul << 30, MOST_BYTES_POISONED = 1ul << 28, ALIGNMENT = 512;

thread_local cudaError_t last_error;
long handle_count, graph_count;
long captured_graph;  // or 0, outside a capture
cudaStream_t captured_stream;
int (*replay)(long graph);  // it returns whether all went well

template <class T, class Value>
cudaError_t answer(T* place, Value value) {
  if (place) *place = T(value);
  return cudaSuccess;
}

template <class Handle>
cudaError_t create(Handle* handle) {
  return answer(handle, ++handle_count * 16);
}

cudaError_t allocate(void** memory, size_t bytes) {
  return posix_memalign(memory, ALIGNMENT, bytes) ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t release(void* memory) {
  std::free(memory);
  return cudaSuccess;
}

cudaError_t wait_for_device() {
  return captured_graph ? last_error = cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

// What is compiled into PyTorch is machine code, which cannot be simulated.
cudaError_t refuse_launch() { return last_error = cudaErrorNoKernelImageForDevice; }

}  // namespace

extern "C" {

long simulator_captured_graph() { return captured_graph; }
void simulator_on_replay(int (*callback)(long)) { replay = callback; }

// The device

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, 1); }
cudaError_t cudaGetDevice(int* index) { return answer(index, 0); }
cudaError_t cudaSetDevice(int index) { return index ? cudaErrorInvalidDevice : cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, DRIVER_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return answer(value, 1000); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 0); }
cudaError_t cudaDeviceSynchronize() { return wait_for_device(); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  cudaDeviceProp& p = *properties;
  std::memset(&p, 0, offsetof(cudaDeviceProp, reserved));
  std::snprintf(p.name, sizeof p.name, "simulated sm_%d", device().capability);
  p.major = device().major();
  p.minor = device().minor();
  p.multiProcessorCount = device().processors;
  p.warpSize = WARP_SIZE;
  p.totalGlobalMem = MEMORY_BYTES;
  p.l2CacheSize = 1 << 20;
  p.maxThreadsPerBlock = MOST_THREADS;
  p.maxThreadsPerMultiProcessor = 2 * MOST_THREADS;
  p.regsPerMultiprocessor = p.regsPerBlock = REGISTERS;
  p.sharedMemPerBlock = 48 * 1024;
  p.sharedMemPerBlockOptin = p.sharedMemPerMultiprocessor = device().shared_bytes;
  for (int dim = 0; dim < 3; dim++) p.maxGridSize[dim] = LARGEST_GRID[dim];
  return cudaSuccess;
}

// Memory

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  cudaError_t error = allocate(memory, bytes);
  // All ones are NaN in every float format, so reading what was never written shows.
  if (!error && bytes < MOST_BYTES_POISONED) std::memset(*memory, 0xff, bytes);
  return error;
}
cudaError_t cudaFree(void* memory) { return release(memory); }
cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) { return allocate(memory, bytes); }
cudaError_t cudaFreeHost(void* memory) { return release(memory); }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = MEMORY_BYTES / 4;
  return answer(total, MEMORY_BYTES);
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void*) {
  return answer(&attributes->type, cudaMemoryTypeUnregistered);
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t) {
  std::memmove(to, from, bytes);
  return cudaSuccess;
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  std::memmove(to, from, bytes);
  return wait_for_device();
}
cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t) {
  std::memset(to, byte, bytes);
  return cudaSuccess;
}

// Streams and events

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -3);
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return create(stream);
}
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return answer(priority, 0); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return wait_for_device(); }
cudaError_t cudaStreamQuery(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return create(event); }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t, cudaStream_t, unsigned) { return cudaSuccess; }
cudaError_t cudaEventQuery(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return wait_for_device(); }
cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }
// Nothing is timed. A long time makes an autotuner stop after few runs.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  return answer(milliseconds, 50);
}

// Graphs. A graph's handle is its number.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  captured_stream = stream;
  captured_graph = ++graph_count;
  return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  return answer(graph, std::exchange(captured_graph, 0));
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return answer(status, captured_graph && stream == captured_stream);
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  answer(id, graph_count);
  answer(graph, graph_count);
  answer(dependencies, 0);
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
  return answer(count, 1);
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* ready, cudaGraph_t graph, unsigned long long) {
  return answer(ready, graph);
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph,
                                          unsigned long long) {
  return answer(ready, graph);
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t) {
  return replay(reinterpret_cast<long>(graph)) ? cudaSuccess : cudaErrorLaunchFailure;
}
cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

// PyTorch's own kernels

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return refuse_launch();
}
cudaError_t __cudaLaunchKernel(cudaKernel_t, dim3, dim3, void**, size_t, cudaStream_t) {
  return refuse_launch();
}
cudaError_t __cudaGetKernel(cudaKernel_t* kernel, const void*) { return answer(kernel, 1ul); }

}  // extern "C"
