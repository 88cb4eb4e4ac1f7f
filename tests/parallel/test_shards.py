"""Which tokens `shard` gives each rank, and `gather` as its inverse."""

import pytest
import torch
from parallel import jobs

PLACES = {
    (2, False): [[0, 1, 2, 3], [4, 5, 6, 7]],
    (2, True): [[0, 1, 6, 7], [2, 3, 4, 5]],
    (4, False): [[0, 1], [2, 3], [4, 5], [6, 7]],
    (4, True): [[0, 7], [1, 6], [2, 5], [3, 4]],
}


@pytest.mark.parametrize("zigzag", [False, True])
@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.bfloat16], ids=str)
def test_places_and_round_trip(ranks, dtype, dim, zigzag):
    x = torch.randint(3, (8, 8, 8)).to(dtype)
    results = ranks.run(jobs.shard_and_gather, x, dim, zigzag)
    for places, (mine, whole) in zip(PLACES[ranks.size, zigzag], results, strict=True):
        assert torch.equal(mine, x.index_select(dim, torch.tensor(places)))
        assert torch.equal(whole, x)


def test_the_gradient_of_gather_adds_up_the_ranks(ranks):
    weights = torch.randn(ranks.size, 3, 8)
    gradients = ranks.run(jobs.gradient_through_gather, torch.randn(3, 8), weights)
    for places, gradient in zip(PLACES[ranks.size, True], gradients, strict=True):
        torch.testing.assert_close(gradient, weights.sum(0) * torch.isin(torch.arange(8), torch.tensor(places)))
