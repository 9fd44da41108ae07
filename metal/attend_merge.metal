// Joins the spans of attend.metal: partial (heads, q_len, spans, D + 4) to out (1, q_len, heads,
// D), the layout that the output projection reads.
//
// The grid is (column, query, head), a thread to an element, so neighbouring lanes read
// neighbouring floats. Spans are added in order, and one that a query cannot see adds exactly 0.

const uint3 place = thread_position_in_grid;
const uint heads = uint(partial_shape[0]), q_len = uint(partial_shape[1]);
const uint spans = uint(partial_shape[2]), pitch = uint(partial_shape[3]), size = pitch - 4;
const device float* entries = partial + size_t(place.z * q_len + place.y) * (spans * pitch);

float top = Limits<float>::finite_min;
for (uint span = 0; span < spans; span++) top = max(top, entries[span * pitch + size]);

float sum = 0.0f, total = 0.0f;
for (uint span = 0; span < spans; span++) {
  const device float* entry = entries + span * pitch;
  const float fade = metal::fast::exp(entry[size] - top);
  sum = fma(entry[place.x], fade, sum);
  total = fma(entry[size + 1], fade, total);
}
out[(place.y * heads + place.z) * size + place.x] = T(sum / total);
