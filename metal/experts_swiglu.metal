// The first half of the routed experts: silu(gate(x)) * up(x) for each expert that a token chose.
//   x                         (..., INPUTS)
//   indices                   (..., TOP)
//   gate_matrix, up_matrix    (experts, outputs, INPUTS), in one format
//   hidden                    (..., TOP, outputs)
//
// The grid's third axis is the choices of all tokens. For each, this is swiglu.metal on one token.
#include "activations.h"
#include "linear.h"

threadgroup float gate_sums[sums_size<1, WIDTH>()];
threadgroup float up_sums[sums_size<1, WIDTH>()];
const uint choice = threadgroup_position_in_grid.z, first = threadgroup_position_in_grid.y * WIDTH;
const uint outputs = uint(gate_matrix_shape[1]);
const Share my = expert_share(
    uint(indices[choice]), INPUTS, outputs, first, simdgroups_per_threadgroup,
    simdgroup_index_in_threadgroup, thread_index_in_simdgroup);

const device T* row = x + choice / TOP * INPUTS;
partial_sums<T, BITS, GROUP, 1, WIDTH>(gate_sums, row, gate_matrix, gate_scales, gate_biases, my);
partial_sums<T, BITS, GROUP, 1, WIDTH>(up_sums, row, up_matrix, up_scales, up_biases, my);
threadgroup_barrier(mem_flags::mem_threadgroup);

const uint at = my.simd * 32 + my.lane;
if (at < WIDTH && first + at < outputs) {
  const float gate = total_sum<1, WIDTH>(gate_sums, at, my.simds);
  const float up = total_sum<1, WIDTH>(up_sums, at, my.simds);
  hidden[choice * outputs + first + at] = T(silu(gate) * up);
}
