// The RMS norm of each head of the queries and the keys (if NORMED), then rope on its first
// `turned` elements. Any heads of values get a norm without a gain, and no rope.
//   queries, keys, values   (1, tokens, heads, size), read by their strides
//   positions               each token's
//   periods                 (turned / 2), if PERIODS. Otherwise they are powers of a base
//   out                     (1, all heads, tokens, size), the layout that attention reads
//
// A SIMD-group takes one head of one token: the grid is (lane, head, token). The angles are
// computed as in MLX's rope, which a cache's earlier keys had.
#include "runs.h"

const uint lane = thread_index_in_simdgroup, token = threadgroup_position_in_grid.z;
const uint head = threadgroup_position_in_grid.y, tokens = uint(queries_shape[1]);
const uint size = uint(queries_shape[3]);
const uint first_key = uint(queries_shape[2]), first_value = first_key + uint(keys_shape[2]);
const bool is_query = head < first_key, is_value = head >= first_value;
const constant int64_t* steps =
    is_query ? queries_strides : is_value ? values_strides : keys_strides;
const uint own_head = head - (is_query ? 0u : is_value ? first_value : first_key);
const device T* from = is_query ? queries : is_value ? values : keys;
from += token * uint(steps[1]) + own_head * uint(steps[2]);
const device T* gain = is_query ? query_gain : key_gain;
device T* to = out + (head * tokens + token) * size;
const uint pitch = uint(steps[3]), pairs = is_value ? 0u : uint(turned) / 2;

float factor = 1.0f;
if constexpr (NORMED) {
  float squares = 0.0f;
  for (uint at = lane; at < size; at += 32) {
    squares = fma(float(from[at * pitch]), float(from[at * pitch]), squares);
  }
  factor = metal::precise::rsqrt(sum_lanes<32>(squares) / float(size) + eps);
}

for (uint at = lane; at < pairs; at += 32) {
  const uint other = at + pairs;
  const float first = float(from[at * pitch]) * (NORMED ? factor * float(gain[at]) : 1.0f);
  const float second = float(from[other * pitch]) * (NORMED ? factor * float(gain[other]) : 1.0f);
  const float frequency = PERIODS ? 1.0f / float(periods[at])
                                  : metal::precise::exp2(-(float(at) / float(pairs)) * log_base);
  const float angle = scale * float(positions[token]) * frequency;
  const float cosine = metal::fast::cos(angle), sine = metal::fast::sin(angle);
  to[at] = T(first * cosine - second * sine);
  to[other] = T(first * sine + second * cosine);
}
for (uint at = 2 * pairs + lane; at < size; at += 32) {
  to[at] = T(float(from[at * pitch]) * factor * (NORMED && !is_value ? float(gain[at]) : 1.0f));
}
