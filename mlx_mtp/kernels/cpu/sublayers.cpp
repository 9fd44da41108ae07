// The two halves of a decoder layer, each as one operation made of the other kernels.
// For a small model, MLX takes nearly as long to schedule an operation as a kernel takes to run.
#include "simd.h"
#include "tensor.h"

KERNEL linear(const Call&);
KERNEL swiglu(const Call&);
KERNEL append(const Call&);
KERNEL attention(const Call&);

namespace {

// Room for an intermediate result with the rows and the type of x.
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

// The requests' tokens lie end to end in x. The projections take them all, and each request attends alone.
// In: each request's key and value buffers to update, each one's prefix keys? and values?, periods?,
// those of `linear` for the query, key and value weights, and the output weight.
// Arguments: eps, then for each request its query length and `attention`'s nine.
KERNEL add_attention(const Call& call) {
  thread_local Scratch scratch[4];
  const int requests = call.outputs / 2;
  const Tensor &periods = call.in[4 * requests], *projecting = &periods + 1, &x = projecting[0];
  Tensor qkv[3];
  for (int i = 0; i < 3; i++) qkv[i] = like(x, projecting[3 + 4 * i].rows, scratch[i]);
  linear({projecting, qkv, 3, call.args, call.threads});

  const Tensor attended = like(x, qkv[0].cols, scratch[3]);
  for (int64_t request = 0, first = 0; request < requests; request++) {
    const double *args = call.args + 2 + 10 * request, length = args[-1], batch = args[4], held = args[6] - length;
    const int64_t rows = batch * length;
    const auto own = [&](const Tensor& all) { return Tensor{all.at(first), rows, all.cols, all.type}; };
    const Tensor *buffers = call.out + 2 * request, *prefix = call.in + 2 * (requests + request);
    const double turned[] = {args[0], args[1], args[2], args[3], batch, held}, plain[] = {0, 0, 1, 1, batch, held};
    const Tensor keys[] = {{}, own(qkv[1]), periods}, values[] = {{}, own(qkv[2]), {}};
    append({keys, buffers, 1, turned, 1});
    append({values, buffers + 1, 1, plain, 1});

    const Tensor in[] = {own(qkv[0]), periods, prefix[0], prefix[1], buffers[0], buffers[1]}, out = own(attended);
    attention({in, &out, 1, args, call.threads});
    first += rows;
  }
  add_projection(call, x, projecting + 15, attended, call.out[2 * requests]);
}
