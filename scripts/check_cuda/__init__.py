"""Checks and times the CUDA kernels on a GPU, without MLX. See docs/cuda.md."""
