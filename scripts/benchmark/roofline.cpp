// Loops that do nothing but read memory, or multiply in registers with the kernels' own instructions.
// Each returns how many bytes it read, or how many multiply-adds it did.
#include "../../mlx_mtp/kernels/cpu/dots.h"
#include "../../mlx_mtp/kernels/cpu/integer.h"

#define LOOP extern "C" __attribute__((visibility("default"))) int64_t

namespace {

constexpr int CHAINS = 12;  // enough to hide the latency, few enough for 16 registers

// The compiler must take the value as used and as changed.
template <class T> INLINE void touch(T& value) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(value));
#else
  asm volatile("" : "+w"(value));
#endif
}

// `step` gets a sum and an operand, and does `per_lane` multiply-adds in each lane.
template <class Sums> INLINE int64_t repeat(int64_t count, int per_lane, auto step) {
  Sums sums[CHAINS] = {};
  Words operand = {};
  for (int64_t i = 0; i < count; i++)
    UNROLL for (Sums& sum : sums) touch(operand), sum = step(sum, operand), touch(sum);
  return count * CHAINS * LANES * per_lane;
}

}  // namespace

LOOP read_bytes(const char* data, int64_t count) {
  Words seen = {};
  for (int64_t i = 0; i + 64 <= count; i += 64) prefetch(data + i + 4096), seen |= load<Words>(data + i);
  touch(seen);
  return count;
}

LOOP multiply_bytes(const int8_t* data, int64_t count) {
  int8_t x[16];
  std::memcpy(x, data, sizeof x);
  return repeat<ByteSums>(count, 4, [&](ByteSums sum, Words operand) { return add_byte_products(sum, operand, x, 0); });
}

LOOP multiply_floats(const char*, int64_t count) {
  return repeat<Floats>(count, 1, [](Floats sum, Words operand) { return sum + Floats(operand) * Floats(operand); });
}

LOOP multiply_bfloat16(const char* data, int64_t count) {
#if defined(HAS_BFLOAT16_PRODUCTS)
  return repeat<Floats>(count, 2, [](Floats sum, Words operand) { return _mm512_dpbf16_ps(sum, __m512bh(operand), __m512bh(operand)); });
#else
  return multiply_floats(data, count);
#endif
}
