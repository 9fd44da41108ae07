// The gated delta rule with a deferred commit: applies the first `accepted` tokens of the past pass
// to the state, then runs this pass's tokens. The state saved is the one before those, unless
// `commit`.
//   state, saved    (1, heads, size, KEY_SIZE), float32
//   queries, keys   (1, tokens, key heads, KEY_SIZE)
//   values, out     (1, tokens, heads, size), read by their strides
//   decay, beta     (1, tokens, heads), likewise
//   paths           with TREE, for each token a bit for each one on its path
//
// The state stays in registers for any number of tokens, so it is read once and written once.
// Where a tree branches, it goes back to the state before the pass, and runs the ancestors again.
#include "delta.cuh"

const int tokens = values_shape[1], heads = values_shape[2], size = values_shape[3];
const int head = blockIdx.y, wanted = (blockIdx.x * blockDim.x + threadIdx.x) / LANES;

// The grid is whole blocks. Spare lanes repeat the last row of the state, and store nothing.
const bool stores = wanted < size;
const int column = min(wanted, size - 1), state_at = (head * size + column) * KEY_SIZE;
const long long key_at = head / (heads / keys_shape[2]) * KEY_SIZE;
const long long key_pitch = keys_shape[2] * KEY_SIZE;
const int replayed = *accepted;
const bool commits = *commit;

Part<float, KEY_SIZE, LANES> held;
held.load(state + state_at);

for (int token = 0; token < replayed; token++) {
  delta_step(
      held, past_keys + token * key_pitch + key_at,
      strided_at(past_values + column * past_values_strides[3], past_values_strides, token, head),
      strided_at(past_decay, past_decay_strides, token, head),
      strided_at(past_beta, past_beta_strides, token, head));
}
if (stores && !commits) held.store(saved + state_at);

const Part<float, KEY_SIZE, LANES> before = held;
unsigned applied = 0;
for (int token = 0; token < tokens; token++) {
  Part<T, KEY_SIZE, LANES> query;  // asked for first, to arrive with the key
  query.load(queries + token * key_pitch + key_at);
  const unsigned path = TREE ? paths[token] : 0;
  if (applied & ~path) held = before, applied = 0;
  for (int step = TREE ? 0 : token; step <= token; step++) {
    if (TREE && !((path & ~applied) >> step & 1)) continue;
    delta_step(
        held, keys + step * key_pitch + key_at,
        strided_at(values + column * values_strides[3], values_strides, step, head),
        strided_at(decay, decay_strides, step, head), strided_at(beta, beta_strides, step, head));
  }
  applied = path;
  const float sum = dot(held, query);
  if (stores && threadIdx.x % LANES == 0) {
    out[(1ll * token * heads + head) * size + column] = T(sum);
  }
}
if (stores && commits) held.store(saved + state_at);
