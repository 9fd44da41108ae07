// Activation functions, in float32.

METAL_FUNC float sigmoid(float x) {
  return 1.0f / (1.0f + metal::precise::exp(-x));
}

METAL_FUNC float silu(float x) {
  return x / (1.0f + metal::precise::exp(-x));
}

// The approximation with tanh, written with a sigmoid.
METAL_FUNC float gelu(float x) {
  return x * sigmoid(1.5957691216f * fma(0.044715f * x * x, x, x));
}

// log1p is MLX's own.
METAL_FUNC float softplus(float x) {
  return max(x, 0.0f) + log1p(metal::precise::exp(-abs(x)));
}
