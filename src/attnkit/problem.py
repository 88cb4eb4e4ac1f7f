"""One frozen description of an attention call, which is all that a back end sees of it.

Layouts end here. Every tensor becomes a view shaped (*batch_shape, heads, rows, columns), in which an axis of size 1
broadcasts. A packed batch of B sequences has `batch_shape` (B,), and its q is (1, H, total, D).
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from attnkit.mods.derive import is_shift
from attnkit.mods.graph import MOST_TENSORS, Traced
from attnkit.runtime.machine import Machine
from attnkit.runtime.view import Shape, View

T = TypeVar("T")

E4M3 = torch.float8_e4m3fn
RUN = 64
"""The keys in each run of a pattern's lists."""

SIDE = 128
"""Of the blocks of a pattern that keeps parts of blocks."""
FULL, EMPTY, MIXED = range(3)
"""Slots of such a pattern's bits: one of all ones, one of all zeros, and the first of those for partial blocks."""

FILL = -1e9
"""The score that stands in for a hidden one under `Options.fill_masked`."""


class Inputs(NamedTuple, Generic[T]):
    """A call's tensors. The shapes are those of the views in a `Problem`.

    The operators take them in this order, and stored programs depend on it, so a new one goes last.
    """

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
    rng_state: T | None = None  # (2,) int64; or on the host, the 16 bytes of a CUDA generator that would draw them
    q_descale: T | None = None  # broadcasts to (..., H, 1, 1); the next two to (..., Hk, 1, 1)
    k_descale: T | None = None
    v_descale: T | None = None
    block_map: T | None = None  # (..., H, NQ, NK). A pattern's axes before NQ broadcast
    by_query: T | None = None  # (..., H, NQ, 2 NK + 1): the map's rows, as a `TileList` holds them
    by_key: T | None = None  # (..., H, NK, 2 NQ + 1): its columns
    run_count: T | None = None  # (..., H, NQ, 1)
    run_offset: T | None = None  # (..., H, NQ, any)
    column_count: T | None = None  # (..., H, NQ, 1)
    column_index: T | None = None  # (..., H, NQ, any)
    block_table: T | None = None  # (B, 1, 1, any). k and v are then (pages, Hk, page, D)
    cache_batch_idx: T | None = None  # (B, 1, 1, 1). k and v then have a batch size of their own
    tile_slots: T | None = None  # (..., H, NQ, NK) int32: where in `tile_bits` each of the map's blocks is
    tile_bits: T | None = None  # (slots, 2, SIDE, SIDE / 32) int32: a row for each query, then one for each key
    range_starts: T | None = None  # (..., H, Sq, R) int32, in place of those two: the spans that each query keeps
    range_ends: T | None = None
    captured_0: T | None = None  # In their own shapes: what `Options.score_mod` captures
    captured_1: T | None = None
    captured_2: T | None = None
    captured_3: T | None = None
    captured_4: T | None = None
    captured_5: T | None = None
    captured_6: T | None = None
    captured_7: T | None = None
    rule_0: T | None = None  # The same for `Options.mask_mod`
    rule_1: T | None = None
    rule_2: T | None = None
    rule_3: T | None = None
    score_mod_words: T | None = None  # On the host: see `ModFields`
    mask_mod_words: T | None = None
    tree_mask: T | None = None  # broadcasts to (B, 1, Sq, Sq): which of a cache's last Sq keys each query sees
    key_indices: T | None = None  # (..., Hk, Sq, K): a pattern of each query's own keys, in which -1 is none


class ModFields(NamedTuple):
    """The names under which a traced function's parts go through a call."""

    text: str
    tensors: tuple[str, ...]
    words: str
    """The input that its numbers become when an operator runs, so that a plan serves all values. Until then they are in
    the settings `mod_floats` and `mod_ints`, those of `score_mod` first."""

    def tensors_in(self, inputs: Inputs[T]) -> tuple[T, ...]:
        return tuple(x for name in self.tensors if (x := getattr(inputs, name)) is not None)


