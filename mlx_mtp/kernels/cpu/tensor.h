// What the bridge hands to a kernel.
#pragma once

#include <cstdint>

enum class Type { f32, f16, bf16, u32 };

// A row-contiguous array, seen as a matrix whose columns are its last axis.
struct Tensor {
  void* data = nullptr;  // null for an optional input that is absent
  int64_t rows = 0, cols = 0;
  Type type = Type::f32;

  explicit operator bool() const { return data; }
  int64_t item_size() const { return type == Type::f16 || type == Type::bf16 ? 2 : 4; }
  char* at(int64_t row, int64_t col = 0) const {
    return static_cast<char*>(data) + (row * cols + col) * item_size();
  }
};

struct Call {
  const Tensor *in, *out;
  int outputs;
  const double* args;
  int threads;
};

using Kernel = void (*)(const Call&);
#define KERNEL extern "C" __attribute__((visibility("protected"))) void
