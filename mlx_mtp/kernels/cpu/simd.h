// Vectors of the host's native width, in the vector extensions that GCC and clang share.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define LAMBDA_INLINE __attribute__((always_inline))
#define INLINE inline LAMBDA_INLINE
#define UNROLL _Pragma("GCC unroll 32")
#define NO_UNROLL _Pragma("GCC unroll 1")

#if defined(__AVX512BW__)
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;  // NEON, SSE
#endif
// AVX-512 has twice the registers of AVX2, so its tiles hold twice the sums.
constexpr int ROOM = LANES == 16 ? 2 : 1;

typedef float Quad __attribute__((vector_size(16)));
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Shorts __attribute__((vector_size(4 * LANES)));

template <class T = Floats> INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
template <class T> INLINE void store(void* to, T value) { std::memcpy(to, &value, sizeof value); }
// Into the second-level cache. The first has too few buffers for misses to keep memory busy.
INLINE void prefetch(const void* at) { __builtin_prefetch(at, 0, 2); }
INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
template <class T> INLINE T larger(T a, T b) { return b > a ? b : a; }  // ignores a NaN in b

// Keeps a value in a register. GCC would otherwise load a weight again for each token, or regroup
// the integer additions so that all products are live at once, and spill them.
template <class T> INLINE T pinned(T value) {
#if defined(__x86_64__)
  asm("" : "+v"(value));
#endif
  return value;
}

// One float16. GCC's C++ has _Float16 only from version 12 on x86, and from 13 on Arm.
#if defined(__F16C__)
INLINE float load_half(const void* from) { return _cvtsh_ss(load<uint16_t>(from)); }
INLINE void store_half(void* to, float x) { store(to, uint16_t(_cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT))); }
#else
#if defined(__aarch64__)
typedef __fp16 Half;
#else
typedef _Float16 Half;
#endif
INLINE float load_half(const void* from) { return *static_cast<const Half*>(from); }
INLINE void store_half(void* to, float x) { *static_cast<Half*>(to) = x; }
#endif

// One float16 per lane. GCC finds no good code for this unless it is named.
INLINE Floats load_halves(const void* from) {
#if defined(__AVX512BW__)
  return _mm512_cvtph_ps(load<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(load<float16x4_t>(from));
#else
  Floats wide;
  UNROLL for (int i = 0; i < LANES; i++) wide[i] = load_half(static_cast<const char*>(from) + 2 * i);
  return wide;
#endif
}

// Within each 128 bits: a[FIRST], b[FIRST], a[FIRST + 1], b[FIRST + 1].
template <int FIRST> INLINE Words interleave(Words a, Words b) {
  return [&]<int... i>(std::integer_sequence<int, i...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, (i / 4 * 4 + FIRST + i % 4 / 2 + i % 2 * LANES)...);
#else
    return __builtin_shuffle(a, b, Words{(i / 4 * 4 + FIRST + i % 4 / 2 + i % 2 * LANES)...});
#endif
  }(std::make_integer_sequence<int, LANES>());
}

// Four words from each of the rows 0, 4, 8 and so on, end to end.
INLINE Words load_quads(const char* from, int64_t row_bytes) {
  auto quad = [&](int part) { return load<Quad>(from + 4 * part * row_bytes); };
#if defined(__AVX512BW__)
  const __m512 half = _mm512_insertf32x4(_mm512_castps128_ps512(quad(0)), quad(1), 1);
  return Words(_mm512_insertf32x4(_mm512_insertf32x4(half, quad(2), 2), quad(3), 3));
#elif defined(__AVX2__)
  return Words(_mm256_set_m128(quad(1), quad(0)));
#else
  return Words(quad(0));
#endif
}

// Transposes the 4 x 4 matrix in each 128 bits.
INLINE void transpose_quads(const Words* rows, Words* columns) {
  const Words a = interleave<0>(rows[0], rows[2]), b = interleave<0>(rows[1], rows[3]);
  const Words c = interleave<2>(rows[0], rows[2]), d = interleave<2>(rows[1], rows[3]);
  columns[0] = interleave<0>(a, b), columns[1] = interleave<2>(a, b);
  columns[2] = interleave<0>(c, d), columns[3] = interleave<2>(c, d);
}

