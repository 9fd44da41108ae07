// The RMS norm of each head of the queries and the keys, then rope on its first TURNED values.
//   queries, keys               (1, tokens, heads, D), read by their strides
//   out_queries, out_keys       (1, heads, tokens, D), the layout that attention reads
// The keys have fewer heads. Token t is at `position` + t.
//
// A SIMD-group takes one head of one token: the grid is (lane, head, token), with the keys' heads
// after the queries'. The angles are computed as in MLX's rope, which a cache's earlier keys had.
#include "runs.h"

const uint lane = thread_index_in_simdgroup, token = threadgroup_position_in_grid.z;
const uint query_heads = uint(queries_shape[2]), tokens = uint(queries_shape[1]);
const bool is_key = threadgroup_position_in_grid.y >= query_heads;
const uint head = threadgroup_position_in_grid.y - (is_key ? query_heads : 0u);
const constant int64_t* steps = is_key ? keys_strides : queries_strides;
const device T* from = (is_key ? keys : queries) + token * uint(steps[1]) + head * uint(steps[2]);
const device T* gain = is_key ? key_gain : query_gain;
device T* to = (is_key ? out_keys : out_queries) + (head * tokens + token) * D;
const uint pitch = uint(steps[3]);

float squares = 0.0f;
for (uint at = lane; at < D; at += 32) {
  squares = fma(float(from[at * pitch]), float(from[at * pitch]), squares);
}
const float factor = metal::precise::rsqrt(sum_lanes<32>(squares) / D + eps);

for (uint at = lane; at < TURNED / 2; at += 32) {
  const uint other = at + TURNED / 2;
  const float first = float(from[at * pitch]) * factor * float(gain[at]);
  const float second = float(from[other * pitch]) * factor * float(gain[other]);
  const float frequency = metal::exp2(-(float(at) / (TURNED / 2)) * log_base);
  const float angle = scale * float(uint(position) + token) * frequency;
  const float cosine = metal::fast::cos(angle), sine = metal::fast::sin(angle);
  to[at] = T(first * cosine - second * sine);
  to[other] = T(first * sine + second * cosine);
}
for (uint at = TURNED + lane; at < D; at += 32) {
  to[at] = T(float(from[at * pitch]) * factor * float(gain[at]));
}
