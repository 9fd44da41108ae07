"""The Metal sources, installed as `mlx_mtp.metal_sources`."""