def _mod_fields(name: str, prefix: str, count: int) -> ModFields:
    tensors = tuple(f"{prefix}_{at}" for at in range(count))
    return ModFields(name, tensors, f"{name}_words")


SCORE_MOD, MASK_MOD = MODS = _mod_fields("score_mod", "captured", MOST_TENSORS), _mod_fields("mask_mod", "rule", 4)


class NewKV(NamedTuple, Generic[T]):
    """What a call on a cache does first: it rotates q and the new keys, and appends those and the new values."""

    new_k: T | None = None  # (B, Hk, new, D), or packed as q is
    new_v: T | None = None  # (B, Hk, new, Dv), or None under `Options.v_in_k`
    rotary_cos: T | None = None  # (positions, pairs)
    rotary_sin: T | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Sparsity:
    """What a call needs of a `sparse.Pattern`."""

    block_q: int
    block_k: int
    _tensors: dict[str, torch.Tensor]
    """Fields of `Inputs`."""
    lengths: tuple[int, int] | None = None
    """Sq and Sk, for a pattern from a function or from ranges."""
    rule: Traced | None = None
    """In place of bits or ranges: the kernels evaluate it in the blocks whose slots are not full or empty."""


class Outputs(NamedTuple, Generic[T]):
    """What a forward writes."""

    out: T  # (..., H, Sq, Dv)
    lse: T  # (..., H, Sq, 1)
    lse_rest: T | None
    """Where `Problem.additive`: what rounding took from the LSE, or 0 in an empty row. Near -1e9 it takes log(sum)."""
    row_max: T | None = None
    """Under `Options.row_maxima`: each row's largest logit."""
    out_rest: T | None = None  # (..., H, Sq, rest_width(Dv)) int8
    """Under `Options.keeps_rest`: what rounding took from a 16-bit output. See `backends/common/out_rest.py`."""
    out_gain: T | None = None  # (..., H, Sq, 1)
    """Likewise: the factor that would make the row's rounded weights sum to what its exact ones do."""


class Saved(NamedTuple, Generic[T]):
    """What a backward reads beside the inputs."""

    dout: T
    out: T
    lse: T
    dlse: T | None = None
    lse_rest: T | None = None
    out_rest: T | None = None
    out_gain: T | None = None


class Gradients(NamedTuple, Generic[T]):
    """What a backward writes."""

    dq: T
    dk: T
    dv: T
    dbias: T | None  # shaped like the bias
    delta: T  # rowsum(out * dout), shaped like the LSE


class Tangents(NamedTuple, Generic[T]):
    """A direction in the inputs that have derivatives, or a Hessian's product with one. None is zero, or unwanted."""

    q: T | None = None
    k: T | None = None
    v: T | None = None
    bias: T | None = None
    sinks: T | None = None
    """In a product it has each row's share, and is shaped like the LSE."""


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
    block_q: int = 0
    """The size of a pattern's blocks."""
    block_k: int = 0
    fp8: bool = False
    """Round q, k and v to e4m3."""
    appended: int | None = None
    """Set for a cache. `key_end` then holds the lengths before this many new keys, and the queries end with those.
    In a packed batch it is 0 or the total, and each sequence gets a key for each of its queries."""
    num_splits: int | None = None
    whole_rows: bool = False
    """In a backward: k holds all the keys that the output and the LSE came from."""
    pattern_queries: int | None = None
    """The lengths that a pattern with bits or ranges was built for."""
    pattern_keys: int | None = None
    score_mod: str | None = None
    """A traced function's text, like the next. See `mods/graph.py`."""
    mask_mod: str | None = None
    """See `Sparsity.rule`."""
    row_maxima: bool = False
    v_in_k: bool = False
    """v is a view of k's first channels, as in a latent cache. A forward may then read both at once."""
    batch_invariant: bool = False
    """A row's results depend on nothing but its own query, keys and values. See `backends/common/fixed_splits.py`."""
    only_first: bool = False
    """Nobody reads a forward's LSE, so it may be written anywhere, and need not be exact."""
    keeps_rest: bool = False
    """A forward also writes `Outputs.out_rest` and `out_gain`, since the kernels' backward will follow."""
    checks_delta: bool = False
    """A backward without `whole_rows` finds out which rows are whole, and mends their delta."""


