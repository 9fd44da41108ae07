"""The fused Metal kernels against the reference."""

from unittest.mock import patch

import mlx.core as mx
import pytest
from emulator import calls, metal_backend
from emulator.calls import Call, assert_close, check
from mlx_lm.models.rope_utils import ProportionalRoPE

from mlx_mtp.kernels import DeltaSpan, Kernels, ShiftedRope, SigmoidRouter, examples
from mlx_mtp.kernels.tree import TreeRope

F16, BF16, F32 = mx.float16, mx.bfloat16, mx.float32


@pytest.mark.parametrize(
    ("dtype", "tokens", "heads", "accepted", "commit"),
    [
        (BF16, 4, (1, 3, 128, 128), 2, False),  # the heads of Qwen3.6-27B
        (F16, 1, (1, 1, 32, 32), None, True),  # the gates are in the constant address space
        (F32, 16, (1, 2, 32, 32), 8, False),  # the state is saved between two chunks
        (F32, 7, (2, 4, 32, 32), 13, True),
    ],
    ids=str,
)
def test_gated_delta_layer(dtype, tokens, heads, accepted, commit):
    check(calls.gated_delta_layer(dtype, tokens, heads, accepted, commit))


@pytest.mark.parametrize(
    ("dtype", "rows", "heads", "accepted"),
    [(BF16, 16, (1, 2, 128, 128), 3), (F32, 11, (2, 4, 32, 32), None)],
    ids=str,
)
def test_a_gated_delta_layer_on_a_tree(dtype, rows, heads, accepted):
    check(calls.in_tree(calls.gated_delta_layer(dtype, rows, heads, accepted, False), rows))


def test_a_batch_of_gated_delta_layers():
    state, window, past, _, inputs, weights, _ = calls.gated_delta_layer(
        F32, 14, (1, 2, 32, 32), 5, False
    ).args
    held = (mx.concatenate([x, -x, 2 * x, x / 2]) for x in (state, window))
    spans = [
        DeltaSpan(*span) for span in ((3, 2, 3, 0, 9, 0), (0, 0, 0, 9, 1, 1), (1, 0, 2, 10, 4, 1))
    ]
    check(Call("gated_delta_batch", (*held, past, spans, inputs, weights)))


def test_the_reference_gives_each_row_of_a_tree_what_its_path_alone_would():
    call = calls.gated_delta_layer(F32, 9, (1, 2, 32, 32), 2, False)
    *start, inputs, weights, _ = call.args
    out, *held = calls.in_tree(call, 9).expected()
    for row, path in enumerate(calls.tree(9).paths):
        own, *alone = Call(call.op, (*start, inputs.rows(path), weights, False)).expected()
        assert_close([out[:, row], *held], [own[:, -1], *alone])


def test_a_gated_delta_layer_has_the_same_bits_however_its_tokens_are_committed():
    call = calls.gated_delta_layer(F32, 15, (1, 2, 32, 32), None, True)
    state, window, _, _, inputs, weights, _ = call.args
    later = type(inputs)(*(part[:, 5:] for part in inputs))
    with metal_backend() as kernels:
        whole, *after = call.on(kernels)
        out, *deferred = kernels.gated_delta_layer(state, window, inputs, 5, later, weights, True)
        mx.eval(whole, out)
        assert kernels.log.kernels == [call.op] * 2
        assert kernels.log.compilations == 1
    assert all(map(mx.array_equal, [out, *deferred], [whole[:, 5:], *after]))


@pytest.mark.parametrize(
    ("m5", "tokens", "chunked"), [(True, 64, True), (True, 20, False), (False, 64, False)]
)
def test_an_m5_reads_a_prompt_with_mlxs_chunked_delta_rule(m5, tokens, chunked):
    call = calls.gated_delta(BF16, tokens, (16, 16, 128, 128), None, True)
    with metal_backend(m5=m5) as kernels, patch.object(Kernels, "gated_delta") as sequential:
        result = kernels.gated_delta(*call.args)
    assert sequential.called != chunked
    if chunked:
        assert [y.shape for y in result] == [call.args[4].values.shape, call.args[0].shape]


