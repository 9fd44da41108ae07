// Log-probabilities and the sampled token, for (rows, vocabulary) logits. kernels/sampling.py defines both
// the filters and the noise.
//
// A task is one row. Most tokens cannot pass the filters or cannot win whatever their noise,
// so only the rest are sorted or given any.
#include <functional>

#include "pool.h"
#include "rows.h"

namespace {

constexpr float MAX_NOISE = 16.7f;

struct Rule {
  float temp, top_p, min_p;
  int64_t min_tokens_to_keep, top_k;
};

uint32_t scramble(uint32_t x) {
  x = (x ^ x >> 16) * 0x85EBCA6B;
  x = (x ^ x >> 13) * 0xC2B2AE35;
  return x ^ x >> 16;
}

float gumbel(uint32_t id, uint32_t low, uint32_t high) {
  uint32_t bits = scramble(scramble(id ^ low) + high);
  return -std::log(-std::log(((bits >> 9) + .5f) * 0x1p-23f));
}

// Calls `visit` with each index whose value is at least `bar`, which it may raise as it goes.
template <class Visit> INLINE void scan(const float* x, int64_t size, const float& bar, Visit visit) {
  constexpr int RUN = 64;
  for (int64_t start = 0; start < size; start += RUN) {
    int64_t end = std::min(size, start + RUN);
    int hits = 0;
    for (int64_t i = start; i < end; i++) hits += x[i] >= bar;
    if (hits) for (int64_t i = start; i < end; i++) if (x[i] >= bar) visit(i);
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
  scan(x, size, bar, [&](int64_t i) {
    found.push_back(x[i]);
    if (found.size() > 4 * count) cut();
  });
  cut();
  std::sort(found.begin(), found.end(), std::greater());
  return found;
}

// The least log-probability that passes the filters.
float floor_of(const float* logprobs, int64_t size, float top, const Rule& rule) {
  float floor = -INFINITY;
  if (rule.min_p > 0) {
    auto spared = largest(logprobs, size, rule.min_tokens_to_keep, floor);
    if (!spared.empty()) floor = std::min(top + std::log(rule.min_p), spared.back());
  }
  bool nucleus = 0 < rule.top_p && rule.top_p < 1;
  if (!nucleus && !rule.top_k) return floor;
  // All tokens below this hold less than 1 - top_p between them.
  if (nucleus) floor = std::max(floor, std::log((1 - rule.top_p) / size));
  float mass = 0;
  for (float logprob : largest(logprobs, size, rule.top_k ? rule.top_k : size, floor)) {
    if (nucleus && mass >= rule.top_p) break;
    mass += std::exp(logprob);
    floor = logprob;
  }
  return floor;
}

}  // namespace

// In: logits, ids?. Out: tokens, log-probabilities. Arguments: the rule, then two key words per row.
KERNEL sample(const Call& call) {
  const Tensor &logits = call.in[0], &ids = call.in[1];
  const double* args = call.args;
  const Rule rule = {float(args[0]), float(args[1]), float(args[2]), int64_t(args[3]), int64_t(args[4])};
  const int64_t size = logits.cols, padded = whole_vectors(size);
  auto id_of = [&](int64_t column) { return ids ? load<uint32_t>(ids.at(0, column)) : uint32_t(column); };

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

    if (rule.temp > 0) {
      const uint32_t low = args[5 + 2 * row], high = args[6 + 2 * row];
      auto score = [&](int64_t i) { return logprobs[i] / rule.temp + gumbel(id_of(i), low, high); };
      float best_score = score(best);
      float bar = std::max(floor_of(logprobs, size, logprobs[best], rule), (best_score - MAX_NOISE) * rule.temp);
      scan(logprobs, size, bar, [&](int64_t i) {
        if (float s = score(i); s > best_score) best_score = s, best = i;
      });
    }
    store(call.out[0].at(0, row), id_of(best));
  });
}
