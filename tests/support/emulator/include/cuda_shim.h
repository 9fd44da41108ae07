// The part of CUDA that the kernels need, in plain C++. What is missing here fails to compile:
// extend it only with things CUDA has.

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline __attribute__((always_inline))
#define __shared__ static
#define EMU_SITE int site = __builtin_LINE() * 1000 + __builtin_COLUMN()

struct uint3 { unsigned x, y, z; };
struct alignas(16) uint4 { unsigned x, y, z, w; };

namespace emu {
enum Op { SHUFFLE = 0, GROUP_BARRIER = 13 };  // as in host.cpp
using float4 = float __attribute__((ext_vector_type(4)));
extern "C" void* emu_buffer(int i);
extern "C" unsigned emu_id(int i);
extern "C" unsigned emu_collective(int op, unsigned bits, unsigned arg, int site);
extern "C" float4 emu_warp_mma(float4 a_low, float4 a_high, float4 b, float4 c, int site);
inline uint3 id3(int at) { return {emu_id(at), emu_id(at + 1), emu_id(at + 2)}; }

// Conversions are explicit, which is stricter than CUDA.
template <class Native> struct Narrow {
  unsigned short bits;
  Narrow() = default;
  explicit Narrow(float x) : bits(__builtin_bit_cast(unsigned short, Native(x))) {}
  explicit operator float() const { return float(__builtin_bit_cast(Native, bits)); }
};
}  // namespace emu

using __half = emu::Narrow<_Float16>;
using __nv_bfloat16 = emu::Narrow<__bf16>;

#define threadIdx emu::id3(4)
#define blockIdx emu::id3(7)
#define blockDim emu::id3(10)
#define expf __builtin_expf
#define logf __builtin_logf
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf

template <class T> __forceinline__ T min(T a, T b) { return b < a ? b : a; }
template <class T> __forceinline__ T __ldg(const T* from) { return *from; }
__forceinline__ float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
__forceinline__ void __syncthreads(EMU_SITE) { emu::emu_collective(emu::GROUP_BARRIER, 0, 3, site); }

__forceinline__ unsigned __byte_perm(unsigned x, unsigned y, unsigned selector) {
  const unsigned long long bytes = 1ull * y << 32 | x;
  const auto byte = [&](int i) { return unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i; };
  return byte(0) | byte(1) | byte(2) | byte(3);
}

// Only whole warps: a lane that stays away gives the others NaN.
template <class T> __forceinline__ T __shfl_xor_sync(unsigned mask, T x, int step, EMU_SITE) {
  const unsigned from = mask == ~0u ? emu::emu_id(0) ^ step : 32;
  return __builtin_bit_cast(T, emu::emu_collective(emu::SHUFFLE, __builtin_bit_cast(unsigned, x), from, site));
}

// ---- In place of cuda/ptx.cuh, as the PTX manual defines its instructions ----
#define DEVICE_FUNC __forceinline__

namespace emu {
template <bool BFLOAT> __forceinline__ float half_of(unsigned pair, int i) {
  const unsigned short bits = pair >> 16 * i;
  return BFLOAT ? __uint_as_float(unsigned(bits) << 16) : float(__builtin_bit_cast(_Float16, bits));
}
template <bool BFLOAT> __forceinline__ float4 halves(unsigned a, unsigned b) {
  return {half_of<BFLOAT>(a, 0), half_of<BFLOAT>(a, 1), half_of<BFLOAT>(b, 0), half_of<BFLOAT>(b, 1)};
}
}  // namespace emu

DEVICE_FUNC uint4 load_once(const uint4* from) { return *from; }
DEVICE_FUNC unsigned mask_and_set(unsigned word, unsigned mask, unsigned set) { return (word & mask) | set; }

template <bool BFLOAT> __attribute__((noinline)) unsigned fma_pair(unsigned a, unsigned b, unsigned c) {
  unsigned pair = 0;
  for (int i = 0; i < 2; i++) {
    const float d = fmaf(emu::half_of<BFLOAT>(a, i), emu::half_of<BFLOAT>(b, i), emu::half_of<BFLOAT>(c, i));
    pair |= unsigned(BFLOAT ? __nv_bfloat16(d).bits : __half(d).bits) << 16 * i;
  }
  return pair;
}

template <bool BFLOAT> __attribute__((noinline)) void mma_16x8x16(
    float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1, EMU_SITE) {
  const emu::float4 d = emu::emu_warp_mma(
      emu::halves<BFLOAT>(a0, a1), emu::halves<BFLOAT>(a2, a3), emu::halves<BFLOAT>(b0, b1),
      {c[0], c[1], c[2], c[3]}, site);
  for (int i = 0; i < 4; i++) c[i] = d[i];
}
