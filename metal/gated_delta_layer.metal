// All of a gated-delta layer between its projections: the causal convolution and its SiLU, the
// norms of queries and keys, the gates, the delta rule and the gated norm. The first `accepted`
// tokens of the past pass run before this pass's. The state and window saved are those between the
// two, unless `commit`.
//   state, saved            (1, heads, D, D), float32
//   window, saved_window    (1, TAPS - 1, channels): the convolution's last inputs
//   qkv                     (1, tokens, channels): all queries, then all keys, then all values
//   z, out                  (1, tokens, heads * D)
//   b, a                    (1, tokens, heads)
//   conv                    (channels, TAPS)
// The inputs with a token axis are read by their strides: they are slices of one projection.
//
// A threadgroup takes a value head, since the gated norm needs all its outputs. The head's state
// stays in registers, LANES neighbouring lanes to a row. For each CHUNK tokens, a SIMD-group
// prepares a token's query, key or value, all threads step through the tokens, and a SIMD-group
// norms a token's output. The heads that share a key each compute it, which spares a launch.
#include "activations.h"
#include "convolution.h"
#include "delta.h"

constexpr int THREADS = 32 * SIMDS, ROWS = D * LANES / THREADS, OCTETS = D / (8 * LANES);
constexpr int CHUNK = 8, SPAN = D / 32, QUERY = 0, KEY = 1, VALUE = 2;
threadgroup float mixed[CHUNK * 3 * D];
threadgroup float decays[CHUNK];
threadgroup float betas[CHUNK];
threadgroup float outputs[CHUNK * D];

const uint simd = simdgroup_index_in_threadgroup, lane = thread_index_in_simdgroup;
const uint worker = simd * 32 + lane, head = threadgroup_position_in_grid.y;
const uint heads = threadgroups_per_grid.y, channels = uint(qkv_shape[2]);
const uint key_heads = (channels / D - heads) / 2, group = heads / key_heads;
const uint replayed = uint(accepted), total = replayed + uint(qkv_shape[1]);
const uint saved_at = commit ? total : replayed;
const Sequence<T> sequence = {
    window, past_qkv, qkv, window_strides, past_qkv_strides, qkv_strides,
    TAPS - 1, TAPS - 1 + replayed};

const uint part = worker % LANES, first_row = worker / LANES * ROWS;
const uint state_at = (head * D + first_row) * (D / 8) + part;
Octet held[ROWS * OCTETS];
UNROLL for (int r = 0; r < ROWS; r++) {
  UNROLL for (int i = 0; i < OCTETS; i++) {
    held[r * OCTETS + i] = load_octet(state, state_at + r * (D / 8) + i * LANES);
  }
}

// The first head of a group saves the channels of its queries and keys.
for (uint at = worker; at < (TAPS - 1) * 3 * D; at += THREADS) {
  const uint position = at / (3 * D), kind = at / D % 3;
  const uint channel = (kind * key_heads + (kind == VALUE ? head : head / group)) * D + at % D;
  if (kind == VALUE || head % group == 0) {
    const Channels<T> from = channels_at(sequence, saved_at + position);
    saved_window[position * channels + channel] = from.values[channel * from.step];
  }
}

for (uint first = 0; first < total; first += CHUNK) {
  const uint count = min(uint(CHUNK), total - first);

  for (uint item = simd; item < 3 * count; item += SIMDS) {
    const uint kind = item % 3;
    const uint channel = (kind * key_heads + (kind == VALUE ? head : head / group)) * D + lane;
    float values[SPAN];
    convolve<TAPS, SPAN>(values, sequence, conv, first + item / 3, channel);
    float squares = 0.0f;
    UNROLL for (int j = 0; j < SPAN; j++) {
      values[j] = silu(values[j]);
      squares = fma(values[j], values[j], squares);
    }
    // Keys get unit length. So do queries, which then take the scale of the read-out.
    const float length = sum_lanes<32>(squares) + 1e-6f;
    const float factor =
        kind == VALUE ? 1.0f : metal::precise::rsqrt(kind == QUERY ? length * D : length);
    UNROLL for (int j = 0; j < SPAN; j++) mixed[item * D + 32 * j + lane] = values[j] * factor;
  }
  if (worker < count) {
    const uint token = first + worker;
    const bool is_past = token < replayed;
    const float write = is_past ? strided_at(past_b, past_b_strides, token, head)
                                : strided_at(b, b_strides, token - replayed, head);
    const float step = is_past ? strided_at(past_a, past_a_strides, token, head)
                               : strided_at(a, a_strides, token - replayed, head);
    const float rate = metal::precise::exp(float(a_log[head]));
    decays[worker] = metal::precise::exp(-rate * softplus(step + float(dt_bias[head])));
    betas[worker] = sigmoid(write);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  for (uint slot = 0; slot < count; slot++) {
    const uint token = first + slot;
    if (token == saved_at) store_rows<LANES, OCTETS, ROWS>(saved, state_at, held);
    const threadgroup float* own = mixed + slot * (3 * D);
    Octet operand[OCTETS];
    load_part<LANES, OCTETS>(operand, own + KEY * D, part);
    UNROLL for (int r = 0; r < ROWS; r++) {
      const float value = own[VALUE * D + first_row + r];
      apply_token<LANES, OCTETS>(held + r * OCTETS, operand, value, decays[slot], betas[slot]);
    }
    if (token < replayed) continue;
    load_part<LANES, OCTETS>(operand, own + QUERY * D, part);
    UNROLL for (int r = 0; r < ROWS; r++) {
      float sum = 0.0f;
      UNROLL for (int i = 0; i < OCTETS; i++) {
        sum = add_products(sum, held[r * OCTETS + i], operand[i]);
      }
      sum = sum_lanes<LANES>(sum);
      if (part == 0) outputs[slot * D + first_row + r] = sum;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  for (uint slot = simd; slot < count; slot += SIMDS) {
    if (first + slot < replayed) continue;
    const uint token = first + slot - replayed;
    const threadgroup float* own = outputs + slot * D;
    float squares = 0.0f;
    for (uint at = lane; at < D; at += 32) squares = fma(own[at], own[at], squares);
    const float factor = metal::precise::rsqrt(sum_lanes<32>(squares) / D + eps);
    for (uint at = lane; at < D; at += 32) {
      const float gate = silu(strided_at(z, z_strides, token, head * D + at));
      out[(token * heads + head) * D + at] = T(own[at] * factor * float(gain[at]) * gate);
    }
  }
}
if (commit) store_rows<LANES, OCTETS, ROWS>(saved, state_at, held);
