// The parts of add_norm.metal that it needs twice.
#include "runs.h"

// 1 / rms of `width` values, from each thread's sum of squares. `shared` has a float for each
// SIMD-group.
template <int SIMDS>
METAL_FUNC float rms_factor(
    threadgroup float* shared, float squares, uint width, float eps, uint simd, uint lane) {
  squares = sum_lanes<32>(squares);
  if (lane == 0) shared[simd] = squares;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return metal::precise::rsqrt(sum_lanes<SIMDS>(shared[lane % SIMDS]) / float(width) + eps);
}

// Octet `at` of x + y, rounded as it is stored. With NORMED, of (x + y * factor * gain) * scale.
template <bool NORMED, typename T>
METAL_FUNC Octet added(
    const device T* x, const device T* y, const device T* gain, float factor, float scale,
    uint at) {
  Octet sum = load_octet(x, at);
  const Octet term = load_octet(y, at), gains = load_octet(gain, at);
  UNROLL for (int j = 0; j < 8; j++) {
    const float scaled = fma(term.at[j] * factor, gains.at[j], sum.at[j]) * scale;
    sum.at[j] = float(T(NORMED ? scaled : sum.at[j] + term.at[j]));
  }
  return sum;
}
