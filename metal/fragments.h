// 8x8 SIMD-group matrices, filled from registers. A lane holds two neighbours of one row: columns
// 2 * pair and 2 * pair + 1. MLX's own matrix kernels rest on the same layout.
#include <metal_simdgroup_matrix>
#include "runs.h"

METAL_FUNC uint fragment_row(uint lane) {
  return ((lane >> 2) & 4) | ((lane >> 1) & 3);
}

METAL_FUNC uint fragment_pair(uint lane) {
  return ((lane >> 2) & 2) | (lane & 1);
}

// sum += a * b, each given by this lane's two elements. A is float or half.
template <typename A>
METAL_FUNC void multiply_add(thread float2& sum, metal::vec<A, 2> a, float2 b) {
  metal::simdgroup_matrix<A, 8, 8> left;
  metal::simdgroup_matrix<float, 8, 8> right, before, after;
  reinterpret_cast<thread metal::vec<A, 2>&>(left.thread_elements()) = a;
  reinterpret_cast<thread float2&>(right.thread_elements()) = b;
  reinterpret_cast<thread float2&>(before.thread_elements()) = sum;
  simdgroup_multiply_accumulate(after, left, right, before);
  sum = reinterpret_cast<thread float2&>(after.thread_elements());
}

// sum[i][j] += dot(A[i], B[j]) over 8 octets. The order of a dot product's terms is free, so each
// lane supplies whole octets and nothing is transposed through memory: octets 2 * pair and
// 2 * pair + 1 of A[row], and octet `row` of both B[2 * pair] and B[2 * pair + 1].
METAL_FUNC void multiply_octets(thread float2& sum, Octet a0, Octet a1, Octet b0, Octet b1) {
  UNROLL for (int j = 0; j < 8; j++) {
    multiply_add<float>(sum, float2(a0.at[j], a1.at[j]), float2(b0.at[j], b1.at[j]));
  }
}
