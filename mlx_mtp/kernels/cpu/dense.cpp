// The float32 operations that take most of a training step: a matrix product, softmax and sigmoid.
//
// A product's task is a strip of WIDE columns of the result. That strip of b is copied once, and
// each TALL rows of a pass over it with their sums in registers.
#include "pool.h"
#include "simd.h"
#include "tensor.h"

namespace {

constexpr int TALL = 6 * ROOM, WIDE = 2 * LANES;
constexpr int64_t DEPTH = 384;  // terms summed at a time, so that a strip stays in cache
constexpr int64_t BAND = 32 * TALL;  // rows of a at a time, likewise

// Stores four numbers from each of four lines as four rows.
INLINE void transpose(const float* const* lines, int64_t at, float* to, int stride) {
  auto low = [](Quad x, Quad y) { return Quad{x[0], y[0], x[1], y[1]}; };
  auto high = [](Quad x, Quad y) { return Quad{x[2], y[2], x[3], y[3]}; };
  auto line = [&](int i) { return load<Quad>(lines[i] + at); };
  const Quad a = low(line(0), line(2)), b = low(line(1), line(3)), c = high(line(0), line(2)), d = high(line(1), line(3));
  store(to, low(a, b)), store(to + stride, high(a, b));
  store(to + 2 * stride, low(c, d)), store(to + 3 * stride, high(c, d));
}

// A matrix as lines to multiply (a's rows, b's columns) by terms to sum, whichever way it is stored.
struct Lines {
  const float* data;
  int64_t count, line_stride, term_stride;

  // Copies WIDTH lines, term by term. Those past the end repeat the last.
  template <int WIDTH> void pack(int64_t line, int64_t term, int64_t terms, float* __restrict to) const {
    const float* from[WIDTH];
    for (int i = 0; i < WIDTH; i++) from[i] = data + std::min(line + i, count - 1) * line_stride + term * term_stride;
    int64_t t = 0;
    if (line_stride == 1 && line + WIDTH <= count) {
      for (; t < terms; t++) std::memcpy(to + t * WIDTH, from[0] + t * term_stride, 4 * WIDTH);
    } else if (WIDTH % 4 == 0 && term_stride == 1) {
      for (int i = 0; i < WIDTH; i += 4)
        for (t = 0; t + 4 <= terms; t += 4) transpose(from + i, t, to + t * WIDTH + i, WIDTH);
    }
    for (; t < terms; t++) UNROLL for (int i = 0; i < WIDTH; i++) to[t * WIDTH + i] = from[i][t * term_stride];
  }
};

void block(const float* a, const float* b, int64_t terms, bool add, float* out, int64_t stride, int rows, int cols) {
  Floats sums[TALL][2] = {};
  for (int m = 0; m < rows; m++) __builtin_prefetch(out + m * stride, 1), __builtin_prefetch(out + m * stride + LANES, 1);
  for (const float* end = b + terms * WIDE; b < end; a += TALL, b += WIDE)
    UNROLL for (int m = 0; m < TALL; m++) sums[m][0] += a[m] * load(b), sums[m][1] += a[m] * load(b + LANES);
  UNROLL for (int m = 0; m < TALL; m++) {
    if (m >= rows) break;
    float* to = out + m * stride;
    if (cols == WIDE) {
      UNROLL for (int i = 0; i < 2; i++) store(to + i * LANES, add ? sums[m][i] + load(to + i * LANES) : sums[m][i]);
    } else {
      const Floats edge[2] = {sums[m][0], sums[m][1]};
      for (int n = 0; n < cols; n++) to[n] = edge[n / LANES][n % LANES] + (add ? to[n] : 0);
    }
  }
}

void multiply(const Lines& a, const Lines& b, int64_t depth, float* out, int threads) {
  thread_local Scratch band_memory;
  float* band = band_memory.take(BAND * DEPTH);
  for (int64_t term = 0; term < depth; term += DEPTH)
    for (int64_t first = 0; first < a.count; first += BAND) {
      const int64_t terms = std::min(DEPTH, depth - term), rows = std::min(BAND, a.count - first);
      pool().run(threads, (rows + TALL - 1) / TALL,
                 [&](int64_t task) { a.pack<TALL>(first + task * TALL, term, terms, band + task * TALL * terms); });
      pool().run(threads, (b.count + WIDE - 1) / WIDE, [&](int64_t task) {
        alignas(64) float strip[DEPTH * WIDE];
        const int64_t col = task * WIDE;
        b.pack<WIDE>(col, term, terms, strip);
        for (int64_t m = 0; m < rows; m += TALL)
          block(band + m * terms, strip, terms, term > 0, out + (first + m) * b.count + col, b.count,
                std::min<int64_t>(TALL, rows - m), std::min<int64_t>(WIDE, b.count - col));
      });
    }
}

// Gives `change` a copy of each row, padded to whole vectors with -inf, and stores what it leaves.
template <class Change> void change_rows(const Call& call, Change change) {
  const Tensor& x = call.in[0];
  const int64_t padded = whole_vectors(x.cols);
  pool().run(call.threads, x.rows, [&](int64_t m) {
    thread_local Scratch scratch;
    float* row = scratch.take(padded);
    std::memcpy(row, x.at(m), 4 * x.cols);
    std::fill(row + x.cols, row + padded, -INFINITY);
    change(row, padded);
    std::memcpy(call.out[0].at(m), row, 4 * x.cols);
  });
}

}  // namespace

// In: equally long stacks of matrices a and b. Arguments: that length, then whether to transpose a, and b.
KERNEL product(const Call& call) {
  const Tensor &a = call.in[0], &b = call.in[1], &out = call.out[0];
  const int64_t stack = call.args[0], rows = out.rows / stack, depth = a.rows * a.cols / out.rows;
  auto lines = [&](const Tensor& t, int64_t index, int64_t count, bool are_rows) {
    auto* data = reinterpret_cast<const float*>(t.at(index * t.rows / stack));
    return are_rows ? Lines{data, count, t.cols, 1} : Lines{data, count, 1, t.cols};
  };
  for (int64_t i = 0; i < stack; i++)
    multiply(lines(a, i, rows, !call.args[1]), lines(b, i, out.cols, call.args[2]), depth,
             reinterpret_cast<float*>(out.at(i * rows)), call.threads);
}

KERNEL softmax(const Call& call) {
  change_rows(call, [](float* row, int64_t size) {
    const float factor = 1 / exponentiate(row, size).second;
    // Shares too small to matter become 0, since products with denormal numbers are slow.
    for (int64_t i = 0; i < size; i++) row[i] = row[i] < 1e-12f ? 0 : row[i] * factor;
  });
}

KERNEL sigmoid(const Call& call) {
  change_rows(call, [](float* row, int64_t size) {
    for (int64_t i = 0; i < size; i += LANES) store(row + i, 1 / (1 + exp(-load(row + i))));
  });
}
