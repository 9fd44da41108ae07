// The gated delta rule on one row of a head's state, which LANES neighbouring lanes share.
#include "lanes.cuh"

template <typename T>
struct alignas(4 * sizeof(T)) Four {
  T at[4];
};

// A lane's part of a key, a query or a row of the state: every LANES-th four elements, so that
// neighbouring lanes read neighbouring bytes.
template <typename T, int KEY_SIZE, int LANES>
struct Part {
  static constexpr int SIZE = KEY_SIZE / LANES;
  Four<T> fours[SIZE / 4];

  DEVICE_FUNC T& operator[](int i) { return fours[i / 4].at[i % 4]; }

  DEVICE_FUNC void load(const T* row) {
    const T* own = row + threadIdx.x % LANES * 4;
    if (starts_on(row, sizeof(Four<T>))) {
      UNROLL for (int i = 0; i < SIZE / 4; i++) {
        fours[i] = reinterpret_cast<const Four<T>*>(own)[i * LANES];
      }
    } else {
      UNROLL for (int i = 0; i < SIZE; i++) (*this)[i] = own[i / 4 * 4 * LANES + i % 4];
    }
  }

  DEVICE_FUNC void store(T* row) const {
    UNROLL for (int i = 0; i < SIZE / 4; i++) {
      reinterpret_cast<Four<T>*>(row)[i * LANES + threadIdx.x % LANES] = fours[i];
    }
  }
};

// Element (0, token, head) of an array that need not be contiguous.
template <typename T, typename Strides>
DEVICE_FUNC float strided_at(const T* from, const Strides& strides, int token, int head) {
  return float(from[token * strides[1] + head * strides[2]]);
}

template <typename T, int KEY_SIZE, int LANES>
DEVICE_FUNC float dot(Part<float, KEY_SIZE, LANES>& state, Part<T, KEY_SIZE, LANES>& other) {
  float sums[2] = {};  // two chains, as a prompt's tokens wait for each other
  UNROLL for (int i = 0; i < KEY_SIZE / LANES; i++) {
    sums[i % 2] = fmaf(state[i], float(other[i]), sums[i % 2]);
  }
  return sum_lanes<LANES>(sums[0] + sums[1]);
}

// state = decay * state + beta * (value - dot(decay * state, key)) * key
template <typename T, int KEY_SIZE, int LANES>
DEVICE_FUNC void delta_step(
    Part<float, KEY_SIZE, LANES>& state, const T* key_row, float value, float decay, float beta) {
  Part<T, KEY_SIZE, LANES> key;
  key.load(key_row);
  UNROLL for (int i = 0; i < KEY_SIZE / LANES; i++) state[i] *= decay;
  const float change = (value - dot(state, key)) * beta;
  UNROLL for (int i = 0; i < KEY_SIZE / LANES; i++) {
    state[i] = fmaf(float(key[i]), change, state[i]);
  }
}
