// Attention of a few new tokens over one span of the context. attend_merge.metal joins the spans.
//   queries       (1, heads, q_len, D)
//   keys, values  (1, KV heads, tokens, D), plain or quantised. These three are read by their
//                 strides, so a cache's slices need no copy, but their last axis must be dense
//   tail_keys, tail_values  `tail_tokens` more tokens in other buffers, for a draft step
//   rows, paths, window  the mask, as a Sight of spans.h takes it. Each token has a path
//   partial       (heads, q_len, spans, D + 4): the unnormalised output, the top score and the sum
//                 of exp(score - top), then padding that keeps the next entry aligned
//
// The queries of all heads of a KV head are packed into TILES tiles of 8 queries, so one read of
// a key or value serves them all. The grid is (span, KV head, batch of tiles). A threadgroup walks
// its span in blocks of 64 tokens, and its SIMDS SIMD-groups divide each step differently:
//   scores   by token, so each key goes from device memory straight into one lane's registers;
//   softmax  by tile, four lanes to a query, which keep its running top and sum;
//   output   by column, so each value also goes to one lane, and the accumulators are divided.
// Only scores pass through threadgroup memory.
#include "fragments.h"
#include "spans.h"

constexpr int BLOCK = 64;
constexpr int PITCH = BLOCK + 4;  // spreads a tile's queries over the memory banks
constexpr int OCTETS = D / (32 * SIMDS);  // of a value, per lane
constexpr int OWNED = (TILES + SIMDS - 1) / SIMDS;  // tiles whose softmax a SIMD-group does
threadgroup float scores[8 * TILES * PITCH];
threadgroup float fades[8 * TILES];

const uint simd = simdgroup_index_in_threadgroup, lane = thread_index_in_simdgroup;
const uint row = fragment_row(lane), pair = fragment_pair(lane);
const uint3 place = threadgroup_position_in_grid;
const uint q_len = uint(queries_shape[2]);
const uint packed = uint(queries_shape[1] / keys_shape[1]) * q_len;
const uint first = place.z * (8 * TILES);
const uint live = min(packed - first, uint(8 * TILES));
const uint first_query = place.y * packed + first;
const Span own = span_at(place.x, uint(span), uint(keys_shape[2]), uint(tail_tokens));
const uint end = own.end;
const auto key_from = own.in_tail ? tail_keys : keys;
const auto value_from = own.in_tail ? tail_values : values;
const Rows key_rows = rows_of<BITS, 16>(own.in_tail ? tail_keys_strides : keys_strides, place.y);
const Rows value_rows =
    rows_of<BITS, 8 * OCTETS>(own.in_tail ? tail_values_strides : values_strides, place.y);

// Where this lane's two queries of each tile start, in octets. Spare lanes repeat the last query.
uint query_at[TILES][2];
UNROLL for (uint n = 0; n < 2 * TILES; n++) {
  const uint query = first_query + min(n / 2 * 8 + 2 * pair + n % 2, live - 1);
  const int64_t at = query / q_len * queries_strides[1] + query % q_len * queries_strides[2];
  query_at[n / 2][n % 2] = uint(at / 8);
}

// The top starts finite: a query may see nothing of a span, and -inf + inf is NaN.
float top[OWNED], total[OWNED];
Sight sight[OWNED];
UNROLL for (int i = 0; i < OWNED; i++) {
  const uint token = (first + 8 * (simd + i * SIMDS) + lane / 4) % q_len;
  sight[i] = sight_of(own, uint(rows), paths[token], uint(window));
  top[i] = Limits<float>::finite_min;
  total[i] = 0.0f;
}
float2 out[TILES][4 * OCTETS] = {};

