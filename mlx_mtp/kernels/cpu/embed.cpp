// Rows of a quantised embedding. MLX dequantises on a CPU in some sixty operations, and scheduling
// those takes longer than scheduling all the layers.
#include "matmul.h"
#include "rows.h"

// In: 32-bit token ids, then a weight in the affine format.
KERNEL embed(const Call& call) {
  const Tensor &ids = call.in[0], &out = call.out[0];
  const Weight& w = *reinterpret_cast<const Weight*>(call.in + 1);
  const int64_t width = out.cols;
  thread_local Scratch scratch;
  float* values = scratch.take(width);
  for (int64_t token = 0; token < out.rows; token++) {
    const int64_t id = load<int32_t>(ids.at(0, token));
    const int64_t row = std::clamp<int64_t>(id < 0 ? id + w.matrix.rows : id, 0, w.matrix.rows - 1);
    read_scaled(w.matrix, w.scales, row, width, values);
    // As in MLX, the product is rounded before the bias is added.
    write(out, token, 0, width, values), read(out, token, 0, width, values);
    add_biases(w.biases, row, width, values);
    write(out, token, 0, width, values);
  }
}
