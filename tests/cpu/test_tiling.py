"""Small tiles put the edges of tiles and parts everywhere, on inputs that are quick to check."""

import random

import pytest
import torch
from support.compare import check

import attnkit
from attnkit.backends.cpu import band, fused, tiling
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


@pytest.mark.parametrize("seed", range(40))
def test_random_windows_in_bands(seed, monkeypatch):
    dice, calls = random.Random(seed), []
    for name, value in (("TILE_QUERIES", 8), ("TILE_KEYS", 10), ("BAND_KEYS", dice.choice([54, 100, 8192]))):
        monkeypatch.setattr(tiling, name, value)
    for run in (band.forward, band.backward):
        monkeypatch.setattr(band, run.__name__, lambda *x, run=run: calls.append(run.__name__) or run(*x))
    batch, queries, keys = dice.choice([(1,), (2,), (2, 3)]), dice.randint(50, 70), dice.randint(50, 70)
    kv_heads, group, size = dice.randint(1, 2), dice.randint(1, 3), dice.choice([1, 5, 8])
    q = 2 * torch.randn(*batch, queries, kv_heads * group, size, dtype=torch.float64)
    k, v = torch.randn(2, *batch, kv_heads, size, keys, dtype=torch.float64).movedim(-1, -3)
    choices = {
        "causal": True,
        "q_offset": torch.randint(-5, 6, batch),
        "key_range": (torch.randint(6, batch), keys - torch.randint(6, batch)),
        "sinks": torch.randn(kv_heads * group, dtype=torch.float64),
    }
    options = {name: value for name, value in choices.items() if dice.random() < 0.4}
    check(q, k, v, window=(dice.choice([0, 3, 13]), dice.choice([0, 1, 6])), **options)
    assert set(calls) == {"forward", "backward"}


@pytest.mark.parametrize("offset", [-40, -9, 0, 1, 11, 23, 24, 60])
@pytest.mark.parametrize("scale", [0.4, 0.0, -0.4])
def test_causal_calls_in_the_fused_kernel(offset, scale, monkeypatch):
    if scale > 0:
        monkeypatch.delattr(Scorer, "scores")
    q, (k, v) = torch.randn(3, 20, 4, 8, dtype=torch.float64), torch.randn(2, 3, 25, 2, 8, dtype=torch.float64)
    key_range = torch.tensor([0, 6, 9]), torch.tensor([25, 17, 9])
    for more in ({}, {"key_range": key_range}, {"sinks": torch.randn(4, dtype=torch.float64)}):
        options = {"causal": True, "q_offset": offset, "scale": scale, **more}
        got = attnkit.attention(q, k, v, return_lse=True, **options)
        torch.testing.assert_close(got, attnkit.reference.attention(q, k, v, **options))


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({"window": (128, 0)}, 0.1),
        ({"causal": True, "softcap": 9.0}, 0.6),
        ({"mask": torch.arange(2048) < 500}, 0.25),
        ({"mask": torch.where(torch.arange(2048) < 500, 0, -torch.inf)}, 0.25),
        ({"key_range": (None, torch.tensor([200]))}, 0.1),
    ],
)
def test_hidden_tiles_are_skipped(options, most, monkeypatch):
    visited, scores, forward, in_band = [], Scorer.scores, fused.forward, band.forward

    def counted_scores(scorer, tile):
        visited.append((result := scores(scorer, tile)).values.numel())
        return result

    def counted_forward(q, k, v, *rest):
        visited.append(q.shape[-2] * k.shape[-2])
        return forward(q, k, v, *rest)

    def counted_band(q, k, v, hidden, scale):
        visited.append(q.shape[-2] * hidden.shape[1])
        return in_band(q, k, v, hidden, scale)

    monkeypatch.setattr(band, "forward", counted_band)
    monkeypatch.setattr(Scorer, "scores", counted_scores)
    monkeypatch.setattr(fused, "forward", counted_forward)
    attnkit.attention(*torch.randn(3, 1, 2048, 1, 8), **options)
    assert 0 < sum(visited) <= most * 2048**2
