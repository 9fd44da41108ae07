// What a block of the linear kernels works on: one or two tiles, each of 16 outputs of a matrix.
#include "lanes.cuh"

constexpr int MOST_WARPS = 8;

template <typename T>
struct Tile {
  const void* matrix;
  const T *scales, *biases;  // not read for a plain matrix
  unsigned first;            // output
};

struct Sizes {
  unsigned tokens, inputs, outputs;
};

template <typename Shape>
DEVICE_FUNC Sizes sizes_of(const Shape& x_shape, int x_ndim, int outputs) {
  unsigned tokens = 1;
  ROLLED for (int axis = 0; axis < x_ndim - 1; axis++) tokens *= x_shape[axis];
  return {tokens, unsigned(x_shape[x_ndim - 1]), unsigned(outputs)};
}

// The output of a lane's quad in the upper or lower half of a tile. Spare ones repeat the last.
template <typename T>
DEVICE_FUNC unsigned output_of(const Tile<T>& tile, int half, Sizes sizes) {
  return min(tile.first + 8 * half + threadIdx.x % 32 / 4, sizes.outputs - 1);
}

// Each warp's share of each product. The padding spreads a warp's stores over all banks.
template <int TOKENS, int TILES>
struct Sums {
  float at[MOST_WARPS][TOKENS][16 * TILES + 4];

  DEVICE_FUNC float total(unsigned token, unsigned column) const {
    float sum = 0.0f;
    for (unsigned warp = 0; warp < blockDim.x / 32; warp++) sum += at[warp][token][column];
    return sum;
  }
};
