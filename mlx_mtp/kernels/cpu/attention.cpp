// Rope, the KV cache's append, and grouped-query attention, which may have a sliding window.
// The last keys may be the rows of a tree, of which the new tokens are the last.
// New tokens are (batch, tokens, heads * size). A cache buffer is (batch, heads, capacity, size), with
// size a multiple of 32.
//
// A task is one KV head and a tile of the queries that share it, so keys and values are decoded
// once for the tile.
#include "dots.h"
#include "pool.h"

namespace {

constexpr int MAX_HEAD_SIZE = 512, TILE_QUERIES = 4;
constexpr int CACHED_NUMBERS = 4096;  // of keys or values, which the first-level cache holds

// Rotates the first `dims` numbers of a head, pairing i with i + dims / 2.
class Rope {
 public:
  // Arguments: the first token's position, dims, base, scale. `periods` replaces the base.
  Rope(const double* args, const Tensor& periods, int64_t tokens, Tree tree) : half_(args[1] / 2) {
    thread_local Scratch scratch;
    table_ = scratch.take(tokens * 2 * half_);
    for (int i = 0; i < half_; i++) {
      float rate = periods ? 1 / load<float>(periods.at(0, i)) : std::exp(-i * float(std::log(args[2]) / half_));
      for (int64_t row = 0, cached = tree.rows() - tokens; row < tokens; row++) {
        float angle = float(args[0] + (tree.rows() ? tree.depth(cached + row) - cached : row)) * float(args[3]) * rate;
        table_[2 * half_ * row + i] = std::cos(angle);
        table_[2 * half_ * row + half_ + i] = std::sin(angle);
      }
    }
  }

  void rotate(float* __restrict head, int64_t row) const {
    const float *cos = table_ + 2 * half_ * row, *sin = cos + half_;
    for (int i = 0; i < half_; i++) {
      float a = head[i], b = head[half_ + i];
      head[i] = a * cos[i] - b * sin[i];
      head[half_ + i] = a * sin[i] + b * cos[i];
    }
  }

 private:
  int half_;
  float* table_;
};

// A cache buffer. A quantised one has scales and biases.
struct Buffer {
  Tensor rows, scales = {}, biases = {};

  // So many rows of `size` numbers: where they lie, or if they are quantised, as floats in `room`.
  const char* fetch(int64_t first, int64_t count, int size, float* room) const {
    if (!scales) return rows.at(first);
    for (int64_t i = 0; i < count; i++)
      read_scaled(rows, scales, first + i, size, room + i * size), add_biases(biases, first + i, size, room + i * size);
    return reinterpret_cast<const char*>(room);
  }
};

// The first `length` tokens of each head of a pair of cache buffers.
struct Segment {
  Buffer keys, values;
  int64_t length;
};

// out[m] += sum over s of weights[m][s] * values[s], in the format's order.
template <class Format, int M>
void mix(const float* weights, int64_t stride, const char* values, int64_t count, int size, float* out) {
  for (int d = 0; d < size; d += BLOCK) {
    struct { Floats a, b; } sums[M];
    UNROLL for (int m = 0; m < M; m++) sums[m] = {load(out + m * size + d), load(out + m * size + d + LANES)};
    for (int64_t s = 0; s < count; s++) {
      const char* block = values + (s * size + d) * (Format::bits / 8);
      const Floats a = Format::decode(block, 0), b = Format::decode(block, 1);
      UNROLL for (int m = 0; m < M; m++) {
        sums[m].a += weights[m * stride + s] * a;
        sums[m].b += weights[m * stride + s] * b;
      }
    }
    UNROLL for (int m = 0; m < M; m++) store(out + m * size + d, sums[m].a), store(out + m * size + d + LANES, sums[m].b);
  }
}

struct Attention {
  const Tensor &queries, &out;
  Segment segments[2];
  Rope rope;
  int batch, kv_heads, size;
  float scale;
  Tree tree;
  bool causal = true;
  int64_t window = INT64_MAX;
  int group = queries.cols / size / kv_heads;
  int64_t new_tokens = queries.rows / batch;

