// All of a gated-delta layer between its projections, with deferred commit. The state is
// (value heads, value size, key size) in float32, key size a multiple of 32.
//
// A task is one value head, whose state stays in cache through the accepted tokens and the new ones.
// The heads that share a key each compute it, which is little beside a step of the state.
#include <algorithm>
#include <cmath>

#include "pool.h"
#include "rows.h"

namespace {

// A pass's projections. Each has a row for a token.
struct Inputs { Tensor qkv, z, b, a; };

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
float softplus(float x) { return std::max(x, 0.0f) + std::log1p(std::exp(-std::abs(x))); }
Floats silu(Floats x) { return x / (1 + exp(-x)); }

float element(const Tensor& t, int64_t row, int64_t col) {
  float value;
  read(t, row, col, 1, &value);
  return value;
}

// Divides by the root of `weight * sum of squares + eps`. Up to a whole vector, the rest must be 0.
void normalise(float* x, int count, float weight, float eps) {
  Floats squares = {};
  for (int i = 0; i < count; i += LANES) squares += load(x + i) * load(x + i);
  const float factor = 1 / std::sqrt(weight * sum(squares) + eps);
  for (int i = 0; i < count; i += LANES) store(x + i, load(x + i) * factor);
}

// The causal convolution of one head's channels: its query, its key and its value, end to end.
class Convolution {
 public:
  // `weights` is (channels, taps, 1).
  Convolution(const Tensor& weights, const Tensor& window, int head, int heads, int key_size, int value_size)
      : taps(window.rows + 1), width(2 * key_size + whole_vectors(value_size)) {
    const int key_heads = (window.cols - heads * value_size) / (2 * key_size), group = heads / key_heads;
    spans[0] = {head / group * key_size, 0, key_size, head % group == 0};
    spans[1] = {(key_heads + head / group) * key_size, key_size, key_size, head % group == 0};
    spans[2] = {2 * key_heads * key_size + head * value_size, 2 * key_size, value_size, true};
    thread_local Scratch scratch;
    factors = scratch.take(2 * taps * width), recent = factors + taps * width;
    std::fill_n(factors, 2 * taps * width, 0.0f);
    for (const Span& span : spans)
      for (int i = 0; i < span.count; i++)
        for (int tap = 0; tap < taps; tap++)
          factors[tap * width + span.at + i] = element(weights, (span.channel + i) * taps + tap, 0);
    for (int row = 0; row < window.rows; row++) push(window, row);
  }

  // Takes in a token, and gives the SiLU of its convolution.
  void advance(const Tensor& qkv, int64_t row, float* out) {
    push(qkv, row);
    for (int i = 0; i < width; i += LANES) {
      Floats total = {};
      for (int tap = 0; tap < taps; tap++) total += load(recent + tap * width + i) * load(factors + tap * width + i);
      store(out + i, silu(total));
    }
  }

  void save(const Tensor& window) const {
    for (int row = 0; row < window.rows; row++)
      for (const Span& span : spans)
        if (span.saved_here) write(window, row, span.channel, span.count, recent + (row + 1) * width + span.at);
  }

  const int taps, width;
  float *factors, *recent;  // (taps, width)

 private:
  struct Span { int channel, at, count; bool saved_here; } spans[3];

  void push(const Tensor& from, int64_t row) {
    float* last = std::copy(recent + width, recent + taps * width, recent);
    for (const Span& span : spans) read(from, row, span.channel, span.count, last + span.at);
  }
};

// Applies one token to COUNT rows of a head's state, and leaves their outputs in `value`. Each sum
// is a chain of dependent additions, so several rows at once keep the processor busy.
template <int COUNT>
void step(float* state, const float* query, const float* key, float* value, int key_size, float decay, float beta) {
  Floats recalled[COUNT] = {}, output[COUNT] = {};
  float correction[COUNT];
  for (int k = 0; k < key_size; k += LANES)
    for (int v = 0; v < COUNT; v++) recalled[v] += load(state + v * key_size + k) * load(key + k);
  for (int v = 0; v < COUNT; v++) correction[v] = (value[v] - decay * sum(recalled[v])) * beta;
  for (int k = 0; k < key_size; k += LANES) {
    const Floats keys = load(key + k), queries = load(query + k);
    for (int v = 0; v < COUNT; v++) {
      const Floats updated = load(state + v * key_size + k) * decay + keys * correction[v];
      store(state + v * key_size + k, updated);
      output[v] += updated * queries;
    }
  }
  for (int v = 0; v < COUNT; v++) value[v] = sum(output[v]);
}

}  // namespace

