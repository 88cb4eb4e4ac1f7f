"""Reads a call's index tensors on the host. `backends/common/faults.py` finds the same faults without waiting."""

import torch
from torch import Tensor

from attnkit.problem import Inputs, Problem


def check(problem: Problem, inputs: Inputs[Tensor]) -> None:
    _check_edges("q", inputs.cu_seqlens_q, problem.queries, problem.options.max_seqlen_q, problem.packed_cache)
    _check_edges("k", inputs.cu_seqlens_k, problem.keys, problem.options.max_seqlen_k, problem.packed_cache)
    if problem.options.appended is not None and inputs.key_end is not None and inputs.key_end.numel():
        _check_cache(problem, inputs, inputs.key_end)
    if inputs.key_indices is not None:
        _within(inputs.key_indices, "sparsity", problem.score_shape[-1] - 1, least=-1)
    for count_name, count, name, positions in (
        ("block_count", inputs.run_count, "block_offset", inputs.run_offset),
        ("column_count", inputs.column_count, "column_index", inputs.column_index),
    ):
        if count is not None and positions is not None:
            _within(count, count_name, positions.shape[-1])
            _within(_between(positions, 0, count), name, problem.score_shape[-1] - 1)


def _check_cache(problem: Problem, inputs: Inputs[Tensor], lengths: Tensor) -> None:
    if inputs.cu_seqlens_q is None:
        check_length(problem, int(lengths.min()), int(lengths.max()))
        _check_pages(problem, inputs, lengths, problem.queries, problem.options.appended or 0)
        return
    queries = inputs.cu_seqlens_q.diff().view(-1, 1, 1, 1)
    new = queries * bool(problem.options.appended)
    lengths = lengths.long().where(queries > 0, 0)  # Nothing is asked of a sequence with no queries.
    for length, count in zip(lengths.flatten().tolist(), new.flatten().tolist(), strict=True):
        check_length(problem, length, length, count)
    _check_pages(problem, inputs, lengths, queries, new)


def check_length(problem: Problem, shortest: int, longest: int, packed_new: int = 0) -> None:
    """Of the sequences in a cache. `packed_new` counts the new keys of one in a packed batch."""
    new, room = packed_new if problem.packed else problem.options.appended or 0, problem.faults.rotary_room
    room = None if room is None else room - packed_new
    if shortest < 0 or longest > problem.keys - new:
        raise ValueError(
            f"cache_seqlens holds {shortest if shortest < 0 else longest}; expected values from 0 to "
            f"{problem.keys - new}, for {new} new keys and a capacity of {problem.keys}"
        )
    if room is not None and longest > room:
        raise ValueError(f"cache_seqlens holds {longest}; rotary_cos has the positions for values up to {room}")


def _check_edges(side: str, edges: Tensor | None, total: int, most: int | None, cached: bool) -> None:
    if edges is None:
        return
    lengths = edges.diff()
    if edges[0] != 0 or (lengths < 0).any() or edges[-1] > total:
        raise ValueError(f"cu_seqlens_{side} is {edges}; expected it to start at 0 and rise to at most {total}")
    if most is not None and (lengths > most).any():
        if cached:
            raise ValueError(f"cu_seqlens_q has a sequence of {lengths.max()}; mask or sparsity has rows for {most}")
        raise ValueError(f"max_seqlen_{side} is {most}; expected the longest length, {lengths.max()}, or more")


def _check_pages(
    problem: Problem, inputs: Inputs[Tensor], lengths: Tensor, queries: Tensor | int, new: Tensor | int
) -> None:
    """Only those that hold a new key, or one that a query sees. Servers free the pages before a window."""
    table, name = inputs.block_table, "block_table"
    if table is None:
        table, name = inputs.cache_batch_idx, "cache_batch_idx"
    if table is None or table.shape[-1] == 0:
        return
    pages, _, size, _ = inputs.k.shape
    first, end = torch.zeros_like(lengths), lengths + new
    if inputs.key_start is not None:
        first = inputs.key_start.clamp(min=0)
    if problem.options.left is not None and problem.options.q_offset is None and inputs.q_offset is None:
        first = first.maximum(end.long() - queries - problem.options.left)
    first = first.minimum(lengths)
    is_padding = (lengths == 0) & (table[..., :1] == -1)
    end = torch.where(is_padding | (first >= end), 0, end)
    _within(_between(table, first // size, (end + size - 1) // size), name, pages - 1)


def _between(entries: Tensor, first: Tensor | int, end: Tensor) -> Tensor:
    at = torch.arange(entries.shape[-1], device=entries.device)
    return entries.masked_select((at >= first) & (at < end))


def _within(values: Tensor, name: str, most: int, least: int = 0) -> None:
    if (wrong := values[(values < least) | (values > most)]).numel():
        raise ValueError(f"{name} holds {wrong[0]}; expected values from {least} to {most}")