  bool quantised() const { return bool(segments[1].keys.scales); }

  // KV heads are numbered through the batch. The queries of one are numbered by token, then by head.
  int64_t row(int kv_head, int64_t query) const { return kv_head / kv_heads * new_tokens + query / group; }
  int64_t column(int kv_head, int64_t query) const { return (kv_head % kv_heads * group + query % group) * size; }

  int64_t top = segments[0].length + segments[1].length - tree.rows();  // the keys before any tree
  int tree_row(int64_t query) const { return tree.rows() - new_tokens + query / group; }

  // A query sees no key from `stored_end` on, and it sees the positions from `begin` up to `end`.
  int64_t stored_end(int64_t query) const { return top + tree.rows() - (causal ? new_tokens - 1 - query / group : 0); }
  int64_t end(int64_t query) const { return tree.rows() ? top + tree.depth(tree_row(query)) + 1 : stored_end(query); }
  int64_t begin(int64_t query) const { return std::max<int64_t>(0, end(query) - window); }

  // The rows of the tree that a query sees, from the top down. Returns how many there are.
  int ancestors(int64_t query, int* path) const {
    const int count = tree.rows() ? tree.depth(tree_row(query)) + 1 : 0;
    for (int at = count - 1, row = tree_row(query); at >= 0; row = tree.parent(row)) path[at--] = row;
    return count;
  }

  // Calls `run(segment, its first row to read, keys before that, keys to read)` on `count` keys
  // after the first `skipped`, at most `step` at a time.
  template <class Function> void for_each_run(int kv_head, int64_t skipped, int64_t count, int64_t step, Function run) const {
    int64_t before = 0;
    for (const Segment& s : segments) {
      const int64_t start = std::min(skipped, s.length), length = std::min(s.length - start, count - before);
      const int64_t first = s.keys.rows.rows / (batch * kv_heads) * kv_head + start;
      for (int64_t done = 0; done < length; done += step) run(s, first + done, before + done, std::min(step, length - done));
      before += length, skipped -= start;
    }
  }

  template <class Format> void run_tile(int kv_head, int64_t first) const {
    const int rows = std::min<int64_t>(TILE_QUERIES, new_tokens * group - first);
    const int64_t skipped = tree.rows() ? std::max<int64_t>(0, top + 1 - window) : begin(first);
    const int64_t count = stored_end(first + rows - 1) - skipped, stride = whole_vectors(count) + LANES;
    thread_local Scratch scratch;
    float* heads = scratch.take(TILE_QUERIES * (size + stride));
    float* weights = heads + TILE_QUERIES * size;

    for (int m = 0; m < rows; m++) {
      read(queries, row(kv_head, first + m), column(kv_head, first + m), size, heads + m * size);
      rope.rotate(heads + m * size, (first + m) / group);
    }
    for (int i = 0; i < rows * size; i++) heads[i] *= scale;
    arrange<Format>(heads, rows * size);
    alignas(64) float room[CACHED_NUMBERS];
    const int64_t step = CACHED_NUMBERS / size;
    for_each_run(kv_head, skipped, count, quantised() ? step : count, [&](const Segment& s, int64_t start, int64_t before, int64_t length) {
      dots<Format>(heads, rows, {s.keys.fetch(start, length, size, room), size}, length, weights + before, stride);
    });

    float totals[TILE_QUERIES];
    for (int m = 0; m < rows; m++) {
      // The sum starts at the query's own first key, and a tree's scores close up for it, so that its
      // order is the same in any tile and any tree.
      int path[Tree::MAX_ROWS];
      const int length = ancestors(first + m, path);
      float* branches = weights + m * stride + top - skipped;
      for (int at = 0; at < length; at++) branches[at] = branches[path[at]];
      float *all = weights + m * stride, *own = all + begin(first + m) - skipped;
      const int64_t seen = end(first + m) - begin(first + m), padded = whole_vectors(seen);
      std::fill(own + seen, own + padded, -INFINITY);
      totals[m] = exponentiate(own, padded).second;
      std::fill(all, own, 0), std::fill(own + padded, all + stride, 0);
      for (int at = length - 1; at >= 0; at--) std::swap(branches[at], branches[path[at]]);
    }

    constexpr decltype(&mix<Format, 1>) by_count[] = {mix<Format, 1>, mix<Format, 2>, mix<Format, 3>, mix<Format, 4>};
    std::fill_n(heads, rows * size, 0);
    // `mix` passes over the values several times, so give it what the first-level cache holds.
    for_each_run(kv_head, skipped, count, step, [&](const Segment& s, int64_t start, int64_t before, int64_t length) {
      by_count[rows - 1](weights + before, stride, s.values.fetch(start, length, size, room), length, size, heads);
    });
    arrange<Format, true>(heads, rows * size);
    for (int m = 0; m < rows; m++) {
      for (int d = 0; d < size; d++) heads[m * size + d] /= totals[m];
      write(out, row(kv_head, first + m), column(kv_head, first + m), size, heads + m * size);
    }
  }

