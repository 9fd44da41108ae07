// The core of the linear and attention kernels: a few tokens in float32 times the rows of a stored matrix.
//
// A tile of up to 4 tokens by up to 4 outputs stays in registers, so each weight is read and decoded
// once for all its tokens. Every sum runs in one order, so a token gets the same bits in any tile.
#pragma once

#include "rows.h"

constexpr int BLOCK = 2 * LANES;  // weights decoded at a time
constexpr int TILE_TOKENS = 4;

struct Pair { Floats a, b; };

// Adds a block's products to a sum. The tokens are in float32, unless a format says otherwise.
struct InFloat32 {
  typedef float Number;
  static INLINE Floats add_products(Floats sum, Pair weights, const float* x) {
    sum += weights.a * load(x);
    return sum + weights.b * load(x + LANES);
  }
};

// A format decodes one block. A `split` one yields its even weights, then its odd ones, which
// needs no shuffle; the tokens that it meets are put in that order once, by `arrange`.
struct Float32 : InFloat32 {
  static constexpr int bits = 32;
  static constexpr bool split = false;
  static INLINE Pair decode(const char* p) { return {load(p), load(p + 4 * LANES)}; }
};
struct Float16 : InFloat32 {
  static constexpr int bits = 16;
  static constexpr bool split = false;
  static INLINE Pair decode(const char* p) { return {load_halves(p), load_halves(p + 2 * LANES)}; }
};
struct BFloat16 : InFloat32 {
  static constexpr int bits = 16;
  static constexpr bool split = true;
  static INLINE Pair decode(const char* p) {
    Words both = load<Words>(p);
    return {Floats(both << 16), Floats(both & 0xffff0000u)};
  }
};

#if defined(__AVX512BF16__) && defined(__AVX512BW__)
#define HAS_BFLOAT16_PRODUCTS
// For tokens in bfloat16. One instruction multiplies a whole block, and sums in float32.
struct BothBFloat16 {
  typedef uint16_t Number;
  static constexpr int bits = 16;
  static INLINE __m512bh decode(const void* p) { return load<__m512bh>(p); }
  static INLINE Floats add_products(Floats sum, __m512bh weights, const Number* x) { return _mm512_dpbf16_ps(sum, weights, decode(x)); }
};
#endif

template <class Function> void with_float_format(Type type, Function run) {
  if (type == Type::f32) run(Float32{});
  else if (type == Type::f16) run(Float16{});
  else run(BFloat16{});
}

// Puts a token into the order in which the format decodes, or with `undo` back again.
template <class Format, bool undo = false> void arrange(float* x, int64_t count) {
  if constexpr (Format::split)
    for (float* end = x + count; x < end; x += BLOCK) {
      float block[BLOCK];
      std::memcpy(block, x, sizeof block);
      for (int i = 0; i < LANES; i++) {
        if (undo) x[2 * i] = block[i], x[2 * i + 1] = block[LANES + i];
        else x[i] = block[2 * i], x[LANES + i] = block[2 * i + 1];
      }
    }
}

// Consecutive matrix rows of `width` weights.
struct Matrix {
  const char* weights;
  int64_t width;
};

template <class Format, int M, int N>
INLINE void tile(const typename Format::Number* x, const Matrix& w, int64_t first, Prefetcher& prefetcher, float* out, int64_t out_stride) {
  constexpr int block_bytes = BLOCK * Format::bits / 8;
  const int64_t width = w.width, row_bytes = width * Format::bits / 8;
  const char* block = w.weights + first * row_bytes;
  Floats sums[M][N] = {};
  for (const auto* end = x + width; x < end; x += BLOCK, block += block_bytes) {
    prefetcher.advance<N * block_bytes>();
    UNROLL for (int n = 0; n < N; n++) {
      const auto weights = Format::decode(block + n * row_bytes);
      UNROLL for (int m = 0; m < M; m++) sums[m][n] = Format::add_products(sums[m][n], weights, x + m * width);
    }
  }
  UNROLL for (int m = 0; m < M; m++)
    UNROLL for (int n = 0; n < N; n++) out[m * out_stride + first + n] = sum(sums[m][n]);
}

template <class Format, int M>
__attribute__((noinline)) void tiles(const typename Format::Number* x, Matrix w, int64_t count, Prefetcher prefetcher,
                                     float* out, int64_t out_stride) {
  constexpr int N = M <= 2 ? 4 : 2 * ROOM;  // 8 sums hide an FMA's latency and fit 16 registers
  int64_t n = 0;
  for (; n + N <= count; n += N) tile<Format, M, N>(x, w, n, prefetcher, out, out_stride);
  for (; n < count; n++) tile<Format, M, 1>(x, w, n, prefetcher, out, out_stride);
}

// out[m][n] = x[m] . w[n], for `tokens` arranged rows of x and `count` rows of w.
template <class Format>
void dots(const typename Format::Number* x, int64_t tokens, const Matrix& w, int64_t count, float* out, int64_t out_stride) {
  constexpr decltype(&tiles<Format, 1>) by_tokens[] = {tiles<Format, 1>, tiles<Format, 2>, tiles<Format, 3>, tiles<Format, 4>};
  const int64_t row_bytes = w.width * Format::bits / 8, passes = (tokens + TILE_TOKENS - 1) / TILE_TOKENS;
  // One pass fetches just ahead of itself. Several share the fetching of the next `count` rows, or
  // the first would wait for memory and the others would leave it idle.
  const int64_t lead = passes == 1 ? std::max<int64_t>(4 * row_bytes, 4096) : count * row_bytes;
  Prefetcher prefetcher = {w.weights + lead, (64 + passes - 1) / passes};
  for (int64_t m = 0; m < tokens; m += TILE_TOKENS, prefetcher.next += count * row_bytes * prefetcher.pace / 64)
    by_tokens[std::min<int64_t>(TILE_TOKENS, tokens - m) - 1](x + m * w.width, w, count, prefetcher, out + m * out_stride, out_stride);
}
