// A router: the TOP best of EXPERTS experts for each token, the best last.
//   logits             (1, tokens, EXPERTS), read by its strides
//   indices, scores    (1, tokens, TOP): the experts, and their shares times `scale`
// The shares are a softmax. With GROUPS they are sigmoids, experts rank by share plus `bias`, and
// only those of the KEPT best groups count. With NORMALISE, the chosen shares add up to 1.
//
// It ranks logits, so it can differ from MLX where two probabilities round to the same 16 bits.
//
// A SIMD-group takes a token and holds its experts' ranks in registers. Each round removes the
// largest, which lane `turn` keeps. A tie goes as in mlx-lm: to the higher index, or with GROUPS
// to the lower, for which the slots hold the experts in reverse.
#include "activations.h"
#include "runs.h"

constexpr int HELD = (EXPERTS + 31) / 32, SIZE = EXPERTS / (GROUPS ? GROUPS : 1);
const uint lane = thread_index_in_simdgroup, token = threadgroup_position_in_grid.y;

// Minus infinity marks what is out of the race. A NaN stays in, so the indices are always valid.
float held[HELD];
float top = -INFINITY;
UNROLL for (int i = 0; i < HELD; i++) {
  const uint slot = min(32 * i + lane, uint(EXPERTS - 1));
  const uint expert = GROUPS ? EXPERTS - 1 - slot : slot;
  float rank = strided_at(logits, logits_strides, token, expert);
  if (GROUPS) rank = sigmoid(rank) + float(bias[expert * uint(bias_strides[0])]);
  held[i] = 32 * i + lane >= EXPERTS ? -INFINITY : rank > -FLT_MAX ? rank : -FLT_MAX;
  top = max(top, held[i]);
}
top = simd_max(top);
float total = 0.0f;
UNROLL for (int i = 0; i < HELD; i++) total += metal::precise::exp(held[i] - top);

// A group is as good as its two best experts. Lane g finds out how many groups beat group g.
if constexpr (GROUPS > 1) {
  float worth = 0.0f;
  for (uint group = 0; group < GROUPS; group++) {
    float best = -INFINITY, second = -INFINITY;
    UNROLL for (int i = 0; i < HELD; i++) {
      const float rank = (32 * i + lane) / SIZE == group ? held[i] : -INFINITY;
      second = max(second, min(best, rank));
      best = max(best, rank);
    }
    const float highest = simd_max(best);
    const uint owner = simd_max(best == highest ? lane : 0u);
    const float next = simd_max(lane == owner ? second : best);
    if (lane == group) worth = highest + next;
  }
  uint beaten = 0;
  for (uint group = 0; group < GROUPS; group++) {
    const float other = simd_shuffle(worth, ushort(group));
    beaten += other > worth || (other == worth && group < lane);
  }
  UNROLL for (int i = 0; i < HELD; i++) {
    const uint place = simd_shuffle(beaten, ushort((32 * i + lane) / SIZE % 32));
    if (place >= KEPT && 32 * i + lane < EXPERTS) held[i] = 0.0f;
  }
}

uint chosen = 0;
for (uint turn = 0; turn < TOP; turn++) {
  float own = held[0];
  uint own_slot = lane;
  UNROLL for (int i = 1; i < HELD; i++) {
    own_slot = held[i] >= own ? 32 * i + lane : own_slot;
    own = max(own, held[i]);
  }
  const float best = simd_max(own);
  const uint slot = simd_max(own == best ? own_slot : 0u);
  UNROLL for (int i = 0; i < HELD; i++) held[i] = 32 * i + lane == slot ? -INFINITY : held[i];
  if (lane == turn) chosen = GROUPS ? EXPERTS - 1 - slot : slot;
}

const float logit = strided_at(logits, logits_strides, token, chosen);
const float share = lane >= TOP ? 0.0f : GROUPS ? sigmoid(logit) : metal::precise::exp(logit - top);
total = NORMALISE ? sum_lanes<32>(share) + 1e-20f : GROUPS ? 1.0f : sum_lanes<32>(total);
if (lane < TOP) {
  indices[token * TOP + TOP - 1 - lane] = chosen;
  scores[token * TOP + TOP - 1 - lane] = T(share / total * scale);
}
