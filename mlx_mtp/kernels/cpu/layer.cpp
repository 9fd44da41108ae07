// A decoder layer, and its second half alone, each as one operation made of the other kernels.
// For a small model, MLX takes nearly as long to schedule an operation as a kernel takes to run.
#include "simd.h"
#include "tensor.h"

KERNEL linear(const Call&);
KERNEL swiglu(const Call&);
KERNEL append(const Call&);
KERNEL attention(const Call&);

namespace {

// Room for an intermediate result with the tokens and the type of x.
Tensor like(const Tensor& x, int64_t cols, Scratch& scratch) { return {scratch.take(x.rows * cols), x.rows, cols, x.type}; }

// out = residual + weight(x)
void add_projection(const Call& call, const Tensor& residual, const Tensor* weight, const Tensor& x, const Tensor& out) {
  const Tensor in[] = {x, {}, residual, weight[0], weight[1], weight[2], weight[3]};
  linear({in, &out, 1, call.args, call.threads});
}

}  // namespace

// In: those of `swiglu`, then the down weight. Arguments: eps.
KERNEL add_feed_forward(const Call& call) {
  thread_local Scratch scratch;
  const Tensor &x = call.in[0], hidden = like(x, call.in[2].rows, scratch);
  swiglu({call.in, &hidden, 1, call.args, call.threads});
  add_projection(call, x, call.in + 10, hidden, call.out[0]);
}

// A Llama layer. The requests' tokens lie end to end in x. The projections take them all, and each
// request attends alone.
// In: each request's key and value buffers to update, each one's prefix keys? and values?, periods?,
// x, the two gains, then the query, key, value, output, gate, up and down weights.
// Arguments: the two eps, then for each request its query length and `attention`'s nine.
KERNEL decoder_layer(const Call& call) {
  thread_local Scratch scratch[5];
  const int requests = call.outputs / 2;
  const Tensor *shared = call.in + 4 * requests, &periods = shared[0], &x = shared[1], *gains = shared + 2, *weights = shared + 4;
  Tensor projecting[15] = {x, gains[0]}, qkv[3];
  std::copy_n(weights, 12, projecting + 3);
  for (int i = 0; i < 3; i++) qkv[i] = like(x, weights[4 * i].rows, scratch[i]);
  linear({projecting, qkv, 3, call.args, call.threads});

  const Tensor attended = like(x, qkv[0].cols, scratch[3]);
  for (int64_t request = 0, first = 0; request < requests; request++) {
    const double *args = call.args + 3 + 10 * request, length = args[-1], batch = args[4], cached = args[6] - length;
    const int64_t rows = batch * length;
    const auto own = [&](const Tensor& all) { return Tensor{all.at(first), rows, all.cols, all.type}; };
    const Tensor *buffers = call.out + 2 * request, *prefix = call.in + 2 * (requests + request);
    const double rotated[] = {args[0], args[1], args[2], args[3], batch, cached}, plain[] = {0, 0, 1, 1, batch, cached};
    const Tensor keys[] = {{}, own(qkv[1]), periods}, values[] = {{}, own(qkv[2]), {}};
    append({keys, buffers, 1, rotated, 1});
    append({values, buffers + 1, 1, plain, 1});

    const Tensor in[] = {own(qkv[0]), periods, prefix[0], prefix[1], buffers[0], buffers[1]}, out = own(attended);
    attention({in, &out, 1, args, call.threads});
    first += rows;
  }

  Tensor feeding[14] = {like(x, x.cols, scratch[4]), gains[1]};
  std::copy_n(weights + 16, 12, feeding + 2);
  add_projection(call, x, weights + 12, attended, feeding[0]);
  add_feed_forward({feeding, call.out + 2 * requests, 1, call.args + 1, call.threads});
}
