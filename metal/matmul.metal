// y (..., outputs) = x (..., inputs) times the transpose of matrix (outputs, inputs), for few
// tokens.
//
// A threadgroup computes WIDTH outputs of every token, so the weights are read and unpacked once
// whatever the token count. TOKENS up to 4 selects the vector form of linear.h, and more a matrix
// form of tiles.h.
#include "tiles.h"

threadgroup float sums[8 * TOKENS * WIDTH];  // for up to 8 SIMD-groups
const Share my = share_of(
    x_shape, x_ndim, matrix_shape[0], threadgroup_position_in_grid.y * WIDTH,
    simdgroups_per_threadgroup, simdgroup_index_in_threadgroup, thread_index_in_simdgroup);

threadgroup float* own = sums + my.simd * (TOKENS * WIDTH);
if constexpr (TOKENS <= 4) {
  vector_sums<T, BITS, GROUP, TOKENS, WIDTH>(own, x, matrix, scales, biases, my);
} else if constexpr (BITS == 0) {
  plain_sums<T, TOKENS, WIDTH>(own, x, matrix, my);
} else {
  code_sums<T, BITS, GROUP, WIDTH>(own, x, matrix, scales, biases, my);
}
threadgroup_barrier(mem_flags::mem_threadgroup);

for (uint at = my.simd * 32 + my.lane; at < my.tokens * WIDTH; at += my.simds * 32) {
  const uint output = my.first + at % WIDTH;
  if (output < my.outputs) {
    y[at / WIDTH * my.outputs + output] = T(total_sum<TOKENS, WIDTH>(sums, at, my.simds));
  }
}
