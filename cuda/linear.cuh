// The core of matmul.cu and swiglu.cu.
#include "scalar_form.cuh"
#include "tensor_form.cuh"

// Fills `sums` with the products of x and the tiles. The whole block must call it.
template <int BITS, int GROUP, typename T, int TOKENS, int TILES>
DEVICE_FUNC void multiply_tiles(
    Sums<TOKENS, TILES>& sums, const T* x, const Tile<T> (&tiles)[TILES], Sizes sizes) {
  if constexpr (sizeof(T) == 2) {
    bool aligned = starts_on(x, 16);
    UNROLL for (int t = 0; t < TILES; t++) aligned &= starts_on(tiles[t].matrix, 16);
    if (aligned) tensor_sums<BITS, GROUP>(sums, x, tiles, sizes);
    else scalar_sums<BITS, GROUP>(sums, x, tiles, sizes);
  } else {
    scalar_sums<BITS, GROUP>(sums, x, tiles, sizes);
  }
  __syncthreads();
}
