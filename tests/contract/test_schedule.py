"""The order in which tiles of work start, and the paths that only a full GPU takes."""

import random
from types import SimpleNamespace

import pytest
import torch
from support.backends import BACKENDS
from support.compare import check
from support.shapes import Shape

from attnkit.runtime.machine import Machine

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

from attnkit.backends.common.schedule import (  # noqa: E402
    Schedule,
    plane_and_rank,
    schedule_of,
)


@triton.jit
def _order_all(total, tiles, section, last, ordered):
    indices = tl.arange(0, 1024)
    planes, ranks = plane_and_rank(Schedule(total, 1, tiles, section, last, None), tl.minimum(indices, total - 1))
    tl.store(ordered + 2 * indices, planes)
    tl.store(ordered + 2 * indices + 1, ranks)


def ordered(planes, tiles, processors, *, causal, chained=False):
    """(plane, rank) for each tile index."""
    options = SimpleNamespace(left=None, right=0 if causal else None)
    problem = SimpleNamespace(packed=False, batch=1, options=options, machine=Machine("cuda", 90, processors))
    schedule = schedule_of(problem, planes, tiles, 1, chained=chained)
    found = torch.empty(1024, 2, dtype=torch.int32, device=BACKENDS[-1].device)
    _order_all[(1,)](schedule.total, tiles, schedule.section, schedule.last, found)
    return list(map(tuple, found[: schedule.total].tolist()))


def test_each_tile_is_ordered_once_and_after_those_that_it_may_wait_for():
    rng = random.Random(0)
    for _ in range(60):
        planes, tiles, processors = rng.randint(2, 40), rng.randint(2, 25), rng.randint(1, 30)
        order = ordered(planes, tiles, processors, causal=rng.random() < 0.8, chained=rng.random() < 0.5)
        by_plane = sorted(order, key=lambda pair: pair[0])
        assert by_plane == [(plane, rank) for plane in range(planes) for rank in range(tiles)], (
            planes,
            tiles,
            processors,
        )


def test_planes_go_one_at_a_time_until_a_last_section_that_starts_with_its_long_tiles():
    alone = [(plane, rank) for plane in range(4) for rank in range(2)]
    assert ordered(7, 2, 2, causal=True) == [*alone, (4, 0), (5, 0), (6, 0), (4, 1), (5, 1), (6, 1)]
    assert ordered(4, 2, 1, causal=False) == alone


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("dtype", "dim"), [(torch.float16, 64), (torch.bfloat16, 128)], ids=str)
def test_causal_head_groups_with_few_key_tiles_and_with_many(gpu_backend, dtype, dim, deterministic):
    """With few, programs share a key head. With many, each takes a whole group, and sections come into play."""
    for shape in (Shape(2, 570, 570, 6, 2), Shape(37, 380, 570, 6, 3)):
        check(*gpu_backend.qkv(shape, dtype, dim), causal=True, deterministic=deterministic)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_one_row_whose_maximum_rises_among_rows_whose_maxima_stay(gpu_backend, dim):
    """A warp skips its rescale only if none of its rows needs it. Each of 192 heads has another such row."""
    q, k, v = gpu_backend.qkv(Shape(1, 192, 640, 192, 1), dim=dim)
    q, k = q / 20, k / 20
    q[..., 0], k[:, [0, -1], :, 0] = 8, 8  # whichever way the keys are walked, the first tile holds the usual maximum
    q[0, range(192), range(192), 1], k[:, 300, :, 1] = 12, 12
    check(q, k, v)
