// x times a matrix in MLX's affine quantisation, read where it lies.
//
// A lane is one output. A panel of LANES matrix rows is transposed in registers, a block of 32 or 64
// inputs at a time, and then meets every token, whose numbers are broadcast. So a block is unpacked
// once for all tokens, its scale is applied once for LANES outputs, and no sum crosses lanes. Integer
// sums are exact and float ones have one order, so a token has the same bits among any others.
#include "integer.h"
#include "matmul.h"
#include "rows.h"

namespace {

constexpr uint32_t low_bits(int count) { return (1u << count) - 1; }
INLINE uint32_t magnitude(float x) { return std::bit_cast<uint32_t>(x) & 0x7fffffff; }  // NaN is largest
// Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
INLINE int32_t nearest(float x) { return std::bit_cast<uint32_t>(x + 12582912.f) - std::bit_cast<uint32_t>(12582912.f); }

INLINE Words lane_numbers() {
  Words numbers;
  UNROLL for (int i = 0; i < LANES; i++) numbers[i] = i;
  return numbers;
}

INLINE uint32_t largest(Words x) {
  typedef uint32_t Four __attribute__((vector_size(16)));
  union { Words all; Four parts[LANES / 4]; } split = {x};
  Four top = split.parts[0];
  UNROLL for (int i = 1; i < LANES / 4; i++) top = larger(top, split.parts[i]);
  top = larger(top, Four{top[2], top[3], top[2], top[3]});
  return std::max(top[0], top[1]);
}

// A block of one token. It holds x[i] = step * (its number i), and `total` is the sum of the x[i].
// `dots` multiplies the numbers of M tokens by the vectors `weights(k)`, which have PER_LANE weights
// in each lane, and which lie in `kept` once they have been asked for.

// Float32 activations are not rounded.
template <int SIZE> struct FloatBlock {
  static constexpr int size = SIZE, PER_LANE = 1;
  static constexpr float step = 1;
  float values[SIZE], total;

  void encode(const float* x) {
    Floats totals = {};
    for (int i = 0; i < SIZE; i += LANES) store(values + i, load(x + i)), totals += load(x + i);
    total = sum(totals);
  }

  template <int bits, int M> static INLINE void dots(const FloatBlock* x, auto weights, const Words*, Floats* out) {
    UNROLL for (int m = 0; m < M; m++) {
      Floats sums[4] = {};
      UNROLL for (int k = 0; k < SIZE; k++) sums[k % 4] += Floats(weights(k)) * x[m].values[k];
      out[m] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }
  }
};

// 16-bit integers, whose error is below that of a float16 result's own rounding.
template <int SIZE> struct ShortBlock {
  static constexpr int size = SIZE, PER_LANE = 2;
  int16_t values[SIZE];
  float step, total;

  void encode(const float* x) {
    uint32_t top = magnitude(1e-30f);
    for (int i = 0; i < SIZE; i++) top = std::max(top, magnitude(x[i]));
    const float unit = std::bit_cast<float>(top) / 32767, per_unit = 1 / unit;
    int32_t whole = 0;
    for (int i = 0; i < SIZE; i++) whole += values[i] = nearest(x[i] * per_unit);
    step = unit, total = whole * unit;
  }

  template <int bits, int M> static INLINE void dots(const ShortBlock* x, auto weights, const Words*, Floats* out) {
    constexpr int OWN = CHAINS / M;
    Ints sums[M][OWN] = {};
    UNROLL for (int k = 0; k < SIZE / 2; k++) {
      const Words w = pinned(weights(k));
      UNROLL for (int m = 0; m < M; m++)
        sums[m][k % OWN] = add_short_products(sums[m][k % OWN], w, x[m].values + 2 * k);
    }
    UNROLL for (int m = 0; m < M; m++) {
      UNROLL for (int chain = 1; chain < OWN; chain++) sums[m][0] += sums[m][chain];
      out[m] = to_floats(sums[m][0]);
    }
  }

  // The same integers for 8-bit weights that are still packed. For a single token it is cheaper to
  // multiply along the rows, and to transpose only the sums.
  INLINE Floats dot_rows(const char* packed, int64_t row_bytes) const {
    Ints sums[4] = {};
    UNROLL for (int i = 0; i < SIZE; i += 16) {
      const Words evens = broadcast_quad(values + i), odds = broadcast_quad(values + i + 8);
      UNROLL for (int row = 0; row < 4; row++) {
        const Shorts both = Shorts(load_quads(packed + i + row * row_bytes, row_bytes));
        sums[row] = pinned(add_short_products(add_short_products(sums[row], Words(both & 255), evens), Words(both >> 8), odds));
      }
    }
    auto fold = [](auto a, auto b) { return interleave<0>(Words(a), Words(b)) + interleave<2>(Words(a), Words(b)); };
    return to_floats(Ints(fold(fold(sums[0], sums[2]), fold(sums[1], sums[3]))));
  }
};

// 8-bit integers, for bfloat16 activations. A few outliers would set the step and leave the other
// numbers almost no precision, so the largest sets of four get a second, high byte.
template <int SIZE> struct ByteBlock {
  static constexpr int size = SIZE, PER_LANE = 4, QUADS = SIZE / 4, OUTLIERS = SIZE / 32;
  int8_t low[SIZE], high[4 * OUTLIERS];
  uint16_t offsets[2];  // of the outliers' weights, in bytes
  float step, total;

  void encode(const float* x) {
    constexpr int VECTORS = (QUADS + LANES - 1) / LANES;
    Words keys[VECTORS];  // each quad's largest magnitude, with the quad's number in the low bits
    UNROLL for (int v = 0; v < VECTORS; v++) {
      Words columns[4], top = Words{} + magnitude(1e-30f);
      load_columns<4>(reinterpret_cast<const char*>(x + 4 * LANES * v), 16, columns);
      UNROLL for (const Words column : columns) top = larger(top, column & 0x7fffffff);
      const Words quad = lane_numbers() + v * LANES;
      keys[v] = quad < QUADS ? (top & -QUADS) | quad : 0;
    }
    uint32_t tops[OUTLIERS + 1];
    UNROLL for (uint32_t& top : tops) {
      Words all = {};
      UNROLL for (const Words key : keys) all = larger(all, key);
      top = largest(all);
      UNROLL for (Words& key : keys) key = key == top ? 0 : key;
    }
    const float unit = std::max(std::bit_cast<float>(tops[0]) / 256, std::bit_cast<float>(tops[OUTLIERS])) * (1.f / 127);
    const float per_unit = 1 / unit;
    int32_t values[SIZE];
    uint32_t whole = 0;  // unsigned, since after a NaN the numbers are anything
    for (int i = 0; i < SIZE; i++) whole += values[i] = nearest(x[i] * per_unit);
    for (int i = 0; i < SIZE; i++) low[i] = values[i];
    for (int n = 0; n < OUTLIERS; n++) {
      const int quad = tops[n] % QUADS;
      offsets[n] = quad * sizeof(Words);
      for (int i = 0; i < 4; i++) high[4 * n + i] = (values[4 * quad + i] + 128u) >> 8;  // the low byte is signed
    }
    step = unit, total = int32_t(whole) * unit;
  }

  template <int bits, int M> static INLINE void dots(const ByteBlock* x, auto weights, const Words* kept, Floats* out) {
    const auto lows = byte_products<bits, QUADS, M>(weights, [&](int m) { return x[m].low; });
    UNROLL for (int m = 0; m < M; m++) {
      auto outlier = [&](int n) { return load<Words>(reinterpret_cast<const char*>(kept) + x[m].offsets[n]); };
      out[m] = to_floats(byte_products<bits, OUTLIERS, 1>(outlier, [&](int) { return x[m].high; })[0] * 256 + lows[m]);
    }
  }
};

// Where `bits` divides 32, one shift and one mask take every STRIDE-th weight of a word, and x is
// encoded in that order. Other widths cross words, and are spread out in their own order.
template <int bits, int PER_LANE> constexpr int STRIDE = 32 % bits ? 1 : 32 / bits / PER_LANE;
// For `dot_rows`, that order runs through so many words at a time: all evens, then all odds.
template <int bits, int PER_LANE> constexpr int SPAN = bits == 8 && PER_LANE == 2 ? 4 : 1;

// The `k`th vector of weights, from packed words.
template <int bits, int PER_LANE> INLINE Words unpack(const Words* words, int k) {
  constexpr int stride = STRIDE<bits, PER_LANE>, span = SPAN<bits, PER_LANE>;
  constexpr uint32_t one = low_bits(bits), two = low_bits(2 * bits);
  Words v;
  if constexpr (32 % bits == 0 && PER_LANE == 2) {
    const Shorts both = Shorts(words[k / (stride * span) * span + k % span]);
    const int field = k / span % stride;
    v = Words(both >> field * bits) & (field == stride - 1 ? ~0u : one * 0x10001);
  } else if constexpr (32 % bits == 0) {
    v = words[k / stride] >> (k % stride * bits) & one * (PER_LANE == 4 ? 0x1010101 : 1);
  } else {
    const int word = k * PER_LANE * bits / 32, shift = k * PER_LANE * bits % 32;
    v = words[word] >> shift;
    if (shift + PER_LANE * bits > 32) v |= words[word + 1] << (32 - shift);
    if (PER_LANE == 1) v &= one;
    if (PER_LANE == 2) v = (v & one) | (v << (16 - bits) & one << 16);
    if (PER_LANE == 4) {
      v = (v & two) | (v << (16 - 2 * bits) & two << 16);
      v = (v & one * 0x10001) | (v << (8 - bits) & one * 0x1000100);
    }
  }
  return PER_LANE == 1 ? Words(to_floats(Ints(v))) : v;
}

// Blocks are stored by their place in the row, then by token, which is the order of their use.
template <class Block, int stride, int span> void encode(const float* values, int64_t token, const Encoded& x) {
  static_assert(sizeof(Block) <= Block::size * ENCODED_BYTES);
  constexpr int share = span * Block::PER_LANE, period = stride * share;
  Block* block = static_cast<Block*>(x.data) + token;
  for (const float* end = values + x.width; values < end; values += Block::size, block += x.tokens) {
    float ordered[std::max(Block::size, 4 * LANES)] = {};
    for (int start = 0; start < Block::size; start += period)
      UNROLL for (int i = 0; i < period; i++) ordered[start + i % stride * share + i / stride] = values[start + i];
    block->encode(ordered);
  }
}

INLINE Floats widen_halves(Words lows) {
  typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
  const Halves halves = __builtin_convertvector(lows, Halves);
  return load_halves(&halves);
}

// A panel's scales or biases, as a vector for each group. It may fill up to 7 vectors more.
template <Type type> INLINE void read_by_group(const char* from, int64_t groups, Floats* to) {
  constexpr int bytes = type == Type::f32 ? 4 : 2;
  const int64_t row_bytes = groups * bytes;
  for (const char* end = from + row_bytes; from < end; from += 16) {
    Words columns[4];
    load_columns<4>(from, row_bytes, columns);
    UNROLL for (const Words column : columns) {
      if (type == Type::f32) *to++ = Floats(column);
      if (type == Type::bf16) *to++ = Floats(column << 16), *to++ = Floats(column & 0xffff0000u);
      if (type == Type::f16) *to++ = widen_halves(column), *to++ = widen_halves(column >> 16);
    }
  }
}

// Goes along a panel's rows, BYTES at a time. Rows that are a multiple of 4,096 bytes apart all fall
// into one set of the first-level cache and evict each other, so those are copied a piece at a time.
template <int BYTES> class Rows {
 public:
  const char* at;
  int64_t stride;

  Rows(const char* first, int64_t row_bytes) : at(first), stride(row_bytes), next_(first), row_bytes_(row_bytes) {
    if (LANES > CACHE_WAYS && PIECE % BYTES == 0 && row_bytes % 4096 == 0) stride = sizeof copy_[0], at = end_ = copy_[0] + PIECE;
  }

  INLINE void fill() {
    if (LANES <= CACHE_WAYS || at != end_) return;
    for (int row = 0; row < LANES; row++)
      UNROLL for (int i = 0; i < PIECE; i += sizeof(Words)) store(copy_[row] + i, pinned(load<Words>(next_ + row * row_bytes_ + i)));
    at = copy_[0], next_ += PIECE;
  }

 private:
  static constexpr int CACHE_WAYS = 8, PIECE = 256;
  const char *next_, *end_ = nullptr;
  int64_t row_bytes_;
  alignas(64) char copy_[LANES][PIECE + 64];
};

struct Panel {
  const char* weights;
  const Floats *scales, *biases;
  int group_shift;  // from a place in the row to its group
  const char *next_scales, *next_biases;
  int64_t scale_bytes;  // of those, for each block
};

// Fetches the next panel a block at a time. Its scales and biases, fetched in one burst, would stall the products.
template <int BYTES> class NextPanel {
 public:
  NextPanel(const Panel& panel, int64_t row_bytes) : panel_(panel), weights_{panel.weights + LANES * row_bytes + 1024} {}

  INLINE void advance() {
    weights_.advance<LANES * BYTES>();
    prefetch(panel_.next_scales + done_), prefetch(panel_.next_biases + done_);
    done_ += panel_.scale_bytes;
  }

 private:
  const Panel& panel_;
  Prefetcher weights_;
  int64_t done_ = 256;
};

// One panel times the encoded tokens. `out` has CHUNK numbers for each token.
template <class Block, int bits> class Product {
 public:
  static void run(const Encoded& x, Panel panel, float* out) {
    const int64_t row_bytes = x.width * bits / 8;
    Rows<BYTES> rows(panel.weights, row_bytes);
    const NextPanel<BYTES> ahead(panel, row_bytes);
    if (x.tokens == 1) store(out, one_token(x, panel, rows, ahead));
    else several_tokens(x, panel, rows, ahead, out);
  }

 private:
  static constexpr int WORDS = Block::size * bits / 32, BYTES = 4 * WORDS, VECTORS = Block::size / Block::PER_LANE;
  static constexpr int STRIP = 4;  // blocks
  typedef Words Unpacked[VECTORS];

  static INLINE Floats add(Floats total, const Panel& panel, int64_t block, const Block& x, Floats dot) {
    const int64_t group = block * Block::size >> panel.group_shift;
    return (total + panel.biases[group] * x.total) + dot * (panel.scales[group] * x.step);
  }

  // Each vector of weights is used as it is unpacked.
  static INLINE Floats one_token(const Encoded& encoded, const Panel& panel, Rows<BYTES>& rows, NextPanel<BYTES> ahead) {
    const Block* x = static_cast<const Block*>(encoded.data);
    Floats total = {}, dot;
    for (int64_t block = 0, blocks = encoded.width / Block::size; block < blocks; block++, rows.at += BYTES) {
      rows.fill(), ahead.advance();
      if constexpr (SPAN<bits, Block::PER_LANE> > 1) {
        dot = x[block].dot_rows(rows.at, rows.stride);
      } else {
        Words words[WORDS + 3], kept[VECTORS];
        load_columns<WORDS>(rows.at, rows.stride, words);
        auto weights = [&](int k) LAMBDA_INLINE { return kept[k] = unpack<bits, Block::PER_LANE>(words, k); };
        Block::template dots<bits, 1>(x + block, weights, kept, &dot);
      }
      total = add(total, panel, block, x[block], dot);
    }
    return total;
  }

  // A strip of blocks is unpacked first, so that the products never wait for a transposition.
  static INLINE void several_tokens(const Encoded& encoded, const Panel& panel, Rows<BYTES>& rows, NextPanel<BYTES> ahead, float* out) {
    const int64_t tokens = encoded.tokens, blocks = encoded.width / Block::size;
    for (int64_t m = 0; m < tokens; m++) store(out + m * CHUNK, Floats{});
    for (int64_t first = 0; first < blocks; first += STRIP) {
      const int count = std::min<int64_t>(STRIP, blocks - first);
      Unpacked strip[STRIP];
      NO_UNROLL for (int i = 0; i < count; i++, rows.at += BYTES) {
        Words words[WORDS + 3];
        rows.fill(), load_columns<WORDS>(rows.at, rows.stride, words);
        UNROLL for (int k = 0; k < VECTORS; k++) strip[i][k] = unpack<bits, Block::PER_LANE>(words, k);
      }

      int64_t m = 0;
      auto tile = [&]<int M>() LAMBDA_INLINE {
        const Block* x = static_cast<const Block*>(encoded.data) + first * tokens + m;
        Floats totals[M], dots[M];
        UNROLL for (int t = 0; t < M; t++) totals[t] = load(out + (m + t) * CHUNK);
        NO_UNROLL for (int i = 0; i < count; i++, x += tokens) {
          if (m == 0) ahead.advance();
          Block::template dots<bits, M>(x, [&](int k) LAMBDA_INLINE { return strip[i][k]; }, strip[i], dots);
          UNROLL for (int t = 0; t < M; t++) totals[t] = add(totals[t], panel, first + i, x[t], dots[t]);
        }
        UNROLL for (int t = 0; t < M; t++) store(out + (m + t) * CHUNK, totals[t]);
        m += M;
      };
      while (tokens - m >= 4 && tokens - m != 5) tile.template operator()<4>();
      if ((tokens - m) % 2) tile.template operator()<3>();
      if (m < tokens) tile.template operator()<2>();
    }
  }
};

// Calls `kernel` with each panel of a chunk. Its blocks have `block_size` inputs.
void for_each_panel(void (*kernel)(const Encoded&, Panel, float*), int block_size, int bits, const Encoded& x, const Weight& w,
                    int64_t first, int count, float* out) {
  const int64_t groups = w.scales.cols;
  thread_local Scratch scratch;
  Floats* scales = reinterpret_cast<Floats*>(scratch.take(LANES * (2 * (groups + 8) + w.matrix.cols + 4)));
  Floats *biases = scales + groups + 8, *spare = biases + groups + 8;
  // A panel is read whole and 16 bytes at a time. One that would be read past the end is copied.
  auto rows_of = [&](const Tensor& t, bool uneven) -> const char* {
    if (t.at(first + LANES) + (uneven ? 16 : 0) <= t.at(t.rows)) return t.at(first);
    const int64_t rows = std::min<int64_t>(LANES, t.rows - first);
    return static_cast<char*>(std::memcpy(spare, t.at(first), rows * t.cols * t.item_size()));
  };
  auto read = [&](const Tensor& t, Floats* to) {
    if (t.type == Type::bf16) read_by_group<Type::bf16>(rows_of(t, true), groups, to);
    else if (t.type == Type::f16) read_by_group<Type::f16>(rows_of(t, true), groups, to);
    else read_by_group<Type::f32>(rows_of(t, true), groups, to);
  };
  const int group_shift = std::countr_zero(uint32_t(x.width) / uint32_t(groups));
  const int64_t scale_bytes = LANES * w.scales.item_size() * block_size >> group_shift;
  for (int done = 0; done < count; done += LANES, first += LANES) {
    read(w.scales, scales), read(w.biases, biases);
    const char* weights = rows_of(w.matrix, block_size * bits % 128);
    kernel(x, {weights, scales, biases, group_shift, w.scales.at(first + LANES), w.biases.at(first + LANES), scale_bytes}, out + done);
  }
}

template <class Block, int bits> Matmul matmul() {
  return {encode<Block, STRIDE<bits, Block::PER_LANE>, SPAN<bits, Block::PER_LANE>>,
          [](const Encoded& x, const Weight& w, int64_t first, int count, float (*out)[CHUNK]) {
            for_each_panel(Product<Block, bits>::run, Block::size, bits, x, w, first, count, out[0]);
          }};
}

template <int bits> Matmul matmul(Type activations, int group_size) {
  if (activations == Type::f32) return matmul<FloatBlock<32>, bits>();
  if constexpr (bits <= BYTE_PRODUCT_BITS)
    if (activations == Type::bf16) return group_size == 32 ? matmul<ByteBlock<32>, bits>() : matmul<ByteBlock<64>, bits>();
  return group_size == 32 ? matmul<ShortBlock<32>, bits>() : matmul<ShortBlock<64>, bits>();
}

}  // namespace

Matmul quantised_matmul(Type activations, int bits, int group_size) {
  switch (bits) {
    case 3: return matmul<3>(activations, group_size);
    case 4: return matmul<4>(activations, group_size);
    case 5: return matmul<5>(activations, group_size);
    case 6: return matmul<6>(activations, group_size);
    default: return matmul<8>(activations, group_size);
  }
}
