"""What a ring computes and sends, and when. Its results would be the same if all of this were wrong."""

import itertools

import pytest
import torch
from parallel import jobs

from attnkit.parallel.blocks import schedule
from attnkit.problem import Inputs, Options


def schedules(size, zigzag, queries, keys, **options):
    q, k = torch.empty(queries, 1, 1), torch.empty(keys, 1, 1)
    return [schedule(Inputs(q, k, k), Options(**options), rank, size, zigzag) for rank in range(size)]


def band(size, queries, keys, left, right):
    ahead = torch.arange(size * keys) - torch.arange(size * queries)[:, None] - size * (keys - queries)
    return (ahead >= -left) & (ahead <= right)


@pytest.mark.parametrize("zigzag", [False, True])
@pytest.mark.parametrize("size", [1, 3, 8])
def test_blocks_cover_each_visible_score_once_and_none_is_idle(size, zigzag):
    for queries, keys, left, right in itertools.product((2, 4), (4, 6), (0, 1, 4, 5, 99), (0, 1, 99)):
        visible = band(size, queries, keys, left, right)
        visits = torch.zeros(visible.shape)
        by_rank = schedules(size, zigzag, queries, keys, left=left, right=right)
        for block in (block for steps in by_rank for blocks in steps for block in blocks):
            block.of(visits).add_(1)
            assert block.diagonal or block.of(visible).any()
        assert (visits[visible] == 1).all()
        assert len({len(steps) for steps in by_rank}) == 1 and any(steps[-1] for steps in by_rank)


def test_zigzag_gives_every_rank_the_same_causal_work_at_every_step():
    visible = band(8, 6, 6, 99, 0)
    for step in zip(*schedules(8, True, 6, 6, right=0), strict=True):
        assert len({sum(int(block.of(visible).sum()) for block in blocks) for blocks in step}) == 1


@pytest.mark.parametrize("zigzag", [False, True])
def test_transfers_overlap_compute_and_partial_results_are_fp32(ranks, zigzag):
    keys, sums = ((("send", dtype), ("wait", dtype)) for dtype in (torch.bfloat16, torch.float32))
    forward, backward = ((name, (torch.float32, "cpu")) for name in ("attention", "attention_backward"))
    hops = ranks.size - 1
    for events in ranks.run(jobs.ring_events, zigzag=zigzag):
        assert events[: 3 * hops + 1] == [keys[0], forward, keys[1]] * hops + [forward]
        later = events[3 * hops + 1 :]
        assert [event for event in later if event not in sums] == [keys[0], backward, keys[1]] * hops + [backward]
        relay = [backward, *[backward, sums[0]], *[backward, sums[1], sums[0]] * (hops - 1), sums[1]]
        assert [event for event in later if event not in keys] == relay


def test_a_short_window_takes_one_hop(ranks):
    for events in ranks.run(jobs.ring_events, window=(8, 0)):
        sent = [dtype for event, dtype in events if event == "send"]
        assert sent == [torch.bfloat16, torch.bfloat16, torch.float32]
