"""Small tiles put the edges of tiles and parts everywhere, on inputs that are quick to check."""

import random

import pytest
import torch
from support.compare import check

import attnkit
from attnkit.backends.cpu import fused, tiling
from attnkit.backends.cpu.scores import Scorer


def random_options(dice, batch, heads, queries, keys):
    def term():
        return torch.randn([dice.choice([1, size]) for size in (*batch, heads, queries, keys)], dtype=torch.float64)

    choices = {
        "causal": True,
        "window": (dice.choice([None, 0, 3, 20]), dice.choice([None, 0, 9])),
        "q_offset": dice.choice([dice.randint(-9, 30), torch.randint(-9, 30, batch)]),
        "key_range": (torch.randint(keys // 2 + 1, batch), torch.randint(keys + 1, batch)),
        "mask": term() < 0.5,
        "sinks": torch.randn(heads, dtype=torch.float64),
    }
    if dice.random() < 0.5:  # Otherwise the fused kernel takes some tiles.
        slopes = torch.rand(heads, dtype=torch.float64)
        choices |= {"bias": term(), "softcap": 3.0, "dropout_p": 0.3, "alibi_slopes": slopes}
    return {name: value for name, value in choices.items() if dice.random() < 0.4}


@pytest.mark.parametrize("seed", range(60))
def test_random_calls_on_small_tiles(seed, monkeypatch):
    dice = random.Random(seed)
    for name, value in (("TILE_QUERIES", 12), ("TILE_KEYS", 10), ("TILE_SCORES", dice.choice([1, 500, 1500]))):
        monkeypatch.setattr(tiling, name, value)
    batch, queries, keys = dice.choice([(2,), (2, 3)]), dice.randint(1, 30), dice.randint(1, 45)
    kv_heads, group = dice.randint(1, 2), dice.randint(1, 2)
    q = 2 * torch.randn(*batch, queries, kv_heads * group, 8, dtype=torch.float64)
    k, v = torch.randn(2, *batch, keys, kv_heads, 8, dtype=torch.float64)
    check(q, k, v, lse_gradient=dice.random() < 0.3, **random_options(dice, batch, kv_heads * group, queries, keys))


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({"window": (128, 0)}, 0.1),
        ({"causal": True}, 0.6),
        ({"mask": torch.arange(2048) < 500}, 0.25),
        ({"mask": torch.where(torch.arange(2048) < 500, 0, -torch.inf)}, 0.25),
        ({"key_range": (None, torch.tensor([200]))}, 0.1),
    ],
)
def test_hidden_tiles_are_skipped(options, most, monkeypatch):
    visited, scores, forward = [], Scorer.scores, fused.forward

    def counted_scores(scorer, tile):
        visited.append((result := scores(scorer, tile)).values.numel())
        return result

    def counted_forward(q, k, v, scale):
        visited.append(q.shape[-2] * k.shape[-2])
        return forward(q, k, v, scale)

    monkeypatch.setattr(Scorer, "scores", counted_scores)
    monkeypatch.setattr(fused, "forward", counted_forward)
    attnkit.attention(*torch.randn(3, 1, 2048, 1, 8), **options)
    assert 0 < sum(visited) <= most * 2048**2
