"""Workloads of inference: calls over a KV cache, top-k keys, and attention in FP8."""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor

import attnkit
from attnkit.sparse import Pattern
from attnkit.tools.bench.workloads import ALL, LAST, Attention, Draw, Expected, Forward, Inputs, short
from attnkit.tools.exact import exact_attention

E4M3 = torch.float8_e4m3fn
DESCALE = 1 / 16  # of a standard normal tensor that is stored as e4m3


def _as_e4m3(inputs: Inputs, names: str) -> Inputs:
    made = {}
    for name in names:
        batch, _, heads, _ = inputs[name].shape
        made[name] = (inputs[name] / DESCALE).to(E4M3)
        made[f"{name}_descale"] = torch.full((batch, heads), DESCALE, device=inputs[name].device)
    return inputs | made


def _descale(inputs: Inputs) -> tuple[Tensor | None, ...]:
    return tuple(inputs.get(f"{name}_descale") for name in "qkv")


def _as_meant(inputs: Inputs) -> Inputs:
    """e4m3 tensors widened and scaled, which is exact."""
    return inputs | {name: x.to(inputs["dout"].dtype) * DESCALE for name, x in inputs.items() if x.dtype == E4M3}


@dataclass(frozen=True)
class Fp8(Attention):
    """`precision="fp8"` or, to time the kernel alone, inputs that are e4m3 already."""

    quantised: bool = False

    @property
    def variant(self) -> str:
        return f"{super().variant} {'e4m3' if self.quantised else 'fp8'}"

    def inputs(self, draw: Draw) -> Inputs:
        return _as_e4m3(super().inputs(draw), "qkv" * self.quantised)

    def options(self, inputs: Inputs) -> dict[str, Any]:
        return {"causal": self.causal} | ({"descale": _descale(inputs)} if self.quantised else {"precision": "fp8"})

    def expected(self, inputs: Inputs, gradients: bool) -> dict[str, Expected]:
        """The tolerance only tells right from wrong. The suite has a goal for the error."""
        return {name: x._replace(tolerance=0.1) for name, x in super().expected(_as_meant(inputs), gradients).items()}


@dataclass(frozen=True)
class Decode(Attention):
    """`attention_with_kvcache` over caches of `length` slots. Nothing is appended, as the peers append nothing."""

    unit: ClassVar[str] = "TB/s"

    queries: int | None = 1
    page: int | None = None  # its slots; the pages lie in a random order
    shortest: int | None = None  # the sequences' lengths then run evenly from this to `length`
    quantised: bool = False

    @property
    def variant(self) -> str:
        words = {f"pages{self.page}": self.page, "spread": self.shortest, "e4m3": self.quantised}
        return " ".join([super().variant, *(word for word, present in words.items() if present), "cache"])

    @property
    def lengths(self) -> list[int]:
        return torch.linspace(self.shortest or self.length, self.length, self.batch).round().int().tolist()

    def work(self, phase: str) -> float:
        """The keys and values that are in use."""
        slot = 2 * self.heads // self.group * self.head_size * (1 if self.quantised else self.dtype.itemsize)
        return sum(self.lengths) * slot / 1e12

    def inputs(self, draw: Draw) -> Inputs:
        def shuffled(count: int) -> Tensor:
            return draw.normal(count, dtype=torch.float32).argsort().int()

        made = _as_e4m3(super().inputs(draw), "kv" * self.quantised)
        made["cache_seqlens"] = torch.tensor(self.lengths, dtype=torch.int32, device=draw.device)[shuffled(self.batch)]
        if self.page:
            made |= {name: made[name].flatten(0, 1).unflatten(0, (-1, self.page)) for name in "kv"}
            made["block_table"] = shuffled(len(made["k"])).view(self.batch, -1)
        return made

    def call(self, inputs: Inputs, **extra: Any) -> Forward:
        options: dict[str, Any] = {name: inputs.get(name) for name in ("cache_seqlens", "block_table")}
        options |= {"causal": self.causal, "descale": _descale(inputs) if self.quantised else None}
        return partial(attnkit.attention_with_kvcache, inputs["q"], inputs["k"], inputs["v"], **options, **extra)

    def terms(self, inputs: Inputs, rows: slice) -> dict[str, Any]:
        ends = inputs["cache_seqlens"][:, None, None, None]
        if self.causal:
            ends = ends - torch.arange(inputs["q"].shape[1], device=ends.device).flip(0)[:, None]
        return {"mask": torch.arange(self.length, device=ends.device) < ends}

    def expected(self, inputs: Inputs, gradients: bool) -> dict[str, Expected]:
        inputs = _as_meant(inputs | {name: inputs[name][:, :, -1:] for name in "kv"})
        if self.page:
            inputs |= {name: inputs[name][inputs["block_table"]].flatten(1, 2) for name in "kv"}
        return super().expected(inputs, gradients)


