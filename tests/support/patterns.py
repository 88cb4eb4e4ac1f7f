"""Random sparse patterns."""

import math

import torch

from attnkit.sparse import Pattern

PADDING = 640_000_000  # what some libraries leave past a list's count


def random_map(backend, lead, queries, keys, block_q=128, block_k=64):
    """A bool (*lead, NQ, NK) whose rows keep anything from nothing to everything."""
    rows = (*lead, math.ceil(queries / block_q))
    return backend.coins(*rows, math.ceil(keys / block_k), p=1.3 * torch.rand(*rows, 1, device=backend.device))


def map_pattern(backend, lead, queries, keys, block_q=128, block_k=64):
    return Pattern.from_block_map(random_map(backend, lead, queries, keys, block_q, block_k), block_q, block_k)


def random_lists(backend, lead, queries, keys, block_q=64, dtype=torch.int32):
    """Runs at any offset and columns, in any order, overlapping here and there. Some rows are empty."""
    rows = (*lead, math.ceil(queries / block_q))
    lists = []
    for longest in (keys // 128 + 2, min(keys, 150)):
        count = torch.randint(-longest // 3, longest + 1, rows, device=backend.device).clamp(min=0)
        starts = torch.randint(keys, (*rows, longest), device=backend.device)
        dead = torch.arange(longest, device=backend.device) >= count[..., None]
        # Half the dead entries are good positions: a kernel that read past the count would not skip those.
        lists += [count.to(dtype), starts.masked_fill(dead & backend.coins(*dead.shape, p=0.5), PADDING).to(dtype)]
    return lists


def list_pattern(backend, lead, queries, keys, block_q=64):
    return Pattern.from_lists(*random_lists(backend, lead, queries, keys, block_q), block_q=block_q)
