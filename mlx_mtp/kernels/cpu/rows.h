// Moves runs of numbers between a tensor's own type and float32, in which all kernels compute.
#pragma once

#include <bit>

#include "simd.h"
#include "tensor.h"

inline void read(const Tensor& t, int64_t row, int64_t col, int64_t count, float* __restrict to) {
  const char* from = t.at(row, col);
  if (t.type == Type::f32) {
    std::memcpy(to, from, 4 * count);
  } else if (t.type == Type::bf16) {
    for (int64_t i = 0; i < count; i++) to[i] = std::bit_cast<float>(uint32_t(load<uint16_t>(from + 2 * i)) << 16);
  } else {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) store(to + i, load_halves(from + 2 * i));
    for (; i < count; i++) to[i] = load_half(from + 2 * i);
  }
}

inline void write(const Tensor& t, int64_t row, int64_t col, int64_t count, const float* __restrict from) {
  char* to = t.at(row, col);
  if (t.type == Type::f32) {
    std::memcpy(to, from, 4 * count);
  } else if (t.type == Type::bf16) {
    for (int64_t i = 0; i < count; i++) {
      uint32_t bits = std::bit_cast<uint32_t>(from[i]);
      uint32_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to nearest, ties to even
      store(to + 2 * i, uint16_t(from[i] == from[i] ? rounded : 0x7fc0));
    }
  } else {
    for (int64_t i = 0; i < count; i++) store_half(to + 2 * i, from[i]);
  }
}
