"""What is computed: each workload makes its inputs, counts its work, and gives a part of its exact result."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

import attnkit
from attnkit.tools.exact import exact_attention

Inputs = dict[str, Tensor]
Forward = Callable[[], Tensor]

ALL = slice(None)
LAST = slice(-1, None)
MOST_SCORES = 2**30  # of one head; past this, only some rows are checked


class Expected(NamedTuple):
    """`result[part]` should equal `value`."""

    part: tuple[Any, ...]
    value: Tensor
    tolerance: float | None = None  # of the relative error, if not the dtype's usual one


class Workload(Protocol):
    """A frozen dataclass, so that it can be sent to another process."""

    unit: ClassVar[str]  # of `work` a second

    @property
    def dropout_p(self) -> float: ...

    @property
    def label(self) -> str:
        """Its first word is the size."""

    @property
    def variant(self) -> str:
        """Equal for workloads that differ only in size, which most libraries serve with the same kernels."""

    def work(self, phase: str) -> float:
        """TFLOP, or TB moved."""

    def inputs(self, draw: "Draw") -> Inputs:
        """Every tensor of the call, and `dout`. Those that training would differentiate come from `draw.leaf`."""

    def call(self, inputs: Inputs) -> Forward:
        """attnkit's call. What a user would build only once is built here."""

    def expected(self, inputs: Inputs, gradients: bool) -> dict[str, Expected]:
        """Parts of `out` and of the gradients (`dq`, ...) in fp64, without dropout."""


class Draw:
    """Random tensors from a generator of their own, so that every entrant and every run sees the same."""

    def __init__(self, device: torch.device, gradients: bool, seed: int = 0) -> None:
        self.device = device
        self.gradients = gradients
        self.generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device, generator=self.generator)

    def chance(self, *shape: int, p: float) -> Tensor:
        return torch.rand(shape, device=self.device, generator=self.generator) < p

    def leaf(self, x: Tensor) -> Tensor:
        return x.requires_grad_(self.gradients)


def _attention_tflop(scores: float, head_size: int, value_size: int, phase: str) -> float:
    """Two matrix products forward and five backward. Each takes two operations for a score and a channel."""
    over_keys, over_values = {"forward": (1, 1), "backward": (3, 2), "both": (4, 3)}[phase]
    return 2 * (over_keys * head_size + over_values * value_size) * scores / 1e12


def _exact_packed(
    lengths: tuple[int, ...], q: Tensor, k: Tensor, v: Tensor, dout: Tensor | None, terms: dict[str, Any]
) -> dict[str, Tensor]:
    """The sequences of each length as one batch, since there may be thousands."""
    starts = defaultdict(list)
    for length, end in zip(lengths, accumulate(lengths), strict=True):
        starts[length].append(end - length)
    exact: dict[str, Tensor] = {}
    for length, firsts in starts.items():
        rows = (torch.tensor(firsts)[:, None] + torch.arange(length)).to(q.device)
        batch = exact_attention(q[rows], k[rows], v[rows], None if dout is None else dout[rows], **terms)
        for name, x in batch.items():
            if name not in exact:
                exact[name] = x.new_empty(len(q), *x.shape[2:])
            exact[name][rows] = x
    return exact


def short(length: int) -> str:
    return f"{length // 1024}k" if length % 1024 == 0 else str(length)


