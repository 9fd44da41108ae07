// The gated delta rule with deferred commit. The state is (value heads, value size, key size) in
// float32, key size a multiple of 32.
//
// A task is one value head, whose state stays in cache through the kept rows and the new ones.
#include "pool.h"
#include "rows.h"

namespace {

// Keys and values are (rows * heads, size); decay and beta are (rows, value heads).
struct DeltaRows { Tensor keys, values, decay, beta; };

// Applies one row to a head's state. With `queries`, also writes the row's output.
void step(float* state, const DeltaRows& rows, int64_t row, int head, const Tensor& queries, const Tensor& out) {
  const int key_size = rows.keys.cols, value_size = rows.values.cols, heads = rows.decay.cols;
  const int key_heads = rows.keys.rows / rows.decay.rows;
  const int64_t key_row = row * key_heads + head / (heads / key_heads);
  thread_local Scratch scratch;
  float *key = scratch.take(2 * key_size + value_size), *query = key + key_size, *value = query + key_size;
  float decay, beta;
  read(rows.keys, key_row, 0, key_size, key);
  read(queries ? queries : rows.keys, key_row, 0, key_size, query);
  read(rows.values, row * heads + head, 0, value_size, value);
  read(rows.decay, row, head, 1, &decay);
  read(rows.beta, row, head, 1, &beta);

  for (int v = 0; v < value_size; v++, state += key_size) {
    Floats recalled = {}, output = {};
    for (int k = 0; k < key_size; k += LANES) recalled += load(state + k) * load(key + k);
    float correction = (value[v] - decay * sum(recalled)) * beta;
    for (int k = 0; k < key_size; k += LANES) {
      Floats updated = load(state + k) * decay + load(key + k) * correction;
      store(state + k, updated);
      output += updated * load(query + k);
    }
    value[v] = sum(output);
  }
  if (queries) write(out, row * heads + head, 0, value_size, value);
}

}  // namespace

// In: state, queries, the new rows, the past rows?. Out: outputs, state. Arguments: kept, commit.
KERNEL gated_delta(const Call& call) {
  auto* rows = reinterpret_cast<const DeltaRows*>(call.in + 2);
  const DeltaRows &fresh = rows[0], &past = rows[1];
  const int64_t value_size = fresh.values.cols, size = value_size * fresh.keys.cols;
  pool().run(call.threads, fresh.decay.cols, [&](int64_t head) {
    thread_local Scratch scratch;
    float* state = scratch.take(size);
    read(call.in[0], head * value_size, 0, size, state);
    for (int row = 0; row < call.args[0]; row++) step(state, past, row, head, {}, {});
    if (!call.args[1]) write(call.out[1], head * value_size, 0, size, state);
    for (int row = 0; row < fresh.decay.rows; row++) step(state, fresh, row, head, call.in[1], call.out[0]);
    if (call.args[1]) write(call.out[1], head * value_size, 0, size, state);
  });
}
