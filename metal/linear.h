// The core of the few-token linear kernels: x (tokens, inputs) times the transpose of a matrix
// (outputs, inputs), in float32.
//
// A threadgroup takes WIDTH outputs. Its SIMD-groups take turns along the inputs, which fills the
// GPU even when the outputs are few. Each leaves (TOKENS, WIDTH) partial sums in threadgroup
// memory. Every weight is loaded and unpacked by one lane, once for all tokens.
#include "runs.h"

// A thread's share of the work.
struct Share {
  uint tokens;
  uint inputs;
  uint outputs;
  uint first;  // the threadgroup's first output
  uint simds;
  uint simd;
  uint lane;
};

// The vector form, for exactly TOKENS tokens. Eight lanes read consecutive runs of an output's
// weights. A lane serves WIDTH / 4 outputs, and the four teams of eight read the same activations,
// so these cost one load for WIDTH outputs.
template <typename T, int BITS, int GROUP, int TOKENS, int WIDTH, typename W, typename S>
METAL_FUNC void vector_sums(
    threadgroup float* sums, const device T* x, const device W* w, S scales, S biases, Share my) {
  constexpr int OCTETS = BITS == 0 ? 1 : BITS == 8 ? 2 : 4;
  constexpr int OUTS = WIDTH / 4;
  const uint runs = my.inputs / (8 * OCTETS);
  const uint column = my.lane / 8 * OUTS;

  // Outputs past the end repeat the last one, so the loop has no branch.
  uint starts[OUTS];
  UNROLL for (int o = 0; o < OUTS; o++) {
    starts[o] = min(my.first + column + o, my.outputs - 1) * runs;
  }

  float sum[TOKENS][OUTS] = {};
  for (uint run = my.simd * 8 + my.lane % 8; run < runs; run += my.simds * 8) {
    Run<T, BITS, 8 * OCTETS> packed[OUTS];
    UNROLL for (int o = 0; o < OUTS; o++) {
      packed[o] = load_run<T, BITS, GROUP, 8 * OCTETS>(w, scales, biases, starts[o] + run);
    }
    UNROLL for (int i = 0; i < OCTETS; i++) {
      Octet xs[TOKENS];
      UNROLL for (int r = 0; r < TOKENS; r++) xs[r] = load_octet(x, (r * runs + run) * OCTETS + i);
      UNROLL for (int o = 0; o < OUTS; o++) {
        const Octet weights = unpack_octet(packed[o], i);
        UNROLL for (int r = 0; r < TOKENS; r++) sum[r][o] = add_products(sum[r][o], weights, xs[r]);
      }
    }
  }

  UNROLL for (int r = 0; r < TOKENS; r++) {
    UNROLL for (int o = 0; o < OUTS; o++) {
      const float total = sum_lanes<8>(sum[r][o]);
      if (my.lane % 8 == 0) sums[r * WIDTH + column + o] = total;
    }
  }
}

// Element `at` of the threadgroup's (TOKENS, WIDTH) result. A barrier must come first.
template <int TOKENS, int WIDTH>
METAL_FUNC float total_sum(const threadgroup float* sums, uint at, uint simds) {
  float total = sums[at];
  for (uint simd = 1; simd < simds; simd++) total += sums[simd * (TOKENS * WIDTH) + at];
  return total;
}

// `shape` and `ndim` are those of x, whose leading axes all count as tokens.
METAL_FUNC Share share_of(
    const constant int* shape, int ndim, int outputs, uint first, uint simds, uint simd,
    uint lane) {
  uint tokens = 1;
  for (int axis = 0; axis < ndim - 1; axis++) tokens *= uint(shape[axis]);
  const Share share = {tokens, uint(shape[ndim - 1]), uint(outputs), first, simds, simd, lane};
  return share;
}

// For one row and one matrix of a stack, which is read as a tall matrix that ends with that one.
METAL_FUNC Share expert_share(
    uint expert, uint inputs, uint outputs, uint first, uint simds, uint simd, uint lane) {
  const uint start = expert * outputs;
  const Share share = {1, inputs, start + outputs, start + first, simds, simd, lane};
  return share;
}
