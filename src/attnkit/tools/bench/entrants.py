"""Who races: attnkit in its several forms, and each peer at its best."""

import functools
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnkit
from attnkit.tools.bench.workloads import Attention, Inputs, Softmax, Triangle, Workload

Forward = Callable[[], Tensor]


class CannotRun(Exception):
    """A peer lacks what the workload needs."""


@dataclass(frozen=True)
class Entrant:
    """`bind(workload, inputs)` does what a user would do once, such as building a mask, and gives the call to time."""

    name: str
    bind: Callable[[Any, Inputs], Forward]
    context: Callable[[], AbstractContextManager[object]] = nullcontext  # held around the calls, and not timed
    ours: bool = False
    plain: bool = False  # runs the case's plain workload, as a yardstick
    checked: bool = True  # False for a yardstick that computes something else
    # What `--jobs` can do ahead: fill a disk cache once a variant or once a shape, or a cache inside the process.
    compiles: Literal["variant", "shape", "process"] | None = None


def backend_of(workload: Workload, inputs: Inputs, forward: Forward) -> str | None:
    """The back end that serves one of attnkit's calls. The fused softmax has no choice of them."""
    assert isinstance(forward, partial)
    if isinstance(workload, Attention):
        options = forward.keywords
    elif isinstance(workload, Triangle):
        options = {"layout": "bhsd", "bias": inputs["bias"], "mask": inputs["mask"]}
    else:
        return None
    return backend_name(attnkit.explain(inputs["q"], inputs["k"], inputs["v"], **options))


def backend_name(explanation: str) -> str:
    return explanation.splitlines()[0].removeprefix("backend: ")


def _attnkit(workload: Attention | Triangle | Softmax, inputs: Inputs, **extra: Any) -> Forward:
    if isinstance(workload, Softmax):
        return partial(
            attnkit.softmax_dropout, inputs["x"], workload.dropout_p, mask=inputs["mask"], bias=inputs["bias"]
        )
    q, k, v = inputs["q"], inputs["k"], inputs["v"]
    if isinstance(workload, Triangle):
        return partial(attnkit.triangle_attention, q, k, v, inputs["bias"], inputs["mask"])
    return partial(attnkit.attention, q, k, v, **workload.options(inputs), **extra)


def _portable() -> AbstractContextManager[object]:
    return attnkit.use_backend("triton")


def _refuse(workload: Attention, *features: str) -> None:
    for feature in features:
        if getattr(workload, feature):
            raise CannotRun(f"has no '{feature}' option")


def _sdpa(workload: Attention | Triangle, inputs: Inputs) -> Forward:
    if isinstance(workload, Triangle):
        # The sum is made here, untimed. Reducing its gradient to the bias's shape is part of any backward.
        summed = inputs["bias"][0] + (~inputs["mask"][0]).to(workload.dtype) * -1e9
        q, k, v = (inputs[name].squeeze(0) for name in "qkv")
        return lambda: F.scaled_dot_product_attention(q, k, v, summed).unsqueeze(0)

    _refuse(workload, "packed", "softcap", "alibi", "sinks")
    q, k, v = (inputs[name].transpose(1, 2) for name in "qkv")
    mask, causal = inputs.get("bias", inputs.get("mask")), workload.causal
    if workload.window is not None:
        everything = torch.ones(workload.length, workload.length, dtype=torch.bool, device=q.device)
        hidden = ~everything.tril().triu(-workload.window)
        # Additive, since SDPA would convert a bool mask at every call.
        mask, causal = torch.zeros_like(hidden, dtype=q.dtype).masked_fill(hidden, -torch.inf), False
    p, grouped = workload.dropout_p, workload.group > 1
    return lambda: F.scaled_dot_product_attention(q, k, v, mask, p, causal, enable_gqa=grouped).transpose(1, 2)


@contextmanager
def _only(backend: str) -> Iterator[None]:
    with sdpa_kernel(getattr(SDPBackend, backend)), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # a refusal comes with a paragraph on every other back end
        yield


def _fa2(workload: Attention, inputs: Inputs) -> Forward:
    """SDPA's flash back end. SDPA cannot ask it for a window or a packed batch, but its aten op can."""
    if workload.window is None and not workload.packed:
        return _sdpa(workload, inputs)
    _refuse(workload, "softcap", "alibi", "sinks", "bias", "padding_mask")
    bounds, longest = inputs.get("cu_seqlens_q"), workload.length
    sizes = (bounds, bounds, longest, longest)
    arguments = (inputs["q"], inputs["k"], inputs["v"], *sizes, workload.dropout_p, workload.causal, False)
    window = {} if workload.window is None else {"window_size_left": workload.window, "window_size_right": 0}
    return lambda: torch.ops.aten._flash_attention_forward.default(*arguments, **window)[0]