  void run(int threads) const {
    const int64_t tiles = (new_tokens * group + TILE_QUERIES - 1) / TILE_QUERIES;
    with_float_format(quantised() ? Type::f32 : queries.type, [&]<class Format>(Format) {
      pool().run(threads, batch * kv_heads * tiles, [&](int64_t task) { run_tile<Format>(task / tiles, task % tiles * TILE_QUERIES); });
    });
  }
};

}  // namespace

// In: the buffer to update (or none, for a new one), new tokens, periods?. Arguments: the rope's four, the batch, the tokens cached,
// the tree.
KERNEL append(const Call& call) {
  const Tensor &rows = call.in[1], &buffer = call.out[0];
  const int64_t size = buffer.cols, heads = rows.cols / size, batch = call.args[4], cached = call.args[5];
  const int64_t new_tokens = rows.rows / batch, capacity = buffer.rows / (batch * heads);
  Rope rope(call.args, call.in[2], new_tokens, {call.args + 6});
  for (int64_t h = 0; h < batch * heads; h++)
    for (int64_t row = 0; row < new_tokens; row++) {
      float head[MAX_HEAD_SIZE];
      read(rows, h / heads * new_tokens + row, h % heads * size, size, head);
      rope.rotate(head, row);
      write(buffer, h * capacity + cached + row, 0, size, head);
    }
}

// In: queries, periods?, a prefix's keys? and values?, the keys and values that end with the new tokens.
// Arguments: the rope's four, the batch, the two lengths, KV heads, scale, the tree.
KERNEL attention(const Call& call) {
  const Tensor* in = call.in;
  const double* args = call.args;
  const int batch = args[4];
  const Attention job = {in[0], call.out[0], {{{in[2]}, {in[3]}, int64_t(args[5])}, {{in[4]}, {in[5]}, int64_t(args[6])}},
                         Rope(args, in[1], in[0].rows / batch, {args + 9}), batch, int(args[7]), int(in[4].cols), float(args[8]), {args + 9}};
  job.run(call.threads);
}

// `attention` for queries that have been rotated, as (batch, tokens, heads, size).
// In: queries, a prefix's keys? and values?, then keys and values, each with scales? and biases?.
// Arguments: the batch, heads, the two lengths, KV heads, scale, whether causal, the window or 0, the tree.
KERNEL attend(const Call& call) {
  const Tensor* in = call.in;
  const double *args = call.args, no_rope[] = {0, 0, 1, 1};
  const int batch = args[0], heads = args[1];
  auto by_token = [&](const Tensor& t) { return Tensor{t.data, t.rows / heads, t.cols * heads, t.type}; };
  const Tensor queries = by_token(in[0]), out = by_token(call.out[0]);
  const Segment prefix = {{in[1]}, {in[2]}, int64_t(args[2])}, own = {{in[3], in[4], in[5]}, {in[6], in[7], in[8]}, int64_t(args[3])};
  const Attention job = {queries, out, {prefix, own}, Rope(no_rope, {}, 0, {}),
                         batch, int(args[4]), int(in[0].cols), float(args[5]), {args + 8}, bool(args[6]), args[7] ? int64_t(args[7]) : INT64_MAX};
  job.run(call.threads);
}
