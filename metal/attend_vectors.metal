// attend.metal without SIMD-group matrices, for GPUs that they may stall. It has the same
// arguments, and suits few queries.
//
// LANES neighbouring lanes hold QUERIES queries of one KV head and their outputs, by column. So
// one unpacking of a key or value serves them all. The grid is (span, KV head, batch of
// queries). In each block of LANES tokens, a lane keeps one token's scores and does their softmax.
#include "spans.h"

constexpr int LANES = D < 256 ? D / 8 : 32, OCTETS = D / (8 * LANES);
const uint lane = thread_index_in_simdgroup, part = lane % LANES;
const uint3 place = threadgroup_position_in_grid;
const uint q_len = uint(queries_shape[2]);
const uint packed = uint(queries_shape[1] / keys_shape[1]) * q_len;
const uint first =
    (place.z * threads_per_threadgroup.x + thread_index_in_threadgroup) / LANES * QUERIES;
const Span own = span_at(place.x, uint(span), uint(keys_shape[2]), uint(tail_tokens));
const auto key_from = own.in_tail ? tail_keys : keys;
const auto value_from = own.in_tail ? tail_values : values;
const Rows key_rows =
    rows_of<BITS, 8 * OCTETS>(own.in_tail ? tail_keys_strides : keys_strides, place.y);
const Rows value_rows =
    rows_of<BITS, 8 * OCTETS>(own.in_tail ? tail_values_strides : values_strides, place.y);

// Spare lanes repeat the last query. The top starts finite, as a query may see nothing of a span.
Octet asked[QUERIES][OCTETS], out[QUERIES][OCTETS] = {};
float top[QUERIES], total[QUERIES] = {};
UNROLL for (uint q = 0; q < QUERIES; q++) {
  const uint query = place.y * packed + min(first + q, packed - 1);
  const int64_t at = query / q_len * queries_strides[1] + query % q_len * queries_strides[2];
  UNROLL for (uint i = 0; i < OCTETS; i++) {
    asked[q][i] = load_octet(queries + at, part * OCTETS + i);
  }
  top[q] = Limits<float>::finite_min;
}

for (uint block = own.begin; block < own.end; block += LANES) {
  const uint filled = min(own.end - block, uint(LANES));
  float weights[QUERIES] = {};
  for (uint at = 0; at < filled; at++) {
    const Run<T, BITS, 8 * OCTETS> key = load_run<T, BITS, GROUP, 8 * OCTETS>(
        key_from, key_scales, key_biases, key_rows.first + (block + at) * key_rows.pitch + part);
    UNROLL for (int q = 0; q < QUERIES; q++) {
      float score = 0.0f;
      UNROLL for (int i = 0; i < OCTETS; i++) {
        score = add_products(score, asked[q][i], unpack_octet(key, i));
      }
      score = sum_lanes<LANES>(score);
      if (at == part) weights[q] = score;
    }
  }

  UNROLL for (uint q = 0; q < QUERIES; q++) {
    const Sight sight = sight_of(own, uint(rows), paths[(first + q) % q_len], uint(window));
    const float score = sees(sight, block + part) ? weights[q] * scale : -INFINITY;
    const float highest = max(top[q], max_lanes<LANES>(score));
    const float fade = metal::fast::exp(top[q] - highest);
    weights[q] = metal::fast::exp(score - highest);
    total[q] = fma(total[q], fade, weights[q]);
    top[q] = highest;
    UNROLL for (int j = 0; j < 8 * OCTETS; j++) out[q][j / 8].at[j % 8] *= fade;
  }

  for (uint at = 0; at < filled; at++) {
    const Run<T, BITS, 8 * OCTETS> value = load_run<T, BITS, GROUP, 8 * OCTETS>(
        value_from, value_scales, value_biases,
        value_rows.first + (block + at) * value_rows.pitch + part);
    UNROLL for (int q = 0; q < QUERIES; q++) {
      const float weight = simd_shuffle(weights[q], ushort(lane - part + at));
      UNROLL for (int i = 0; i < OCTETS; i++) {
        const Octet columns = unpack_octet(value, i);
        UNROLL for (int j = 0; j < 8; j++) {
          out[q][i].at[j] = fma(weight, columns.at[j], out[q][i].at[j]);
        }
      }
    }
  }
}

UNROLL for (uint q = 0; q < QUERIES; q++) {
  const float sum = sum_lanes<LANES>(total[q]);
  if (first + q >= packed) continue;
  const size_t entry = size_t(place.y * packed + first + q) * threadgroups_per_grid.x + place.x;
  device float* to = partial + entry * (D + 4);
  UNROLL for (uint i = 0; i < OCTETS; i++) store_octet(to + 8 * (part * OCTETS + i), out[q][i]);
  if (part == 0) *(device float4*)(to + D) = float4(top[q], sum, 0.0f, 0.0f);
}
