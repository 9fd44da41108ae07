// Rows of x times a quantised matrix, in integers, which takes half the operations of `dots`.
//
// Each group of x is rounded to 16-bit multiples of its own step. That is finer than 16-bit floats
// hold the result, so only those take this path. The matrix is read a row at a time, in memory
// order, and decoded once for up to RUN_ROWS rows of x. A row gets the same bits among any others.
#pragma once

#include <array>
#include <utility>

#include "dots.h"

// A run is decoded at a time, in four slices, and must lie within a group. The usual group is 64
// weights, so a 512-bit vector holds two slices.
constexpr int SLICE = std::min(2 * LANES, 16), RUN = 4 * SLICE, VECTOR_SLICES = 2 * LANES / SLICE;
constexpr int RUN_ROWS = 4;

template <int bits> class RoundedRows {
 public:
  RoundedRows(const float* x, int64_t rows, int64_t width, int64_t group)
      : rows_(rows), width_(width), groups_(width / group), padded_(whole_vectors(groups_)),
        shift_(std::countr_zero(uint64_t(group / RUN))) {
    thread_local Scratch scratch;
    steps_ = scratch.take((rows + RUN_ROWS) * (2 * padded_ + width / 2));
    totals_ = steps_ + rows * padded_;
    x_ = reinterpret_cast<int16_t*>(std::fill_n(steps_, 2 * rows * padded_, 0.f));
    for (int64_t m = 0; m < rows; m++)
      for (int64_t g = 0; g < groups_; g++) {
        int16_t* to = x_ + (m / RUN_ROWS * width + g * group) * RUN_ROWS + m % RUN_ROWS * RUN;
        round(x + m * width + g * group, group, to, m * padded_ + g);
      }
  }

  // out[m][n] = x[m] . w[n]. A vector's worth of finite numbers must follow the scales and biases.
  void times(const Matrix& w, int64_t count, float* out, int64_t out_stride) const {
    constexpr auto by_rows = []<int... M>(std::integer_sequence<int, M...>) {
      return std::array{&RoundedRows::tile<M + 1>...};
    }(std::make_integer_sequence<int, RUN_ROWS>());
    for (int64_t m = 0; m < rows_; m += RUN_ROWS)
      (this->*by_rows[std::min<int64_t>(RUN_ROWS, rows_ - m) - 1])(m, w, count, out + m * out_stride, out_stride);
  }

 private:
  static constexpr int PACKED = 16 / bits;  // weights in 16 bits

  // The packed weights of a vector's slices. A second slice has the same words, one weight on.
  static INLINE Shorts slices(const char* from) {
#if defined(__AVX512F__)
    const __m512i shifts = _mm512_maskz_set1_epi32(0xff00, bits);  // what crosses 16 bits is masked off
    return Shorts(Words(_mm512_broadcast_i64x4(load<__m256i>(from))) >> Words(shifts));
#else
    return load<Shorts>(from);
#endif
  }

  // A run's numbers go in the order in which it is decoded, and the same run of the tile's other
  // rows follows, so that one pointer serves them all.
  void round(const float* x, int64_t count, int16_t* __restrict to, int64_t index) {
    Words tops = {};  // magnitudes order as their bits do, with NaN on top so that it spreads
    for (int64_t i = 0; i < count; i += LANES) tops = larger(tops, load<Words>(x + i) & 0x7fffffff);
    uint32_t top = std::bit_cast<uint32_t>(1e-30f);
    UNROLL for (int lane = 0; lane < LANES; lane++) top = std::max(top, tops[lane]);
    const float step = std::bit_cast<float>(top) / 32767, per_step = 1 / step;
    int total = 0;
    for (const float* end = x + count; x < end; x += RUN, to += RUN_ROWS * RUN)
      for (int i = 0; i < SLICE; i++)
        UNROLL for (int k = 0; k < 4; k++) {
          // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
          float scaled = x[(k / PACKED * SLICE + i) * PACKED + k % PACKED] * per_step;
          int16_t whole = std::bit_cast<uint32_t>(scaled + 12582912.f);
          total += to[k * SLICE + i] = whole;
        }
    steps_[index] = step, totals_[index] = total * step;
  }

  template <int M> void tile(int64_t first, const Matrix& w, int64_t count, float* out, int64_t out_stride) const {
    const int64_t width = width_, groups = groups_, padded = padded_, shift = shift_;
    const float *steps = steps_ + first * padded, *totals = totals_ + first * padded;
    thread_local Scratch scratch;
    float* factors = scratch.take(M * padded);
    const char* run = w.weights;
    for (int64_t n = 0; n < count; n++) {
      Floats sums[M] = {};
      for (int64_t g = 0; g < padded; g += LANES) {
        const Floats scales = load(w.scales + n * groups + g), biases = load(w.biases + n * groups + g);
        UNROLL for (int m = 0; m < M; m++) {
          store(factors + g * M + m * LANES, scales * load(steps + m * padded + g));
          sums[m] += biases * load(totals + m * padded + g);
        }
      }
      const int16_t* x = x_ + first * width;
      for (int64_t r = 0; r < width / RUN; r++, x += RUN_ROWS * RUN, run += RUN * bits / 8) {
        __builtin_prefetch(run + 2048);
        const uint64_t g = r >> shift;
        const float* factor = factors + g / LANES * M * LANES + g % LANES;
        Shorts weights[4];
        UNROLL for (int k = 0; k < 4; k += VECTOR_SLICES)
          weights[k] = slices(run + k / PACKED * SLICE * 2) >> (k % PACKED * bits) & uint16_t((1 << bits) - 1);
        UNROLL for (int m = 0; m < M; m++) {
          Ints dot = {};
          UNROLL for (int k = 0; k < 4; k += VECTOR_SLICES)
            dot += pair_products(weights[k], load<Shorts>(x + m * RUN + k * SLICE));
          sums[m] += to_floats(dot) * factor[m * LANES];
        }
      }
      UNROLL for (int m = 0; m < M; m++) out[m * out_stride + n] = sum(sums[m]);
    }
  }

  int64_t rows_, width_, groups_, padded_, shift_;
  int16_t* x_;
  float *steps_, *totals_;  // of each row's groups, padded with zeros to whole vectors
};