for (uint block = own.begin; block < end; block += BLOCK) {
  const uint filled = min(end - block, uint(BLOCK));

  // Tokens past the end repeat the last one: the buffer may hold anything there, even NaN.
  for (uint at = 8 * simd; at < filled; at += 8 * SIMDS) {
    const uint token = min(block + at + row, end - 1);
    float2 sum[TILES] = {};
    for (uint d = 0; d < D / 64; d++) {
      const Run<T, BITS, 16> key = load_run<T, BITS, GROUP, 16>(
          key_from, key_scales, key_biases, key_rows.first + token * key_rows.pitch + 4 * d + pair);
      const Octet even = unpack_octet(key, 0), odd = unpack_octet(key, 1);
      UNROLL for (uint t = 0; t < TILES; t++) {
        if (8 * t < live) {
          multiply_octets(
              sum[t], even, odd, load_octet(queries, query_at[t][0] + 8 * d + row),
              load_octet(queries, query_at[t][1] + 8 * d + row));
        }
      }
    }
    UNROLL for (uint t = 0; t < TILES; t++) {
      scores[(8 * t + 2 * pair) * PITCH + at + row] = sum[t].x * scale;
      scores[(8 * t + 2 * pair + 1) * PITCH + at + row] = sum[t].y * scale;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  UNROLL for (int i = 0; i < OWNED; i++) {
    const uint tile = simd + i * SIMDS, query = 8 * tile + lane / 4;
    if (8 * tile < live) {
      threadgroup float* mine = scores + query * PITCH + lane % 4;
      float score[BLOCK / 4];
      float highest = top[i];
      UNROLL for (int j = 0; j < BLOCK / 4; j++) {
        score[j] = -INFINITY;
        if (sees(sight[i], block + 4 * j + lane % 4)) score[j] = mine[4 * j];
        highest = max(highest, score[j]);
      }
      highest = max_lanes<4>(highest);
      float added = 0.0f;
      UNROLL for (int j = 0; j < BLOCK / 4; j++) {
        const float weight = metal::fast::exp(score[j] - highest);
        mine[4 * j] = weight;
        added += weight;
      }
      const float fade = metal::fast::exp(top[i] - highest);
      total[i] = fma(total[i], fade, sum_lanes<4>(added));
      top[i] = highest;
      if (lane % 4 == 0) fades[query] = fade;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  UNROLL for (uint t = 0; t < TILES; t++) {
    if (8 * t < live) {
      const float fade = fades[8 * t + row];
      UNROLL for (int j = 0; j < 4 * OCTETS; j++) out[t][j] *= fade;
    }
  }
  for (uint at = 0; at < filled; at += 8) {
    const uint token = min(block + at + row, end - 1);
    const Run<T, BITS, 8 * OCTETS> value = load_run<T, BITS, GROUP, 8 * OCTETS>(
        value_from, value_scales, value_biases,
        value_rows.first + token * value_rows.pitch + 4 * simd + pair);
    Octet columns[OCTETS];
    UNROLL for (int i = 0; i < OCTETS; i++) columns[i] = unpack_octet(value, i);
    UNROLL for (uint t = 0; t < TILES; t++) {
      if (8 * t < live) {
        const threadgroup float* mine = scores + (8 * t + row) * PITCH + at + 2 * pair;
        const float2 weights = float2(mine[0], mine[1]);
        UNROLL for (int j = 0; j < 8 * OCTETS; j += 2) {
          const float2 two = float2(columns[j / 8].at[j % 8], columns[j / 8].at[j % 8 + 1]);
          multiply_add<float>(out[t][j / 2], weights, two);
        }
      }
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);  // the next block overwrites the scores
}

const uint pitch = threadgroups_per_grid.x * (D + 4);
device float* entries = partial + size_t(first_query) * pitch + place.x * (D + 4);
UNROLL for (uint t = 0; t < TILES; t++) {
  if (8 * t + row < live) {
    device float2* to = (device float2*)(entries + (8 * t + row) * pitch);
    UNROLL for (int j = 0; j < 4 * OCTETS; j++) to[(4 * simd + pair) * 4 * OCTETS + j] = out[t][j];
  }
}
UNROLL for (int i = 0; i < OWNED; i++) {
  const uint query = 8 * (simd + i * SIMDS) + lane / 4;
  if (query < live && lane % 4 == 0) {
    *(device float4*)(entries + query * pitch + D) = float4(top[i], total[i], 0.0f, 0.0f);
  }
}
