// One step of the gated delta rule, on a lane's part of one row of a head's state.
#include "runs.h"

// state = decay * state + beta * (value - dot(decay * state, key)) * key. The lane holds every
// LANES-th octet of both.
template <int LANES, int OCTETS>
METAL_FUNC void apply_token(
    thread Octet* state, const thread Octet* key, float value, float decay, float beta) {
  float recalled = 0.0f;
  UNROLL for (int i = 0; i < OCTETS; i++) {
    UNROLL for (int j = 0; j < 8; j++) state[i].at[j] *= decay;
    recalled = add_products(recalled, state[i], key[i]);
  }
  const float change = (value - sum_lanes<LANES>(recalled)) * beta;
  UNROLL for (int i = 0; i < OCTETS; i++) {
    UNROLL for (int j = 0; j < 8; j++) state[i].at[j] = fma(key[i].at[j], change, state[i].at[j]);
  }
}

// A token of a tree sees the state that its path would have made, though none is ever made. That
// state is the first one, faded, plus each ancestor's change times its key. So its product with a
// key or a query is that of the first state, plus each change times a `link`: the product with
// that ancestor's key, faded since. The lane holds the changes of every LANES-th token.
template <int LANES, int OCTETS, int TOKENS>
METAL_FUNC float path_product(
    const thread Octet* state, const thread Octet* operand, float fade, const thread float* changes,
    const threadgroup float* links) {
  float sum = 0.0f;
  UNROLL for (int i = 0; i < OCTETS; i++) sum = add_products(sum, state[i], operand[i]);
  sum *= fade;
  UNROLL for (int i = 0; i < TOKENS / LANES; i++) sum = fma(changes[i], links[i * LANES], sum);
  return sum_lanes<LANES>(sum);
}

// The product of the decays of the tokens that have a bit in `path`.
METAL_FUNC float fade_along(const threadgroup float* decays, uint path) {
  float fade = 1.0f;
  for (uint token = 0; path >> token; token++) {
    if ((path >> token) & 1) fade *= decays[token];
  }
  return fade;
}

// A lane's octets of a query or a key.
template <int LANES, int OCTETS>
METAL_FUNC void load_part(thread Octet* to, const threadgroup float* from, uint part) {
  UNROLL for (int i = 0; i < OCTETS; i++) {
    UNROLL for (int j = 0; j < 8; j++) to[i].at[j] = from[8 * (part + i * LANES) + j];
  }
}

template <int LANES, int OCTETS>
METAL_FUNC void store_state(device float* to, uint at, const thread Octet* state) {
  UNROLL for (int i = 0; i < OCTETS; i++) store_octet(to + 8 * (at + i * LANES), state[i]);
}

// The same for ROWS consecutive rows, whose octets lie one row after another in `rows`.
template <int LANES, int OCTETS, int ROWS>
METAL_FUNC void store_rows(device float* to, uint at, const thread Octet* rows) {
  UNROLL for (int r = 0; r < ROWS; r++) {
    store_state<LANES, OCTETS>(to, at + r * (LANES * OCTETS), rows + r * OCTETS);
  }
}