# Features are the names of the fields above. A back end or a fast path lists those that it knows, from these sets, and
# leaves every other call to a path that does. So an option that someone forgets is refused, and never ignored.
PLAIN = frozenset(
    {"q", "k", "v", "layout", "scale", "deterministic", "out_dtype", "tf32", "check", "backend", "whole_rows"}
    | {"v_in_k", "only_first", "keeps_rest", "checks_delta"}
)
RANGES = frozenset(
    {"left", "right", "q_offset", "key_start", "key_end", "appended", "num_splits"}
    | {"cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"}
)
"""Each query sees one range of the keys."""
BLOCKS = frozenset({"block_map", "by_query", "by_key", "block_q", "block_k"})
LISTS = frozenset({"run_count", "run_offset", "column_count", "column_index", "block_q", "block_k"})
PARTIAL_TILES = frozenset({"tile_slots", "tile_bits", "range_starts", "range_ends", "pattern_queries", "pattern_keys"})
PARTIAL_TILES |= {"mask_mod"}
"""Beside `BLOCKS`: the pattern keeps only some scores of the blocks that its lists flag as partial."""
PAGES = frozenset({"block_table", "cache_batch_idx"})
FP8 = frozenset({"fp8", "q_descale", "k_descale", "v_descale"})
DROPOUT = frozenset({"dropout_p", "rng_state"})
SERVING = frozenset({"packed_cache", "sparse_cache", "tree_mask", "batch_invariant", "key_indices"})
"""The first two are a cache with packed queries, and one with a pattern."""
UNCHANGED_SCORES = PLAIN | RANGES | BLOCKS | PARTIAL_TILES | LISTS | PAGES | FP8 | DROPOUT | {"sinks", "bool_mask"}
UNCHANGED_SCORES |= SERVING
"""A score that is not hidden is scale * q . k."""
SHIFTED_SCORES = UNCHANGED_SCORES | {"alibi_slopes", "bias", "float_mask"}
"""...plus something that does not depend on it, so that taking a constant from a row's products changes nothing."""
SCORE_FUNCTIONS = frozenset({"score_mod", "score_shift"})
"""A function that only adds something to the score goes by the second name."""
SECOND_ORDER = SHIFTED_SCORES | SCORE_FUNCTIONS | {"softcap", "fill_masked"}
"""The back ends know the second derivative of a score."""


class Faults(NamedTuple):
    """What the kernels need to find the faults that the host cannot see. See `backends/common/faults.py`."""

    note: View | None = None
    verdicts: View | None = None
    """(B + 1,): for each packed sequence and for the padding, the bits of 1.0 or of NaN."""
    rotary_room: int | None = None
    """The largest length of a cache for which the rotary tables are long enough. If packed, with its new keys."""


