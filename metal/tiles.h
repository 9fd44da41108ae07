// The matrix forms of the linear kernel, for 8 tokens at a time. Weights go from registers straight
// into the left operand, with four lanes to an output. The WIDTH / 8 tiles of outputs share the
// activations. Outputs and tokens past the end repeat the last one.
#include "fragments.h"
#include "linear.h"

// `sum` has a fragment for each 8 tokens and tile.
template <int TOKENS, int WIDTH>
METAL_FUNC void store_tiles(threadgroup float* sums, const thread float2* sum, uint lane) {
  threadgroup float* own = sums + 2 * fragment_pair(lane) * WIDTH + fragment_row(lane);
  UNROLL for (int b = 0; b < TOKENS / 8; b++) {
    UNROLL for (int t = 0; t < WIDTH / 8; t++) {
      own[8 * b * WIDTH + 8 * t] = sum[b * (WIDTH / 8) + t].x;
      own[(8 * b + 1) * WIDTH + 8 * t] = sum[b * (WIDTH / 8) + t].y;
    }
  }
}

// For a plain matrix and up to TOKENS (8 or 16) tokens, 64 inputs at a time.
template <typename T, int TOKENS, int WIDTH, typename W>
METAL_FUNC void plain_sums(
    threadgroup float* sums, const device T* x, const device W* w, Share my) {
  constexpr int TILES = WIDTH / 8;
  const uint row = fragment_row(my.lane), pair = fragment_pair(my.lane), octets = my.inputs / 8;

  float2 sum[TOKENS / 8 * TILES] = {};
  for (uint base = my.simd * 8; base < octets; base += my.simds * 8) {
    Octet xs[TOKENS / 4];
    UNROLL for (uint n = 0; n < TOKENS / 4; n++) {
      xs[n] = load_octet(x, min(n / 2 * 8 + 2 * pair + n % 2, my.tokens - 1) * octets + base + row);
    }
    UNROLL for (int t = 0; t < TILES; t++) {
      const uint at = min(my.first + 8 * t + row, my.outputs - 1) * octets + base + 2 * pair;
      const Octet even = load_octet(w, at), odd = load_octet(w, at + 1);
      UNROLL for (int b = 0; b < TOKENS / 8; b++) {
        multiply_octets(sum[b * TILES + t], even, odd, xs[2 * b], xs[2 * b + 1]);
      }
    }
  }
  store_tiles<TOKENS, WIDTH>(sums, sum, my.lane);
}

// Field i of both halves of `word`, as 1024 + code, or for an upper nibble as 64 + code.
template <int BITS>
METAL_FUNC half2 raised_codes(uint word, int i) {
  if constexpr (BITS == 8) return raised_pair<0xFFu, 0x6400u>(word >> (8 * i));
  word >>= 8 * (i / 2);
  return i % 2 ? raised_pair<0xF0u, 0x5400u>(word) : raised_pair<0x0Fu, 0x6400u>(word);
}

// For 4 or 8 bits and up to 8 tokens. Before M5 a matrix product runs on the ordinary ALUs, so each
// instruction that unpacks a weight delays it. Here no weight is computed. Within a group,
//   sum of weight * x  =  scale * (sum of code * x) + bias * (sum of x),
// and what raises the codes is taken off with the sums of x too. That costs 7 of a float's 24 bits,
// so T must be a 16-bit type. The inputs go in blocks within a group, loaded two at a time.
template <typename T, int BITS, int GROUP, int WIDTH, typename W, typename S>
METAL_FUNC void code_sums(
    threadgroup float* sums, const device T* x, const device W* w, S scales, S biases, Share my) {
  constexpr int BLOCK = GROUP < 64 ? GROUP : 64, TILES = WIDTH / 8;
  constexpr int WORDS = BLOCK * BITS / 128;  // a lane's, of a block
  constexpr int FIELDS = 16 / BITS;  // in half a word
  typedef metal::vec<T, FIELDS> Inputs;  // those that meet half a word
  const uint row = fragment_row(my.lane), pair = fragment_pair(my.lane);
  const uint blocks = my.inputs / BLOCK;

  uint first_block[TILES], first_input[2];
  UNROLL for (int t = 0; t < TILES; t++) {
    first_block[t] = min(my.first + 8 * t + row, my.outputs - 1) * blocks;
  }
  UNROLL for (uint n = 0; n < 2; n++) {
    const uint token = min(2 * pair + n, my.tokens - 1);
    first_input[n] = token * (my.inputs / FIELDS) + row / 2 * (2 * WORDS) + row % 2;
  }

  float2 sum[TILES] = {};
  for (uint base = 2 * my.simd; base < blocks; base += 2 * my.simds) {
    uint codes[2][TILES][WORDS];
    UNROLL for (int n = 0; n < 2 * TILES; n++) {
      const uint at = (4 * first_block[n / 2] + pair) + 4 * (base + n % 2);
      load_words<WORDS>(codes[n % 2][n / 2], (const device uint*)w, at);
    }
    UNROLL for (uint part = 0; part < 2; part++) {
      const uint block = base + part;
      float2 xs[WORDS][FIELDS], own[2] = {};  // the sums for codes raised by 1024, and by 64
      UNROLL for (int j = 0; j < WORDS; j++) {
        const uint at = block * (8 * WORDS) + 2 * j;
        const Inputs one = ((const device Inputs*)x)[first_input[0] + at];
        const Inputs other = ((const device Inputs*)x)[first_input[1] + at];
        UNROLL for (int i = 0; i < FIELDS; i++) {
          xs[j][i] = float2(float(one[i]), float(other[i]));
          own[BITS == 4 ? i % 2 : 0] += xs[j][i];
        }
      }
      float2 all[2] = {};  // a product with ones adds up the lanes' sums
      UNROLL for (int i = 0; i < 8 / BITS; i++) multiply_add<float>(all[i], float2(1.0f), own[i]);
      const float2 excess = fma(all[0], float2(1024.0f), all[1] * 64.0f), total = all[0] + all[1];

      UNROLL for (int t = 0; t < TILES; t++) {
        float2 product = -excess;
        UNROLL for (int k = 0; k < WORDS * FIELDS; k++) {
          const half2 raised = raised_codes<BITS>(codes[part][t][k / FIELDS], k % FIELDS);
          multiply_add<half>(product, raised, xs[k / FIELDS][k % FIELDS]);
        }
        const uint group = (first_block[t] + block) / (GROUP / BLOCK);
        const float2 scale = float2(float(scales[group])), bias = float2(float(biases[group]));
        sum[t] = fma(product, scale, fma(total, bias, sum[t]));
      }
    }
  }
  store_tiles<8, WIDTH>(sums, sum, my.lane);
}
