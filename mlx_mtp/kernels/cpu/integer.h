// Integer dot products within 32-bit lanes: the processor's instruction, or else what it computes.
#pragma once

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

// Keeps a running sum in a register. GCC would otherwise regroup the integer additions so that
// all products are live at once, and spill them.
template <class T> INLINE T pinned(T sum) {
#if defined(__x86_64__)
  asm("" : "+v"(sum));
#endif
  return sum;
}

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

#if defined(VNNI) || defined(__ARM_FEATURE_DOTPROD)

// The widest weights that `byte_products` takes. Arm's instruction reads both sides as signed.
#if defined(VNNI)
constexpr int BYTE_PRODUCT_BITS = 8;
#else
constexpr int BYTE_PRODUCT_BITS = 7;
#endif

// In each lane, the sum of the products of `weights(k)`'s four unsigned bytes, of at most `bits`
// bits, with `x(k)`'s four signed ones, over k below COUNT.
template <int bits, int COUNT> INLINE Ints byte_products(auto weights, auto x) {
  Ints sums[2] = {};  // two chains, since the instruction takes several cycles
  UNROLL for (int k = 0; k < COUNT; k++) {
    Ints& sum = sums[k / 8 % 2];
    const Words w = weights(k);
#if defined(VNNI)
    sum = Ints(VNNI(dpbusd)(Register(sum), Register(w), Register(x(k))));
#else
    sum = Ints(vdotq_s32(int32x4_t(sum), int8x16_t(w), int8x16_t(x(k))));
#endif
  }
  return sums[0] + sums[1];
}

#else

constexpr int BYTE_PRODUCT_BITS = 6;

// Each 16 bits hold the sum of two products of bytes.
INLINE Shorts byte_pair_products(Words weights, Words x) {
#if defined(X86)
  return Shorts(X86(maddubs_epi16)(Register(weights), Register(x)));
#elif defined(__aarch64__)
  const int8x16_t a = int8x16_t(weights), b = int8x16_t(x);
  return Shorts(vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#else
  typedef int16_t Signed __attribute__((vector_size(4 * LANES)));
  const Shorts a = Shorts(weights), b = Shorts(x);
  return (a >> 8) * Shorts(Signed(b) >> 8) + (a & 255) * Shorts(Signed(b << 8) >> 8);
#endif
}

// The same without a four-byte instruction. Widening costs a multiplication too, so the sums stay
// in 16 bits for as long as they cannot overflow.
template <int bits, int COUNT> INLINE Ints byte_products(auto weights, auto x) {
  constexpr int RUN = std::min(128 >> bits, COUNT);
  Ints sums = {};
  UNROLL for (int first = 0; first < COUNT; first += RUN) {
    Shorts run = {};
    UNROLL for (int k = first; k < first + RUN; k++) {
      const Words w = weights(k);
      run = pinned(run + byte_pair_products(w, x(k)));
    }
    sums = add_short_products(sums, Words(run), Words{} + 0x10001);
  }
  return sums;
}

#endif
