"""One frozen description of an attention call, which is all that a back end sees of it.

Layouts end here. Every tensor becomes a view shaped (*batch_shape, heads, rows, columns), in which an axis of size 1
broadcasts. A packed batch of B sequences has `batch_shape` (B,), and its q is (1, H, total, D).
"""

import math
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch

from attnkit.machine import Machine
from attnkit.view import Shape, View

T = TypeVar("T")

FILL = -1e9
"""The score that stands in for a hidden one under `Options.fill_masked`."""


class Inputs(NamedTuple, Generic[T]):
    """A call's tensors. The shapes are those of the views in a `Problem`."""

    q: T  # (..., H, Sq, D)
    k: T  # (..., Hk, Sk, D)
    v: T  # (..., Hk, Sk, Dv)
    bias: T | None = None  # broadcasts to (..., H, Sq, Sk)
    sinks: T | None = None  # (1..., H, 1, 1)
    mask: T | None = None  # broadcasts to (..., H, Sq, Sk)
    alibi_slopes: T | None = None  # broadcasts to (..., H, 1, 1)
    q_offset: T | None = None  # broadcasts to (..., 1, 1, 1), like the next two
    key_start: T | None = None
    key_end: T | None = None
    cu_seqlens_q: T | None = None  # (B + 1,)
    cu_seqlens_k: T | None = None  # (B + 1,)
    rng_state: T | None = None  # (2,)


class Outputs(NamedTuple, Generic[T]):
    """What a forward writes."""

    out: T  # (..., H, Sq, Dv)
    lse: T  # (..., H, Sq, 1)
    lse_rest: T | None
    """Where `Problem.additive`: what rounding took from the LSE, or 0 in an empty row. Beside -1e9 that is all of log(sum)."""


class Saved(NamedTuple, Generic[T]):
    """What a backward reads beside the inputs."""

    dout: T
    dlse: T | None
    out: T
    lse: T
    lse_rest: T | None


class Gradients(NamedTuple, Generic[T]):
    """What a backward writes."""

    dq: T
    dk: T
    dv: T
    dbias: T | None  # shaped like the bias
    delta: T  # rowsum(out * dout), shaped like the LSE


class Options(NamedTuple):
    """A call's other arguments, each already checked on its own, and the process-wide settings that bear on it."""

    layout: str = "bshd"
    scale: float | None = None
    left: int | None = None
    """The window. None leaves a side open, and causal attention has `right` 0."""
    right: int | None = None
    q_offset: int | None = None
    max_seqlen_q: int | None = None
    """Set only where a packed batch needs it to shape a mask, a bias or probabilities."""
    max_seqlen_k: int | None = None
    softcap: float | None = None
    dropout_p: float = 0.0
    fill_masked: bool = False
    """A score that the bool mask hides is replaced by `FILL`, and not dropped."""
    deterministic: bool = False
    out_dtype: torch.dtype | None = None
    tf32: bool = False
    check: bool = False
    """Validate index values on the host."""
    backend: str | None = None


@dataclass(frozen=True)
class Problem:
    machine: Machine
    options: Options
    inputs: Inputs[View]
    batch_shape: Shape

    @property
    def packed(self) -> bool:
        return self.options.layout == "thd"

    @property
    def batch(self) -> int:
        return math.prod(self.batch_shape)

    @property
    def heads(self) -> int:
        return self.inputs.q.shape[-3]

    @property
    def kv_heads(self) -> int:
        return self.inputs.k.shape[-3]

    @property
    def group(self) -> int:
        """Query heads to a key head."""
        return self.heads // self.kv_heads

    @property
    def queries(self) -> int:
        """Sq, or the total of a packed batch."""
        return self.inputs.q.shape[-2]

    @property
    def keys(self) -> int:
        return self.inputs.k.shape[-2]

    @property
    def dim(self) -> int:
        return self.inputs.q.shape[-1]

    @property
    def v_dim(self) -> int:
        return self.inputs.v.shape[-1]

    @property
    def dtype(self) -> torch.dtype:
        return self.inputs.q.dtype

    @property
    def out_dtype(self) -> torch.dtype:
        return self.options.out_dtype or self.dtype

    @property
    def lse_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    @property
    def scale(self) -> float:
        return self.dim**-0.5 if self.options.scale is None else self.options.scale

    @property
    def score_shape(self) -> Shape:
        """What a mask or bias broadcasts to."""
        lengths = (self.options.max_seqlen_q, self.options.max_seqlen_k) if self.packed else (self.queries, self.keys)
        return (*self.batch_shape, self.heads, lengths[0] or 0, lengths[1] or 0)

    @property
    def empty(self) -> bool:
        """Whether there is no score at all. No back end is given such a problem."""
        return 0 in (self.batch, self.heads, self.queries, self.keys)

    @property
    def additive(self) -> bool:
        """Whether the caller's own numbers reach the scores, which may then be as low as the lowest float."""
        mask = self.inputs.mask
        return (
            self.inputs.bias is not None or self.options.fill_masked or (mask is not None and mask.dtype != torch.bool)
        )

    @property
    def drop_threshold(self) -> int:
        """A probability is dropped where its 16 random bits are below this."""
        return round(self.options.dropout_p * 2**16)

    @property
    def keep_scale(self) -> float:
        return 0.0 if self.options.dropout_p == 1 else 1 / (1 - self.options.dropout_p)

    def shape_like(self, like: View, last: int) -> Shape:
        """The caller's shape for a tensor with the batch, heads and rows of `like`, and `last` columns."""
        *batch, heads, rows, _ = like.shape
        if self.packed:
            return (rows, heads, last)
        return (*batch, heads, rows, last) if self.options.layout == "bhsd" else (*batch, rows, heads, last)

    @property
    def lse_shape(self) -> Shape:
        return (*(() if self.packed else self.batch_shape), self.heads, self.queries)

    def by_head(self, view: View) -> View:
        """A tensor in the caller's layout, as a back end sees it."""
        return by_head(view, self.options.layout)

    def by_row(self, view: View) -> View:
        """The same for a tensor shaped like the LSE."""
        return view.widen(len(self.batch_shape) + 3, trailing=1)


def by_head(view: View, layout: str) -> View:
    if layout == "bhsd":
        return view
    return view.swap(-3, -2).widen(len(view.shape) + (layout == "thd"))
