// RMS norm, linear and SwiGLU. x is (tokens, inputs), with inputs a multiple of 32.
//
// The tokens are normed and encoded once. A task is then a chunk of one matrix's outputs for all
// tokens, so the weights are read from memory once.
#include "dots.h"
#include "matmul.h"
#include "pool.h"

namespace {

constexpr int BATCH_TOKENS = 64;  // per job in a prefill, so that they stay in cache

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

template <class Format> Matmul float_matmul() {
  typedef typename Format::Number Number;
  return {[](const float* values, int64_t token, const Encoded& x) {
            const Tensor to = {x.data, x.tokens, x.width, sizeof(Number) == 4 ? Type::f32 : Type::bf16};
            write(to, token, 0, x.width, values);
            if constexpr (sizeof(Number) == 4) arrange<Format>(reinterpret_cast<float*>(to.at(token)), x.width);
          },
          [](const Encoded& x, const Weight& w, int64_t first, int count, float (*out)[CHUNK]) {
            dots<Format>(static_cast<Number*>(x.data), x.tokens, {w.matrix.at(first), x.width}, count, out[0], CHUNK);
          }};
}

Matmul matmul_for(const Tensor& x, const Weight& w) {
  if (w.scales) return quantised_matmul(x.type, w.matrix.cols * 32 / x.cols, x.cols / w.scales.cols);
#if defined(HAS_BFLOAT16_PRODUCTS)
  if (x.type == Type::bf16) return float_matmul<BothBFloat16>();
#endif
  Matmul found;
  with_float_format(w.matrix.type, [&]<class Format>(Format) { found = float_matmul<Format>(); });
  return found;
}

// Some consecutive tokens of x, ready to be multiplied.
struct Batch {
  Matmul matmul;
  Encoded x;
  int64_t first;

  // Computes one chunk of outputs, and returns how many it holds.
  int project(const Weight& w, int64_t start, float (*out)[CHUNK]) const {
    const int count = std::min<int64_t>(CHUNK, w.matrix.rows - start);
    matmul.multiply(x, w, start, count, out);
    if (w.bias) for (int m = 0; m < x.tokens; m++) add(w.bias, 0, start, count, out[m]);
    return count;
  }
};

// Calls `run` with each batch of tokens. The first two inputs are x and the norm's gain.
template <class Function> void for_each_batch(const Call& call, Matmul matmul, Function run) {
  const Tensor& x = call.in[0];
  thread_local Scratch encoded;
  for (int64_t first = 0, left = (x.rows + BATCH_TOKENS - 1) / BATCH_TOKENS; left; left--) {
    const int64_t tokens = (x.rows - first) / left;  // even shares, since each reads all the weights
    const Batch batch = {matmul, {encoded.take(tokens * x.cols * ENCODED_BYTES / 4), tokens, x.cols}, first};
    pool().run(tokens < 4 ? 1 : call.threads, tokens, [&](int64_t m) {
      thread_local Scratch scratch;
      float* values = scratch.take(x.cols);
      read_normed(x, first + m, call.in[1], call.args[0], values);
      batch.matmul.encode(values, m, batch.x);
    });
    run(batch);
    first += tokens;
  }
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

// In: x, gain?, residual?, then a weight per output. Arguments: eps.
KERNEL linear(const Call& call) {
  const Tensor& residual = call.in[2];
  auto* weights = reinterpret_cast<const Weight*>(call.in + 3);
  // Neighbours in one format share an encoding of x. Mixed conversions have several formats.
  for (int first = 0, end = 0; first < call.outputs; first = end) {
    const Matmul matmul = matmul_for(call.in[0], weights[first]);
    int64_t tasks = 0;
    while (end < call.outputs && matmul_for(call.in[0], weights[end]) == matmul) tasks += chunks(weights[end++]);
    for_each_batch(call, matmul, [&](const Batch& batch) {
      pool().run(call.threads, tasks, [&](int64_t task) {
        int which = first;
        while (task >= chunks(weights[which])) task -= chunks(weights[which++]);
        alignas(64) float out[BATCH_TOKENS][CHUNK];
        int count = batch.project(weights[which], task * CHUNK, out);
        for (int m = 0; m < batch.x.tokens; m++) {
          if (residual) add(residual, batch.first + m, task * CHUNK, count, out[m]);
          write(call.out[which], batch.first + m, task * CHUNK, count, out[m]);
        }
      });
    });
  }
}

// In: x, gain?, then the gate and up weights, in one format. Arguments: eps.
KERNEL swiglu(const Call& call) {
  auto* weights = reinterpret_cast<const Weight*>(call.in + 2);
  for_each_batch(call, matmul_for(call.in[0], weights[0]), [&](const Batch& batch) {
    pool().run(call.threads, chunks(weights[0]), [&](int64_t task) {
      alignas(64) float gate[BATCH_TOKENS][CHUNK], up[BATCH_TOKENS][CHUNK];
      int count = batch.project(weights[0], task * CHUNK, gate);
      batch.project(weights[1], task * CHUNK, up);
      for (int m = 0; m < batch.x.tokens; m++) {
        for (int i = 0; i < count; i += LANES) {
          Floats g = load(gate[m] + i);
          store(up[m] + i, g / (1 + exp(-g)) * load(up[m] + i));
        }
        write(call.out[0], batch.first + m, task * CHUNK, count, up[m]);
      }
    });
  });
}
