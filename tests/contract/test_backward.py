"""attention_backward: the gradients from a given output and LSE."""

from itertools import pairwise

import pytest
import torch
from support.compare import (
    UNIT,
    assert_accurate,
    assert_near,
    assert_same,
    assert_within,
    check,
    oracle_for,
    random_dout,
    run,
    to_rows,
)
from support.shapes import FEW_SHAPES, MEDIUM, MEDIUM_PACKING, SMALL_PACKING, TINY, Shape
from support.strides import every_other, outer_axes_reversed, padded
from torch import float16, float32

import attnkit


def gradients(result):
    return {name: x for name, x in result._asdict().items() if x is not None and name != "delta"}


def gradients_of_run(results):
    return {name: x for name, x in results.items() if name.startswith("d")}


@pytest.mark.parametrize(
    ("case", "with_dlse"),
    [("plain", False), ("bhsd", True), ("packed", True), ("sinks", True), ("bias", False), ("dropout", False)],
)
def test_it_matches_autograd(backend, case, with_dlse):
    shape = backend.affordable([TINY, MEDIUM])[-1]
    inputs = backend.qkv(shape)
    (q, k, v), options = {
        "plain": (inputs, {}),
        "bhsd": ([x.transpose(1, 2) for x in inputs], {"layout": "bhsd", "causal": True}),
        "packed": backend.packed(backend.affordable([SMALL_PACKING, MEDIUM_PACKING])[-1]),
        "sinks": (inputs, {"causal": True, "sinks": backend.randn(shape.heads, dtype=float32)}),
        "bias": (inputs, {"bias": backend.randn(1, shape.heads, shape.queries, shape.keys)}),
        "dropout": (inputs, {"dropout_p": 0.25, "rng_state": backend.ints([9, 4], torch.int64)}),
    }[case]
    layout, dout = options.get("layout", "bshd"), random_dout(q, v)
    dlse = to_rows(backend.randn(*q.shape[:-1], dtype=float32), layout) if with_dlse else None
    want = run(q, k, v, dout, dlse, **options)

    result = attnkit.attention_backward(dout, q, k, v, want["out"], want["lse"], dlse=dlse, **options)

    assert result._fields == ("dq", "dk", "dv", "dbias", "dsinks", "delta")
    got, expected = gradients(result), gradients_of_run(want)
    if case == "sinks":  # On the CPU, autograd takes delta from an unrounded output.
        assert_within("dsinks", got.pop("dsinks"), expected.pop("dsinks"), 4 * UNIT[q.dtype])
    assert_same(got, expected)
    assert result.delta.dtype == float32
    assert_near("delta", result.delta, to_rows((want["out"].double() * dout).sum(dim=-1), layout), 1e-4)


def test_shards_of_keys_given_the_merged_result(backend):
    """What ring attention does, with everything that is summed kept in fp32."""
    for shape in backend.affordable(FEW_SHAPES):
        q, k, v = backend.qkv(shape)
        dout, cuts = random_dout(q, v), [0, shape.keys // 3, shape.keys - 5, shape.keys]
        shards = [
            (k[:, a:b], v[:, a:b], {"causal": True, "q_offset": shape.keys - shape.queries - a, "out_dtype": float32})
            for a, b in pairwise(cuts)
        ]
        parts = [attnkit.attention(q, keys, values, return_lse=True, **options) for keys, values, options in shards]
        out, lse = attnkit.merge(*zip(*parts, strict=True), out_dtype=float16)
        back = [
            attnkit.attention_backward(dout, q, keys, values, out, lse, **options) for keys, values, options in shards
        ]

        assert {x.dtype for part in back for x in part[:3]} == {float32}
        got = {"out": out, "lse": lse, "dq": sum(part.dq for part in back)}
        got |= {"dk": torch.cat([part.dk for part in back], 1), "dv": torch.cat([part.dv for part in back], 1)}
        assert_accurate(got, oracle_for(q, k, {"causal": True}), {"q": q, "k": k, "v": v}, dout, label=shape)
        assert (got["dv"] != got["dv"].half()).float().mean() > 0.5


@pytest.mark.parametrize("marker", [-torch.inf, torch.inf, 0.0])
def test_any_marker_for_the_lse_of_an_empty_row(backend, marker):
    q, k, v = backend.qkv(Shape(1, 40, 25, 2, 1))
    dout = random_dout(q, v)
    want = check(q, k, v, dout=dout, causal=True)
    lse = want["lse"].masked_fill(want["lse"].isneginf(), marker)
    got = attnkit.attention_backward(dout, q, k, v, want["out"], lse, causal=True)
    assert_same(gradients(got), gradients_of_run(want))


@pytest.mark.parametrize("store", [padded, outer_axes_reversed, every_other])
def test_output_and_lse_in_any_strides(backend, store):
    q, k, v = backend.qkv(TINY)
    dout, dlse = random_dout(q, v), backend.randn(TINY.batch, TINY.heads, TINY.queries, dtype=float32)
    want = run(q, k, v, dout, dlse)
    got = attnkit.attention_backward(dout, q, k, v, store(want["out"]), store(want["lse"]), dlse=store(dlse))
    assert_same(gradients(got), gradients_of_run(want))


def test_an_fp32_output_beside_fp16_inputs(backend):
    q, k, v = backend.qkv(TINY)
    dout = random_dout(q, v)
    want = run(q, k, v, dout)
    got = attnkit.attention_backward(dout, q, k, v, want["out"].float(), want["lse"])
    for name, x in gradients(got).items():
        assert_near(name, x, want[name], 2 * UNIT[float16] * want[name].abs().max().item())
