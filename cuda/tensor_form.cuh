// The products on the tensor cores, for 16-bit activations. A tile's 16 outputs are the rows of the
// first operand, and 8 tokens are the columns of the second, so 8 tokens cost what one does.
//
// A run is 16 bytes of one output's weights. In a step, each quad of lanes takes four neighbouring
// runs of two outputs of each tile, straight into registers. The warps take turns along the inputs.
#include "pairs.cuh"
#include "tiles.cuh"

template <int BITS> constexpr int OCTETS = BITS == 4 ? 4 : BITS == 8 ? 2 : 1;  // in a run

template <int BITS>
DEVICE_FUNC unsigned runs_of(Sizes sizes) { return sizes.inputs / (8 * OCTETS<BITS>); }

// A lane's operands for one step, as they are in memory.
template <typename T, int BITS, int GROUP, int TOKENS, int TILES>
struct Loaded {
  uint4 runs[TILES][2], x[TOKENS / 8][OCTETS<BITS>];
  unsigned scales[TILES][2], biases[TILES][2];

  // Past the end, a lane repeats the last run. Spare tokens are left as they are.
  DEVICE_FUNC void load(const T* from, const Tile<T> (&tiles)[TILES], Sizes sizes, unsigned step) {
    const unsigned length = runs_of<BITS>(sizes), run = min(4 * step + threadIdx.x % 4, length - 1);
    UNROLL for (int t = 0; t < TILES; t++) {
      UNROLL for (int half = 0; half < 2; half++) {
        const unsigned at = output_of(tiles[t], half, sizes) * length + run;
        runs[t][half] = load_once(static_cast<const uint4*>(tiles[t].matrix) + at);
        if constexpr (BITS != 0) {
          const unsigned group = at / (GROUP / (8 * OCTETS<BITS>));
          scales[t][half] = __ldg(reinterpret_cast<const unsigned short*>(tiles[t].scales) + group);
          biases[t][half] = __ldg(reinterpret_cast<const unsigned short*>(tiles[t].biases) + group);
        }
      }
    }
    UNROLL for (int r = 0; r < TOKENS / 8; r++) {
      const unsigned token = 8 * r + threadIdx.x % 32 / 4;
      const uint4* octets =
          reinterpret_cast<const uint4*>(from) + (token * length + run) * OCTETS<BITS>;
      UNROLL for (int o = 0; o < OCTETS<BITS>; o++) {
        if (token < sizes.tokens) x[r][o] = __ldg(octets + o);
      }
    }
  }
};

// The same, arranged for the tensor cores.
template <typename T, int BITS, int GROUP, int TOKENS, int TILES>
struct Arranged {
  uint4 runs[TILES][2];
  Pairs x[TOKENS / 8][OCTETS<BITS>];
  unsigned scales[TILES][2], biases[TILES][2];

  DEVICE_FUNC explicit Arranged(const Loaded<T, BITS, GROUP, TOKENS, TILES>& loaded) {
    UNROLL for (int t = 0; t < TILES; t++) {
      UNROLL for (int half = 0; half < 2; half++) {
        runs[t][half] = loaded.runs[t][half];
        scales[t][half] = __byte_perm(loaded.scales[t][half], 0, 0x1010);
        biases[t][half] = __byte_perm(loaded.biases[t][half], 0, 0x1010);
      }
    }
    UNROLL for (int r = 0; r < TOKENS / 8; r++) {
      UNROLL for (int o = 0; o < OCTETS<BITS>; o++) {
        x[r][o] = activation_pairs<BITS>(loaded.x[r][o]);
      }
    }
  }

  DEVICE_FUNC Pairs weights(int t, int half, int octet) const {
    return weight_pairs<IS_BFLOAT<T>, BITS>(runs[t][half], octet, scales[t][half], biases[t][half]);
  }

  DEVICE_FUNC void multiply(float (&sums)[TILES][TOKENS / 8][4]) const {
    UNROLL for (int o = 0; o < OCTETS<BITS>; o++) {
      UNROLL for (int t = 0; t < TILES; t++) {
        const Pairs upper = weights(t, 0, o), lower = weights(t, 1, o);
        UNROLL for (int r = 0; r < TOKENS / 8; r++) {
          UNROLL for (int i = 0; i < 4; i += 2) {
            mma_16x8x16<IS_BFLOAT<T>>(
                sums[t][r], upper.at[i], lower.at[i], upper.at[i + 1], lower.at[i + 1],
                x[r][o].at[i], x[r][o].at[i + 1]);
          }
        }
      }
    }
  }
};

// While a warp multiplies one step, it loads the next. A deeper queue in registers gains nothing, as
// ptxas then waits for all of its loads at once, and prefetching into L2 cost an H100 10 to 20%.
template <int BITS, int GROUP, typename T, int TOKENS, int TILES>
DEVICE_FUNC void tensor_sums(
    Sums<TOKENS, TILES>& sums, const T* x, const Tile<T> (&tiles)[TILES], Sizes sizes) {
  const unsigned warp = threadIdx.x / 32, warps = blockDim.x / 32, lane = threadIdx.x % 32;
  const unsigned steps = (runs_of<BITS>(sizes) + 3) / 4;
  float own[TILES][TOKENS / 8][4] = {};

  if (warp < steps) {
    Loaded<T, BITS, GROUP, TOKENS, TILES> next = {};
    next.load(x, tiles, sizes, warp);

    unsigned step = warp;
    ROLLED while (step + warps < steps) {
      const Arranged<T, BITS, GROUP, TOKENS, TILES> now(next);
      next.load(x, tiles, sizes, step += warps);
      now.multiply(own);
    }
    if (4 * step + lane % 4 >= runs_of<BITS>(sizes)) next = {};  // a repeated run adds nothing
    Arranged<T, BITS, GROUP, TOKENS, TILES>(next).multiply(own);
  }

  UNROLL for (int t = 0; t < TILES; t++) {
    UNROLL for (int r = 0; r < TOKENS / 8; r++) {
      UNROLL for (int i = 0; i < 4; i++) {
        sums.at[warp][8 * r + lane % 4 * 2 + i % 2][16 * t + i / 2 * 8 + lane / 4] = own[t][r][i];
      }
    }
  }
}
