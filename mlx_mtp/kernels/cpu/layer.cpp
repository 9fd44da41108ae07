// Decoder layers, and the second half of one alone, each as one operation made of the other kernels.
// For a small model, MLX takes nearly as long to schedule an operation as a kernel takes to run.
#include <algorithm>
#include <vector>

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

namespace {

// A Llama layer's input slots and arguments.
struct Layer { Tensor periods, gains[2], weights[7][4]; };
struct Settings { double eps[2], shift, dims, base, rope_scale, kv_heads, scale; };

// One request's cache in one layer: its key and value buffers, its prefix's, and their two lengths.
struct Cache {
  const Tensor *buffers, *prefix;
  const double* lengths;
};

// `qkv` and `out` hold one request's tokens, which `cache` counts already.
void attend_alone(const Call& call, const Layer& layer, const Settings& s, double batch, const Tensor* qkv, Cache cache, Tree tree,
                  const Tensor& out) {
  const double before = cache.lengths[0], after = cache.lengths[1], cached = after - out.rows / batch;
  const double position = before + cached + s.shift;
  double rotated[7 + Tree::MAX_ROWS] = {position, s.dims, s.base, s.rope_scale, batch, cached}, plain[] = {0, 0, 1, 1, batch, cached, 0};
  std::copy_n(tree.args, 1 + tree.rows(), rotated + 6);
  const Tensor keys[] = {{}, qkv[1], layer.periods}, values[] = {{}, qkv[2], {}};
  append({keys, cache.buffers, 1, rotated, 1});
  append({values, cache.buffers + 1, 1, plain, 1});

  double args[10 + Tree::MAX_ROWS] = {position, s.dims, s.base, s.rope_scale, batch, before, after, s.kv_heads, s.scale};
  std::copy_n(tree.args, 1 + tree.rows(), args + 9);
  const Tensor in[] = {qkv[0], layer.periods, cache.prefix[0], cache.prefix[1], cache.buffers[0], cache.buffers[1]};
  attention({in, &out, 1, args, call.threads});
}

}  // namespace

// Llama layers. The requests' tokens lie end to end in x. The projections take them all, and each
// request attends alone.
// In: the key and value buffers to update, by layer and then by request; their prefixes' keys? and
// values?; x; each `Layer`.
// Arguments: the batch, the number of requests, each one's query length, and each one's tree; then for
// each layer its `Settings`, and each request's two cache lengths.
KERNEL decoder_layers(const Call& call) {
  thread_local Scratch scratch[5];
  const int buffers = call.outputs - 1, batch = call.args[0], requests = call.args[1];
  const double* query_lengths = call.args + 2;
  const Tensor *x = call.in + 2 * buffers, *y = call.out + buffers;
  std::vector<Tree> trees = {{query_lengths + requests}};
  while (int(trees.size()) <= requests) trees.push_back({trees.back().args + 1 + trees.back().rows()});
  Cache cache = {call.out, call.in + buffers, trees.back().args};
  for (auto* layer = reinterpret_cast<const Layer*>(x + 1); cache.buffers < y; layer++, x = y) {
    const Settings& settings = *reinterpret_cast<const Settings*>(cache.lengths);
    cache.lengths += sizeof settings / sizeof(double);

    Tensor projecting[15] = {*x, layer->gains[0]}, qkv[3];
    std::memcpy(projecting + 3, layer->weights, 12 * sizeof(Tensor));
    for (int i = 0; i < 3; i++) qkv[i] = like(*x, layer->weights[i][0].rows, scratch[i]);
    linear({projecting, qkv, 3, settings.eps, call.threads});

    const Tensor attended = like(*x, qkv[0].cols, scratch[3]);
    for (int64_t request = 0, first = 0; request < requests; request++) {
      const int64_t rows = batch * query_lengths[request];
      const auto own = [&](const Tensor& all) { return Tensor{all.at(first), rows, all.cols, all.type}; };
      const Tensor parts[] = {own(qkv[0]), own(qkv[1]), own(qkv[2])};
      attend_alone(call, *layer, settings, batch, parts, cache, trees[request], own(attended));
      first += rows, cache = {cache.buffers + 2, cache.prefix + 2, cache.lengths + 2};
    }

    Tensor feeding[14] = {like(*x, x->cols, scratch[4]), layer->gains[1]};
    std::memcpy(feeding + 2, layer->weights + 4, 12 * sizeof(Tensor));
    add_projection(call, *x, layer->weights[3], attended, feeding[0]);
    add_feed_forward({feeding, y, 1, settings.eps + 1, call.threads});
  }
}
