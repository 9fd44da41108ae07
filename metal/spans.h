// What both forms of attention share: a span of the context, and which of its tokens a query sees.
#include "runs.h"

struct Span {
  bool in_tail;  // the spans of a tail follow those of the keys
  uint tokens;  // in the buffers that it lies in
  uint begin;
  uint end;
};

METAL_FUNC Span span_at(uint index, uint size, uint keys, uint tail) {
  const uint own = (keys + size - 1) / size;
  const bool in_tail = index >= own;
  const uint tokens = in_tail ? tail : keys, begin = (index - (in_tail ? own : 0u)) * size;
  const Span span = {in_tail, tokens, begin, min(begin + size, tokens)};
  return span;
}

// Where one head's tokens lie in a buffer, counted in runs of COUNT values.
struct Rows {
  uint first;
  uint pitch;
};

template <int BITS, int COUNT>
METAL_FUNC Rows rows_of(const constant int64_t* strides, uint head) {
  constexpr int ELEMENTS = COUNT * (BITS ? BITS : 32) / 32;
  const Rows rows = {uint(head * strides[1] / ELEMENTS), uint(strides[2] / ELEMENTS)};
  return rows;
}

// The last `rows` tokens are a tree, or a chain. A query sees the text before them, and those on
// its `path`, which has a bit for each. Of all these it sees only the last `window`.
struct Sight {
  uint hidden;
  uint top;
  uint end;
  uint path;
};

METAL_FUNC Sight sight_of(Span span, uint rows, uint path, uint window) {
  const uint top = span.tokens - rows, seen = top + popcount(path);
  const Sight sight = {seen - min(seen, window), top, span.end, path};
  return sight;
}

METAL_FUNC bool sees(Sight sight, uint token) {
  const bool on_path = (sight.path >> ((token - sight.top) % 32)) & 1;
  return token >= sight.hidden && token < sight.end && (token < sight.top || on_path);
}
