// token (1,) = the id of the best of draft_sample.metal's scores and columns (candidates,).
//
// One threadgroup of SIMDS SIMD-groups strides over the candidates, as threadgroups cannot wait for
// each other. Column 0 is the starting best, so the id is valid even if every logit was NaN.
#include "sampling.h"

threadgroup float simd_scores[SIMDS];
threadgroup uint simd_columns[SIMDS];
const uint simd = simdgroup_index_in_threadgroup, lane = thread_index_in_simdgroup;

Candidate best = {-INFINITY, 0u};
for (uint at = simd * 32 + lane; at < uint(scores_shape[0]); at += SIMDS * 32) {
  const Candidate next = {scores[at], columns[at]};
  best = better_of(best, next);
}
const uint column = best_of_group<SIMDS>(best, simd_scores, simd_columns, simd, lane).column;
if (simd == 0 && lane == 0) token[0] = TRIMMED ? uint(ids[column]) : column;
