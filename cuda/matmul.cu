// y (..., outputs) = x (..., inputs) times the transpose of matrix (outputs, inputs), for at most
// TOKENS tokens. A block computes WIDTH outputs of every token, so each weight is read and unpacked
// once.
#include "linear.cuh"

__shared__ Sums<TOKENS, WIDTH / 16> sums;
const Sizes sizes = sizes_of(x_shape, x_ndim, matrix_shape[0]);
const unsigned first = blockIdx.y * WIDTH;

Tile<T> tiles[WIDTH / 16];
UNROLL for (int t = 0; t < WIDTH / 16; t++) tiles[t] = {matrix, scales, biases, first + 16 * t};
multiply_tiles<BITS, GROUP>(sums, x, tiles, sizes);

for (unsigned at = threadIdx.x; at < sizes.tokens * WIDTH; at += blockDim.x) {
  const unsigned token = at / WIDTH, output = first + at % WIDTH;
  if (output < sizes.outputs) y[token * sizes.outputs + output] = T(sums.total(token, at % WIDTH));
}
