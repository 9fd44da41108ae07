// The gated delta rule with a deferred commit: applies the first `accepted` tokens of the past pass
// to the state, then runs this pass's tokens. The state saved is the one before those, unless
// `commit`.
//   state, saved    (1, heads, size, KEY_SIZE), float32
//   queries, keys   (1, tokens, key heads, KEY_SIZE)
//   values, out     (1, tokens, heads, size)
//   decay, beta     (1, tokens, heads)
// Values, decay and beta are read by their strides: they are slices of wider projections.
//
// The rows of the state are independent. LANES neighbouring lanes hold one in registers throughout,
// so the state is read once and written once, and a dot product costs log2(LANES) shuffles.
#include "delta.h"

constexpr int OCTETS = KEY_SIZE / (8 * LANES);
const uint tokens = uint(values_shape[1]), heads = uint(values_shape[2]);
const uint size = uint(values_shape[3]), key_heads = uint(keys_shape[2]);
const uint head = thread_position_in_grid.y, part = thread_position_in_grid.x % LANES;

// The grid is whole SIMD-groups. Spare lanes repeat the last row and store nothing.
const bool stores = thread_position_in_grid.x / LANES < size;
const uint column = min(thread_position_in_grid.x / LANES, size - 1);
const uint state_at = (head * size + column) * (KEY_SIZE / 8) + part;
const uint key_at = head / (heads / key_heads) * (KEY_SIZE / 8) + part;
const uint key_pitch = key_heads * (KEY_SIZE / 8);

Octet held[OCTETS];
UNROLL for (int i = 0; i < OCTETS; i++) held[i] = load_octet(state, state_at + i * LANES);

for (uint token = 0; token < uint(accepted); token++) {
  delta_step<LANES, OCTETS>(
      held, past_keys, token * key_pitch + key_at,
      strided_at(past_values + column * past_values_strides[3], past_values_strides, token, head),
      strided_at(past_decay, past_decay_strides, token, head),
      strided_at(past_beta, past_beta_strides, token, head));
}
if (stores && !commit) store_state<LANES, OCTETS>(saved, state_at, held);

for (uint token = 0; token < tokens; token++) {
  const uint at = token * key_pitch + key_at;
  delta_step<LANES, OCTETS>(
      held, keys, at, strided_at(values + column * values_strides[3], values_strides, token, head),
      strided_at(decay, decay_strides, token, head), strided_at(beta, beta_strides, token, head));
  float sum = 0.0f;
  UNROLL for (int i = 0; i < OCTETS; i++) {
    sum = add_products(sum, held[i], load_octet(queries, at + i * LANES));
  }
  sum = sum_lanes<LANES>(sum);
  if (stores && part == 0) out[(token * heads + head) * size + column] = T(sum);
}
if (stores && commit) store_state<LANES, OCTETS>(saved, state_at, held);
