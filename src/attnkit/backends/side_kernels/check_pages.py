"""Checks a cache's table before a kernel that reads it only to issue copies, and could not afford to."""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from attnkit.backends.common.pages import Pages, page_verdict, pages_of, without_padding
from attnkit.backends.common.sequences import Batch, batch_of, open_sequence
from attnkit.problem import Problem
from attnkit.runtime.launch import launch, wait_for_previous
from attnkit.runtime.plan import Plan


def with_checked_pages(plan: Plan, problem: Problem) -> Problem:
    """The same call, with what is wrong in its table counted in each sequence's verdict."""
    if not problem.indirect:
        return problem
    verdicts = plan.empty((problem.batch + problem.packed,), torch.int32)
    launch(plan, check_pages, verdicts.shape[0], pages_of(problem), batch_of(problem), verdicts, num_warps=4)
    return replace(problem, faults=problem.faults._replace(verdicts=verdicts))


@triton.jit
def check_pages(pages: Pages, batch: Batch, verdicts: tl.tensor, PDL: tl.constexpr) -> None:
    wait_for_previous(PDL)
    sequence = without_padding(pages, batch, open_sequence(batch, tl.program_id(0)))
    found = page_verdict(pages, batch, sequence, 0, tl.where(sequence.queries > 0, sequence.key_end, 0))
    if batch.verdicts is not None:
        found *= tl.load(batch.verdicts + sequence.number).to(tl.float32, bitcast=True)
    tl.store(verdicts + sequence.number, found.to(tl.int32, bitcast=True))
