// The products in float32, from loads of single elements. It serves float32, which the tensor
// cores would round, and slices that start where a load of 16 bytes would fault.
#include "tiles.cuh"

template <int BITS, int GROUP, typename T>
DEVICE_FUNC float weight_at(const Tile<T>& tile, unsigned long long at) {
  if constexpr (BITS == 0) {
    return float(static_cast<const T*>(tile.matrix)[at]);
  } else {
    const unsigned word = static_cast<const unsigned*>(tile.matrix)[at * BITS / 32];
    const float level = float(word >> at * BITS % 32 & ((1u << BITS) - 1));
    return fmaf(level, float(tile.scales[at / GROUP]), float(tile.biases[at / GROUP]));
  }
}

// A quad of lanes takes one output at a time, and each of its lanes 8 neighbouring inputs.
template <int BITS, int GROUP, typename T, int TOKENS, int TILES>
DEVICE_FUNC void scalar_sums(
    Sums<TOKENS, TILES>& sums, const T* x, const Tile<T> (&tiles)[TILES], Sizes sizes) {
  const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  UNROLL for (int t = 0; t < TILES; t++) {
    const Tile<T> tile = tiles[t];
    ROLLED for (int half = 0; half < 2; half++) {
      const unsigned long long start = 1ull * output_of(tile, half, sizes) * sizes.inputs;
      float own[TOKENS] = {};
      for (unsigned first = 32 * warp + lane % 4 * 8; first < sizes.inputs; first += blockDim.x) {
        ROLLED for (unsigned k = first; k < first + 8; k++) {
          const float weight = weight_at<BITS, GROUP>(tile, start + k);
          UNROLL for (unsigned r = 0; r < TOKENS; r++) {
            if (r < sizes.tokens) own[r] = fmaf(weight, float(x[r * sizes.inputs + k]), own[r]);
          }
        }
      }
      UNROLL for (unsigned r = 0; r < TOKENS; r++) {
        if (r >= sizes.tokens) break;
        const float sum = sum_lanes<4>(own[r]);
        if (lane % 4 == 0) sums.at[warp][r][16 * t + 8 * half + lane / 4] = sum;
      }
    }
  }
}
