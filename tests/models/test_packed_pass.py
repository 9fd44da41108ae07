"""One pass over several requests gives each what mlx-lm's model gives it alone."""

from unittest.mock import patch

import families
import mlx.core as mx
import numpy as np
import pytest
import tiny_families
from mlx_lm.models.cache import make_prompt_cache
from scripted import text

from mlx_mtp.models import EMBEDDING, FINAL, Segment, Target


def assert_packed_as_alone(model, stock):
    target = Target(model)
    caches = [target.fresh_caches() for _ in range(3)]
    alone = [make_prompt_cache(stock) for _ in caches]
    for turn, lengths in enumerate([(30, 1, 5), (1, 22, 4), (3, 1, 1)]):
        parts = [mx.array(text(10 * turn + i, n), mx.uint32) for i, n in enumerate(lengths)]
        segments = [Segment(p, own) for p, own in zip(parts, caches, strict=True)]
        with patch.object(target.kernels, "submit_every", return_value=turn):
            outputs = target.forward(segments)
        for segment, theirs, output in zip(segments, alone, outputs, strict=True):
            expected = stock(segment.tokens[None], cache=theirs)[0]
            np.testing.assert_allclose(np.array(output.logits), np.array(expected), atol=1e-3)


def test_llama_and_qwen(loaded, stock):
    assert Target(loaded[0]).packs
    assert_packed_as_alone(loaded[0], stock[0])


@pytest.mark.parametrize("name", tiny_families.NAMES)
def test_the_other_families(name):
    model = families.loaded(name)[0]
    assert Target(model).packs
    assert_packed_as_alone(model, families.stock(name)[0])


def test_the_weights_are_read_once(llama, monkeypatch):
    target, seen = Target(llama[0]), []
    run = type(target.kernels).decoder_layers

    def counted(kernels, x, layers, caches, mask):
        seen.extend([x.shape[1]] * len(layers))
        with monkeypatch.context() as inside:  # a backend may hand the layers on one by one
            inside.setattr(type(kernels), "decoder_layers", run)
            return run(kernels, x, layers, caches, mask)

    monkeypatch.setattr(type(target.kernels), "decoder_layers", counted)
    target.forward([Segment(mx.zeros(n, mx.uint32), target.fresh_caches()) for n in (1, 4, 9)])
    assert seen == [14] * len(llama[0].layers)


def test_taps_are_the_residual_stream(llama):
    target, decoder = Target(llama[0]), llama[0].model
    tokens = [mx.array(text(seed, 5 + seed), mx.uint32) for seed in range(2)]
    segments = [Segment(part, target.fresh_caches()) for part in tokens]
    for part, output in zip(tokens, target.forward(segments, (EMBEDDING, 1, FINAL)), strict=True):
        x = decoder.embed_tokens(part[None])
        last = decoder.layers[1](decoder.layers[0](x, "causal"), "causal")
        expected = {EMBEDDING: x, 1: last, FINAL: decoder.norm(last)}
        assert output.hidden.keys() == expected.keys()
        assert all(mx.allclose(output.hidden[n], expected[n], atol=1e-4) for n in expected)
