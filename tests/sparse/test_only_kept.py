"""`only_kept` on its own, in the forms that only the Hopper kernels use."""

import pytest
import torch
from support.backends import BACKENDS
from support.patterns import fine_pattern

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from attnkit.backends.common.partial_tiles import only_kept, partial_tiles_of  # noqa: E402
from attnkit.backends.common.positions import Positions, across, down  # noqa: E402
from attnkit.backends.common.sequences import batch_of, open_sequence  # noqa: E402
from attnkit.functional.arguments import parse  # noqa: E402
from attnkit.ops.attention.validate import problem_of  # noqa: E402
from attnkit.runtime import plan_cache  # noqa: E402
from attnkit.runtime.launch import launch  # noqa: E402


@triton.jit
def hide(partial, batch, out, row, key, QUERIES: tl.constexpr, KEYS: tl.constexpr, ALIGNED: tl.constexpr):
    sequence, i, j = open_sequence(batch, tl.program_id(0)), tl.arange(0, QUERIES), tl.arange(0, KEYS)
    s, positions = tl.zeros([QUERIES, KEYS], tl.float32), Positions(down(row, i), across(key, j))
    tl.store(out + i[:, None] * KEYS + j[None, :], only_kept(s, partial, sequence, 0, positions, row, key, ALIGNED))
    turned = only_kept(s.T, partial, sequence, 0, Positions(across(row, i), down(key, j)), row, key, ALIGNED)
    tl.store(out + (i[None, :] + QUERIES) * KEYS + j[:, None], turned)


def both_ways(plan, views, settings):
    problem, (queries, keys, aligned) = problem_of(plan.machine, views, settings), settings["tile"]
    out, constants = plan.empty((2, queries, keys), torch.float32), map(tl.constexpr, (queries, keys, aligned))
    launch(
        plan, hide, 1, partial_tiles_of(problem), batch_of(problem), out, settings["row"], settings["key"], *constants
    )
    return [out]


@pytest.mark.parametrize("source", ["function", "ranges"])
@pytest.mark.parametrize(
    ("tile", "keys"), [((16, 16, True), (144, 160)), ((128, 128, True), (128,)), ((64, 128, False), (0, 37, 255))]
)
def test_a_tile_either_way_round(source, tile, keys):
    backend = BACKENDS[1]
    pattern, mask = fine_pattern(backend, source, (1, 1), 256, 400)
    while mask[..., 240:, 144:176].float().std() < 0.3:
        pattern, mask = fine_pattern(backend, source, (1, 1), 256, 400)
    tensors, settings = parse(*backend.qkv((1, 256, 400, 1, 1)), {"sparsity": pattern})
    for key in keys:
        (got,) = plan_cache.run(both_ways, tensors, settings | {"tile": tile, "row": 256 - tile[0], "key": key})
        assert torch.equal(got == 0, mask[0, :, -tile[0] :, key : key + tile[1]].expand(2, -1, -1))
