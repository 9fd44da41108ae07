// Rope, the KV cache's append, and causal grouped-query attention.
// New rows are (batch, rows, heads * size). A cache buffer is (batch, heads, capacity, size), with
// size a multiple of 32.
//
// A task is one KV head and a tile of the queries that share it, so keys and values are decoded
// once for the tile.
#include "dots.h"
#include "pool.h"

namespace {

constexpr int MAX_HEAD_SIZE = 512;

// Turns the first `dims` numbers of a head, pairing i with i + dims / 2.
class Rope {
 public:
  // Arguments: the first row's position, dims, base, scale. `periods` replaces the base.
  Rope(const double* args, const Tensor& periods, int64_t rows) : half_(args[1] / 2) {
    thread_local Scratch scratch;
    table_ = scratch.take(rows * 2 * half_);
    for (int i = 0; i < half_; i++) {
      float rate = periods ? 1 / load<float>(periods.at(0, i)) : std::exp(-i * float(std::log(args[2]) / half_));
      for (int64_t row = 0; row < rows; row++) {
        float angle = float(args[0] + row) * float(args[3]) * rate;
        table_[2 * half_ * row + i] = std::cos(angle);
        table_[2 * half_ * row + half_ + i] = std::sin(angle);
      }
    }
  }

  void turn(float* __restrict head, int64_t row) const {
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

// The first `length` rows of each head of a pair of cache buffers.
struct Segment {
  const Tensor &keys, &values;
  int64_t length;
};

// out[m] += sum over s of weights[m][s] * values[s], in the format's order.
template <class Format, int M>
void mix(const float* weights, int64_t stride, const char* values, int64_t count, int size, float* out) {
  for (int d = 0; d < size; d += BLOCK) {
    Pair sums[M];
    UNROLL for (int m = 0; m < M; m++) sums[m] = {load(out + m * size + d), load(out + m * size + d + LANES)};
    for (int64_t s = 0; s < count; s++) {
      auto [a, b] = Format::decode(values + (s * size + d) * (Format::bits / 8));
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
  int batch, kv_heads;
  float scale;
  int size = segments[1].keys.cols;
  int group = queries.cols / size / kv_heads;
  int64_t new_rows = queries.rows / batch;

  // KV heads are numbered through the batch. The queries of one are numbered by row, then by head.
  int64_t row(int kv_head, int64_t query) const { return kv_head / kv_heads * new_rows + query / group; }
  int64_t column(int kv_head, int64_t query) const { return (kv_head % kv_heads * group + query % group) * size; }
  int64_t visible(int64_t query) const {
    return segments[0].length + segments[1].length - new_rows + query / group + 1;
  }

  // Calls `run(segment, the head's first row, keys before it, keys in it)` on the first `count` keys.
  template <class Function> void for_each_segment(int kv_head, int64_t count, Function run) const {
    int64_t before = 0;
    for (const Segment& s : segments) {
      if (s.length) run(s, s.keys.rows / (batch * kv_heads) * kv_head, before, std::min(s.length, count - before));
      before += s.length;
    }
  }

  template <class Format> void run_tile(int kv_head, int64_t first) const {
    const int rows = std::min<int64_t>(TILE_ROWS, new_rows * group - first);
    const int64_t count = visible(first + rows - 1), stride = whole_vectors(count);
    thread_local Scratch scratch;
    float* heads = scratch.take(TILE_ROWS * (size + stride));
    float* weights = heads + TILE_ROWS * size;

    for (int m = 0; m < rows; m++) {
      read(queries, row(kv_head, first + m), column(kv_head, first + m), size, heads + m * size);
      rope.turn(heads + m * size, (first + m) / group);
    }
    for (int i = 0; i < rows * size; i++) heads[i] *= scale;
    arrange<Format>(heads, rows * size);
    for_each_segment(kv_head, count, [&](const Segment& s, int64_t start, int64_t before, int64_t length) {
      dots<Format>(heads, rows, {s.keys.at(start), size}, length, weights + before, stride);
    });

    float totals[TILE_ROWS];
    for (int m = 0; m < rows; m++) {
      std::fill(weights + m * stride + visible(first + m), weights + (m + 1) * stride, -INFINITY);
      totals[m] = exponentiate(weights + m * stride, stride).second;
    }

    constexpr decltype(&mix<Format, 1>) by_rows[] = {mix<Format, 1>, mix<Format, 2>, mix<Format, 3>, mix<Format, 4>};
    std::fill_n(heads, rows * size, 0);
    for_each_segment(kv_head, count, [&](const Segment& s, int64_t start, int64_t before, int64_t length) {
      // `mix` passes over the values several times, so give it what the first-level cache holds.
      for (int64_t done = 0, step = 4096 / size; done < length; done += step)
        by_rows[rows - 1](weights + before + done, stride, s.values.at(start + done), std::min(step, length - done), size, heads);
    });
    arrange<Format, true>(heads, rows * size);
    for (int m = 0; m < rows; m++) {
      for (int d = 0; d < size; d++) heads[m * size + d] /= totals[m];
      write(out, row(kv_head, first + m), column(kv_head, first + m), size, heads + m * size);
    }
  }
};

}  // namespace

// In: the buffer to update, new rows, periods?. Arguments: the rope's four, the batch, the rows held.
KERNEL append(const Call& call) {
  const Tensor &rows = call.in[1], &buffer = call.out[0];
  const int64_t size = buffer.cols, heads = rows.cols / size, batch = call.args[4], held = call.args[5];
  const int64_t new_rows = rows.rows / batch, capacity = buffer.rows / (batch * heads);
  Rope rope(call.args, call.in[2], new_rows);
  for (int64_t h = 0; h < batch * heads; h++)
    for (int64_t row = 0; row < new_rows; row++) {
      float head[MAX_HEAD_SIZE];
      read(rows, h / heads * new_rows + row, h % heads * size, size, head);
      rope.turn(head, row);
      write(buffer, h * capacity + held + row, 0, size, head);
    }
}

// In: queries, periods?, a prefix's keys? and values?, the keys and values that end with the new rows.
// Arguments: the rope's four, the batch, the two lengths, KV heads, scale.
KERNEL attention(const Call& call) {
  const Tensor* in = call.in;
  const double* args = call.args;
  const int batch = args[4];
  const Attention job = {in[0], call.out[0], {{in[2], in[3], int64_t(args[5])}, {in[4], in[5], int64_t(args[6])}},
                         Rope(args, in[1], in[0].rows / batch), batch, int(args[7]), float(args[8])};
  const int64_t tiles = (job.new_rows * job.group + TILE_ROWS - 1) / TILE_ROWS;
  with_float_format(in[4].type, [&]<class Format>(Format) {
    pool().run(call.threads, batch * job.kv_heads * tiles,
               [&](int64_t task) { job.run_tile<Format>(task / tiles, task % tiles * TILE_ROWS); });
  });
}
