// The machine's limits: independent multiply-adds in registers, and a streaming read.
#include <cstdint>

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
using Vector = float __attribute__((vector_size(kLanes * 4), aligned(4)));
constexpr int kChains = 12;  // enough to hide the latency, and few enough for 16 registers
constexpr int kStreams = 4;  // one stream a core leaves bandwidth unused

// Returns the floating-point operations done. `sink` keeps the work alive.
extern "C" double multiply_add(int64_t steps, int threads, float* sink) {
#pragma omp parallel num_threads(threads)
  {
    Vector sums[kChains], factor = Vector{} + sink[0], term = Vector{} + sink[1];
    for (int n = 0; n < kChains; ++n) sums[n] = Vector{} + float(n);
    for (int64_t step = 0; step < steps; ++step) {
#pragma GCC unroll 12
      for (int n = 0; n < kChains; ++n) sums[n] = sums[n] * factor + term;
    }
    for (int n = 1; n < kChains; ++n) sums[0] += sums[n];
    for (int lane = 0; lane < kLanes; ++lane) sink[2] += sums[0][lane];
  }
  return 2.0 * steps * kChains * kLanes * threads;
}

// Returns the bytes read.
extern "C" double stream(const float* data, int64_t count, int threads, float* sink) {
  const int64_t length = count / kLanes / kStreams / threads;
#pragma omp parallel for num_threads(threads)
  for (int thread = 0; thread < threads; ++thread) {
    const Vector* start = reinterpret_cast<const Vector*>(data) + thread * kStreams * length;
    Vector sums[kStreams] = {};
    for (int64_t at = 0; at < length; ++at) {
      for (int n = 0; n < kStreams; ++n) sums[n] += start[n * length + at];
    }
    for (int n = 0; n < kStreams; ++n) {
      for (int lane = 0; lane < kLanes; ++lane) sink[2] += sums[n][lane];
    }
  }
  return 4.0 * length * kStreams * kLanes * threads;
}
