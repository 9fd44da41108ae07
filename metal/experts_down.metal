// The second half of the routed experts: each one's down projection, summed by its score.
//   hidden             (..., TOP, INPUTS)
//   indices, scores    (..., TOP)
//   matrix             (experts, outputs, INPUTS)
//   y                  (..., outputs)
//
// A threadgroup takes WIDTH outputs of one token. An expert has few inputs, so each SIMD-group
// takes whole experts. Their products are added in the order of `indices`.
#include "linear.h"

threadgroup float sums[TOP * WIDTH];
const uint simd = simdgroup_index_in_threadgroup, lane = thread_index_in_simdgroup;
const uint token = threadgroup_position_in_grid.z, first = threadgroup_position_in_grid.y * WIDTH;
const uint outputs = uint(matrix_shape[1]);

for (uint slot = simd; slot < TOP; slot += simdgroups_per_threadgroup) {
  const uint choice = token * TOP + slot;
  const Share my = expert_share(uint(indices[choice]), INPUTS, outputs, first, 1, 0, lane);
  vector_sums<T, BITS, GROUP, 1, WIDTH>(
      sums + slot * WIDTH, hidden + choice * INPUTS, matrix, scales, biases, my);
}
threadgroup_barrier(mem_flags::mem_threadgroup);

if (simd == 0 && lane < WIDTH && first + lane < outputs) {
  float total = 0.0f;
  for (uint slot = 0; slot < TOP; slot++) {
    total = fma(sums[slot * WIDTH + lane], float(scores[token * TOP + slot]), total);
  }
  y[token * outputs + first + lane] = T(total);
}
