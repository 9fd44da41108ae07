"""Multi-token-prediction speculative decoding on MLX."""
