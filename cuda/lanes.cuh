// What every kernel needs.
#include "ptx.cuh"

#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

constexpr unsigned ALL_LANES = 0xFFFFFFFFu;

DEVICE_FUNC bool starts_on(const void* at, unsigned bytes) {
  return reinterpret_cast<unsigned long long>(at) % bytes == 0;
}

// Each of LANES neighbouring lanes gets their sum.
template <int LANES>
DEVICE_FUNC float sum_lanes(float own) {
  UNROLL for (int step = 1; step < LANES; step *= 2) own += __shfl_xor_sync(ALL_LANES, own, step);
  return own;
}
