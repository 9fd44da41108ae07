// The noise and the argmax of sampling. mlx_mtp/kernels/sampling.py defines the noise.

struct Candidate {
  float score;  // never NaN
  uint column;
};

METAL_FUNC uint scramble(uint x) {
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
  x = (x ^ (x >> 13)) * 0xC2B2AE35u;
  return x ^ (x >> 16);
}

METAL_FUNC float gumbel_noise(uint id, uint low, uint high) {
  const uint bits = scramble(scramble(id ^ low) + high);
  const float fraction = (float(bits >> 9) + 0.5f) * (1.0f / 8388608.0f);
  return -metal::precise::log(-metal::precise::log(fraction));
}

// A tie goes to the lower column, as in MLX's argmax.
METAL_FUNC Candidate better_of(Candidate a, Candidate b) {
  if (b.score > a.score || (b.score == a.score && b.column < a.column)) return b;
  return a;
}

METAL_FUNC Candidate best_of_lanes(Candidate own) {
  const float score = simd_max(own.score);
  const Candidate best = {score, simd_min(own.score == score ? own.column : 0xFFFFFFFFu)};
  return best;
}
