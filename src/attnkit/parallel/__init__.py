"""Attention over a sequence that is sharded across the ranks of a torch.distributed group. See docs/parallel.md."""

from attnkit.parallel.ring import ring_attention
from attnkit.parallel.shards import gather, shard
from attnkit.parallel.ulysses import ulysses_attention

__all__ = ["gather", "ring_attention", "shard", "ulysses_attention"]