@dataclass(frozen=True)
class Problem:
    machine: Machine
    options: Options
    inputs: Inputs[View]
    batch_shape: Shape
    shifts: View | None = None
    """What centring k has taken from each row's scores. Shaped like the LSE."""
    faults: Faults = Faults()  # noqa: RUF009

    @functools.cached_property
    def features(self) -> frozenset[str]:
        """The inputs and options that differ from their defaults. The mask and `score_mod` go by their kind."""
        names = {name for name, view in self.inputs._asdict().items() if view and name != "mask"}
        names |= {name for name, value in self.options._asdict().items() if value != Options._field_defaults[name]}
        if self.inputs.mask:
            names.add("bool_mask" if self.inputs.mask.dtype == torch.bool else "float_mask")
        if self.options.score_mod and is_shift(self.options.score_mod):
            names ^= SCORE_FUNCTIONS
        if self.packed_cache:
            names.add("packed_cache")
        if self.sparse and self.options.appended is not None:
            names.add("sparse_cache")
        return frozenset(names.difference(*((*x.tensors, x.words) for x in MODS)))

    @property
    def qkv(self) -> tuple[View, View, View]:
        return self.inputs.q, self.inputs.k, self.inputs.v

    @property
    def packed(self) -> bool:
        return self.options.layout == "thd"

    @property
    def packed_cache(self) -> bool:
        """Whether packed queries attend to a cache, in which each sequence has a row or pages of its own."""
        return self.packed and self.options.appended is not None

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
        """Sk, the total of a packed batch, or what a sequence's pages can hold."""
        table = self.inputs.block_table
        return self.inputs.k.shape[-2] * (1 if table is None else table.shape[-1])

    @property
    def windowed(self) -> bool:
        """Causal counts."""
        return self.options.left is not None or self.options.right is not None

    @property
    def sparse(self) -> bool:
        return self.options.block_q != 0

    @property
    def gathers(self) -> bool:
        """Whether a pattern lists keys in any order, so that a key cannot look its queries up."""
        return self.inputs.run_count is not None or self.inputs.key_indices is not None

    @property
    def indirect(self) -> bool:
        """Whether a table says where each sequence's keys are."""
        return self.inputs.block_table is not None or self.inputs.cache_batch_idx is not None

    @property
    def dim(self) -> int:
        return self.inputs.q.shape[-1]

    @property
    def v_dim(self) -> int:
        return self.inputs.v.shape[-1]

    @property
    def dtype(self) -> torch.dtype:
        return result_dtype(self.inputs.q.dtype)

    @property
    def out_dtype(self) -> torch.dtype:
        return self.options.out_dtype or self.dtype

    @property
    def lse_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    @property
    def scale(self) -> float:
        return int(self.dim) ** -0.5 if self.options.scale is None else self.options.scale

    @property
    def score_shape(self) -> Shape:
        """What a mask or bias broadcasts to."""
        lengths = (self.options.max_seqlen_q, self.options.max_seqlen_k) if self.packed else (self.queries, self.keys)
        return (*self.batch_shape, self.heads, lengths[0] or 0, lengths[1] or 0)

    @property
    def empty(self) -> bool:
        """Whether there is no score at all. No back end is given such a problem."""
        return 0 in (self.batch, self.heads, self.queries, self.keys, *self.inputs.k.shape[:-3])

    @property
    def additive(self) -> bool:
        """Whether the caller's own numbers reach the scores, which may then be as low as the lowest float."""
        return is_additive(self.inputs._asdict(), self.options._asdict())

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

    def like_lse(self, view: View) -> View:
        """The same for a tensor shaped like the LSE."""
        return view.widen(len(self.batch_shape) + 3, trailing=1)


def is_additive(inputs: dict[str, Any], options: dict[str, Any]) -> bool:
    mask = inputs.get("mask")
    return (
        inputs.get("bias") is not None
        or bool(options.get("fill_masked"))
        or options.get("score_mod") is not None
        or (mask is not None and mask.dtype != torch.bool)
    )


def rest_width(v_dim: int) -> int:
    """Rows are padded to 16 bytes, so that kernels can move them in vectors."""
    return (v_dim + 15) // 16 * 16


def bits_shape(slots: int) -> Shape:
    return slots, 2, SIDE, SIDE // 32


def drop_rule(p: float) -> tuple[int, float]:
    """A probability is dropped where its 16 random bits are below the first, and else multiplied by the second."""
    return round(p * 2**16), 0.0 if p == 1 else 1 / (1 - p)


def result_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if dtype == E4M3 else dtype


def by_head(view: View, layout: str) -> View:
    if layout == "bhsd":
        return view
    return view.swap(-3, -2).widen(len(view.shape) + (layout == "thd"))
