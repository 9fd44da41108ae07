// The core of the linear and attention kernels: a few tokens in float32 times the rows of a stored matrix.
//
// A tile of a few tokens by up to 4 outputs stays in registers, so each weight is read and decoded
// once for all its tokens. Every sum runs in one order, so a token gets the same bits in any tile.
#pragma once

#include "rows.h"

constexpr int BLOCK = 2 * LANES;  // weights decoded at a time
// With AVX2's two outputs to a tile, 4 tokens make 8 sums, which only just hide an FMA's latency.
constexpr int TILE_TOKENS = LANES == 8 ? 5 : 4;
// Tiles that narrow also wait for long tokens, unless a piece of them stays in the first-level cache.
constexpr int64_t PIECE = 512, MAX_PIECE_ROWS = 32;

// A format decodes a block as PARTS vectors, and multiplies each by the numbers of a token.
struct InFloat32 {
  typedef float Number;
  static constexpr int PARTS = 2;
  static INLINE Floats add_product(Floats sum, Floats weights, Floats x) { return sum + weights * x; }
};

// A `split` format yields its even weights, then its odd ones, which needs no shuffle. The tokens
// that it meets are put in that order once, by `arrange`.
struct Float32 : InFloat32 {
  static constexpr int bits = 32;
  static constexpr bool split = false;
  static INLINE Floats decode(const char* p, int part) { return load(p + part * 4 * LANES); }
};
struct Float16 : InFloat32 {
  static constexpr int bits = 16;
  static constexpr bool split = false;
  static INLINE Floats decode(const char* p, int part) { return load_halves(p + part * 2 * LANES); }
};
struct BFloat16 : InFloat32 {
  static constexpr int bits = 16;
  static constexpr bool split = true;
  static INLINE Floats decode(const char* p, int part) { return Floats(part ? load<Words>(p) & 0xffff0000u : load<Words>(p) << 16); }
};

#if defined(__AVX512BF16__) && defined(__AVX512BW__)
#define HAS_BFLOAT16_PRODUCTS
// For tokens in bfloat16. One instruction multiplies a whole block, and sums in float32.
struct BothBFloat16 {
  typedef uint16_t Number;
  static constexpr int bits = 16, PARTS = 1;
  static INLINE Floats decode(const void* p, int) { return load(p); }
  static INLINE Floats add_product(Floats sum, Floats weights, Floats x) { return _mm512_dpbf16_ps(sum, __m512bh(weights), __m512bh(x)); }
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

// Sums over the inputs from `begin` to `end`. Between two pieces of a row, its sums wait in `held`.
template <class Format, int M, int N>
INLINE void tile(const typename Format::Number* x, const Matrix& w, int64_t first, int64_t begin, int64_t end, Floats (*held)[M],
                 Prefetcher& prefetcher, float* out, int64_t out_stride) {
  constexpr int block_bytes = BLOCK * Format::bits / 8;
  const int64_t width = w.width, row_bytes = width * Format::bits / 8;
  const char* block = w.weights + first * row_bytes + begin * Format::bits / 8;
  Floats sums[M][N] = {};
  if (begin) UNROLL for (int m = 0; m < M; m++) UNROLL for (int n = 0; n < N; n++) sums[m][n] = held[first + n][m];
  for (const auto *at = x + begin, *last = x + end; at < last; at += BLOCK, block += block_bytes) {
    prefetcher.advance<N * block_bytes>();
    if constexpr (M < 4) {
      UNROLL for (int n = 0; n < N; n++) {
        Floats weights[Format::PARTS];
        UNROLL for (int part = 0; part < Format::PARTS; part++) weights[part] = Format::decode(block + n * row_bytes, part);
        UNROLL for (int m = 0; m < M; m++)
          UNROLL for (int part = 0; part < Format::PARTS; part++)
            sums[m][n] = Format::add_product(sums[m][n], weights[part], load(at + m * width + part * LANES));
      }
    } else {  // the same sums, in an order that holds only one token's numbers in registers
      UNROLL for (int part = 0; part < Format::PARTS; part++) {
        Floats weights[N];
        UNROLL for (int n = 0; n < N; n++) weights[n] = Format::decode(block + n * row_bytes, part);
        UNROLL for (int m = 0; m < M; m++) {
          const Floats numbers = pinned(load(at + m * width + part * LANES));
          UNROLL for (int n = 0; n < N; n++) sums[m][n] = Format::add_product(sums[m][n], weights[n], numbers);
        }
      }
    }
  }
  if (end < width) UNROLL for (int m = 0; m < M; m++) UNROLL for (int n = 0; n < N; n++) held[first + n][m] = sums[m][n];
  else UNROLL for (int m = 0; m < M; m++) UNROLL for (int n = 0; n < N; n++) out[m * out_stride + first + n] = sum(sums[m][n]);
}

template <class Format, int M>
__attribute__((noinline)) void tiles(const typename Format::Number* x, Matrix w, int64_t count, int64_t piece, Prefetcher prefetcher,
                                     float* out, int64_t out_stride) {
  constexpr int N = M <= 2 ? 4 : 2 * ROOM;
  Floats held[MAX_PIECE_ROWS][M];
  auto run = [&](int64_t begin, int64_t end) LAMBDA_INLINE {
    int64_t n = 0;
    for (; n + N <= count; n += N) tile<Format, M, N>(x, w, n, begin, end, held, prefetcher, out, out_stride);
    for (; n < count; n++) tile<Format, M, 1>(x, w, n, begin, end, held, prefetcher, out, out_stride);
  };
  // With so few tokens, the mere choice of pieces would cost a tenth.
  if constexpr (M < 4) run(0, w.width);
  else for (int64_t begin = 0; begin < w.width; begin += piece) run(begin, std::min(w.width, begin + piece));
}

// out[m][n] = x[m] . w[n], for `tokens` arranged rows of x and `count` rows of w.
template <class Format>
void dots(const typename Format::Number* x, int64_t tokens, const Matrix& w, int64_t count, float* out, int64_t out_stride) {
  constexpr decltype(&tiles<Format, 1>) by_tokens[] = {tiles<Format, 1>, tiles<Format, 2>, tiles<Format, 3>, tiles<Format, 4>,
                                                       tiles<Format, TILE_TOKENS>};
  const int64_t row_bytes = w.width * Format::bits / 8, passes = (tokens + TILE_TOKENS - 1) / TILE_TOKENS;
  const bool in_pieces = LANES == 8 && passes > 1 && w.width > 2 * PIECE && count <= MAX_PIECE_ROWS;
  // One pass fetches just ahead of itself. Several share the fetching of the next `count` rows, or
  // the first would wait for memory and the others would leave it idle.
  const int64_t lead = passes == 1 ? std::max<int64_t>(4 * row_bytes, 4096) : count * row_bytes;
  Prefetcher prefetcher = {w.weights + lead, (64 + passes - 1) / passes};
  for (int64_t m = 0, left = passes; left; left--, prefetcher.next += count * row_bytes * prefetcher.pace / 64) {
    const int64_t own = (tokens - m) / left;
    by_tokens[own - 1](x + m * w.width, w, count, in_pieces ? PIECE : w.width, prefetcher, out + m * out_stride, out_stride);
    m += own;
  }
}
