// The noise and the argmax of sampling. mlx_mtp/kernels/sampling.py defines the noise.
#include "lanes.cuh"

struct Candidate {
  float score;  // never NaN
  unsigned column;
};

DEVICE_FUNC float lowest_score() { return __uint_as_float(0xFF800000u); }

DEVICE_FUNC unsigned mixed(unsigned bits, int shift) { return bits ^ bits >> shift; }

DEVICE_FUNC unsigned scramble(unsigned bits) {
  return mixed(mixed(mixed(bits, 16) * 0x85EBCA6Bu, 13) * 0xC2B2AE35u, 16);
}

DEVICE_FUNC float gumbel_noise(unsigned id, const unsigned* key) {
  const unsigned bits = scramble(scramble(id ^ key[0]) + key[1]);
  return -logf(-logf((float(bits >> 9) + 0.5f) / 8388608.0f));
}

// A tie goes to the lower column, as in MLX's argmax.
DEVICE_FUNC void keep_better(Candidate& best, float score, unsigned column) {
  if (score > best.score || (score == best.score && column < best.column)) best = {score, column};
}

DEVICE_FUNC Candidate best_of_lanes(Candidate best) {
  UNROLL for (int step = 1; step < 32; step *= 2) {
    const float score = __shfl_xor_sync(ALL_LANES, best.score, step);
    keep_better(best, score, __shfl_xor_sync(ALL_LANES, best.column, step));
  }
  return best;
}
