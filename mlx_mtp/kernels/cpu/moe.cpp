// The router and the routed experts of an MoE layer.
//
// Each expert in use runs once, on all the tokens that chose it, through the linear kernels. A token
// adds its experts in ascending order, so its bits do not depend on the other tokens.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>
#include <vector>

#include "rows.h"

KERNEL linear(const Call&);
KERNEL swiglu(const Call&);

namespace {

// One expert's part of a stacked tensor, which may be absent.
Tensor part(const Tensor& stack, int64_t expert, int64_t experts) {
  const int64_t rows = stack.rows / experts;
  return stack ? Tensor{stack.at(expert * rows), rows, stack.cols, stack.type} : stack;
}

}  // namespace

// In: logits. Out: indices, scores, with the likeliest expert last. Arguments: normalise.
KERNEL route(const Call& call) {
  const Tensor &logits = call.in[0], &indices = call.out[0];
  const int count = logits.cols, top = indices.cols;
  std::vector<float> row(count), scores(top);
  std::vector<uint32_t> order(count);
  for (int64_t token = 0; token < logits.rows; token++) {
    read(logits, token, 0, count, row.data());
    for (float& logit : row) logit = logit > -FLT_MAX ? logit : -FLT_MAX;  // a NaN has no order
    std::iota(order.begin(), order.end(), 0);
    // A tie goes to the higher index, as in MLX's sort.
    std::partial_sort(order.begin(), order.begin() + top, order.end(),
                      [&](uint32_t a, uint32_t b) { return std::pair(row[a], a) > std::pair(row[b], b); });
    float total = 0;
    for (int i = 0; i < (call.args[0] ? top : count); i++) total += std::exp(row[order[i]] - row[order[0]]);
    for (int i = 0; i < top; i++) {
      store(indices.at(token, top - 1 - i), order[i]);
      scores[top - 1 - i] = std::exp(row[order[i]] - row[order[0]]) / total;
    }
    write(call.out[1], token, 0, top, scores.data());
  }
}

// In: x, indices, scores, then the stacked gate, up and down weights.
KERNEL experts(const Call& call) {
  const Tensor &x = call.in[0], &indices = call.in[1], &scores = call.in[2], *stacks = call.in + 3;
  const int64_t width = x.cols, top = indices.cols, count = stacks[8].rows / width, inner = stacks[0].rows / count;
  auto expert_of = [&](int64_t choice) { return load<uint32_t>(indices.at(0, choice)); };
  std::vector<int64_t> choices(x.rows * top);
  std::iota(choices.begin(), choices.end(), 0);
  std::stable_sort(choices.begin(), choices.end(), [&](int64_t a, int64_t b) { return expert_of(a) < expert_of(b); });

  std::vector<float> totals(x.rows * width), product(width);
  thread_local Scratch scratch[3];
  const double no_norm[] = {0};
  for (auto first = choices.begin(), last = first; first != choices.end(); first = last) {
    const uint32_t expert = expert_of(*first);
    last = std::find_if(first, choices.end(), [&](int64_t choice) { return expert_of(choice) != expert; });
    const int64_t rows = last - first;
    const Tensor given{scratch[0].take(rows * width), rows, width, x.type};
    const Tensor hidden{scratch[1].take(rows * inner), rows, inner, x.type};
    const Tensor y{scratch[2].take(rows * width), rows, width, x.type};
    for (int64_t row = 0; row < rows; row++) std::memcpy(given.at(row), x.at(first[row] / top), width * x.item_size());

    Tensor gating[10] = {given}, projecting[7] = {hidden};
    for (int slot = 0; slot < 8; slot++) gating[2 + slot] = part(stacks[slot], expert, count);
    for (int slot = 0; slot < 4; slot++) projecting[3 + slot] = part(stacks[8 + slot], expert, count);
    swiglu({gating, &hidden, 1, no_norm, call.threads});
    linear({projecting, &y, 1, no_norm, call.threads});

    for (int64_t row = 0; row < rows; row++) {
      float score, *total = totals.data() + first[row] / top * width;
      read(scores, 0, first[row], 1, &score);
      read(y, row, 0, width, product.data());
      for (int64_t i = 0; i < width; i += LANES) store(total + i, load(total + i) + load(product.data() + i) * score);
    }
  }
  write(call.out[0], 0, 0, totals.size(), totals.data());
}
