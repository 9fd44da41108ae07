// All of the inline PTX. The emulator puts its own definitions in place of this file.

#define DEVICE_FUNC __device__ __forceinline__

// For bytes that are read once: they stay out of L1, which is left to the activations and scales.
DEVICE_FUNC uint4 load_once(const uint4* from) {
  uint4 v;
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from));
  return v;
}

// (word & mask) | set. Written so in C++, with two constants, it takes two instructions.
DEVICE_FUNC unsigned mask_and_set(unsigned word, unsigned mask, unsigned set) {
  unsigned d;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(d) : "r"(word), "r"(mask), "r"(set));
  return d;
}

// a * b + c on words that each hold two bfloat16 or two float16.
template <bool BFLOAT>
DEVICE_FUNC unsigned fma_pair(unsigned a, unsigned b, unsigned c) {
  unsigned d;
  if constexpr (BFLOAT) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

// c (16, 8) += a (16, 16) times b (16, 8), by a whole warp. With g = lane / 4 and t = lane % 4:
//   a0, a2   row g of a, columns 2t and 2t + 1, then those + 8;  a1, a3: the same of row g + 8
//   b0, b1   column g of b, rows 2t and 2t + 1, then those + 8
//   c        row g, then row g + 8, columns 2t and 2t + 1
#define MMA(TYPE)                                                                         \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "             \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"          \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                           \
               : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))

template <bool BFLOAT>
DEVICE_FUNC void mma_16x8x16(
    float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  if constexpr (BFLOAT) MMA("bf16");
  else MMA("f16");
}
