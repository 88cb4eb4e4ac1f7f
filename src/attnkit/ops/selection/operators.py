"""The selectors' steps, each run by Triton or by PyTorch. q and k are (..., H, S, D) and track no gradient."""

import importlib
import math
from typing import Any

import torch
from torch import Tensor

from attnkit.backends import dispatch
from attnkit.ops.attention import operators as attention
from attnkit.ops.define import Operator, Results
from attnkit.ops.selection import cpu
from attnkit.ops.selection.cpu import block_total
from attnkit.ops.sharding import Axis
from attnkit.problem import RUN
from attnkit.runtime import plan_cache
from attnkit.runtime.machine import machine_of
from attnkit.runtime.plan_cache import Settings, Tensors


def _run(step: str, tensors: Tensors, settings: Settings) -> Results:
    if dispatch.uses_triton(machine_of(next(iter(tensors.values())).device), dispatch.forced()):
        return plan_cache.run(getattr(importlib.import_module("attnkit.ops.selection.gpu"), step), tensors, settings)
    results = getattr(cpu, step)(**tensors, **settings)
    return [results] if isinstance(results, Tensor) else results


def _step(schema: str, fake: Any, results: int, run: Any = None, own_axes: int = 2) -> Any:
    """All but the last `own_axes` of its tensors are independent."""
    name = schema.split("(")[0]

    def axes(tensors: Tensors, settings: Settings) -> list[Axis]:
        leading = range(next(iter(tensors.values())).ndim - own_axes)
        return [Axis(dict.fromkeys(tensors, axis), (axis,) * results) for axis in leading]

    return Operator(
        schema,
        run or (lambda tensors, settings: _run(name, tensors, settings)),
        lambda tensors, settings: fake(**tensors, **settings),
        f"{name} selects keys, and has no gradient",
        axes,
    ).by_position


def _fake_pool(x: Tensor, block: int) -> Results:
    rows = (*x.shape[:-2], block_total(x.shape[-2], block))
    return x.new_empty(*rows, x.shape[-1], dtype=torch.float32), x.new_empty(rows, dtype=torch.float32)


pool = _step("pool(Tensor x, SymInt block) -> (Tensor, Tensor)", _fake_pool, 2)
"""Each block's mean row (..., H, N, D), and the mean cosine over all pairs of its rows (..., H, N), in fp32."""


def _fake_best(q: Tensor, k: Tensor, keep: float, causal: bool, block_q: int, block_k: int) -> Results:
    blocks = block_total(q.shape[-2], block_q), block_total(k.shape[-2], block_k)
    return [q.new_empty(*q.shape[:-2], *blocks, dtype=torch.bool)]


def _run_best(tensors: Tensors, settings: Settings) -> Results:
    count = cpu.blocks_kept(settings["keep"], tensors["k"].shape[-2], settings["block_k"])
    return _run("best_blocks", tensors, {name: x for name, x in settings.items() if name != "keep"} | {"count": count})


best_blocks = _step(
    "best_blocks(Tensor q, Tensor k, float keep, bool causal, SymInt block_q, SymInt block_k) -> Tensor",
    _fake_best,
    1,
    _run_best,
)
"""A bool map (..., H, NQ, NK) of the key blocks whose means score best. Ties go to the earlier block.

Taking the mean key from k first, as SLA does, would move all of a row's scores alike, and so is left out.
"""


def _fake_block_lists(block_map: Tensor) -> Results:
    return [x.new_empty((*x.shape[:-1], 2 * x.shape[-1] + 1), dtype=torch.int32) for x in (block_map, block_map.mT)]


def _run_block_lists(tensors: Tensors, settings: Settings) -> Results:
    kept = tensors["block_map"]
    return _run("block_lists", tensors, settings) if kept.is_cuda and kept.numel() else cpu.block_lists(kept)


block_lists = _step("block_lists(Tensor block_map) -> (Tensor, Tensor)", _fake_block_lists, 2, _run_block_lists)
"""A block map's rows and its columns as lists, which is how the GPU kernels walk it. See `TileList`."""


def _fake_masses(q: Tensor, k: Tensor, lse: Tensor) -> Results:
    return [q.new_empty(*q.shape[:-2], k.shape[-2], dtype=torch.float32) for _ in range(2)]


weigh_lines = _step("weigh_lines(Tensor q, Tensor k, Tensor lse) -> (Tensor, Tensor)", _fake_masses, 2)
"""The causal probabilities of at most 64 queries, summed by key and by distance: two of (..., H, Sk)."""


def _fake_lists(columns: Tensor, distances: Tensor, queries: int, keys: int) -> Results:
    rows = (*columns.shape[:-1], block_total(queries, RUN))
    room = torch.sym_min(distances.shape[-1], block_total(keys, RUN))
    shapes = (rows, (*rows, room), rows, (*rows, columns.shape[-1]))
    return [columns.new_empty(shape, dtype=torch.int32) for shape in shapes]


list_lines = _step(
    "list_lines(Tensor columns, Tensor distances, SymInt queries, SymInt keys) -> (Tensor, Tensor, Tensor, Tensor)",
    _fake_lists,
    4,
    own_axes=1,
)
"""The lists of a `Pattern` that visits each head's ascending columns and descending distances, no key twice."""


def _fake_vertical_slash(q: Tensor, k: Tensor, columns: int, diagonals: int) -> Results:
    lines = (q.new_empty(*q.shape[:-2], torch.sym_min(count, k.shape[-2])) for count in (columns, diagonals))
    return _fake_lists(*lines, q.shape[-2], k.shape[-2])  # type: ignore[call-arg,arg-type]


def _run_vertical_slash(tensors: Tensors, settings: Settings) -> Results:
    q, k = tensors["q"], tensors["k"]
    last, keys = q[..., -RUN:, :], k.shape[-2]
    _, lse, *_ = attention.forward(
        {"q": last, "k": k, "v": k}, {"layout": "bhsd", "right": 0, "backend": dispatch.forced()}
    )
    column_mass, diagonal_mass = weigh_lines(last, k, lse)
    diagonal_mass[..., :1].fill_(math.inf)  # so that every query sees itself
    columns = column_mass.topk(min(settings["columns"], keys), sorted=False).indices.sort().values
    distances = diagonal_mass.topk(min(settings["diagonals"], keys), sorted=False).indices.sort(descending=True).values
    return list_lines(columns, distances, q.shape[-2], keys)


vertical_slash = _step(
    "vertical_slash(Tensor q, Tensor k, SymInt columns, SymInt diagonals) -> (Tensor, Tensor, Tensor, Tensor)",
    _fake_vertical_slash,
    4,
    _run_vertical_slash,
)
"""Both steps, as one operator so that a tracer does not take the lengths between them for constants."""