@pytest.mark.parametrize(("tokens", "sizes"), [(17, (32, 32)), (3, (32, 16))])
def test_other_gated_delta_layers_run_in_parts(tokens, sizes):
    call = calls.gated_delta_layer(F32, tokens, (1, 2, *sizes), 1, False)
    with metal_backend(checked=False) as kernels:
        assert_close(call.on(kernels), call.expected(), stock=True)
        assert call.op not in kernels.log.kernels


@pytest.mark.parametrize(("dtype", "tokens", "width"), [(BF16, 4, 5120), (F32, 1, 40)], ids=str)
def test_add_norm(dtype, tokens, width):
    for normed in (False, True):
        check(calls.add_norm(dtype, tokens, width, normed), roundings=2)


@pytest.mark.parametrize(
    ("dtype", "tokens", "size", "turned"), [(BF16, 4, 256, 64), (F32, 3, 80, 80)], ids=str
)
def test_norm_rope(dtype, tokens, size, turned):
    check(calls.norm_rope(dtype, tokens, size, turned))


def test_rope_with_its_own_periods_with_values_and_without_norms():
    queries, keys, norms, _, position = calls.norm_rope(F32, 3, 80, 80).args
    rope = ProportionalRoPE(80, 20)
    check(Call("norm_rope", (queries, keys, norms, rope, position, queries[:, :, 1:2])))
    check(Call("norm_rope", (queries, keys, None, rope, position)))
    check(
        Call(
            "norm_rope",
            (queries, keys, None, TreeRope(ShiftedRope(rope, -7), calls.tree(5)), position),
        )
    )


@pytest.mark.parametrize(
    ("dtype", "experts", "choice"),
    [
        (BF16, 256, (8, 8, 4, 2.5, True)),
        (F32, 36, (5, 3, 1, 1.0, False)),
        (F16, 6, (1, 1, 1, 2, True)),
    ],
    ids=str,
)
def test_the_sigmoid_router_chooses_as_mlx_lm_does(dtype, experts, choice):
    """Many logits are tied, and the last bias makes experts of dropped groups the best."""
    logits, bias = calls.route(dtype, 5, experts, 1, True).args[0], calls.normal(1, (experts,), F32)
    with metal_backend() as kernels:
        for own in (bias / 4, bias * 0, bias - 3):
            call = Call("route_sigmoid", (logits, SigmoidRouter(own, *choice)))
            assert examples.choices_agree(Kernels.route_sigmoid, call.on(kernels), call.args)
        assert len(kernels.log) == 3


@pytest.mark.parametrize(
    ("dtype", "tokens", "experts", "top_k", "normalise"),
    [(BF16, 4, 256, 8, True), (F32, 3, 37, 10, False), (F16, 1, 4, 4, True)],
    ids=str,
)
def test_route(dtype, tokens, experts, top_k, normalise):
    check(calls.route(dtype, tokens, experts, top_k, normalise))


@pytest.mark.parametrize("broken", [mx.nan, mx.inf, -mx.inf])
def test_the_router_names_distinct_experts_whatever_the_logits(broken):
    with metal_backend() as kernels:
        indices, _ = kernels.route(mx.full((1, 1, 37), broken), 10, False)
    assert sorted(indices.flatten().tolist()) == list(range(27, 37))


@pytest.mark.parametrize(
    ("dtype", "bits", "tokens", "top_k", "width", "inner"),
    [
        (BF16, 4, 3, 10, 1056, 64),
        (F32, 0, 1, 2, 48, 16),  # its indices are `constant`
        (F16, 5, 2, 2, 288, 32),
        (F32, 6, 2, 2, 64, 32),
    ],
    ids=str,
)
def test_experts(dtype, bits, tokens, top_k, width, inner):
    call = calls.experts(dtype, bits, tokens, top_k, width, inner)
    check(call._replace(op="gelu_experts") if bits == 6 else call, roundings=2)


@pytest.mark.parametrize(
    "call",
    [
        lambda: calls.add_norm(F32, 2, 12),
        lambda: calls.experts(F32, 2, 2, 2, 64, 32),
        lambda: calls.experts(F32, 4, 17, 4, 64, 32),
        lambda: calls.route(F32, 2, 64, 33, True),
    ],
)
def test_what_no_fusion_takes_goes_to_stock(call):
    with metal_backend() as kernels:
        assert_close(call().on(kernels), call().expected(), stock=True)
        assert not kernels.log
