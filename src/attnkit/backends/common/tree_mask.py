"""A tree of draft tokens: a mask over a cache's last keys, one for each query."""

import triton
import triton.language as tl

from attnkit.backends.common.positions import Positions
from attnkit.backends.common.sequences import Batch, Sequence
from attnkit.backends.common.strided import Strided, plane


@triton.jit
def only_ancestors(
    s: tl.tensor, tree: Strided, batch: Batch, sequence: Sequence, positions: Positions, key_stop: tl.tensor
) -> tl.tensor:
    """A tile of scores whose keys lie before `key_stop`, with -inf where the mask hides one. `tree` may be None."""
    if tree is not None:
        if key_stop > sequence.offset:
            size = sequence.queries if batch.score_rows is None else tl.minimum(sequence.queries, batch.score_rows)
            rows, drafts = positions.query.at, positions.key.at - sequence.offset
            at = plane(tree, sequence.batch, 0) + rows * tree.row
            if tree.BY_COLUMN:
                at += drafts * tree.column
            live = (rows < size) & (drafts >= 0) & (drafts < size)
            s = tl.where(tl.load(tl.broadcast_to(at, s.shape), mask=live, other=1) != 0, s, float("-inf"))
    return s