@dataclass(frozen=True)
class Attention:
    """Attention over q (B, S, H, D), or over (total, H, D) when `packed` gives the sequences' lengths."""

    unit: ClassVar[str] = "TFLOP/s"

    batch: int
    length: int  # the longest, if packed
    heads: int
    head_size: int
    causal: bool = False
    group: int = 1  # query heads to a key head
    packed: tuple[int, ...] = ()
    queries: int | None = None  # if not `length`
    window: int | None = None  # keys before the query
    ahead: int = 0  # and after it
    softcap: float | None = None
    dropout_p: float = 0.0
    alibi: bool = False
    sinks: bool = False
    bias: bool = False  # (1, H, S, S), with its gradient
    padding_mask: bool = False  # (B, 1, 1, S), hiding nothing
    dtype: torch.dtype = torch.bfloat16
    heads_first: bool = False  # stored as (B, H, S, D)
    value_size: int | None = None  # if not `head_size`
    key_offset: float = 0.0  # added to all of k. A trained model's keys have one, and the backward then centres them
    even: bool = False  # q is nearly 0, and v has an offset. The backward then mends delta in every tile
    tracked: bool = False  # q requires a gradient even if only the forward is timed, which then keeps more

    @property
    def label(self) -> str:
        size = f"{self.batch}x~{short(sum(self.packed) // self.batch)}" if self.packed else ""
        return f"{size or f'{self.batch}x{short(self.length)}'} H{self.heads} {self.variant}"

    @property
    def variant(self) -> str:
        words = {
            f"D{self.head_size}": True,
            f"Dv{self.value_size}": self.value_size,
            f"q{short(self.queries or 0)}": self.queries,
            "causal" if self.causal else "full": True,
            "packed": self.packed,
            f"gqa{self.group}": self.group > 1,
            f"window{self.window}" + f"+{self.ahead}" * bool(self.ahead): self.window is not None,
            "softcap": self.softcap,
            "dropout": self.dropout_p,
            "alibi": self.alibi,
            "sinks": self.sinks,
            "bias": self.bias,
            "padding": self.padding_mask,
            "offset": self.key_offset,
            "even": self.even,
            "tracked": self.tracked,
            str(self.dtype).removeprefix("torch."): self.dtype != torch.bfloat16,
        }
        return " ".join(word for word, present in words.items() if present)

    def work(self, phase: str) -> float:
        def scores(length: int) -> float:
            if self.queries:
                before, after = self.window or length, self.ahead if self.causal or self.window else self.queries
                rows = range(length - self.queries, length)
                return sum(max(0, min(length, p + after + 1) - max(0, p - before)) for p in rows)
            if not self.causal:
                return length**2
            too_far_back = 0 if self.window is None else max(0, length - self.window)
            return (length**2 - too_far_back**2) / 2

        total = sum(map(scores, self.packed or [self.length] * self.batch))
        return _attention_tflop(self.heads * total, self.head_size, self.value_size or self.head_size, phase)

    def inputs(self, draw: Draw) -> Inputs:
        def tokens(length: int, heads: int, size: int) -> Tensor:
            if self.packed:
                return draw.normal(sum(self.packed), heads, size, dtype=self.dtype)
            if self.heads_first:
                return draw.normal(self.batch, heads, length, size, dtype=self.dtype).transpose(1, 2)
            return draw.normal(self.batch, length, heads, size, dtype=self.dtype)

        queries, keys = (self.queries or self.length, self.heads), (self.length, self.heads // self.group)
        value_size = self.value_size or self.head_size
        shapes = {"q": (*queries, self.head_size), "k": (*keys, self.head_size), "v": (*keys, value_size)}
        made = {name: draw.leaf(tokens(*shape)) for name, shape in shapes.items()}
        if self.key_offset:
            made["k"] = draw.leaf(made["k"].detach() + self.key_offset)
        if self.even:
            made["q"], made["v"] = draw.leaf(made["q"].detach() * 2**-14), draw.leaf(made["v"].detach() + 1)
        if self.tracked:
            made["q"].requires_grad_()
        made["dout"] = tokens(*queries, value_size)
        if self.packed:
            made["cu_seqlens_q"] = torch.tensor([0, *accumulate(self.packed)], dtype=torch.int32, device=draw.device)
        if self.alibi:
            made["alibi_slopes"] = 2 ** (-8 * torch.arange(1, self.heads + 1, device=draw.device) / self.heads)
        if self.sinks:  # about as heavy as all the keys together, so that a kernel which ignored them would be wrong
            made["sinks"] = draw.leaf(draw.normal(self.heads, dtype=self.dtype) + math.log(self.length))
        if self.bias:
            made["bias"] = draw.leaf(draw.normal(1, self.heads, self.length, self.length, dtype=self.dtype))
        if self.padding_mask:
            made["mask"] = torch.ones(self.batch, 1, 1, self.length, dtype=torch.bool, device=draw.device)
        return made

    def options(self, inputs: Inputs) -> dict[str, Any]:
        """The keywords of `attnkit.attention`."""
        options: dict[str, Any] = {name: x for name, x in inputs.items() if name not in ("q", "k", "v", "dout")}
        options["causal"] = self.causal
        if self.packed:
            options |= {"layout": "thd", "max_seqlen_q": self.length, "max_seqlen_k": self.length}
        if self.window is not None:
            options["window"] = (self.window, self.ahead)
        if self.softcap:
            options["softcap"] = self.softcap
        if self.dropout_p:
            options["dropout_p"] = self.dropout_p
        return options

    def call(self, inputs: Inputs, **extra: Any) -> Forward:
        return partial(attnkit.attention, inputs["q"], inputs["k"], inputs["v"], **self.options(inputs), **extra)

    def terms(self, inputs: Inputs, rows: slice) -> dict[str, Any]:
        """The keywords of the reference, for these rows of the last key head's query heads."""
        group, options = slice(-self.group, None), Attention.options(self, inputs)
        terms = {name: x for name, x in options.items() if name in ("causal", "window", "softcap", "mask")}
        terms |= {name: inputs[name].detach()[group] for name in ("alibi_slopes", "sinks") if name in inputs}
        return terms | ({"bias": inputs["bias"][:, group, rows]} if self.bias else {})

    def expected(self, inputs: Inputs, gradients: bool) -> dict[str, Expected]:
        """The last key head with its query heads, in every sequence."""
        group = slice(-self.group, None)
        scores = self.batch * (self.queries or self.length) * self.length
        rows = ALL if scores <= MOST_SCORES or self.packed else slice(-256, None)
        of_queries, of_keys = (..., rows, group, ALL), (..., LAST, ALL)
        q, dout = inputs["q"][of_queries], inputs["dout"][of_queries]
        k, v = inputs["k"][of_keys], inputs["v"][of_keys]

        terms = self.terms(inputs, rows)
        if self.packed:
            exact = _exact_packed(self.packed, q, k, v, dout if gradients else None, terms)
        else:
            exact = exact_attention(q, k, v, dout if gradients else None, **terms)

        indices: dict[str, tuple[Any, ...]] = {"out": of_queries, "dq": of_queries, "dbias": (ALL, group, rows)}
        if rows == ALL:  # these sum over every query
            indices |= {"dk": of_keys, "dv": of_keys}
        return {name: Expected(index, exact[name]) for name, index in indices.items() if name in exact}


@dataclass(frozen=True)
class Triangle:
    """q (1, N, H, N, D), a pair bias (1, 1, H, N, N) with its gradient, and a key mask (1, N, 1, 1, N)."""

    unit: ClassVar[str] = "TFLOP/s"

    size: int
    heads: int = 4
    head_size: int = 32
    dtype: torch.dtype = torch.bfloat16
    dropout_p: ClassVar[float] = 0.0

    @property
    def label(self) -> str:
        return f"N{self.size} H{self.heads} D{self.head_size}"

    @property
    def variant(self) -> str:
        return f"triangle D{self.head_size} {self.dtype}"

    def work(self, phase: str) -> float:
        return _attention_tflop(self.heads * self.size**3, self.head_size, self.head_size, phase)

    def inputs(self, draw: Draw) -> Inputs:
        n = self.size
        shape = (1, n, self.heads, n, self.head_size)
        return {name: draw.leaf(draw.normal(*shape, dtype=self.dtype)) for name in "qkv"} | {
            "bias": draw.leaf(draw.normal(1, 1, self.heads, n, n, dtype=self.dtype)),
            "mask": draw.chance(1, n, 1, 1, n, p=0.9),
            "dout": draw.normal(*shape, dtype=self.dtype),
        }

    def call(self, inputs: Inputs) -> Forward:
        return partial(attnkit.triangle_attention, *(inputs[name] for name in ("q", "k", "v", "bias", "mask")))

    def expected(self, inputs: Inputs, gradients: bool) -> dict[str, Expected]:
        """The last head. No row is wholly hidden, so replacing a score with -1e9 is the same as dropping it."""
        entries = ALL if self.size**3 <= MOST_SCORES else slice(-8, None)
        index = (0, entries, LAST)
        q, k, v, dout = (inputs[name][index].transpose(1, 2) for name in ("q", "k", "v", "dout"))
        terms = {"bias": inputs["bias"][0, :, LAST], "mask": inputs["mask"][0, entries]}
        exact = exact_attention(q, k, v, dout if gradients else None, **terms)
        dbias = exact.pop("dbias", None)
        expected = {name: Expected(index, x.transpose(1, 2)) for name, x in exact.items()}
        if dbias is not None and entries == ALL:
            expected["dbias"] = Expected(index, dbias)
        return expected


@dataclass(frozen=True)
class Softmax:
    """dropout(softmax(x + mask + bias)) for x (B, G, H, Q, K), mask (B, G, 1, 1, K) and bias (1, 1, H, Q, K)."""

    unit: ClassVar[str] = "TB/s"

    shape: tuple[int, int, int, int, int]
    dropout_p: float = 0.0
    dtype: torch.dtype = torch.bfloat16

    @property
    def label(self) -> str:
        return "x".join(map(str, self.shape)) + (" dropout" if self.dropout_p else "")

    @property
    def variant(self) -> str:
        return f"softmax {self.shape[-1]} {self.dropout_p} {self.dtype}"

    def work(self, phase: str) -> float:
        """The least that must move: x in and y out; then y and dy in, and dx out."""
        return {"forward": 2, "backward": 3, "both": 5}[phase] * math.prod(self.shape) * self.dtype.itemsize / 1e12

    def inputs(self, draw: Draw) -> Inputs:
        batch, groups, heads, queries, keys = self.shape
        return {
            "x": draw.leaf(draw.normal(*self.shape, dtype=self.dtype) / 2),
            "bias": draw.leaf(draw.normal(1, 1, heads, queries, keys, dtype=self.dtype) / 2),
            "mask": draw.chance(batch, groups, 1, 1, keys, p=0.2).to(self.dtype) * -3e4,
            "dout": draw.normal(*self.shape, dtype=self.dtype),
        }

    def call(self, inputs: Inputs) -> Forward:
        return partial(attnkit.softmax_dropout, inputs["x"], self.dropout_p, mask=inputs["mask"], bias=inputs["bias"])

    def expected(self, inputs: Inputs, gradients: bool) -> dict[str, Expected]:
        """The last head."""
        index = (ALL, ALL, LAST)
        x, bias = (inputs[name][index].detach().double().requires_grad_() for name in ("x", "bias"))
        out = (x + inputs["mask"] + bias).softmax(dim=-1)
        exact = {"out": out.detach()}
        if gradients:
            exact["dx"], exact["dbias"] = torch.autograd.grad(out, (x, bias), inputs["dout"][index].double())
        return {name: Expected(index, value) for name, value in exact.items()}