@dataclass(frozen=True)
class Mixed(Decode):
    """One causal call with packed queries: decoding rows of spread lengths, and then some prefills of `length` keys."""

    unit: ClassVar[str] = "TFLOP/s"

    prefills: tuple[int, ...] = ()  # their queries

    @property
    def variant(self) -> str:
        return f"{super().variant} mixed"

    @property
    def sequences(self) -> list[tuple[int, int]]:
        """Their queries and keys."""
        lengths = torch.linspace(self.shortest or self.length, self.length, self.batch - len(self.prefills))
        return [(1, length) for length in lengths.round().int().tolist()] + [(n, self.length) for n in self.prefills]

    def work(self, phase: str) -> float:
        return 4 * self.heads * self.head_size * sum(n * (keys - (n - 1) / 2) for n, keys in self.sequences) / 1e12

    def inputs(self, draw: Draw) -> Inputs:
        queries, keys = zip(*self.sequences, strict=True)
        ints = partial(torch.tensor, dtype=torch.int32, device=draw.device)
        q = draw.normal(sum(queries), self.heads, self.head_size, dtype=self.dtype)
        packing = {"q": q, "dout": q, "cache_seqlens": ints(keys), "cu_seqlens_q": ints([0, *accumulate(queries)])}
        return super().inputs(draw) | packing

    def call(self, inputs: Inputs, **extra: Any) -> Forward:
        return super().call(inputs, cu_seqlens_q=inputs["cu_seqlens_q"], **extra)

    def expected(self, inputs: Inputs, gradients: bool) -> dict[str, Expected]:
        group, parts = slice(-self.group, None), []
        edges = pairwise(inputs["cu_seqlens_q"].tolist())
        for (first, stop), (_, keys), pages in zip(edges, self.sequences, inputs["block_table"], strict=True):
            k, v = (inputs[name][:, :, LAST][pages].flatten(0, 1)[None, :keys] for name in "kv")
            parts.append(exact_attention(inputs["q"][None, first:stop, group], k, v, causal=True)["out"][0])
        return {"out": Expected((ALL, group), torch.cat(parts))}


@dataclass(frozen=True)
class LatentDecode(Decode):
    """v is a view of k's first `value_size` channels."""

    def work(self, phase: str) -> float:
        return sum(self.lengths) * self.head_size * self.dtype.itemsize / 1e12

    def inputs(self, draw: Draw) -> Inputs:
        made = super().inputs(draw)
        return made | {"v": made["k"][..., : self.value_size]}

    def expected(self, inputs: Inputs, gradients: bool) -> dict[str, Expected]:
        """The last sequences. The reference would copy the keys for each head, so it gets the heads as queries."""
        part = (slice(-4, None),)
        k, mask = inputs["k"][inputs["block_table"][part]].flatten(1, 2), self.terms(inputs, ALL)["mask"][part]
        exact = exact_attention(inputs["q"][part].transpose(1, 2), k, k[..., : self.value_size], mask=mask)
        return {"out": Expected(part, exact["out"].transpose(1, 2))}


@dataclass(frozen=True)
class ManyHeadedDecode(LatentDecode):
    """Bound by its products, and so counted in those."""

    unit: ClassVar[str] = "TFLOP/s"

    def work(self, phase: str) -> float:
        return Attention.work(self, phase)


@dataclass(frozen=True)
class PickedKeys(Attention):
    """Latent heads under `Pattern.from_indices`. Each query has `picks` keys, drawn without repeats."""

    picks: int = 2048

    @property
    def variant(self) -> str:
        return f"{super().variant} top{short(self.picks)}"

    def work(self, phase: str) -> float:
        return super().work(phase) * self.picks / self.length

    def inputs(self, draw: Draw) -> Inputs:
        made = {name: x for name, x in super().inputs(draw).items() if name != "v"}
        scores = draw.normal(self.batch, 1, made["q"].shape[1], self.length, dtype=torch.float32)
        return made | {"indices": scores.topk(self.picks).indices.int()}

    def call(self, inputs: Inputs, **extra: Any) -> Forward:
        q, k, pattern = inputs["q"], inputs["k"], Pattern.from_indices(inputs["indices"])
        return partial(attnkit.attention, q, k, k[..., : self.value_size], sparsity=pattern, **extra)

    def expected(self, inputs: Inputs, gradients: bool) -> dict[str, Expected]:
        """The last queries, each as a sequence of its own keys whose queries are its heads."""
        part = (-1, slice(-16, None))
        q, dout = (inputs[name][part][:, :, None] for name in ("q", "dout"))
        k = inputs["k"][-1][inputs["indices"][-1, 0, part[1]]]
        exact = exact_attention(q, k, k[..., : self.value_size], dout if gradients else None)
        return {name: Expected(part, exact[name][:, :, 0]) for name in ("out", "dq") if name in exact}
