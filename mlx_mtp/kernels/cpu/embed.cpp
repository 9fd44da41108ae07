// Rows of a quantised embedding. MLX dequantises on a CPU in some sixty operations, and scheduling
// those takes longer than scheduling all the layers.
#include "matmul.h"
#include "rows.h"

// In: 32-bit token ids, then a weight in the affine format.
KERNEL embed(const Call& call) {
  const Tensor &ids = call.in[0], &out = call.out[0];
  const Weight& w = *reinterpret_cast<const Weight*>(call.in + 1);
  const int64_t width = out.cols, groups = w.scales.cols, group_size = width / groups, bits = w.matrix.cols * 32 / width;
  thread_local Scratch scratch;
  float *values = scratch.take(width + 2 * groups), *scales = values + width, *biases = scales + groups;
  for (int64_t token = 0; token < out.rows; token++) {
    const int64_t id = load<int32_t>(ids.at(0, token));
    const int64_t row = std::clamp<int64_t>(id < 0 ? id + w.matrix.rows : id, 0, w.matrix.rows - 1);
    read(w.scales, row, 0, groups, scales), read(w.biases, row, 0, groups, biases);
    const char* packed = w.matrix.at(row);
    uint32_t held = 0;
    for (int64_t group = 0, i = 0, held_bits = 0; group < groups; group++)
      for (; i < (group + 1) * group_size; i++, held >>= bits, held_bits -= bits) {
        if (held_bits < bits) held |= load<uint8_t>(packed++) << held_bits, held_bits += 8;
        values[i] = (held & ((1 << bits) - 1)) * scales[group];
      }
    // As in MLX, the product is rounded before the bias is added.
    write(out, token, 0, width, values), read(out, token, 0, width, values);
    for (int64_t group = 0, i = 0; group < groups; group++)
      for (; i < (group + 1) * group_size; i++) values[i] += biases[group];
    write(out, token, 0, width, values);
  }
}
