// Integer dot products within 32-bit lanes: the processor's instruction, or else what it computes.
#pragma once

#include <array>

#include "simd.h"

#if defined(__AVX512BW__)
#define X86(name) _mm512_##name
typedef __m512i Register;
#elif defined(__AVX2__)
#define X86(name) _mm256_##name
typedef __m256i Register;
#elif defined(__SSSE3__)
#define X86(name) _mm_##name
typedef __m128i Register;
#endif

#if defined(__AVX512VNNI__)
#define VNNI(name) _mm512_##name##_epi32
#elif defined(__AVXVNNI__) && !defined(__AVX512BW__)
#define VNNI(name) _mm256_##name##_avx_epi32
#endif

INLINE Words broadcast(const void* word) { return Words{} + load<uint32_t>(word); }
INLINE Words broadcast_quad(const void* words) {
#if defined(__AVX512BW__)
  return Words(_mm512_broadcast_i32x4(load<__m128i>(words)));
#elif defined(__AVX2__)
  return Words(_mm256_broadcastsi128_si256(load<__m128i>(words)));
#else
  return load<Words>(words);
#endif
}

#if defined(__AVX512VNNI__)
// These instructions can broadcast a word from memory themselves, but GCC spends another on that.
#define WITH_BROADCAST(name, sums, a, word) \
  asm(name " %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(a), "m"(*reinterpret_cast<const uint32_t*>(word)))
#endif

// Adds to each lane its two products of signed 16-bit numbers.
INLINE Ints add_short_products(Ints sums, Words a, Words b) {
#if defined(VNNI)
  return Ints(VNNI(dpwssd)(Register(sums), Register(a), Register(b)));
#elif defined(X86)
  return sums + Ints(X86(madd_epi16)(Register(a), Register(b)));
#elif defined(__aarch64__)
  const int16x8_t x = int16x8_t(a), y = int16x8_t(b);
  return sums + Ints(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
#else
  return sums + (Ints(a) >> 16) * (Ints(b) >> 16) + (Ints(a << 16) >> 16) * (Ints(b << 16) >> 16);
#endif
}

// The same, where every lane meets the same two numbers.
INLINE Ints add_short_products(Ints sums, Words a, const int16_t* two) {
#if defined(WITH_BROADCAST)
  WITH_BROADCAST("vpdpwssd", sums, a, two);
  return sums;
#else
  return pinned(add_short_products(sums, a, broadcast(two)));
#endif
}

// `add_byte_products` multiplies each lane's four unsigned bytes of `weights`, of at most
// BYTE_PRODUCT_BITS bits, by the `k`th four signed bytes of `x`, of which it may read 16.
#if defined(VNNI)
typedef Ints ByteSums;
constexpr int BYTE_PRODUCT_BITS = 8;
INLINE ByteSums add_byte_products(ByteSums sums, Words weights, const int8_t* x, int k) {
#if defined(WITH_BROADCAST)
  WITH_BROADCAST("vpdpbusd", sums, weights, x + 4 * k);
  return sums;
#else
  return pinned(Ints(VNNI(dpbusd)(Register(sums), Register(weights), Register(broadcast(x + 4 * k)))));
#endif
}
#elif defined(__ARM_FEATURE_DOTPROD)
typedef Ints ByteSums;
constexpr int BYTE_PRODUCT_BITS = 7;  // the instruction reads both sides as signed
INLINE ByteSums add_byte_products(ByteSums sums, Words weights, const int8_t* x, int k) {
  const int8x16_t a = int8x16_t(weights), b = vld1q_s8(x + k / 4 * 16);  // one load serves four calls
  const int32x4_t c = int32x4_t(sums);
  return Ints(k % 4 == 0   ? vdotq_laneq_s32(c, a, b, 0)
              : k % 4 == 1 ? vdotq_laneq_s32(c, a, b, 1)
              : k % 4 == 2 ? vdotq_laneq_s32(c, a, b, 2)
                           : vdotq_laneq_s32(c, a, b, 3));
}
#else
typedef Shorts ByteSums;  // two in a lane, each of two products
constexpr int BYTE_PRODUCT_BITS = 6;
INLINE ByteSums add_byte_products(ByteSums sums, Words weights, const int8_t* x, int k) {
  const Words four = broadcast(x + 4 * k);
#if defined(X86)
  return pinned(sums + Shorts(X86(maddubs_epi16)(Register(weights), Register(four))));
#elif defined(__aarch64__)
  const int8x16_t a = int8x16_t(weights), b = int8x16_t(four);
  return sums + Shorts(vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#else
  typedef int16_t Signed __attribute__((vector_size(4 * LANES)));
  const Shorts a = Shorts(weights), b = Shorts(four);
  return sums + (a >> 8) * Shorts(Signed(b) >> 8) + (a & 255) * Shorts(Signed(b << 8) >> 8);
#endif
}
#endif

// Sums that advance side by side, to hide the latency of the instruction that adds to them.
constexpr int CHAINS = 4;

// For each of M tokens, the sum of those products of `weights(k)` and `x(m)`, over k below COUNT.
template <int bits, int COUNT, int M> INLINE std::array<Ints, M> byte_products(auto weights, auto x) {
  // Widening 16-bit sums costs a multiplication, so it waits until they could overflow.
  constexpr bool narrow = std::is_same_v<ByteSums, Shorts>;
  constexpr int RUN = narrow ? std::min(128 >> bits, COUNT) : COUNT, OWN = narrow || COUNT < 8 ? 1 : CHAINS / M;
  std::array<Ints, M> sums = {};
  UNROLL for (int first = 0; first < COUNT; first += RUN) {
    ByteSums runs[M][OWN] = {};
    UNROLL for (int k = first; k < first + RUN; k++) {
      const Words w = pinned(weights(k));
      UNROLL for (int m = 0; m < M; m++) runs[m][k % OWN] = add_byte_products(runs[m][k % OWN], w, x(m), k);
    }
    UNROLL for (int m = 0; m < M; m++)
      UNROLL for (const ByteSums run : runs[m])
        sums[m] = narrow ? add_short_products(sums[m], Words(run), Words{} + 0x10001) : sums[m] + Ints(run);
  }
  return sums;
}
