// A causal convolution of each channel, over a sequence that lies in three strided arrays.
#include "runs.h"

// The earlier window, then tokens of the past pass, then those of this one. Each array is
// (1, tokens, channels).
template <typename T>
struct Sequence {
  const device T* window;
  const device T* past;
  const device T* fresh;
  const constant int64_t* window_steps;
  const constant int64_t* past_steps;
  const constant int64_t* fresh_steps;
  uint past_start;
  uint fresh_start;
};

template <typename T>
struct Channels {
  const device T* values;
  uint step;
};

// Choosing an address, rather than branching around each load, lets the loads overlap.
template <typename T>
METAL_FUNC Channels<T> channels_at(Sequence<T> from, uint position) {
  const bool early = position < from.past_start, late = position >= from.fresh_start;
  const device T* values = early ? from.window : late ? from.fresh : from.past;
  const constant int64_t* steps =
      early ? from.window_steps : late ? from.fresh_steps : from.past_steps;
  const uint token = position - (early ? 0u : late ? from.fresh_start : from.past_start);
  const Channels<T> found = {values + token * uint(steps[1]), uint(steps[2])};
  return found;
}

// Every 32nd channel from `first`, over the inputs at TAPS positions.
template <int TAPS, int SPAN, typename T>
METAL_FUNC void convolve(
    thread float* sums, Sequence<T> sequence, const device T* taps, const thread uint* positions,
    uint first) {
  UNROLL for (int j = 0; j < SPAN; j++) sums[j] = 0.0f;
  UNROLL for (int tap = 0; tap < TAPS; tap++) {
    const Channels<T> from = channels_at(sequence, positions[tap]);
    UNROLL for (int j = 0; j < SPAN; j++) {
      const uint channel = first + 32 * j;
      const float input = float(from.values[channel * from.step]);
      sums[j] = fma(input, float(taps[channel * TAPS + tap]), sums[j]);
    }
  }
}
