// total = x + y and normed = rms_norm(total) * gain, all (..., width). The width is a multiple of
// 8.
//
// A threadgroup of SIMDS SIMD-groups takes a token, and its threads take turns at the octets. They
// add twice, since reading the terms again from the cache costs less than holding the sum.
#include "runs.h"

threadgroup float simd_squares[SIMDS];
const uint simd = simdgroup_index_in_threadgroup, lane = thread_index_in_simdgroup;
const uint octets = uint(gain_shape[0]) / 8, first = threadgroup_position_in_grid.y * octets;

// The norm reads the sum as it is stored, rounded.
float squares = 0.0f;
for (uint at = simd * 32 + lane; at < octets; at += SIMDS * 32) {
  const Octet left = load_octet(x, first + at), right = load_octet(y, first + at);
  UNROLL for (int j = 0; j < 8; j++) {
    const T sum = T(left.at[j] + right.at[j]);
    total[8 * (first + at) + j] = sum;
    squares = fma(float(sum), float(sum), squares);
  }
}
squares = sum_lanes<32>(squares);
if (lane == 0) simd_squares[simd] = squares;
threadgroup_barrier(mem_flags::mem_threadgroup);

squares = sum_lanes<SIMDS>(simd_squares[lane % SIMDS]);
const float factor = metal::precise::rsqrt(squares / float(8 * octets) + eps);
for (uint at = simd * 32 + lane; at < octets; at += SIMDS * 32) {
  const Octet left = load_octet(x, first + at), right = load_octet(y, first + at);
  const Octet gains = load_octet(gain, at);
  UNROLL for (int j = 0; j < 8; j++) {
    normed[8 * (first + at) + j] = T(float(T(left.at[j] + right.at[j])) * factor * gains.at[j]);
  }
}
