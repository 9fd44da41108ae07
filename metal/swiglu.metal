// y (..., outputs) = silu(gate(x)) * up(x), for few tokens (..., inputs). Both matrices are
// (outputs, inputs), in one format.
//
// A threadgroup computes the same WIDTH outputs of both, mapped as in matmul.metal, so neither
// product goes to device memory. They run one after the other to need no more registers than one.
#include "activations.h"
#include "linear.h"

threadgroup float gate_sums[sums_size<TOKENS, WIDTH>()];
threadgroup float up_sums[sums_size<TOKENS, WIDTH>()];
const Share my = share_of(
    x_shape, x_ndim, gate_matrix_shape[0], threadgroup_position_in_grid.y * WIDTH,
    simdgroups_per_threadgroup, simdgroup_index_in_threadgroup, thread_index_in_simdgroup);

partial_sums<T, BITS, GROUP, TOKENS, WIDTH>(
    gate_sums, x, gate_matrix, gate_scales, gate_biases, my);
partial_sums<T, BITS, GROUP, TOKENS, WIDTH>(up_sums, x, up_matrix, up_scales, up_biases, my);
threadgroup_barrier(mem_flags::mem_threadgroup);

for (uint at = my.simd * 32 + my.lane; at < my.tokens * WIDTH; at += my.simds * 32) {
  const uint output = my.first + at % WIDTH;
  if (output < my.outputs) {
    const float gate = total_sum<TOKENS, WIDTH>(gate_sums, at, my.simds);
    const float up = total_sum<TOKENS, WIDTH>(up_sums, at, my.simds);
    y[at / WIDTH * my.outputs + output] = T(silu(gate) * up);
  }
}
