// A softmax router: the TOP likeliest of EXPERTS experts for each token, the likeliest last.
//   logits             (1, tokens, EXPERTS), read by its strides
//   indices, scores    (1, tokens, TOP): the experts, and their probabilities
// With NORMALISE, the probabilities are those among the chosen experts alone.
//
// A SIMD-group takes a token and holds its logits in registers. Each round removes the largest,
// which lane `turn` keeps. A tie goes to the higher index, as in MLX's sort.
#include "runs.h"

constexpr int HELD = (EXPERTS + 31) / 32;
const uint lane = thread_index_in_simdgroup, token = threadgroup_position_in_grid.y;

// Minus infinity marks what is out of the race. A NaN stays in, so the indices are always valid.
float held[HELD];
float top = -INFINITY;
UNROLL for (int i = 0; i < HELD; i++) {
  const uint expert = 32 * i + lane;
  const float logit = strided_at(logits, logits_strides, token, min(expert, uint(EXPERTS - 1)));
  held[i] = expert >= EXPERTS ? -INFINITY : logit > -FLT_MAX ? logit : -FLT_MAX;
  top = max(top, held[i]);
}
top = simd_max(top);
float total = 0.0f;
UNROLL for (int i = 0; i < HELD; i++) total += metal::precise::exp(held[i] - top);

uint chosen = 0;
float share = 0.0f;
for (uint turn = 0; turn < TOP; turn++) {
  float own = held[0];
  uint own_expert = lane;
  UNROLL for (int i = 1; i < HELD; i++) {
    own_expert = held[i] >= own ? 32 * i + lane : own_expert;
    own = max(own, held[i]);
  }
  const float best = simd_max(own);
  const uint expert = simd_max(own == best ? own_expert : 0u);
  UNROLL for (int i = 0; i < HELD; i++) held[i] = 32 * i + lane == expert ? -INFINITY : held[i];
  if (lane == turn) {
    chosen = expert;
    share = metal::precise::exp(best - top);
  }
}

total = sum_lanes<32>(NORMALISE ? share : total);
if (lane < TOP) {
  indices[token * TOP + TOP - 1 - lane] = chosen;
  scores[token * TOP + TOP - 1 - lane] = T(share / total);
}