// COUNT words from each of LANES rows, as vectors whose lanes are the rows. It reads whole fours.
template <int COUNT> INLINE void load_columns(const char* from, int64_t row_bytes, Words* columns) {
  Words rows[8];
#if defined(__AVX512BW__)
  if constexpr (COUNT > 4) {  // half as many loads
    UNROLL for (int i = 0; i < 4; i++) {
      auto half = [&](int part) { return load<__m256i>(from + (i + 4 * part) * row_bytes); };
      auto whole = [&](int part) { return _mm512_inserti64x4(_mm512_castsi256_si512(half(part)), half(part + 1), 1); };
      const __m512i a = whole(0), b = whole(2);
      rows[i] = Words(_mm512_shuffle_i32x4(a, b, 0x88)), rows[4 + i] = Words(_mm512_shuffle_i32x4(a, b, 0xdd));
    }
    transpose_quads(rows, columns), transpose_quads(rows + 4, columns + 4);
    if constexpr (COUNT > 8) load_columns<COUNT - 8>(from + 32, row_bytes, columns + 8);
    return;
  }
#endif
  UNROLL for (int i = 0; i < 4; i++) rows[i] = load_quads(from + i * row_bytes, row_bytes);
  transpose_quads(rows, columns);
  if constexpr (COUNT > 4) load_columns<COUNT - 4>(from + 16, row_bytes, columns + 4);
}

INLINE float sum(Floats x) {
  union { Floats all; Quad quads[LANES / 4]; } parts = {x};
  Quad q = parts.quads[0];
  UNROLL for (int i = 1; i < LANES / 4; i++) q += parts.quads[i];
  q += Quad{q[2], q[3], q[2], q[3]};
  return q[0] + q[1];
}

// exp(x) to within 2 units in the last place: 0 below -87 or for NaN, and capped at exp(88).
INLINE Floats exp(Floats x) {
  Floats y = larger(splat(-87), x > 88 ? splat(88) : x);
  Floats shifted = y * 1.44269504f + 12582912.f;  // adding 1.5 * 2^23 rounds to an integer
  Floats n = shifted - 12582912.f;
  Floats r = y - n * 0.693359375f + n * 2.12194440e-4f;  // y - n ln 2, with ln 2 in two parts
  Floats series = splat(1.f / 5040);
  UNROLL for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f}) series = series * r + term;
  return x >= -87 ? series * Floats((Words(shifted) + 127) << 23) : Floats{};
}

inline int64_t whole_vectors(int64_t count) { return (count + LANES - 1) / LANES * LANES; }

// Replaces x by exp(x - its largest value), and returns that value and the sum.
// The count is a multiple of LANES.
inline std::pair<float, float> exponentiate(float* x, int64_t count) {
  Floats tops = splat(-INFINITY), totals = {};
  for (int64_t i = 0; i < count; i += LANES) tops = larger(tops, load(x + i));
  float top = -INFINITY;
  for (int lane = 0; lane < LANES; lane++) top = std::max(top, tops[lane]);
  for (int64_t i = 0; i < count; i += LANES) {
    Floats value = load(x + i), e = exp(value - top);
    store(x + i, e);
    totals += value == value ? e : value;  // a NaN must show in the sum, as it does in stock MLX
  }
  return {top, sum(totals)};
}

// Fetches memory in order for a kernel that reads rows side by side, which the hardware prefetcher follows badly.
struct Prefetcher {
  const char* next;
  int64_t pace = 64;  // bytes fetched for each 64 that are multiplied

  template <int BYTES> INLINE void advance() {
    UNROLL for (int line = 0; line < BYTES; line += 64) prefetch(next + line / 64 * pace);
    next += BYTES * uint64_t(pace) / 64;
  }
};

// Working memory that is aligned for vectors and kept between calls.
class Scratch {
 public:
  float* take(size_t count) {
    if (vectors_.size() * LANES < count) vectors_.resize(count / LANES + 1);
    return reinterpret_cast<float*>(vectors_.data());
  }

 private:
  std::vector<Floats> vectors_;
};
