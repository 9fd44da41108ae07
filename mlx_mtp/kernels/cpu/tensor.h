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

// The last arguments of a call whose tokens may branch: the tree's rows, then each one's parent.
// A chain has 0 rows.
struct Tree {
  static constexpr int MAX_ROWS = 128;
  const double* args;

  int rows() const { return args ? args[0] : 0; }
  int parent(int row) const { return args[1 + row]; }
  int depth(int row) const { return parent(row) < 0 ? 0 : 1 + depth(parent(row)); }
};

struct Call {
  const Tensor *in, *out;
  int outputs;
  const double* args;
  int threads;
};

using Kernel = void (*)(const Call&);
#define KERNEL extern "C" __attribute__((visibility("protected"))) void
