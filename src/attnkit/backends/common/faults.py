"""Finds index values that are out of range, where the host cannot see them. See `runtime/faults.py`.

The kernels clamp what they index with, so they touch no foreign memory. Each check here notes its fault, and returns a
*verdict*: 1, or NaN to multiply the sequence's results by. `ops/attention/index_values.py` has the same on the host.
"""

import triton
import triton.language as tl

from attnkit.backends.common.sequences import Batch, Sequence, new_keys
from attnkit.backends.common.strided import plane
from attnkit.runtime import faults

CAUSE_BITS = tl.constexpr(faults.CAUSE_BITS)
ONE, NAN = tl.constexpr(0x3F800000), tl.constexpr(0x7FC00000)


def _cause(number: int, message: str) -> tl.constexpr:
    return tl.constexpr(faults.cause(number, message))


QUERY_EDGES = _cause(1, "cu_seqlens_q[{}] was out of order; expected it to start at 0 and rise to at most q's length")
KEY_EDGES = _cause(2, "cu_seqlens_k[{}] was out of order; expected it to start at 0 and rise to at most k's length")
LONG_QUERIES = _cause(3, "sequence {} had more queries than max_seqlen_q, or than a cache's mask or sparsity has rows")
LONG_KEYS = _cause(4, "sequence {} had more keys than max_seqlen_k")
CAPACITY = _cause(5, "cache_seqlens[{}] was negative, or with the new keys past the cache's capacity")
ROTARY = _cause(6, "cache_seqlens[{}] and the new tokens went past the last position of rotary_cos")
PAGE = _cause(7, "block_table held a page out of range for sequence {}")
CACHE_ROW = _cause(8, "cache_batch_idx[{}] was out of range")
LIST = _cause(9, "a count or an entry in the lists of sparsity was out of range for sequence {}")


@triton.jit
def verdict(note: tl.tensor, is_fault: tl.tensor, CAUSE: tl.constexpr, index: tl.tensor) -> tl.tensor:
    tl.store(note + index * 0, index.to(tl.int64) << CAUSE_BITS | CAUSE, mask=is_fault)
    return tl.where(is_fault, NAN, ONE).to(tl.float32, bitcast=True)


@triton.jit
def passed(verdict: tl.tensor) -> tl.tensor:
    return verdict.to(tl.int32, bitcast=True) == ONE


@triton.jit
def sequence_verdict(batch: Batch, sequence: Sequence) -> tl.tensor:
    """On a sequence's edges, and its length in a cache. The constant 1 where a call has neither."""
    found = 1.0
    if batch.verdicts is not None:
        found = tl.load(batch.verdicts + sequence.number).to(tl.float32, bitcast=True)
    if batch.appended is not None:
        length, new = tl.load(plane(batch.key_end, sequence.batch, 0)), new_keys(batch, sequence.queries)
        if batch.query_edges is not None:  # The padding has no length of its own.
            length, new = tl.where(sequence.real, length, 0), tl.where(sequence.real, new, 0)
        found *= verdict(batch.note, (length < 0) | (length > batch.keys - new), CAPACITY, sequence.batch)
        if batch.rotary_room is not None:
            room = batch.rotary_room if batch.query_edges is None else batch.rotary_room - new
            found *= verdict(batch.note, length > room, ROTARY, sequence.batch)
    return found
