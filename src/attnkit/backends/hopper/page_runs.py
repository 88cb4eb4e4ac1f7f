"""Reads a paged cache by TMA. A tile of keys is copied in *runs*, each as long as fits both a page and the tile."""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkit.backends.common.pages import Pages, locate
from attnkit.backends.common.sequences import Sequence, clamp
from attnkit.backends.hopper.tensor_maps import FAR, mappable
from attnkit.problem import Problem

SHORTEST, LONGEST = 16, 128
"""Of a run."""


def run_of(problem: Problem, keys: int) -> int:
    """For tiles of this many keys."""
    return math.gcd(int(problem.inputs.k.shape[-2]), keys) if problem.inputs.block_table else keys


def is_readable(problem: Problem) -> bool:
    """Whether TMA can read a cache through its table. It cannot clip a run at both ends."""
    inputs, left, run = problem.inputs, problem.options.left, run_of(problem, LONGEST)
    if not (mappable(problem, inputs.k) and mappable(problem, inputs.v)) or run < SHORTEST:
        return False
    return not (inputs.block_table and (inputs.key_start or (left is not None and left < run)))


@gluon.jit
def page_run(
    pages: Pages, sequence: Sequence, head: gl.tensor, first: gl.tensor, RUN: gl.constexpr, LATE_START: gl.constexpr
) -> tuple:
    """Names the run from the key `first`, as `key_rows` does. Slots that the sequence does not use give zeros."""
    count = clamp(sequence.key_end - first, 0, RUN)
    if LATE_START:
        count = gl.where(first + RUN > sequence.key_start, count, 0)
    page, row = locate(pages, sequence, first, count > 0)
    run = (clamp(page, 0, pages.count - 1), head, row + count, count)
    if LATE_START:  # Without the wrap, rows before the first that is wanted have coordinates below 0.
        early = sequence.key_start - first
        is_cut = (early > 0) & (count > 0)
        run = (
            run[0],
            head,
            gl.where(is_cut, row + early, run[2]),
            gl.where(is_cut, FAR + early, count),
            gl.where(is_cut, 0, FAR),
        )
    return run
