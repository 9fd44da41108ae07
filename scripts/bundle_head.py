"""Quantise a Llama-family head to 8 bits and store it among the heads that ship in the package.

python scripts/bundle_head.py HEAD MODEL
"""

import json

import click
import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_mtp import load
from mlx_mtp.checkpoints import heads, read_head
from mlx_mtp.files import atomic_path
from mlx_mtp.models import FAMILIES
from mlx_mtp.models.head import build_head, quantise_head

# A model gets the head when its config agrees on all of these.
IDENTITY = (
    "model_type",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "rope_theta",
)


@click.command(help=__doc__)
@click.argument("head")
@click.argument("model_name", metavar="MODEL")
def main(head: str, model_name: str) -> None:
    model, _, config = load(model_name, return_config=True, head=head, kernels="stock")
    stored = read_head(head)
    module = build_head(FAMILIES[type(model)], model.args, stored, mx.bfloat16)
    quantise_head(module)
    tensors = {f"mtp.{name}": tensor for name, tensor in tree_flatten(module.parameters())}
    if stored.draft_vocab is not None:
        tensors["mtp.draft_vocab"] = stored.draft_vocab
    metadata = {
        "format": "mlx",
        heads.VERSION_KEY: heads.FORMAT_VERSION,
        "base_model": model_name,
        "base_config": json.dumps({key: config[key] for key in IDENTITY}),
    }
    path = heads.BUNDLED / f"{model_name.rpartition('/')[2]}.safetensors"
    with atomic_path(path) as partial:
        mx.save_safetensors(str(partial), tensors, metadata)
    click.echo(f"{path}: {path.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
