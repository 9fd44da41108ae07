// The first half of the routed experts: silu(gate(x)) * up(x) for each expert that a token chose,
// or with GELU in place of SiLU.
//   x                         (..., INPUTS)
//   indices                   (..., TOP)
//   gate_matrix, up_matrix    (experts, outputs, INPUTS), in one format
//   hidden                    (..., TOP, outputs)
//
// The grid's third axis is the choices of all tokens. Each is a product of one token.
#include "activations.h"
#include "linear.h"

threadgroup float gate_sums[8 * WIDTH];
threadgroup float up_sums[8 * WIDTH];
const uint choice = threadgroup_position_in_grid.z, first = threadgroup_position_in_grid.y * WIDTH;
const uint outputs = uint(gate_matrix_shape[1]);
const Share my = expert_share(
    uint(indices[choice]), INPUTS, outputs, first, simdgroups_per_threadgroup,
    simdgroup_index_in_threadgroup, thread_index_in_simdgroup);

const device T* row = x + choice / TOP * INPUTS;
const uint own = my.simd * WIDTH;
vector_sums<T, BITS, GROUP, 1, WIDTH>(
    gate_sums + own, row, gate_matrix, gate_scales, gate_biases, my);
vector_sums<T, BITS, GROUP, 1, WIDTH>(up_sums + own, row, up_matrix, up_scales, up_biases, my);
threadgroup_barrier(mem_flags::mem_threadgroup);

const uint at = my.simd * 32 + my.lane;
if (at < WIDTH && first + at < outputs) {
  const float gate = total_sum<1, WIDTH>(gate_sums, at, my.simds);
  const float up = total_sum<1, WIDTH>(up_sums, at, my.simds);
  hidden[choice * outputs + first + at] = T((GELU ? gelu(gate) : silu(gate)) * up);
}
