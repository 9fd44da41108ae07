"""Quantise a Llama-family head to 8 bits and store it among the heads that ship in the package.

python scripts/bundle_head.py HEAD MODEL
"""

import json
from dataclasses import replace

import click
import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_mtp import load
from mlx_mtp.checkpoints import read_head, write_head
from mlx_mtp.checkpoints.search import BUNDLED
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
    tensors = dict(tree_flatten(module.parameters()))
    path = BUNDLED / f"{model_name.rpartition('/')[2]}.safetensors"
    write_head(
        path,
        replace(stored, source=model_name, tensors=tensors, shifted=True),
        config,
        base_model=model_name,
        base_config=json.dumps({key: config[key] for key in IDENTITY}),
    )
    click.echo(f"{path}: {path.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
