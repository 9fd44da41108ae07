// y (..., outputs) = silu(gate(x)) * up(x), for at most TOKENS tokens (..., inputs).
//
// A block's two tiles are the same 16 outputs of both matrices. They share each load of x, and
// neither product goes to device memory.
#include "linear.cuh"

static_assert(WIDTH == 16, "a block has one tile of each matrix");
__shared__ Sums<TOKENS, 2> sums;
const Sizes sizes = sizes_of(x_shape, x_ndim, gate_matrix_shape[0]);
const unsigned first = blockIdx.y * WIDTH;

const Tile<T> tiles[2] = {
    {gate_matrix, gate_scales, gate_biases, first}, {up_matrix, up_scales, up_biases, first}};
multiply_tiles<BITS, GROUP>(sums, x, tiles, sizes);

for (unsigned at = threadIdx.x; at < sizes.tokens * WIDTH; at += blockDim.x) {
  const unsigned token = at / WIDTH, output = first + at % WIDTH;
  if (output < sizes.outputs) {
    const float gate = sums.total(token, at % WIDTH), up = sums.total(token, WIDTH + at % WIDTH);
    y[token * sizes.outputs + output] = T(gate / (1.0f + expf(-gate)) * up);
  }
}
