// Turns 8 neighbouring weights or activations into four words of two 16-bit floats, for the tensor
// cores. A sum may take its terms in any order, so the weights pair up as they are cheapest to
// unpack, and the activations are shuffled to match.
#include "lanes.cuh"

template <typename T> constexpr bool IS_BFLOAT = false;
template <> constexpr bool IS_BFLOAT<__nv_bfloat16> = true;

struct Pairs {
  unsigned at[4];
};

// The fields of `word` under `MASK`, as floats. A field set into the mantissa of 128 (bfloat16) or
// 1024 (float16) adds itself to that number, so no conversion is needed.
template <bool BFLOAT, unsigned MASK>
DEVICE_FUNC unsigned fields(unsigned word) {
  constexpr unsigned BASE = BFLOAT ? 0x43004300u : 0x64006400u, SIGNS = 0x80008000u;
  constexpr unsigned ONE = BFLOAT ? 0x3F803F80u : 0x3C003C00u;
  if constexpr (BFLOAT && MASK == 0x00FF00FFu) {
    // The mantissa has 7 bits. The eighth lands in the exponent, where it turns 128 into 256.
    const unsigned top = fma_pair<true>(mask_and_set(word, 0x00800080u, BASE), ONE, 0xC380C380u);
    return fma_pair<true>(mask_and_set(word, 0x007F007Fu, BASE), ONE, top);
  } else {
    return fma_pair<BFLOAT>(mask_and_set(word, MASK, BASE), ONE, BASE | SIGNS);
  }
}

// The `octet`-th 8 weights of a run of 16 bytes. `scale` and `bias` hold their value twice.
template <bool BFLOAT, int BITS>
DEVICE_FUNC Pairs weight_pairs(uint4 run, int octet, unsigned scale, unsigned bias) {
  const unsigned words[4] = {run.x, run.y, run.z, run.w};
  Pairs pairs;
  UNROLL for (int i = 0; i < 4; i++) {
    if constexpr (BITS == 0) {
      pairs.at[i] = words[i];
    } else {
      const unsigned word =
          BITS == 4 ? words[octet] >> 4 * i : words[2 * octet + i / 2] >> i % 2 * 8;
      const unsigned levels = fields<BFLOAT, ((1u << BITS) - 1) * 0x10001u>(word);
      pairs.at[i] = fma_pair<BFLOAT>(levels, scale, bias);
    }
  }
  return pairs;
}

// 4-bit weights pair up as 04 15 26 37, and 8-bit ones as 02 13 46 57.
template <int BITS>
DEVICE_FUNC Pairs activation_pairs(uint4 v) {
  constexpr unsigned LOWS = 0x5410, HIGHS = 0x7632;
  if constexpr (BITS == 0) return {{v.x, v.y, v.z, v.w}};
  const unsigned with_x = BITS == 4 ? v.z : v.y, with_w = BITS == 4 ? v.y : v.z;
  return {{__byte_perm(v.x, with_x, LOWS), __byte_perm(v.x, with_x, HIGHS),
           __byte_perm(with_w, v.w, LOWS), __byte_perm(with_w, v.w, HIGHS)}};
}