// In: state, window, the new inputs, the past inputs?, the convolution's weights, A_log, dt_bias, gain.
// Out: outputs, state, window. Arguments: accepted, commit, eps, the tree.
KERNEL gated_delta_layer(const Call& call) {
  auto* inputs = reinterpret_cast<const Inputs*>(call.in + 2);
  const Inputs &fresh = inputs[0], &past = inputs[1];
  const Tensor &a_log = call.in[11], &dt_bias = call.in[12], &gain = call.in[13];
  const int heads = fresh.b.cols, key_size = call.in[0].cols, value_size = gain.cols, size = value_size * key_size;
  const int64_t accepted = call.args[0], total = accepted + fresh.b.rows, saved_at = call.args[1] ? total : accepted;

  // A row that does not follow its parent goes back to a copy of the parent's state. `copies` has the
  // place of each row's copy, after that of the state above the tree, or -1 where none is needed.
  const Tree tree = {call.args + 3};
  int copies[1 + Tree::MAX_ROWS], count = 0;
  std::fill_n(copies, 1 + tree.rows(), -1);
  for (int row = 0; row < tree.rows(); row++)
    if (int& place = copies[1 + tree.parent(row)]; tree.parent(row) != row - 1 && place < 0) place = count++;

  pool().run(call.threads, heads, [&](int64_t head) {
    Convolution convolution(call.in[10], call.in[1], head, heads, key_size, value_size);
    const int padded = whole_vectors(value_size);
    thread_local Scratch scratch, copied;
    const int recent = convolution.taps * convolution.width;
    float* const kept = copied.take(count * (size + recent));
    float *state = scratch.take(size + convolution.width + 2 * padded), *query = state + size, *key = query + key_size;
    float *value = key + key_size, *gains = value + padded, *gate = gains + padded;
    std::fill_n(gains, 2 * padded, 0.0f);
    read(gain, 0, 0, value_size, gains);
    read(call.in[0], head * value_size, 0, size, state);
    const float rate = std::exp(element(a_log, 0, head)), bias = element(dt_bias, 0, head);

    for (int64_t token = 0;; token++) {
      if (token == saved_at) write(call.out[1], head * value_size, 0, size, state), convolution.save(call.out[2]);
      if (token == total) break;
      const Inputs& from = token < accepted ? past : fresh;
      const int64_t row = token < accepted ? token : token - accepted;
      if (tree.rows() && token >= accepted) {
        if (float* copy = kept + copies[row] * (size + recent); copies[row] >= 0)
          std::copy_n(convolution.recent, recent, std::copy_n(state, size, copy));
        if (float* copy = kept + copies[1 + tree.parent(row)] * (size + recent); tree.parent(row) != row - 1)
          std::copy_n(copy, size, state), std::copy_n(copy + size, recent, convolution.recent);
      }
      convolution.advance(from.qkv, row, query);
      // Keys get unit length. So do queries, which then take the scale of the read-out.
      normalise(query, key_size, key_size, 1e-6f * key_size);
      normalise(key, key_size, 1, 1e-6f);
      const float decay = std::exp(-rate * softplus(element(from.a, row, head) + bias));
      const float beta = sigmoid(element(from.b, row, head));
      int v = 0;
      for (; v + 4 <= value_size; v += 4) step<4>(state + v * key_size, query, key, value + v, key_size, decay, beta);
      for (; v < value_size; v++) step<1>(state + v * key_size, query, key, value + v, key_size, decay, beta);
      if (token < accepted) continue;

      normalise(value, value_size, 1.0f / value_size, call.args[2]);
      read(fresh.z, row, head * value_size, value_size, gate);
      for (int i = 0; i < padded; i += LANES) store(gate + i, load(value + i) * load(gains + i) * silu(load(gate + i)));
      write(call.out[0], row, head * value_size, value_size, gate);
    }
  });
}
