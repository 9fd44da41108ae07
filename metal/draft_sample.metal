// The best of each WIDTH columns of logits / temp + noise, where the logits are x (1, inputs) times
// the transpose of matrix (outputs, inputs). draft_merge.metal picks among these.
//   ids              (outputs,): each column's token id, read only if TRIMMED
//   key              the noise key's low and high words
//   scores, columns  (threadgroups,)
//
// A threadgroup computes WIDTH logits as in matmul.metal. Its first SIMD-group then scores them, a
// lane to a column, so neither the logits nor the noise go to device memory.
#include "linear.h"
#include "sampling.h"

threadgroup float sums[sums_size<TOKENS, WIDTH>()];
const uint group = threadgroup_position_in_grid.y;
const Share my = share_of(
    x_shape, x_ndim, matrix_shape[0], group * WIDTH, simdgroups_per_threadgroup,
    simdgroup_index_in_threadgroup, thread_index_in_simdgroup);

partial_sums<T, BITS, GROUP, TOKENS, WIDTH>(sums, x, matrix, scales, biases, my);
threadgroup_barrier(mem_flags::mem_threadgroup);

if (my.simd == 0) {
  // Spare lanes repeat a column. Logits are rounded to T as the model's are, so ties fall alike.
  const uint column = min(my.first + my.lane % WIDTH, my.outputs - 1);
  float score = float(T(total_sum<TOKENS, WIDTH>(sums, column - my.first, my.simds)));
  if (temp > 0.0f) {
    score = score / temp + gumbel_noise(TRIMMED ? uint(ids[column]) : column, key[0], key[1]);
  }
  const Candidate own = {number_or_lowest(score), column};
  const Candidate best = best_of_lanes(own);
  if (my.lane == 0) {
    scores[group] = best.score;
    columns[group] = best.column;
  }
}
