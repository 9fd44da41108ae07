// One step of the gated delta rule, on a lane's part of one row of a head's state.
#include "runs.h"

// Element (0, row, head) of an array that need not be contiguous.
template <typename P>
METAL_FUNC float strided_at(P from, const constant int64_t* strides, uint row, uint head) {
  return float(from[int(row) * int(strides[1]) + int(head) * int(strides[2])]);
}

// state = decay * state + beta * (value - dot(decay * state, key)) * key. The lane holds every
// LANES-th octet, and `at` is the first of those in `keys`.
template <int LANES, int OCTETS, typename K>
METAL_FUNC void delta_step(
    thread Octet* state, const device K* keys, uint at, float value, float decay, float beta) {
  Octet key[OCTETS];
  float recalled = 0.0f;
  UNROLL for (int i = 0; i < OCTETS; i++) {
    key[i] = load_octet(keys, at + i * LANES);
    UNROLL for (int j = 0; j < 8; j++) state[i].at[j] *= decay;
    recalled = add_products(recalled, state[i], key[i]);
  }
  const float change = (value - sum_lanes<LANES>(recalled)) * beta;
  UNROLL for (int i = 0; i < OCTETS; i++) {
    UNROLL for (int j = 0; j < 8; j++) state[i].at[j] = fma(key[i].at[j], change, state[i].at[j]);
  }
}

template <int LANES, int OCTETS>
METAL_FUNC void store_state(device float* to, uint at, const thread Octet* state) {
  UNROLL for (int i = 0; i < OCTETS; i++) store_octet(to + 8 * (at + i * LANES), state[i]);
}
