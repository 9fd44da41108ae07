// The core of matmul.cu, swiglu.cu and draft_pick.cu.
#include "scalar_form.cuh"
#include "tensor_form.cuh"

// Fills `sums` with the products of x and the tiles. The whole block must call it.
template <int BITS, int GROUP, int AHEAD, typename T, int ROWS, int TILES>
DEVICE_FUNC void multiply_tiles(
    Sums<ROWS, TILES>& sums, const T* x, const Tile<T> (&tiles)[TILES], Sizes sizes) {
  if constexpr (sizeof(T) == 2) {
    if (starts_on(x, 16) && starts_on(tiles[0].matrix, 16) && starts_on(tiles[TILES - 1].matrix, 16)) {
      tensor_sums<BITS, GROUP, AHEAD>(sums, x, tiles, sizes);
    } else {
      scalar_sums<BITS, GROUP>(sums, x, tiles, sizes);
    }
  } else {
    scalar_sums<BITS, GROUP>(sums, x, tiles, sizes);
  }
  __syncthreads();
}
