"""`attnkit accuracy`: errors against fp64, beside PyTorch's and beside the least that the dtype allows."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnkit
from attnkit.tools import system_info
from attnkit.tools.exact import exact_attention
from attnkit.tools.tables import show, show_table

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
NAMES = ("out", "dq", "dk", "dv")
BYTES_AN_ELEMENT = 128  # of q: the inputs, three sets of results, and the fp64 result with its differences


@dataclass(frozen=True)
class Sample:
    """Self-attention's inputs and an output gradient, each (B, S, heads, head size)."""

    q: Tensor
    k: Tensor
    v: Tensor
    dout: Tensor
    causal: bool = False
    scale: float | None = None

    @property
    def length(self) -> int:
        return self.q.shape[1]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Sample":
        return replace(self, q=change(self.q), k=change(self.k), v=change(self.v), dout=change(self.dout))

    def prefix(self, length: int) -> "Sample":
        if length > self.length:
            raise ValueError(f"a length of {length} was asked for, but the file holds {self.length} tokens")
        return self.map(lambda x: x[:, :length].contiguous())


@dataclass(frozen=True)
class Errors:
    """Absolute errors of one tensor, or of "all" four together. Each is (mean, maximum)."""

    length: int
    tensor: str
    backend: str
    peer: str
    ours: tuple[float, float]
    theirs: tuple[float, float]
    rounded: tuple[float, float]

    @property
    def ratio(self) -> float:
        """Our mean error over the peer's."""
        if self.theirs[0] == 0:
            return 1.0 if self.ours[0] == 0 else math.inf
        return self.ours[0] / self.theirs[0]


def check_memory(shape: Sequence[int], device: torch.device) -> None:
    """Refuse a q that cannot fit, since a system that overcommits memory would kill the process instead."""
    needed, there = BYTES_AN_ELEMENT * math.prod(shape), system_info.memory_bytes(device)
    if there and needed > there:
        raise ValueError(
            f"a length of {shape[1]} needs about {needed / 2**30:.1f} GiB, and {device} has {there / 2**30:.1f}"
        )


def random_sample(distribution: str, shape: tuple[int, int, int, int], causal: bool) -> Sample:
    """Either "normal", or "random-norm": rows that point anywhere, with a signed norm drawn from N(0.1, 10^2).

    The second mixes flat rows of attention with sharply peaked ones.
    """
    generator = torch.Generator().manual_seed(0)

    def draw() -> Tensor:
        x = torch.randn(shape, generator=generator)
        if distribution == "normal":
            return x
        return F.normalize(x, dim=-1) * torch.normal(0.1, 10, (*shape[:-1], 1), generator=generator)

    return Sample(draw(), draw(), draw(), draw(), causal)


def load_sample(path: Path, causal: bool | None = None) -> Sample:
    """q, k and v from a safetensors file, whose metadata may give `layout`, `causal` and `scale`."""
    try:
        with safe_open(path, "pt") as file:
            if missing := [name for name in "qkv" if name not in file.keys()]:
                raise ValueError(f"{path} has no tensor named {missing[0]}; it needs q, k and v")
            q, k, v = (file.get_tensor(name) for name in "qkv")
            metadata = file.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise ValueError(f"cannot read {path} as safetensors: {error}") from error

    layout, stated = metadata.get("layout", "bshd"), metadata.get("causal", "false").lower()
    if layout not in ("bshd", "bhsd"):
        raise ValueError(f"{path} gives the layout {layout!r}; expected 'bshd' or 'bhsd'")
    if stated not in ("true", "false"):
        raise ValueError(f"{path} gives causal as {stated!r}; expected 'true' or 'false'")
    try:
        scale = float(metadata["scale"]) if "scale" in metadata else None
    except ValueError:
        raise ValueError(f"{path} gives the scale {metadata['scale']!r}; expected a number") from None
    if scale is not None and not abs(scale) <= torch.finfo(torch.float32).max:
        raise ValueError(f"{path} gives the scale {metadata['scale']!r}; expected a number that is finite in fp32")

    shapes = f"q {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}"
    for name, x in zip("qkv", (q, k, v), strict=True):
        if x.dim() != 4 or x.numel() == 0:
            raise ValueError(f"{path} holds {shapes}; each needs four axes, none of them empty")
        if x.dtype != q.dtype or x.dtype not in DTYPES.values():
            raise ValueError(f"{name} in {path} is {x.dtype}; q, k and v must all be one of {', '.join(DTYPES)}")
        if not x.isfinite().all():
            raise ValueError(f"{name} in {path} holds NaN or infinity")
    if layout == "bhsd":
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if q.shape[:2] != k.shape[:2] or k.shape[:3] != v.shape[:3] or q.shape[3] != k.shape[3] or q.shape[2] % k.shape[2]:
        raise ValueError(f"{path} holds {shapes}, which is not self-attention in the layout {layout!r}")

    dout = torch.randn(*q.shape[:3], v.shape[3], generator=torch.Generator().manual_seed(0)).to(q.dtype)
    return Sample(q, k, v, dout, stated == "true" if causal is None else causal, scale)


