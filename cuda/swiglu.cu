// y (..., outputs) = silu(gate(x)) * up(x), for at most ROWS rows of x (..., inputs).
//
// A block's two tiles are the same 16 outputs of both matrices. They share each load of x, and
// neither product goes to device memory.
#include "linear.cuh"

static_assert(WIDTH == 16, "a block has one tile of each matrix");
__shared__ Sums<ROWS, 2> sums;
const Sizes sizes = sizes_of(x_shape, x_ndim, gate_matrix_shape[0]);
const unsigned first = blockIdx.y * WIDTH;

const Tile<T> tiles[2] = {
    {gate_matrix, gate_scales, gate_biases, first}, {up_matrix, up_scales, up_biases, first}};
multiply_tiles<BITS, GROUP, AHEAD>(sums, x, tiles, sizes);

for (unsigned at = threadIdx.x; at < sizes.rows * WIDTH; at += blockDim.x) {
  const unsigned row = at / WIDTH, output = first + at % WIDTH;
  if (output < sizes.outputs) {
    const float gate = sums.total(row, at % WIDTH), up = sums.total(row, WIDTH + at % WIDTH);
    y[row * sizes.outputs + output] = T(gate / (1.0f + expf(-gate)) * up);
  }
}
