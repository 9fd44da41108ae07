// Log-probabilities and the sampled token, for (positions, vocabulary) logits. kernels/sampling.py
// defines both the filters and the noise.
//
// A task is one row. Most tokens cannot pass the filters or cannot win whatever their noise,
// so only the rest are sorted or given any.
#include <functional>

#include "pool.h"
#include "rows.h"

namespace {

constexpr float MAX_NOISE = 16.7f;

struct Params {
  float temp, top_p, min_p;
  int64_t min_tokens_to_keep, top_k;
};

INLINE uint32_t scramble(uint32_t x) {
  x = (x ^ x >> 16) * 0x85EBCA6B;
  x = (x ^ x >> 13) * 0xC2B2AE35;
  return x ^ x >> 16;
}

// The 23 random bits behind a token's noise.
INLINE uint32_t noise_bits(uint32_t id, uint32_t low, uint32_t high) { return scramble(scramble(id ^ low) + high) >> 9; }

float gumbel(uint32_t bits) { return -std::log(-std::log((bits + .5f) * 0x1p-23f)); }

// At least `gumbel(bits)`, without a logarithm: -log(u) is at least 1 - u, and the bits of a float,
// read as a number, are at most 2^23 * (127 + its log2).
INLINE float gumbel_bound(uint32_t bits) {
  const float rest = (int32_t(bits ^ 0x7fffff) + .5f) * 0x1p-23f;
  return (127.01f - std::bit_cast<int32_t>(rest) * 0x1p-23f) * .6932f;
}

// Calls `visit` with each index that passes every test. Few do, so each test is first tried on a
// whole run, in a loop that the compiler vectorises. `visit` may make the tests stricter.
INLINE void scan(int64_t size, auto visit, auto... tests) {
  constexpr int RUN = 64;
  for (int64_t start = 0; start < size; start += RUN) {
    const int count = std::min<int64_t>(size - start, RUN);
    auto any = [&](auto test) {
      int hits = 0;
      for (int i = 0; i < count; i++) hits += test(start + i);
      return hits > 0;
    };
    if ((any(tests) && ...))
      for (int64_t i = start; i < start + count; i++)
        if ((tests(i) && ...)) visit(i);
  }
}

// The largest `count` values that are at least `bar`, in falling order.
std::vector<float> largest(const float* x, int64_t size, size_t count, float bar) {
  std::vector<float> found;
  auto cut = [&] {
    if (found.size() <= count) return;
    std::nth_element(found.begin(), found.begin() + count - 1, found.end(), std::greater());
    found.resize(count);
    bar = found.back();
  };
  auto keep = [&](int64_t i) {
    found.push_back(x[i]);
    if (found.size() > 4 * count) cut();
  };
  scan(size, keep, [&](int64_t i) { return x[i] >= bar; });
  cut();
  std::sort(found.begin(), found.end(), std::greater());
  return found;
}

// The least log-probability that passes the filters.
float floor_of(const float* logprobs, int64_t size, float top, const Params& params) {
  float floor = -INFINITY;
  if (params.min_p > 0) {
    auto spared = largest(logprobs, size, params.min_tokens_to_keep, floor);
    if (!spared.empty()) floor = std::min(top + std::log(params.min_p), spared.back());
  }
  bool nucleus = 0 < params.top_p && params.top_p < 1;
  if (!nucleus && !params.top_k) return floor;
  // All tokens below this hold less than 1 - top_p between them.
  if (nucleus) floor = std::max(floor, std::log((1 - params.top_p) / size));
  // A nucleus is usually small, so few tokens are sorted at first.
  const size_t most = params.top_k ? params.top_k : size;
  for (size_t count = nucleus ? std::min<size_t>(most, 64) : most;; count = std::min(most, 16 * count)) {
    const std::vector<float> sorted = largest(logprobs, size, count, floor);
    float mass = 0;
    for (float logprob : sorted)
      if (nucleus && (mass += std::exp(logprob)) >= params.top_p) return logprob;
    if (sorted.size() < count || count == most) return sorted.empty() ? floor : sorted.back();
  }
}

}  // namespace

// In: logits, ids?. Out: tokens, log-probabilities. Arguments: the sampling parameters, then two key words per row.
KERNEL sample(const Call& call) {
  const Tensor& logits = call.in[0];
  const double* args = call.args;
  const Params params = {float(args[0]), float(args[1]), float(args[2]), int64_t(args[3]), int64_t(args[4])};
  const int64_t size = logits.cols, padded = whole_vectors(size);
  auto id_of = [ids = static_cast<const uint32_t*>(call.in[1].data)](int64_t column) { return ids ? ids[column] : uint32_t(column); };

  pool().run(call.threads, logits.rows, [&](int64_t row) {
    thread_local Scratch scratch;
    float* weights = scratch.take(padded);
    read(logits, row, 0, size, weights);
    std::fill(weights + size, weights + padded, -INFINITY);
    auto [top, total] = exponentiate(weights, padded);

    float* logprobs = reinterpret_cast<float*>(call.out[1].at(row));
    read(logits, row, 0, size, logprobs);
    int64_t best = std::find(logprobs, logprobs + size, top) - logprobs;
    if (best == size) best = 0;  // all NaN
    const float normaliser = top + std::log(total);
    for (int64_t i = 0; i < size; i++) logprobs[i] -= normaliser;

    if (params.temp > 0) {
      const uint32_t low = args[5 + 2 * row], high = args[6 + 2 * row];
      auto score = [&](int64_t i) { return logprobs[i] / params.temp + gumbel(noise_bits(id_of(i), low, high)); };
      float best_score = score(best);
      const float bar = std::max(floor_of(logprobs, size, logprobs[best], params), (best_score - MAX_NOISE) * params.temp);
      auto challenge = [&](int64_t i) {
        if (float s = score(i); s > best_score) best_score = s, best = i;
      };
      auto may_win = [&](int64_t i) { return logprobs[i] / params.temp + gumbel_bound(noise_bits(id_of(i), low, high)) >= best_score; };
      scan(size, challenge, [&](int64_t i) { return logprobs[i] >= bar; }, may_win);
    }
    store(call.out[0].at(0, row), id_of(best));
  });
}
