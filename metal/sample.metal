// tokens (rows,) = the token sampled from each row of logits (rows, vocabulary) under top-k, top-p
// and min-p, without a sort. tops, masses and winners (rows, chunks) are sample_chunks.metal's.
//
// The sampled token is the one with the best noisy score among those that pass the filters, and
// whether one passes depends only on the count and the probability of the likelier ones. So the
// best of all is tried first. If it fails, so does every token that is no likelier, and the best of
// the likelier ones is tried next. That is a random one of them, so few tries are needed.
//
// A threadgroup of SIMDS SIMD-groups takes a row. A try reads only the chunks whose top is likelier
// than the token tried, a SIMD-group to a chunk. Every sum has a fixed order, so a row gives the
// same token among any others.
#include "sampling.h"

threadgroup float shared_floats[SIMDS];
threadgroup uint shared_columns[SIMDS];
const uint simd = simdgroup_index_in_threadgroup, lane = thread_index_in_simdgroup;
const uint row = threadgroup_position_in_grid.y, size = uint(logits_shape[1]);
const uint chunks = uint(tops_shape[1]), low = keys[2 * row], high = keys[2 * row + 1];
constexpr uint NONE = 0xFFFFFFFFu;

Candidate best = {-INFINITY, 0u};
for (uint chunk = simd * 32 + lane; chunk < chunks; chunk += SIMDS * 32) {
  best.score = max(best.score, float(tops[row * chunks + chunk]));
}
const float top = best_of_group<SIMDS>(best, shared_floats, shared_columns, simd, lane).score;

float total = 0.0f;
best.score = -INFINITY;
for (uint chunk = simd * 32 + lane; chunk < chunks; chunk += SIMDS * 32) {
  const uint at = row * chunks + chunk, column = winners[at];
  const float logit = number_or_lowest(float(logits[row * size + column])) - top;
  total += masses[at] * metal::precise::exp(tops[at] - top);
  const uint id = trimmed ? uint(ids[column]) : column;
  best = better_of(best, noisy(logit / temp, column, id, low, high));
}
total = sum_of_group<SIMDS>(total, shared_floats, simd, lane);
uint tried = best_of_group<SIMDS>(best, shared_floats, shared_columns, simd, lane).column;

while (filters) {
  const float bar = number_or_lowest(float(logits[row * size + tried]));
  float count = 0.0f, mass = 0.0f;
  best.score = -INFINITY;
  best.column = NONE;
  // Neighbouring chunks go to different SIMD-groups, as the likely tokens have neighbouring ids.
  for (uint base = simd; base < chunks; base += SIMDS * 32) {
    uint own = base + lane * SIMDS;
    if (own >= chunks || tops[row * chunks + own] <= bar) own = NONE;
    for (uint chunk = simd_min(own); chunk != NONE; chunk = simd_min(own)) {
      if (own == chunk) own = NONE;
      const uint end = min(size, (chunk + 1) * CHUNK);
      for (uint column = chunk * CHUNK + lane; column < end; column += 32) {
        const float logit = float(logits[row * size + column]);
        if (logit > bar) {
          const uint id = trimmed ? uint(ids[column]) : column;
          count += 1.0f;
          mass += metal::precise::exp(logit - top);
          best = better_of(best, noisy((logit - top) / temp, column, id, low, high));
        }
      }
    }
  }
  count = sum_of_group<SIMDS>(count, shared_floats, simd, lane);
  mass = sum_of_group<SIMDS>(mass, shared_floats, simd, lane);
  const bool likely = bar - top >= log_min_p || count < float(min_tokens);
  if (count == 0.0f || (likely && count < float(top_k) && mass < top_p * total)) break;
  tried = best_of_group<SIMDS>(best, shared_floats, shared_columns, simd, lane).column;
}
if (simd == 0 && lane == 0) tokens[row] = trimmed ? uint(ids[tried]) : tried;
