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


def random_spans(backend, lead, queries, keys, spans=2):
    """(starts, ends), each (*lead, Sq, R). Runs of queries have like spans, so there are blocks of all three kinds."""
    runs = torch.arange(queries, device=backend.device) // int(torch.randint(60, 300, ()))
    shape = (*lead, queries // 60 + 1, spans)
    starts = torch.randint(-keys // 2 - 1, keys, shape, device=backend.device)
    ends = starts + torch.randint(-keys // 8, keys + 1, shape, device=backend.device)
    return [x[..., runs, :] + backend.randint(0, 9, queries)[:, None] for x in (starts, ends)]


def mask_of_spans(starts, ends, keys):
    at = torch.arange(keys, device=starts.device)
    return ((starts[..., None] <= at) & (at < ends[..., None])).any(-2)


def random_mask(backend, lead, queries, keys):
    """A bool (*lead, Sq, Sk) whose blocks of 128 x 128 are empty, full or noise."""
    shares = torch.randint(3, (*lead, math.ceil(queries / 128), math.ceil(keys / 128)), device=backend.device) / 2
    shares = shares.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :queries, :keys]
    return backend.coins(*shares.shape, p=shares)


def pattern_of_mask(mask):
    """From a rule that looks a mask (B, H, Sq, Sk) up."""
    batch, heads, queries, keys = mask.shape
    planes = {"batch": batch, "heads": heads, "device": mask.device}
    return Pattern.from_function(lambda b, h, i, j: mask[b, h][i][j], queries, keys, **planes)


def fine_pattern(backend, source, lead, queries, keys):
    """A random pattern from "ranges" or from a "function", and the mask that it stands for."""
    if source == "ranges":
        spans = random_spans(backend, lead, queries, keys, int(torch.randint(1, 4, ())))
        return Pattern.from_ranges(*spans, keys), mask_of_spans(*spans, keys)
    mask = random_mask(backend, lead, queries, keys)
    return pattern_of_mask(mask), mask


def picks(backend, *shape, keys, dtype=torch.int32):
    """Some keys come twice, some entries are none, and the second query has no key at all."""
    indices = torch.randint(keys, shape, device=backend.device, dtype=dtype).where(backend.coins(*shape, p=0.9), -1)
    indices[..., 1:2, :] = -1
    return indices
