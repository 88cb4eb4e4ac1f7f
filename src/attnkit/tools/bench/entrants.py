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
from attnkit.tools.bench.serving_workloads import Mixed
from attnkit.tools.bench.sparse_workloads import BlockSparse
from attnkit.tools.bench.workloads import Attention, Forward, Inputs, Softmax, Triangle, Workload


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
    heads_first: Callable[[Any, Inputs], Forward] | None = None  # `bind` for (B, H, S, D), if that is its own layout


def _attnkit(workload: Workload, inputs: Inputs, **extra: Any) -> Forward:
    return workload.call(inputs, **extra)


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

    _refuse(workload, "packed")
    forward = _sdpa_heads_first(workload, inputs | {name: inputs[name].transpose(1, 2) for name in "qkv"})
    return lambda: forward().transpose(1, 2)


def _sdpa_heads_first(workload: Attention, inputs: Inputs) -> Forward:
    _refuse(workload, "softcap", "alibi", "sinks")
    q, k, v = (inputs[name] for name in "qkv")
    mask, causal = inputs.get("bias", inputs.get("mask")), workload.causal
    if workload.window is not None:
        everything = torch.ones(workload.length, workload.length, dtype=torch.bool, device=q.device)
        hidden = ~everything.tril().triu(-workload.window)
        # Additive, since SDPA would convert a bool mask at every call.
        mask, causal = torch.zeros_like(hidden, dtype=q.dtype).masked_fill(hidden, -torch.inf), False
    p, grouped = workload.dropout_p, workload.group > 1
    return lambda: F.scaled_dot_product_attention(q, k, v, mask, p, causal, enable_gqa=grouped)


@contextmanager
def _only(backend: str) -> Iterator[None]:
    with sdpa_kernel(getattr(SDPBackend, backend)), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # a refusal comes with a paragraph on every other back end
        yield


def _fa2(workload: Attention, inputs: Inputs) -> Forward:
    """SDPA's flash back end. SDPA cannot ask it for a window or a packed batch, but its aten op can."""
    return (_sdpa if workload.window is None and not workload.packed else _aten)(workload, inputs)


def _aten(workload: Attention, inputs: Inputs) -> Forward:
    _refuse(workload, "softcap", "alibi", "sinks", "bias", "padding_mask")
    bounds = inputs.get("cu_seqlens_q")
    sizes = (bounds, bounds, workload.queries or workload.length, workload.length)
    arguments = (inputs["q"], inputs["k"], inputs["v"], *sizes, workload.dropout_p, workload.causal, False)
    sides = {"window_size_left": workload.window, "window_size_right": workload.ahead}
    op, window = torch.ops.aten._flash_attention_forward.default, {} if workload.window is None else sides
    return lambda: op(*arguments, **window)[0]


def _block_lists(block_map: Tensor) -> tuple[Tensor, ...]:
    """As FA4 and FlexAttention take a map: no partial blocks, then the whole ones. Each is a count and the indices.

    They ascend, since FA4 looks for the end of the keys only in the last block listed.
    """
    count, indices = block_map.sum(-1, dtype=torch.int32), block_map.logical_not().int().argsort(stable=True).int()
    return torch.zeros_like(count), torch.zeros_like(indices), count, indices


def _fa4(workload: Attention, inputs: Inputs) -> Forward:
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")  # its disk cache; read at import
    try:
        from flash_attn import cute
        from flash_attn.cute.block_sparsity import BlockSparseTensorsTorch
    except ImportError as error:
        raise CannotRun(f"not installed ({error})") from error
    _refuse(workload, "dropout_p", "alibi", "bias", "padding_mask")
    options: dict[str, Any] = {"causal": workload.causal, "softcap": workload.softcap or 0.0}
    options["learnable_sink"] = inputs.get("sinks")
    if workload.window is not None:
        options["window_size"] = (workload.window, workload.ahead)
    if workload.packed:
        options["cu_seqlens_q"] = options["cu_seqlens_k"] = inputs["cu_seqlens_q"]
        options["max_seqlen_q"] = options["max_seqlen_k"] = workload.length
    if isinstance(workload, BlockSparse):
        lists = _block_lists(inputs["block_map"])
        options["block_sparse_tensors"] = BlockSparseTensorsTorch(*lists, block_size=workload.blocks)
    if isinstance(workload, Mixed):
        options |= {"cu_seqlens_q": inputs["cu_seqlens_q"], "max_seqlen_q": max(workload.prefills)}
    if "block_table" in inputs:
        options |= {"page_table": inputs["block_table"], "seqused_k": inputs["cache_seqlens"]}
    function = cute.flash_attn_varlen_func if workload.packed or "block_table" in inputs else cute.flash_attn_func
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
    from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

    if workload.options(inputs).keys() - {"causal", "sparsity"}:
        raise CannotRun("is entered for full, causal and block-sparse attention only")
    q, k, v = (inputs[name].transpose(1, 2) for name in "qkv")
    length, grouped = workload.length, workload.group > 1
    blocks = create_block_mask(_sees_earlier, None, None, length, length, q.device) if workload.causal else None
    if isinstance(workload, BlockSparse):
        none, unused, count, indices = _block_lists(inputs["block_map"])
        blocks = BlockMask.from_kv_blocks(none, unused, count, indices, workload.blocks, seq_lengths=(length, length))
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


def _copy_half_the_cache(workload: Attention, inputs: Inputs) -> Forward:
    """It reads and writes as many bytes in all as decoding reads."""
    return inputs["k"][: len(inputs["k"]) // 2].neg


ATTNKIT = Entrant("attnkit", _attnkit, ours=True, compiles="variant")
PORTABLE = Entrant("portable", _attnkit, _portable, ours=True, compiles="variant")
DETERMINISTIC = Entrant("deterministic", partial(_attnkit, deterministic=True), ours=True, compiles="variant")
INVARIANT = Entrant("invariant", partial(_attnkit, batch_invariant=True), ours=True, compiles="variant")
PLAIN = Entrant("plain", _attnkit, ours=True, plain=True, compiles="variant")

SDPA = Entrant("sdpa", _sdpa, heads_first=_sdpa_heads_first)
CUDNN = Entrant("cudnn", _sdpa, partial(_only, "CUDNN_ATTENTION"), compiles="process")
FA2 = Entrant("fa2", _fa2, partial(_only, "FLASH_ATTENTION"), heads_first=_sdpa_heads_first)
ATEN = Entrant("aten", _aten)
EFFICIENT = Entrant("efficient", _sdpa, partial(_only, "EFFICIENT_ATTENTION"))
FLEX = Entrant("flex", _flex, _compiler_settings, compiles="shape")
FA4 = Entrant("fa4", _fa4, compiles="variant")

EAGER = Entrant("eager", _eager_softmax)
COMPILED = Entrant("compiled", _compiled_softmax, _compiler_settings, compiles="shape")
COPY = Entrant("copy", _copy, checked=False)
NEGATE = Entrant("negate", _negate, checked=False)
CACHE_COPY = Entrant("copy", _copy_half_the_cache, checked=False)
