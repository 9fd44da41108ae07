// total = x + y and normed = rms_norm(total) * gain, all (..., width). The width is a multiple of
// 8. With NORMED, total = (x + rms_norm(y) * y_gain) * scale.
//
// A threadgroup of SIMDS SIMD-groups takes a token, and its threads take turns at the octets. They
// add twice, since reading the terms again from the cache costs less than holding the sum.
#include "norms.h"

threadgroup float shared[2 * SIMDS];
const uint simd = simdgroup_index_in_threadgroup, lane = thread_index_in_simdgroup;
const uint width = uint(gain_shape[0]), first = threadgroup_position_in_grid.y * width;

float y_factor = 1.0f, squares = 0.0f;
if constexpr (NORMED) {
  for (uint at = simd * 32 + lane; at < width / 8; at += SIMDS * 32) {
    const Octet term = load_octet(y + first, at);
    squares = add_products(squares, term, term);
  }
  y_factor = rms_factor<SIMDS>(shared + SIMDS, squares, width, eps, simd, lane);
  squares = 0.0f;
}

for (uint at = simd * 32 + lane; at < width / 8; at += SIMDS * 32) {
  const Octet sum = added<NORMED>(x + first, y + first, y_gain, y_factor, float(scale[0]), at);
  UNROLL for (int j = 0; j < 8; j++) total[first + 8 * at + j] = T(sum.at[j]);
  squares = add_products(squares, sum, sum);
}
const float factor = rms_factor<SIMDS>(shared, squares, width, eps, simd, lane);
for (uint at = simd * 32 + lane; at < width / 8; at += SIMDS * 32) {
  const Octet sum = added<NORMED>(x + first, y + first, y_gain, y_factor, float(scale[0]), at);
  const Octet gains = load_octet(gain, at);
  UNROLL for (int j = 0; j < 8; j++) {
    normed[first + 8 * at + j] = T(sum.at[j] * factor * gains.at[j]);
  }
}
