// token (1,) = the id of the best of draft_sample.cu's scores and columns (candidates,).
//
// It is one block of SIMDS warps. Column 0 is the first best, so the id is always valid.
#include "sampling.cuh"

__shared__ Candidate of_warp[SIMDS];
Candidate best = {lowest_score(), 0};
_Pragma("unroll 8") for (int at = threadIdx.x; at < scores_shape[0]; at += 32 * SIMDS) {
  keep_better(best, scores[at], columns[at]);
}
best = best_of_lanes(best);
if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = best;
__syncthreads();

if (threadIdx.x == 0) {
  for (int i = 1; i < SIMDS; i++) keep_better(best, of_warp[i].score, of_warp[i].column);
  *token = TRIMMED ? ids[best.column] : best.column;
}
