"""What PyTorch wants to know of attention's operators without running them: shapes, independent axes and FLOPs."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from attnkit.mods.graph import BATCH, HEAD, reads
from attnkit.ops.define import Results, stacked
from attnkit.ops.sharding import SUMMED, Axis
from attnkit.problem import MASK_MOD, MODS, SCORE_MOD, is_additive, rest_width, result_dtype
from attnkit.runtime.plan_cache import Settings, Tensors

LIKE_Q = ("q", "out", "dout", "out_rest")
LIKE_K = ("k", "v", "new_k", "new_v")
LIKE_LSE = ("lse", "dlse", "lse_rest", "out_gain")
LIKE_SCORES = (
    "bias",
    "mask",
    "block_map",
    "by_query",
    "by_key",
    "run_count",
    "run_offset",
    "column_count",
    "column_index",
    "tile_slots",
    "range_starts",
    "range_ends",
)
BY_HEAD = ("sinks", "alibi_slopes", "q_descale", "k_descale", "v_descale")
BY_SEQUENCE = ("q_offset", "key_start", "key_end")
SHARED = ("rng_state", "rotary_cos", "rotary_sin", "tile_bits", *SCORE_MOD.tensors, *MASK_MOD.tensors)
INDICES = ("cu_seqlens_q", "cu_seqlens_k", "block_table", "cache_batch_idx", "tree_mask")


def _axes(settings: Settings) -> tuple[int, int]:
    """Where q has its tokens and its heads."""
    return (-2, -3) if settings.get("layout") == "bhsd" else (-3, -2)


def _like_lse(q: Tensor, settings: Settings) -> Tensor:
    tokens, heads = _axes(settings)
    dtype = torch.promote_types(result_dtype(q.dtype), torch.float32)
    return q.new_empty((*q.shape[:-3], q.shape[heads], q.shape[tokens]), dtype=dtype)


def fake_forward(tensors: Tensors, settings: Settings) -> Results:
    q = tensors["q"]
    out = q.new_empty((*q.shape[:-1], tensors["v"].shape[-1]), dtype=settings.get("out_dtype") or result_dtype(q.dtype))
    lse_rest = _like_lse(q, settings) if is_additive(tensors, settings) else None
    rest_shape = (*out.shape[:-1], rest_width(out.shape[-1]))
    out_gain = _like_lse(q, settings) if settings.get("keeps_rest") else None
    out_rest = q.new_empty(rest_shape, dtype=torch.int8) if out_gain is not None and out.itemsize == 2 else None
    return out, _like_lse(q, settings), lse_rest, out_rest, out_gain


def fake_backward(tensors: Tensors, settings: Settings) -> Results:
    bias = tensors.get("bias") if settings["want_dbias"] else None
    return (
        *(tensors[name].new_empty(tensors[name].shape, dtype=settings.get("out_dtype")) for name in "qkv"),
        None if bias is None else bias.new_empty(bias.shape),
        _like_lse(tensors["q"], settings),
    )


def fake_hessian(tensors: Tensors, settings: Settings) -> Results:
    *gradients, like_lse = fake_backward(tensors, settings)
    return *gradients, like_lse if "sinks" in tensors else None


def fake_captured_backward(tensors: Tensors, settings: Settings) -> Results:
    return [
        tensors[name].new_empty(tensors[name].shape) if at in settings["wanted"] else None
        for at, name in enumerate(SCORE_MOD.tensors)
    ]


def fake_probabilities(tensors: Tensors, settings: Settings) -> Results:
    lse = _like_lse(tensors["q"], settings)
    if "cu_seqlens_q" in tensors:
        lengths = settings["max_seqlen_q"], settings["max_seqlen_k"]
        return [lse.new_empty(tensors["cu_seqlens_q"].shape[0] - 1, lse.shape[0], *lengths)]
    return [lse.new_empty(*lse.shape, tensors["k"].shape[_axes(settings)[0]])]


def _is_read(settings: Settings, index: int) -> bool:
    """Whether a function uses b, or h. A part of the call would count those from 0."""
    return any(mod.text in settings and reads(settings[mod.text], index) for mod in MODS)


def batched(tensors: Tensors, settings: Settings, mapped: Collection[str], size: int) -> Tensors | None:
    """The mapped axis becomes one more batch axis, unless an option counts the sequences."""
    if "sinks" in mapped or _is_read(settings, BATCH) or not tensors.keys() <= {"q", "k", "v", "bias", "mask", "sinks"}:
        return None
    return stacked(tensors, mapped, size, ("q", "k", "v"))


def _independent(tensors: Tensors, settings: Settings) -> list[tuple[dict[str, int], int, int]]:
    """The heads and the batch axes: where the inputs have each, and where q and the LSE do. All count from the end."""
    known = (*LIKE_Q, *LIKE_K, *LIKE_LSE, *LIKE_SCORES, *BY_HEAD, *BY_SEQUENCE, *SHARED, *INDICES)
    if any(name not in known for name in tensors):
        return []
    heads, rank = _axes(settings)[1], tensors["q"].ndim

    def places(own: int, lse: int, others: dict[str, int]) -> tuple[dict[str, int], int, int]:
        scores = dict.fromkeys(LIKE_SCORES, lse - 1)
        return {**dict.fromkeys(LIKE_Q + LIKE_K, own), **dict.fromkeys(LIKE_LSE, lse), **scores, **others}, own, lse

    found = [] if _is_read(settings, HEAD) else [places(heads, -2, dict.fromkeys(BY_HEAD, -1))]
    if "appended" in settings and heads != -2:
        return []
    counted = [name for name in tensors if name in BY_SEQUENCE or (name in BY_HEAD and tensors[name].ndim > 1)]
    if not any(name in tensors for name in INDICES) and (rank == 4 or not counted) and not _is_read(settings, BATCH):
        found += [places(axis, axis + 1, dict.fromkeys(counted, 0)) for axis in range(-rank, -3)]
    return found


def forward_axes(tensors: Tensors, settings: Settings) -> list[Axis]:
    """A call that has no `out_rest` or `out_gain` gives an empty tensor for it, and only autograd reads one."""
    additive = is_additive(tensors, settings)
    return [
        Axis(inputs, (q, lse, lse if additive else None, None, None, lse))
        for inputs, q, lse in _independent(tensors, settings)
    ]


def backward_axes(tensors: Tensors, settings: Settings) -> list[Axis]:
    def gradient(name: str, axis: int) -> Any:
        x = tensors[name]
        return axis if x.ndim >= -axis and x.shape[axis] != 1 else SUMMED

    return [
        Axis(
            inputs,
            (q, gradient("k", q), gradient("v", q), gradient("bias", lse - 1) if settings["want_dbias"] else None, lse),
        )
        for inputs, q, lse in _independent(tensors, settings)
    ]


def probability_axes(tensors: Tensors, settings: Settings) -> list[Axis]:
    return [Axis(inputs, (lse - 1,)) for inputs, _, lse in _independent(tensors, settings)]


def _scores(tensors: Tensors, settings: Settings) -> int:
    """Hidden ones too, as PyTorch counts its own. A cache counts as full, since its lengths are on the device."""
    q, keys = tensors["q"], tensors["k"].shape[-3 if "appended" in settings else _axes(settings)[0]]
    if "block_table" in tensors:
        return math.prod(q.shape[:-1]) * keys * tensors["block_table"].shape[-1]
    if "cu_seqlens_k" not in tensors:
        return math.prod(q.shape[:-1]) * keys
    edges = [tensors[name] for name in ("cu_seqlens_q", "cu_seqlens_k")]
    if all(type(x) is Tensor and not x.is_meta for x in edges):
        return q.shape[1] * int((edges[0].diff().long() * edges[1].diff()).sum())
    return math.prod(q.shape[:-1]) * keys // max(len(edges[0]) - 1, 1)  # As if the sequences were of one length.


def forward_flops(tensors: Tensors, settings: Settings) -> int:
    return 2 * _scores(tensors, settings) * (tensors["k"].shape[-1] + tensors["v"].shape[-1])


def backward_flops(tensors: Tensors, settings: Settings) -> int:
    return 2 * _scores(tensors, settings) * (3 * tensors["k"].shape[-1] + 2 * tensors["v"].shape[-1])


def tangent_flops(tensors: Tensors, settings: Settings) -> int:
    return 3 * forward_flops(tensors, settings)


def hessian_flops(tensors: Tensors, settings: Settings) -> int:
    return 2 * _scores(tensors, settings) * (10 * tensors["k"].shape[-1] + 5 * tensors["v"].shape[-1])


def probability_flops(tensors: Tensors, settings: Settings) -> int:
    return 2 * _scores(tensors, settings) * tensors["k"].shape[-1]