def _fa4(workload: Attention, inputs: Inputs) -> Forward:
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")  # its disk cache; read at import
    try:
        from flash_attn import cute
    except ImportError as error:
        raise CannotRun(f"not installed ({error})") from error
    _refuse(workload, "dropout_p", "alibi", "bias", "padding_mask")
    options: dict[str, Any] = {"causal": workload.causal, "softcap": workload.softcap or 0.0}
    options["learnable_sink"] = inputs.get("sinks")
    if workload.window is not None:
        options["window_size"] = (workload.window, 0)
    if workload.packed:
        options["cu_seqlens_q"] = options["cu_seqlens_k"] = inputs["cu_seqlens_q"]
        options["max_seqlen_q"] = options["max_seqlen_k"] = workload.length
    function = cute.flash_attn_varlen_func if workload.packed else cute.flash_attn_func
    q, k, v = inputs["q"], inputs["k"], inputs["v"]
    return lambda: function(q, k, v, **options)[0]


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Tensor]:
    """Specialised to each shape, which is fastest. With `fullgraph`, a failure raises and never runs eagerly."""
    return torch.compile(function, dynamic=False, fullgraph=True)


@contextmanager
def _compiler_settings() -> Iterator[None]:
    from torch._dynamo import config as dynamo
    from torch._functorch import config as functorch

    # Every shape is a recompilation; and a backward that is timed over and over must not consume its inputs.
    with dynamo.patch(recompile_limit=256), functorch.patch(donated_buffer=False):
        yield


def _sees_earlier(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return key <= query


def _flex(workload: Attention, inputs: Inputs) -> Forward:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    if workload.options(inputs).keys() != {"causal"}:
        raise CannotRun("is entered for full and causal attention only")
    q, k, v = (inputs[name].transpose(1, 2) for name in "qkv")
    length, grouped = workload.length, workload.group > 1
    blocks = create_block_mask(_sees_earlier, None, None, length, length, q.device) if workload.causal else None
    flex = _compiled(flex_attention)
    return lambda: flex(q, k, v, block_mask=blocks, enable_gqa=grouped).transpose(1, 2)


def _softmax_dropout(x: Tensor, mask: Tensor, bias: Tensor, p: float) -> Tensor:
    return F.dropout((x + mask + bias).softmax(dim=-1), p)


def _eager_softmax(workload: Softmax, inputs: Inputs) -> Forward:
    return partial(_softmax_dropout, inputs["x"], inputs["mask"], inputs["bias"], workload.dropout_p)


def _compiled_softmax(workload: Softmax, inputs: Inputs) -> Forward:
    return partial(_compiled(_softmax_dropout), inputs["x"], inputs["mask"], inputs["bias"], workload.dropout_p)


def _copy(workload: Softmax, inputs: Inputs) -> Forward:
    return inputs["x"].clone


def _negate(workload: Softmax, inputs: Inputs) -> Forward:
    """A copy made by a kernel. In a CUDA graph, `clone` may go to the slower copy engines."""
    return inputs["x"].neg


ATTNKIT = Entrant("attnkit", _attnkit, ours=True, compiles="variant")
PORTABLE = Entrant("portable", _attnkit, _portable, ours=True, compiles="variant")
DETERMINISTIC = Entrant("deterministic", partial(_attnkit, deterministic=True), ours=True, compiles="variant")
PLAIN = Entrant("plain", _attnkit, ours=True, plain=True, compiles="variant")

SDPA = Entrant("sdpa", _sdpa)
CUDNN = Entrant("cudnn", _sdpa, partial(_only, "CUDNN_ATTENTION"), compiles="process")
FA2 = Entrant("fa2", _fa2, partial(_only, "FLASH_ATTENTION"))
EFFICIENT = Entrant("efficient", _sdpa, partial(_only, "EFFICIENT_ATTENTION"))
FLEX = Entrant("flex", _flex, _compiler_settings, compiles="shape")
FA4 = Entrant("fa4", _fa4, compiles="variant")

EAGER = Entrant("eager", _eager_softmax)
COMPILED = Entrant("compiled", _compiled_softmax, _compiler_settings, compiles="shape")
COPY = Entrant("copy", _copy, checked=False)
NEGATE = Entrant("negate", _negate, checked=False)
