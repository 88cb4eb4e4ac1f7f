"""The drop-ins trace into one graph, which gives what they give eagerly."""

import pytest
import torch
from compat.cases import dense, ints, packed, paged, randn

from attnkit.compat import flag_gems, flash_attn, rocm, sdpa, unicore
from attnkit.compat import flash_attn_interface as fa3
from attnkit.compat.flash_attn import cute
from attnkit.compat.flash_attn import flash_attn_interface as interface
from attnkit.compat.flash_attn.layers.rotary import apply_rotary_emb, apply_rotary_emb_qkv_
from attnkit.compat.flash_attn.utils import sparse_utils


def by_head(*tensors):
    return [x.transpose(1, 2) for x in tensors]


def listed(q, k, v, cu_q=None, *edges):
    counts = torch.ones(2 if cu_q is None else 3, 4, 1, dtype=torch.int32, device=q.device)
    lists = (counts, 3 * counts[..., None], counts, counts[..., None])
    if cu_q is None:
        return flash_attn.sparse_attn_func(q, k, v, *lists, causal=True)
    return flash_attn.sparse_attn_varlen_func(q, k, v, *lists, cu_q, *edges, causal=True)


def there_and_back(q, k, v):
    scores = (0.0, None, True, -1, -1, 0.0, None)
    out, lse, _, state = interface._flash_attn_forward(q, k, v, *scores, False)
    gradients = [torch.empty_like(x) for x in (q, k, v)]
    interface._flash_attn_backward(out, q, k, v, out, lse, *gradients, *scores, False, state)
    return gradients[1]


def into_buffer(q, k, v):
    out = torch.empty_like(q)
    rocm.attention_forward(q, k, v, out, 0.2, None, True, "bshd", None, None, 50, 77, 0.0, None, None, False)
    return out


def packed_case():
    qkv, edges, _ = packed()
    return *qkv, *edges


def paged_case():
    q, k, v, *edges = packed_case()
    return q, *paged(k, v), *edges


CASES = {
    "func": (lambda *x: flash_attn.flash_attn_func(*x, causal=True), dense),
    "window": (lambda *x: flash_attn.flash_attn_func(*x, window_size=(20, -1), return_attn_probs=True)[0], dense),
    "kvpacked": (lambda q, k, v: flash_attn.flash_attn_kvpacked_func(q, torch.stack([k, v], 2), causal=True), dense),
    "varlen": (lambda *x: flash_attn.flash_attn_varlen_func(*x, causal=True), packed_case),
    "fa3": (lambda *x: fa3.flash_attn_func(*x, causal=True), dense),
    "fa3 chunks": (
        lambda *x: fa3.flash_attn_varlen_func(*x, x[3].diff() // 2, causal=True, attention_chunk=24),
        packed_case,
    ),
    "fa4": (lambda *x: cute.flash_attn_func(*x, causal=True)[0], dense),
    "rotary": (
        lambda q, k, v: apply_rotary_emb(q * 1, *k[0, :, :, :16].detach().unbind(1), inplace=True) + k.sum() + v.sum(),
        dense,
    ),
    "rotary on a leaf": (
        lambda qkv, table: apply_rotary_emb_qkv_(qkv, *table.detach()) + table.sum(),
        lambda: (randn(2, 9, 3, 2, 64), randn(2, 9, 16)),
    ),
    "sparse": (listed, dense),
    "sparse varlen": (listed, packed_case),
    "sla": (lambda *x: flash_attn.sparse_attn_with_sla(*x, 0.5, return_sparsity=True)[0], dense),
    "flag_gems": (lambda *x: flag_gems.flash_attention_forward(*x, None, None, 50, 77, 0.0, True, False)[0], dense),
    "sdpa": (lambda *x: sdpa.scaled_dot_product_attention(*by_head(*x), is_causal=True, enable_gqa=True), dense),
    "unicore": (
        lambda x, bias: unicore.softmax_dropout(x, 0.0, bias=bias),
        lambda: (randn(2, 4, 9, 64), randn(1, 4, 9, 64)),
    ),
}
FORWARD_ONLY = {
    "private": (there_and_back, dense),
    "rocm": (into_buffer, dense),
    "pages": (
        lambda q, k, v, table, *x: flash_attn.flash_attn_varlen_func(q, k, v, *x, causal=True, block_table=table),
        paged_case,
    ),
    "whole cache": (lambda *x: flash_attn.flash_attn_with_kvcache(*x, causal=True), lambda: dense(3)),
    "append": (
        lambda q, k, v, lengths: flash_attn.flash_attn_with_kvcache(
            q, k, v, q[:, :, :2], q[:, :, 2:], None, None, lengths, causal=True
        ),
        lambda: (*dense(3), ints(5, 60)),
    ),
    "meansim": (lambda q, k, _: sparse_utils.get_block_map_meansim(*by_head(q, k), True, return_lut=True)[0], dense),
    "block map": (lambda q, k, _: sparse_utils.get_block_map_fast(q, k, 0.5)[1], dense),
}


@pytest.mark.parametrize("name", CASES | FORWARD_ONLY)
def test_fullgraph(name):
    function, make = (CASES | FORWARD_ONLY)[name]
    torch.compiler.reset()
    given, results = make(), []
    for run in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
        inputs = [x.clone() if isinstance(x, torch.Tensor) else x for x in given]
        floats = [
            x.requires_grad_(name in CASES) for x in inputs if isinstance(x, torch.Tensor) and x.is_floating_point()
        ]
        out = run(*inputs)
        results.append((out, torch.autograd.grad(out, floats, out.detach()) if name in CASES else floats))
    torch.testing.assert_close(*results, atol=1e-2, rtol=2e-2, equal_nan=True)


def own_page(x):
    edges = torch.arange(x.shape[0] + 1, device=x.device) * x.shape[1]
    table = torch.arange(x.shape[0], device=x.device)[:, None]
    return flash_attn.flash_attn_varlen_func(
        x.flatten(0, 1), x, x, edges, edges, 99, 99, causal=True, block_table=table
    )


OF_ONE_TENSOR = {
    "whole cache": lambda x: flash_attn.flash_attn_with_kvcache(x[:, :3], x, x, causal=True),
    "pages": own_page,
    "chunks": lambda x: fa3.flash_attn_func(x, x, x, causal=True, attention_chunk=4),
    "chunks of a cache": lambda x: fa3.flash_attn_with_kvcache(x, x, x, causal=True, attention_chunk=4),
    "sdpa": lambda x: sdpa.scaled_dot_product_attention(*by_head(x, x[:, :, :1], x[:, :, :1]), is_causal=True),
}


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", OF_ONE_TENSOR)
def test_a_trace_keeps_no_length(name):
    function, longer = OF_ONE_TENSOR[name], randn(3, 33, 2, 64)
    assert torch.equal(torch.jit.trace(function, randn(2, 9, 2, 64), check_trace=False)(longer), function(longer))
