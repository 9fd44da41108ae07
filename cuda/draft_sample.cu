// The best of each WIDTH columns of logits / temp + noise, where the logits are x (1, inputs) times
// the transpose of matrix (outputs, inputs). draft_merge.cu picks among these.
//   ids              (outputs,): each column's token id, read only if TRIMMED
//   key              the noise key's low and high words
//   scores, columns  (blocks,)
//
// The block's first warp scores its logits, a lane to a column, so they never go to device memory.
#include "linear.cuh"
#include "sampling.cuh"

__shared__ Sums<TOKENS, WIDTH / 16> sums;
const Sizes sizes = {1, unsigned(x_shape[x_ndim - 1]), unsigned(matrix_shape[0])};
const unsigned first = blockIdx.y * WIDTH;

Tile<T> tiles[WIDTH / 16];
UNROLL for (int t = 0; t < WIDTH / 16; t++) tiles[t] = {matrix, scales, biases, first + 16 * t};
multiply_tiles<BITS, GROUP, AHEAD>(sums, x, tiles, sizes);

if (threadIdx.x < 32) {
  // Spare lanes repeat a column. Logits are rounded to T as the model's are, so ties fall alike.
  const unsigned column = min(first + threadIdx.x % WIDTH, sizes.outputs - 1);
  float score = float(T(sums.total(0, column - first)));
  if (*temp > 0.0f) score = score / *temp + gumbel_noise(TRIMMED ? ids[column] : column, key);
  const Candidate best = best_of_lanes({fmaxf(score, lowest_score()), column});  // NaN loses
  if (threadIdx.x == 0) {
    scores[blockIdx.y] = best.score;
    columns[blockIdx.y] = best.column;
  }
}
