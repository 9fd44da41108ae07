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

METAL_FUNC float number_or_lowest(float x) {
  return metal::isnan(x) ? -INFINITY : x;
}

// `scaled` is a logit over the temperature.
METAL_FUNC Candidate noisy(float scaled, uint column, uint id, uint low, uint high) {
  const Candidate candidate = {number_or_lowest(scaled + gumbel_noise(id, low, high)), column};
  return candidate;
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

// These two give every thread the result for its whole threadgroup, through SIMDS entries of
// threadgroup memory, which are free again on return.
template <int SIMDS>
METAL_FUNC Candidate best_of_group(
    Candidate own, threadgroup float* scores, threadgroup uint* columns, uint simd, uint lane) {
  const Candidate best = best_of_lanes(own);
  if (lane == 0) {
    scores[simd] = best.score;
    columns[simd] = best.column;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  const Candidate other = {scores[lane % SIMDS], columns[lane % SIMDS]};
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return best_of_lanes(other);
}

template <int SIMDS>
METAL_FUNC float sum_of_group(float own, threadgroup float* sums, uint simd, uint lane) {
  const float sum = simd_sum(own);
  if (lane == 0) sums[simd] = sum;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  float total = 0.0f;
  for (int i = 0; i < SIMDS; i++) total += sums[i];
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return total;
}