def measure(sample: Sample, device: torch.device, dtype: torch.dtype, backend: str | None = None) -> list[Errors]:
    """The exact result is that of the inputs as rounded to `dtype`."""
    sample = sample.map(lambda x: x.to(device, dtype))
    causal, scale = sample.causal, sample.scale
    q, k, v = leaves = [x.detach().requires_grad_() for x in (sample.q, sample.k, sample.v)]

    def with_gradients(out: Tensor) -> dict[str, Tensor]:
        return dict(zip(NAMES, (out.detach(), *torch.autograd.grad(out, leaves, sample.dout)), strict=True))

    with attnkit.use_backend(backend) if backend else nullcontext():
        ours = with_gradients(attnkit.attention(q, k, v, causal=causal, scale=scale))
        served = attnkit.explain(q, k, v, causal=causal, scale=scale).splitlines()[0].removeprefix("backend: ")

    query, key, value = (x.transpose(1, 2) for x in leaves)
    grouped = q.shape[2] != k.shape[2]
    fa2 = device.type == "cuda" and torch.backends.cuda.can_use_flash_attention(
        torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, causal, grouped)
    )
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if fa2 else nullcontext():
        out = F.scaled_dot_product_attention(query, key, value, is_causal=causal, scale=scale, enable_gqa=grouped)
        theirs = with_gradients(out.transpose(1, 2))

    exact = exact_attention(q, k, v, sample.dout, causal=causal, scale=scale)
    rounded = {name: x.to(dtype) for name, x in exact.items()}

    def errors(results: dict[str, Tensor], tensor: str) -> tuple[float, float]:
        names = NAMES if tensor == "all" else (tensor,)
        error = torch.cat([(results[name].double() - exact[name]).abs().flatten() for name in names])
        return error.mean().item(), error.max().item()

    peer = "FA2" if fa2 else "SDPA"
    return [
        Errors(sample.length, name, served, peer, errors(ours, name), errors(theirs, name), errors(rounded, name))
        for name in (*NAMES, "all")
    ]


def show_errors(rows: list[Errors]) -> None:
    peer = rows[0].peer
    header = ["length", "backend", "tensor", "attnkit mean", "max", f"{peer} mean", "max", "rounded mean", "max"]
    cells = [
        [
            *((str(row.length), row.backend) if row.tensor == "out" else ("", "")),
            row.tensor,
            *(f"{error:.2e}" for error in (*row.ours, *row.theirs, *row.rounded)),
            f"{row.ratio:.3f}",
        ]
        for row in rows
    ]
    show_table([*header, "ratio"], cells, labels=3)
    worst = max(rows, key=lambda row: math.inf if math.isnan(row.ratio) else row.ratio)
    show(f"=> attnkit's mean error / {peer}'s: worst {worst.ratio:.3f} ({worst.tensor} at length {worst.length})")
