// All of a gated-delta layer between its projections: the causal convolution and its SiLU, the
// norms of queries and keys, the gates, the delta rule and the gated norm. The first `accepted`
// tokens of the past pass run before this pass's. The state and window saved are those between the
// two, unless `commit`.
//   state, saved            (requests, heads, D, D), float32
//   window, saved_window    (requests, TAPS - 1, channels): the convolution's last inputs
//   qkv                     (1, tokens, channels): all queries, then all keys, then all values
//   z, out                  (1, tokens, heads * D)
//   b, a                    (1, tokens, heads)
//   conv                    (channels, TAPS)
//   spans                   for each request, the six numbers of a DeltaSpan
//   tree                    if TREE, for each token a bit for each one on its path, then where
//                           its TAPS inputs lie, counted from the pass's first token
// The inputs with a token axis are read by their strides: they are slices of one projection.
//
// A threadgroup takes a value head of a request, since the gated norm needs all its outputs. The
// state stays in registers, LANES neighbouring lanes to a row. For each CHUNK tokens, a SIMD-group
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
constexpr int NODES = 16;  // of a tree, at most
threadgroup float tree_keys[TREE ? NODES * D : 1];
threadgroup float tree_decays[NODES];
threadgroup float links[TREE ? CHUNK * 2 * NODES : 1];

const uint simd = simdgroup_index_in_threadgroup, lane = thread_index_in_simdgroup;
const uint worker = simd * 32 + lane, head = threadgroup_position_in_grid.y;
const uint heads = threadgroups_per_grid.y, channels = uint(qkv_shape[2]);
const uint key_heads = (channels / D - heads) / 2, group = heads / key_heads;
const uint request = threadgroup_position_in_grid.z;
const device uint* span = spans + 6 * request;
const uint from_slot = span[0], past_start = span[1], replayed = span[2], start = span[3];
const uint total = replayed + span[4], commit = span[5], saved_at = commit ? total : replayed;
const device float* own_state = state + from_slot * heads * (D * D);
device float* own_saved = saved + request * heads * (D * D);
const Sequence<T> sequence = {
    window + from_slot * window_strides[0], past_qkv + past_start * past_qkv_strides[1],
    qkv + start * qkv_strides[1], window_strides, past_qkv_strides, qkv_strides,
    TAPS - 1, TAPS - 1 + replayed};

const uint part = worker % LANES, first_row = worker / LANES * ROWS;
const uint state_at = (head * D + first_row) * (D / 8) + part;
Octet held[ROWS * OCTETS];
float changes[ROWS][NODES / LANES] = {};
UNROLL for (int r = 0; r < ROWS; r++) {
  UNROLL for (int i = 0; i < OCTETS; i++) {
    held[r * OCTETS + i] = load_octet(own_state, state_at + r * (D / 8) + i * LANES);
  }
}

// The first head of a group saves the channels of its queries and keys.
for (uint at = worker; at < (TAPS - 1) * 3 * D; at += THREADS) {
  const uint position = at / (3 * D), kind = at / D % 3;
  const uint channel = (kind * key_heads + (kind == VALUE ? head : head / group)) * D + at % D;
  if (kind == VALUE || head % group == 0) {
    const Channels<T> from = channels_at(sequence, saved_at + position);
    saved_window[(request * (TAPS - 1) + position) * channels + channel] =
        from.values[channel * from.step];
  }
}

