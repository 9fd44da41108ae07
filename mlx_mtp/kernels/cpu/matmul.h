// What the linear kernels need of a weight format: x is encoded once, then multiplied many times.
#pragma once

#include "tensor.h"

constexpr int CHUNK = 32;  // outputs per task

// The four input slots of a weight. The matrix is (outputs, inputs), packed if it has scales.
struct Weight { Tensor matrix, bias, scales, biases; };

// Some consecutive tokens of x, in the encoding of one `Matmul`.
struct Encoded {
  void* data;
  int64_t tokens, width;
};

struct Matmul {
  // Stores one token, in at most `ENCODED_BYTES` for each of its numbers.
  void (*encode)(const float* values, int64_t token, const Encoded& x);
  // out[token][n] = x[token] . w[first + n], for n below `count`. The rest of `out` may change too.
  void (*multiply)(const Encoded& x, const Weight& w, int64_t first, int count, float (*out)[CHUNK]);

  bool operator==(const Matmul&) const = default;
};
constexpr int ENCODED_BYTES = 5;

Matmul quantised_matmul(Type activations, int bits, int group_size);
