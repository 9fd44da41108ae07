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

INLINE float read_one(const Tensor& t, int64_t row, int64_t col) {
  const char* from = t.at(row, col);
  if (t.type == Type::bf16) return std::bit_cast<float>(uint32_t(load<uint16_t>(from)) << 16);
  return t.type == Type::f16 ? load_half(from) : load<float>(from);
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

// A row of MLX's quantised codes, each times its group's scale. The biases are left to the caller.
inline void read_scaled(const Tensor& packed, const Tensor& scales, int64_t row, int64_t width, float* __restrict to) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(packed.at(row));
  const int64_t bits = packed.cols * 32 / width, group_size = width / scales.cols;
  if (bits == 8) {
    for (int64_t i = 0; i < width; i++) to[i] = bytes[i];
  } else if (bits == 4) {
    for (int64_t i = 0; i < width / 2; i++) to[2 * i] = bytes[i] & 15, to[2 * i + 1] = bytes[i] >> 4;
  } else {
    uint32_t held = 0;
    for (int64_t i = 0, held_bits = 0; i < width; i++, held >>= bits, held_bits -= bits) {
      if (held_bits < bits) held |= *bytes++ << held_bits, held_bits += 8;
      to[i] = held & ((1 << bits) - 1);
    }
  }
  for (int64_t group = 0; group < scales.cols; group++, to += group_size) {
    const float scale = read_one(scales, row, group);
    for (int64_t i = 0; i < group_size; i += LANES) store(to + i, load(to + i) * scale);
  }
}

inline void add_biases(const Tensor& biases, int64_t row, int64_t width, float* to) {
  for (int64_t group = 0, group_size = width / biases.cols; group < biases.cols; group++, to += group_size) {
    const float bias = read_one(biases, row, group);
    for (int64_t i = 0; i < group_size; i += LANES) store(to + i, load(to + i) + bias);
  }
}
