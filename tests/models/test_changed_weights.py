"""A generation keeps its layers' weights at hand, and the next one sees any change to them."""

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import pytest
from mlx_lm.tuner.utils import linear_to_lora_layers
from scripted import run, run_mlx_lm

import mlx_mtp


def edit_in_place(model):
    model.layers[0].mlp.down_proj.weight *= -3


def change_rope(model):
    for layer in model.layers:
        layer.self_attn.rope.base = 2.0


def add_lora(model):
    mx.random.seed(0)
    linear_to_lora_layers(model, 1, {"rank": 2, "scale": 20.0, "dropout": 0.0})
    adapted = model.layers[-1].mlp.down_proj
    adapted.lora_b = mx.random.normal(adapted.lora_b.shape)
    model.eval()


def quantise(model):
    nn.quantize(model, 32, 3)
    model.eval()


@pytest.mark.parametrize("change", [edit_in_place, change_rope, add_lora, quantise])
def test_the_next_generation_follows_a_change(llama_folder, change):
    ours, stock = mlx_mtp.load(llama_folder), mlx_lm.load(str(llama_folder))
    before = run(ours, 12, depth=0).tokens
    change(ours[0])
    change(stock[0])
    assert before != run(ours, 12, depth=0).tokens == run_mlx_lm(stock, 12).tokens
