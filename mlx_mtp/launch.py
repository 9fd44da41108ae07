"""What `mlx.launch` tells a process through its environment. Reading it needs no MLX."""

import json
import os
from pathlib import Path


def launch_rank() -> int | None:
    """This process's rank, or None if it runs alone."""
    rank = os.environ.get("MLX_RANK") or os.environ.get("OMPI_COMM_WORLD_RANK")
    if rank is None:
        return None
    size = os.environ.get("MLX_WORLD_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE")
    alone = not ring_addresses() if "MLX_HOSTFILE" in os.environ else size == "1"
    return None if alone else int(rank)


def ring_addresses() -> list[str]:
    """Each `ip:port` that a rank of the ring backend listens on. A ring of one lists none."""
    file = os.environ.get("MLX_HOSTFILE")
    text = Path(file).read_text().strip() if file else ""
    return [address for host in json.loads(text or "[]") for address in host]