for (uint first = 0; first < total; first += CHUNK) {
  const uint count = min(uint(CHUNK), total - first);

  for (uint item = simd; item < 3 * count; item += SIMDS) {
    const uint kind = item % 3, token = first + item / 3, node = token - replayed;
    const bool in_tree = TREE && token >= replayed;
    uint positions[TAPS];
    UNROLL for (int tap = 0; tap < TAPS; tap++) {
      positions[tap] = token + tap;
      if (in_tree) positions[tap] = sequence.fresh_start + tree[node * (1 + TAPS) + 1 + tap];
    }
    const uint channel = (kind * key_heads + (kind == VALUE ? head : head / group)) * D + lane;
    float values[SPAN];
    convolve<TAPS, SPAN>(values, sequence, conv, positions, channel);
    float squares = 0.0f;
    UNROLL for (int j = 0; j < SPAN; j++) {
      values[j] = silu(values[j]);
      squares = fma(values[j], values[j], squares);
    }
    // Keys get unit length. So do queries, which then take the scale of the read-out.
    const float length = sum_lanes<32>(squares) + 1e-6f;
    const float factor =
        kind == VALUE ? 1.0f : metal::precise::rsqrt(kind == QUERY ? length * D : length);
    UNROLL for (int j = 0; j < SPAN; j++) {
      mixed[item * D + 32 * j + lane] = values[j] * factor;
      if (in_tree && kind == KEY) tree_keys[node * D + 32 * j + lane] = values[j] * factor;
    }
  }
  if (worker < count) {
    const uint token = first + worker;
    const bool is_past = token < replayed;
    const float write = is_past ? strided_at(past_b, past_b_strides, past_start + token, head)
                                : strided_at(b, b_strides, start + token - replayed, head);
    const float step = is_past ? strided_at(past_a, past_a_strides, past_start + token, head)
                               : strided_at(a, a_strides, start + token - replayed, head);
    const float rate = metal::precise::exp(float(a_log[head]));
    decays[worker] = metal::precise::exp(-rate * softplus(step + float(dt_bias[head])));
    betas[worker] = sigmoid(write);
    if (TREE && !is_past) tree_decays[token - replayed] = decays[worker];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  // A thread links a token's query or key to one ancestor. A token's decay becomes its path's.
  if constexpr (TREE) {
    for (uint item = worker; item < count * 2 * NODES; item += THREADS) {
      const uint slot = item / (2 * NODES), kind = item / NODES % 2, node = item % NODES;
      if (first + slot < replayed) continue;
      const uint path = uint(tree[(first + slot - replayed) * (1 + TAPS)]);
      float link = 0.0f;
      for (uint j = 0; j < D && ((path >> node) & 1); j++) {
        const uint at = (j + lane) % D;  // each lane is in another memory bank
        link = fma(mixed[(slot * 3 + kind) * D + at], tree_keys[node * D + at], link);
      }
      links[item] = link * fade_along(tree_decays, path & (~1u << node));
      if (item % (2 * NODES) == 0) decays[slot] = fade_along(tree_decays, path);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  for (uint slot = 0; slot < count; slot++) {
    const uint token = first + slot;
    if (token == saved_at) store_rows<LANES, OCTETS, ROWS>(own_saved, state_at, held);
    const threadgroup float* own = mixed + slot * (3 * D);
    Octet operand[OCTETS];
    load_part<LANES, OCTETS>(operand, own + KEY * D, part);
    const threadgroup float* own_links = links + (TREE ? slot * 2 * NODES + part : 0u);
    UNROLL for (int r = 0; r < ROWS; r++) {
      const float value = own[VALUE * D + first_row + r];
      if (!TREE || token < replayed) {
        apply_token<LANES, OCTETS>(held + r * OCTETS, operand, value, decays[slot], betas[slot]);
        continue;
      }
      const float recalled = path_product<LANES, OCTETS, NODES>(
          held + r * OCTETS, operand, decays[slot], changes[r], own_links + KEY * NODES);
      UNROLL for (uint i = 0; i < NODES / LANES; i++) {
        if (i * LANES + part == token - replayed) changes[r][i] = (value - recalled) * betas[slot];
      }
    }
    if (token < replayed) continue;
    load_part<LANES, OCTETS>(operand, own + QUERY * D, part);
    UNROLL for (int r = 0; r < ROWS; r++) {
      const float sum = path_product<LANES, OCTETS, TREE ? NODES : 0>(
          held + r * OCTETS, operand, TREE ? decays[slot] : 1.0f, changes[r], own_links);
      if (part == 0) outputs[slot * D + first_row + r] = sum;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  for (uint slot = simd; slot < count; slot += SIMDS) {
    if (first + slot < replayed) continue;
    const uint token = start + first + slot - replayed;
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
if (commit) store_rows<LANES, OCTETS, ROWS>(own_saved, state_at, held);
