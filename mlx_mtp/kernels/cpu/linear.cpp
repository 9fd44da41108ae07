// RMS norm, linear and SwiGLU. x is (rows, inputs), with inputs a multiple of 32.
//
// The rows are normed and widened once. A task is then a chunk of one matrix's outputs for all rows,
// which stays in the first-level cache while the rows pass over it.
#include "pool.h"
#include "rounded.h"

namespace {

constexpr int CHUNK = 32;       // outputs per task
constexpr int BATCH_ROWS = 64;  // rows per job in a prefill, so that they stay in cache

// The four input slots of a weight.
struct Weight { Tensor matrix, bias, scales, biases; };

void read_normed(const Tensor& x, int64_t row, const Tensor& gain, float eps, float* to) {
  read(x, row, 0, x.cols, to);
  if (!gain) return;
  thread_local Scratch scratch;
  float* gains = scratch.take(x.cols);
  read(gain, 0, 0, x.cols, gains);
  Floats squares = {};
  for (int64_t i = 0; i < x.cols; i += LANES) squares += load(to + i) * load(to + i);
  float factor = 1 / std::sqrt(sum(squares) / x.cols + eps);
  for (int64_t i = 0; i < x.cols; i += LANES) store(to + i, load(to + i) * factor * load(gains + i));
}

void add(const Tensor& t, int64_t row, int64_t col, int count, float* to) {
  float addend[CHUNK];
  read(t, row, col, count, addend);
  for (int i = 0; i < count; i++) to[i] += addend[i];
}

// Some consecutive rows of x, and the function that multiplies them by a matrix.
template <class Times> struct Batch {
  int64_t first, rows, width;
  Times times;

  // Computes one chunk of outputs, and returns how many it holds.
  int project(const Weight& w, int64_t start, float (*out)[CHUNK]) const {
    int count = std::min<int64_t>(CHUNK, w.matrix.rows - start);
    Matrix matrix = {w.matrix.at(start), width};
    if (w.scales) {
      thread_local Scratch scratch;
      int64_t groups = count * w.scales.cols;
      float* both = scratch.take(2 * groups + LANES);
      store(both + 2 * groups, Floats{});
      read(w.scales, start, 0, groups, both);
      read(w.biases, start, 0, groups, both + groups);
      for (int64_t g = groups; g < 2 * groups; g += 32)  // the next chunk's
        __builtin_prefetch(w.scales.at(start, g)), __builtin_prefetch(w.biases.at(start, g));
      matrix = {matrix.weights, width, width / w.scales.cols, both, both + groups};
    }
    times(matrix, count, out[0]);
    if (w.bias) for (int m = 0; m < rows; m++) add(w.bias, 0, start, count, out[m]);
    return count;
  }
};

// Calls `run` with each batch of rows. The first two inputs are x and the norm's gain.
template <class Function> void for_each_batch(const Call& call, const Weight& like, Function run) {
  const Tensor& x = call.in[0];
  const int64_t width = x.cols;
  auto in_format = [&]<class Format>(Format) {
    thread_local Scratch scratch;
    for (int64_t first = 0; first < x.rows; first += BATCH_ROWS) {
      int64_t rows = std::min<int64_t>(BATCH_ROWS, x.rows - first);
      float* wide = scratch.take(rows * width);
      for (int64_t m = 0; m < rows; m++) read_normed(x, first + m, call.in[1], call.args[0], wide + m * width);
      auto run_with = [&](auto times) { run(Batch<decltype(times)>{first, rows, width, times}); };
      if constexpr (Format::bits < 16)
        if (int64_t group = width / like.scales.cols; x.type != Type::f32 && group % RUN == 0) {
          const RoundedRows<Format::bits> rounded(wide, rows, width, group);
          run_with([&](const Matrix& w, int count, float* out) { rounded.times(w, count, out, CHUNK); });
          continue;
        }
      arrange<Format>(wide, rows * width);
      run_with([&](const Matrix& w, int count, float* out) { dots<Format>(wide, rows, w, count, out, CHUNK); });
    }
  };
  if (!like.scales) with_float_format(like.matrix.type, in_format);
  else if (like.matrix.cols * 8 == width) in_format(Affine4{});
  else in_format(Affine8{});
}

int64_t chunks(const Weight& w) { return (w.matrix.rows + CHUNK - 1) / CHUNK; }

}  // namespace

// In: x, gain. Arguments: eps.
KERNEL rms_norm(const Call& call) {
  const Tensor& x = call.in[0];
  thread_local Scratch scratch;
  float* row = scratch.take(x.cols);
  for (int64_t m = 0; m < x.rows; m++) {
    read_normed(x, m, call.in[1], call.args[0], row);
    write(call.out[0], m, 0, x.cols, row);
  }
}

// In: x, gain?, residual?, then a weight per output, all in one format. Arguments: eps.
KERNEL linear(const Call& call) {
  const Tensor& residual = call.in[2];
  auto* weights = reinterpret_cast<const Weight*>(call.in + 3);
  int64_t tasks = 0;
  for (int i = 0; i < call.outputs; i++) tasks += chunks(weights[i]);
  for_each_batch(call, weights[0], [&](const auto& batch) {
    pool().run(call.threads, tasks, [&](int64_t task) {
      int which = 0;
      while (task >= chunks(weights[which])) task -= chunks(weights[which++]);
      float out[BATCH_ROWS][CHUNK];
      int count = batch.project(weights[which], task * CHUNK, out);
      for (int m = 0; m < batch.rows; m++) {
        if (residual) add(residual, batch.first + m, task * CHUNK, count, out[m]);
        write(call.out[which], batch.first + m, task * CHUNK, count, out[m]);
      }
    });
  });
}

// In: x, gain?, then the gate and up weights, in one format. Arguments: eps.
KERNEL swiglu(const Call& call) {
  auto* weights = reinterpret_cast<const Weight*>(call.in + 2);
  for_each_batch(call, weights[0], [&](const auto& batch) {
    pool().run(call.threads, chunks(weights[0]), [&](int64_t task) {
      float gate[BATCH_ROWS][CHUNK], up[BATCH_ROWS][CHUNK];
      int count = batch.project(weights[0], task * CHUNK, gate);
      batch.project(weights[1], task * CHUNK, up);
      for (int m = 0; m < batch.rows; m++) {
        for (int i = 0; i < count; i += LANES) {
          Floats g = load(gate[m] + i);
          store(up[m] + i, g / (1 + exp(-g)) * load(up[m] + i));
        }
        write(call.out[0], batch.first + m, task * CHUNK, count, up[m]);
      }
    });
  });
}
