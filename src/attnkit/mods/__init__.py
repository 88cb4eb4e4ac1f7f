"""Turns a Python `score_mod(score, b, h, i, j)` or `mask_mod(b, h, i, j)` into something that every back end can run.

    graph.py     the operations, and a function's text        trace.py     from Python to that text
    symbols.py   what the function computes with meanwhile    guards.py    when an earlier trace still holds
    lowering.py  PyTorch's functions, in our operations       derive.py    the derivatives
    evaluate.py  runs a graph in PyTorch                      emit.py      writes a graph as a Triton function
    words.py     captured numbers, as kernels take them       device.py    what that function calls
    callers.py   code that would tell a symbol from a tensor

For a mask rule (a score function has `trace_score_mod`, and is the same otherwise):

    traced = trace_mask_mod(rule, device)                     # .text, .tensors, .floats, .ints
    keep = evaluate.evaluate(traced, b, h, i, j)              # in PyTorch: int64 tensors that broadcast
    words = words.words_of(traced.floats, traced.ints)        # a host tensor, to go among a plan's tensors
    mod = emit.mod_of(traced.text, views_of_tensors, view_of_words)      # in a planner: a kernel's argument

    keep = mod.FUNCTION(mod, 0.0, b, h, query, key)           # in the kernel

There `query` and `key` are `Axis` tuples of `backends/common/positions.py`, below `graph.LIMIT`. The result broadcasts
to the tile, and may be a scalar. Only emit.py and device.py import Triton.
"""

from attnkit.mods.graph import Traced
from attnkit.mods.trace import trace_mask_mod, trace_score_mod

__all__ = ["Traced", "trace_mask_mod", "trace_score_mod"]
