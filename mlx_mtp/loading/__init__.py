"""The steps of loading: mlx-lm's model, its memory, its head and the check of its kernels."""
