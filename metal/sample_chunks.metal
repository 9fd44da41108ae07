// Sums up each chunk of CHUNK columns of logits (rows, vocabulary), for sample.metal.
//   ids      (vocabulary,): each column's token id, read only if `trimmed`
//   keys     (rows, 2): each row's noise key
//   tops     (rows, chunks): the largest logit
//   masses   (rows, chunks): the sum of exp(logit - top)
//   winners  (rows, chunks): the column that would be sampled from this chunk, without filters
//
// The grid is (lane and chunk, row). A SIMD-group takes a chunk, so there is no barrier, and the
// noise of the whole vocabulary is spread over the whole GPU.
#include "sampling.h"

const uint lane = thread_index_in_simdgroup, size = uint(logits_shape[1]);
const uint chunk = thread_position_in_grid.x / 32, row = thread_position_in_grid.y;
const uint first = chunk * CHUNK + lane, end = min(size, (chunk + 1) * CHUNK);

// The top starts finite: every logit of a chunk may be -inf, and -inf + inf is NaN.
float top = Limits<float>::finite_min;
for (uint column = first; column < end; column += 32) {
  top = max(top, number_or_lowest(float(logits[row * size + column])));
}
top = simd_max(top);

float mass = 0.0f;
Candidate best = {-INFINITY, chunk * CHUNK};
for (uint column = first; column < end; column += 32) {
  const float logit = number_or_lowest(float(logits[row * size + column])) - top;
  const uint id = trimmed ? uint(ids[column]) : column;
  mass += metal::precise::exp(logit);
  best = better_of(best, noisy(logit / temp, column, id, keys[2 * row], keys[2 * row + 1]));
}
mass = simd_sum(mass);
best = best_of_lanes(best);
if (lane == 0) {
  const uint at = row * ((size + CHUNK - 1) / CHUNK) + chunk;
  tops[at] = top;
  masses[at] = mass;
  winners[at] = best.column;
}
