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
using Bits = int __attribute__((vector_size(kLanes * 4), aligned(1)));
constexpr int kChains = 12;  // enough to hide the latency, and few enough for 16 registers
constexpr int kStreams = 4;  // one stream a core leaves bandwidth unused

// `sink` keeps the work alive.
extern "C" void compute(double operations, int threads, float* sink) {
  const int64_t steps = operations / (2.0 * kChains * kLanes * threads);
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
}

// Reads each of these stretches of memory once.
extern "C" void read_all(const Bits* const* starts, const int64_t* bytes, int64_t count,
                         int threads, float* sink) {
#pragma omp parallel num_threads(threads)
  {
    Bits seen{};
    for (int64_t stretch = 0; stretch < count; ++stretch) {
      const Bits* data = starts[stretch];
      const int64_t length = bytes[stretch] / sizeof(Bits) / kStreams;
#pragma omp for nowait
      for (int64_t at = 0; at < length; ++at) {
        for (int n = 0; n < kStreams; ++n) seen |= data[n * length + at];
      }
    }
    for (int lane = 0; lane < kLanes; ++lane) sink[2] += seen[lane];
  }
}
