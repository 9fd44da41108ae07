// Loads runs of consecutive values, plain (BITS = 0) or in MLX's affine quantisation, and turns
// them into floats eight at a time. Runs are counted in 32 bits from the start of their buffer.
// Buffers must start on a boundary of 16 bytes, as whole arrays and slices of whole rows do.

#define UNROLL _Pragma("clang loop unroll(full)")

struct Octet {
  float at[8];
};

// COUNT values, still packed. A run never crosses a quantisation group.
template <typename T, int BITS, int COUNT>
struct Run {
  uint words[COUNT * (BITS ? BITS : 8 * sizeof(T)) / 32];
  float scale;
  float bias;
};

template <int WORDS>
METAL_FUNC void load_words(thread uint* words, const device uint* base, uint index) {
  if constexpr (WORDS % 2) {
    UNROLL for (int i = 0; i < WORDS; i++) words[i] = base[index * WORDS + i];
  } else if constexpr (WORDS % 4) {
    UNROLL for (int i = 0; i < WORDS / 2; i++) {
      const uint2 two = ((const device uint2*)base)[index * (WORDS / 2) + i];
      UNROLL for (int j = 0; j < 2; j++) words[2 * i + j] = two[j];
    }
  } else {
    UNROLL for (int i = 0; i < WORDS / 4; i++) {
      const uint4 four = ((const device uint4*)base)[index * (WORDS / 4) + i];
      UNROLL for (int j = 0; j < 4; j++) words[4 * i + j] = four[j];
    }
  }
}

// S is a pointer type: MLX puts inputs of under 8 elements in the constant address space.
template <typename T, int BITS, int GROUP, int COUNT, typename W, typename S>
METAL_FUNC Run<T, BITS, COUNT> load_run(const device W* values, S scales, S biases, uint index) {
  Run<T, BITS, COUNT> run = {};
  load_words<int(sizeof(run.words) / 4)>(run.words, (const device uint*)values, index);
  if constexpr (BITS != 0) {
    run.scale = float(scales[index / (GROUP / COUNT)]);
    run.bias = float(biases[index / (GROUP / COUNT)]);
  }
  return run;
}

// The two fields of `word` under MASK, without an integer-to-float conversion: ORed into the
// mantissa of the half BASE, whose last place there is 1, a field reads as BASE + field.
template <uint MASK, uint BASE_BITS>
METAL_FUNC half2 raised_pair(uint word) {
  return as_type<half2>((word & (MASK * 0x10001u)) | (BASE_BITS * 0x10001u));
}

template <typename T, uint MASK, uint BASE_BITS, int BASE>
METAL_FUNC float2 dequantise_pair(uint word, float scale, float bias) {
  const half2 raised = raised_pair<MASK, BASE_BITS>(word);
  if constexpr (sizeof(T) == 2) {
    // A 16-bit scale and bias leave room in a float to take BASE off once per run.
    const float lowered = fma(-float(BASE), scale, bias);
    return float2(fma(float(raised.x), scale, lowered), fma(float(raised.y), scale, lowered));
  } else {
    const float x = float(raised.x) - float(BASE), y = float(raised.y) - float(BASE);
    return float2(fma(x, scale, bias), fma(y, scale, bias));
  }
}

// Values 8 * i to 8 * i + 7 of a run.
template <typename T, int BITS, int COUNT>
METAL_FUNC Octet unpack_octet(Run<T, BITS, COUNT> run, int i) {
  Octet out;
  if constexpr (BITS == 4) {
    UNROLL for (int j = 0; j < 2; j++) {
      const uint word = run.words[i] >> (8 * j);
      const float2 low = dequantise_pair<T, 0x0Fu, 0x6400u, 1024>(word, run.scale, run.bias);
      const float2 high = dequantise_pair<T, 0xF0u, 0x5400u, 64>(word, run.scale, run.bias);
      out.at[2 * j] = low.x;
      out.at[2 * j + 1] = high.x;
      out.at[2 * j + 4] = low.y;
      out.at[2 * j + 5] = high.y;
    }
  } else if constexpr (BITS == 8) {
    UNROLL for (int j = 0; j < 4; j++) {
      const uint word = run.words[2 * i + j / 2] >> (8 * (j % 2));
      const float2 pair = dequantise_pair<T, 0xFFu, 0x6400u, 1024>(word, run.scale, run.bias);
      out.at[j / 2 * 4 + j % 2] = pair.x;
      out.at[j / 2 * 4 + j % 2 + 2] = pair.y;
    }
  } else if constexpr (BITS != 0) {
    UNROLL for (int j = 0; j < 8; j++) {
      const int word = (8 * i + j) * BITS / 32, shift = (8 * i + j) * BITS % 32;
      uint field = run.words[word] >> shift;
      if (shift + BITS > 32) field |= run.words[word + 1] << (32 - shift);
      const float raised = as_type<float>((field & ((1u << BITS) - 1)) | 0x4B000000u);
      out.at[j] = fma(raised - 8388608.0f, run.scale, run.bias);  // the same trick, with 2^23
    }
  } else if constexpr (sizeof(T) == 4) {
    UNROLL for (int j = 0; j < 8; j++) out.at[j] = as_type<float>(run.words[8 * i + j]);
  } else if constexpr (metal::is_same_v<T, half>) {
    UNROLL for (int j = 0; j < 4; j++) {
      const half2 pair = as_type<half2>(run.words[4 * i + j]);
      out.at[2 * j] = float(pair.x);
      out.at[2 * j + 1] = float(pair.y);
    }
  } else {
    // A bfloat is the top half of a float. M1 and M2 have no bfloat arithmetic.
    UNROLL for (int j = 0; j < 4; j++) {
      out.at[2 * j] = as_type<float>(run.words[4 * i + j] << 16);
      out.at[2 * j + 1] = as_type<float>(run.words[4 * i + j] & 0xFFFF0000u);
    }
  }
  return out;
}

// Values 8 * index to 8 * index + 7 of a plain buffer.
template <typename T>
METAL_FUNC Octet load_octet(const device T* values, uint index) {
  return unpack_octet(load_run<T, 0, 0, 8>(values, values, values, index), 0);
}

METAL_FUNC void store_octet(device float* to, Octet octet) {
  ((device float4*)to)[0] = float4(octet.at[0], octet.at[1], octet.at[2], octet.at[3]);
  ((device float4*)to)[1] = float4(octet.at[4], octet.at[5], octet.at[6], octet.at[7]);
}

METAL_FUNC float add_products(float sum, Octet a, Octet b) {
  UNROLL for (int j = 0; j < 8; j++) sum = fma(a.at[j], b.at[j], sum);
  return sum;
}

// The sum over each LANES neighbouring lanes, in all of them and in a fixed order.
template <int LANES>
METAL_FUNC float sum_lanes(float value) {
  UNROLL for (int bit = 1; bit < LANES; bit *= 2) value += simd_shuffle_xor(value, ushort(bit));
  return value;
}

template <int LANES>
METAL_FUNC float max_lanes(float value) {
  UNROLL for (int bit = 1; bit < LANES; bit *= 2) {
    value = max(value, simd_shuffle_xor(value, ushort(bit)));
  }
  return value;
}

// Element (0, row, column) of an array that need not be contiguous.
template <typename P>
METAL_FUNC float strided_at(P from, const constant int64_t* strides, uint row, uint column) {
  return float(from[int(row) * int(strides[1]) + int(column) * int(strides[2])]);
}
