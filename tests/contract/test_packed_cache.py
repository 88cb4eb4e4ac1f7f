"""attention_with_kvcache as a server calls it: packed queries, trees of draft tokens, and patterns."""

from itertools import accumulate

import pytest
import torch
from support.caches import Storage, rotary_tables
from support.compare import assert_forward_accurate, assert_same
from support.faults import assert_only_spoiled, faulty
from support.serving import check_packed, trees
from support.shapes import Shape
from torch import tensor, zeros

from attnkit import attention_with_kvcache
from attnkit.sparse import Pattern


def batches(backend):
    """(old lengths, new tokens, capacity, heads, key heads): decoding, chunks, an idle row and a first prefill."""
    small = [([40, 9, 70, 0], [1, 0, 3, 5], 80, 2, 1)]
    long = [([700, 130, 0, 40, 333], [1, 300, 170, 0, 5], 768, 6, 2), ([4000] * 40, [1] * 39 + [90], 4096, 8, 2)]
    return small if backend.interpreted else small + long[: 1 + backend.on_gpu]


@pytest.mark.parametrize("place", [{}, {"page": 16}, {"indexed": True, "num_splits": 2}], ids=str)
def test_prefill_and_decoding_in_one_call(backend, place):
    for batch in batches(backend):
        check_packed(backend, *batch, causal=True, **place)


def test_long_prefills_beside_a_decoding_row(backend):
    """Their tiles have steps that hide nothing, and are split among programs too."""
    check_packed(backend, [70, 50], [69, 1], 144, 2, 1, page=24, causal=True)


def test_rotary_a_window_and_score_terms(backend):
    for batch in batches(backend):
        options = rotary_tables(backend, batch[2], 32, torch.float32) | {"rotary_interleaved": False}
        options |= {"window": (30, 0), "softcap": 6.0, "sinks": backend.randn(batch[3])}
        check_packed(backend, *batch, page=16, **options)


def test_an_e4m3_cache_and_a_score_function(backend):
    options = {"descale": (None, 0.03, 0.05), "score_mod": lambda s, b, h, i, j: s + (i - j / 64) * h / 8}
    check_packed(backend, *batches(backend)[-1], page=16, **options)


def test_without_new_keys(backend):
    check_packed(backend, [40, 9, 2], [1, 0, 5], 48, 2, 1, append=False, causal=True)


def test_packed_trees_of_draft_tokens(backend):
    check_packed(backend, [61, 3, 0], [7, 1, 4], 80, 2, 1, page=16, mask=trees(backend, 3, 7))


@pytest.mark.parametrize("shape", [(2, 9, 9), (9, 9), (2, 1, 9), (9, 1)], ids=str)
def test_a_mask_broadcasts_over_the_last_keys(backend, shape):
    q, k, v = backend.qkv(Shape(2, 9, 80, 2, 1))
    mask, ends = backend.coins(*shape[::-1]).permute(*range(len(shape))[::-1]), backend.ints([68, 9])
    whole = torch.ones(2, 1, 9, 80, dtype=torch.bool, device=q.device)
    whole[0, 0, :, 59:68], whole[1, 0, :, :9] = mask.expand(2, 9, 9)
    got = attention_with_kvcache(q, k, v, cache_seqlens=ends, mask=mask, return_lse=True)
    assert_forward_accurate(*got, q, k, v, mask=whole, key_range=(None, ends), label=f"a mask of {shape}")


def test_a_pattern_over_packed_queries(general_backend):
    starts = general_backend.randint(0, 100, 6)[:, None]
    pattern = Pattern.from_ranges(starts, starts + 45, 160)
    check_packed(general_backend, [150, 60], [6, 2], 160, 2, 1, page=16, causal=True, sparsity=pattern)


@pytest.mark.parametrize("kind", ["blocks", "lists"])
def test_a_pattern_over_pages(general_backend, kind):
    backend = general_backend
    (q, k, v), ends = backend.qkv(Shape(2, 3, 192, 2, 1)), backend.ints([190, 130])
    pattern = Pattern.from_block_map(backend.ints([[1, 0, 1]]), 64, 64)
    if kind == "lists":
        pattern = Pattern.from_lists(*map(backend.ints, ([1], [[100]], [3], [[188, 5, 128]])))
    storage, mask = Storage(ends, 192, 16), trees(backend, 2, 3)
    whole = torch.ones(2, 1, 3, 192, dtype=torch.bool, device=q.device)
    whole[0, 0, :, 187:190], whole[1, 0, :, 127:130] = mask
    options = {"cache_seqlens": ends, "sparsity": pattern, "mask": mask, "return_lse": True} | storage.options
    got = attention_with_kvcache(q, storage.holding(k), storage.holding(v), **options)
    assert_forward_accurate(*got, q, k, v, sparsity=pattern, mask=whole, key_range=(None, ends), label=kind)


@pytest.mark.parametrize(
    ("changes", "cause", "rows"),
    [
        ({"cache_seqlens": [7, 2**33, 30]}, "cache_seqlens", slice(2, 5)),
        ({"cache_seqlens": [7, 0, 22]}, "rotary_cos", slice(2, 5)),
        ({"block_table": [[0, -1], [9, 9], [2, 4]]}, "block_table", slice(2, 5)),
        ({"cu_seqlens_q": [0, 3, 2, 5]}, "cu_seqlens_q", slice(None)),
    ],
    ids=["capacity", "rotary", "page", "edges"],
)
def test_faults_spoil_only_their_own_rows(backend, changes, cause, rows):
    """The idle sequence in the middle is never at fault, and nor are the spare tokens."""
    (q, k, v), pages = (x[0] for x in backend.qkv(Shape(1, 6, 6, 2, 1))), backend.randn(2, 4, 16, 1, 64)
    good = {"cache_seqlens": [7, -5, 21], "block_table": [[0, -1], [9, 9], [2, 3]], "cu_seqlens_q": [0, 2, 2, 5]}
    tables = rotary_tables(backend, 24 if cause == "rotary_cos" else 64, 64, torch.float16)

    def call(pages, places):
        places = {name: backend.ints(x, torch.int64) for name, x in places.items()}
        return attention_with_kvcache(q, *pages, k=k, v=v, causal=True, **places, **tables)

    before, want = pages.clone(), call(pages.clone(), good)
    assert_only_spoiled(faulty(backend, lambda: call(pages, good | changes), cause), want, rows)
    assert torch.equal(pages[:, 1:], before[:, 1:])


def test_a_sequence_longer_than_the_mask_is_a_fault(backend):
    q, caches = backend.randn(5, 2, 64), backend.randn(2, 2, 16, 1, 64)

    def call(size):
        mask = torch.ones(size, size, dtype=torch.bool, device=q.device).tril()
        return attention_with_kvcache(q, *caches, cache_seqlens=9, cu_seqlens_q=backend.ints([0, 2, 5]), mask=mask)

    want = call(3)
    assert_only_spoiled(faulty(backend, lambda: call(2), "mask"), want, slice(2, 5))


@pytest.mark.gpu
def test_one_graph_serves_every_mix():
    (q, k, v), pages = torch.randn(3, 300, 4, 64, device="cuda").half(), torch.randn(2, 256, 16, 4, 64).half().cuda()
    table = torch.randperm(256, device="cuda").view(4, 64)
    edges, lengths = (torch.zeros(size, dtype=torch.int32, device="cuda") for size in (5, 4))

    def step(pages):
        places = {"cache_seqlens": lengths, "cu_seqlens_q": edges, "block_table": table}
        return attention_with_kvcache(q, *pages, k=k, v=v, causal=True, **places)

    step(pages)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step(pages)
    for new in ([200, 0, 99, 1], [1, 1, 1, 1], [0, 300, 0, 0]):
        edges.copy_(tensor([0, *accumulate(new)]))
        want = step(copy := pages.clone())
        graph.replay()
        assert torch.equal(out, want) and torch.equal(pages, copy) and out[: sum(new)].any(-1).all()
        lengths += edges.diff()


NEW = zeros(3, 2, 16)
GOOD = {"q": zeros(3, 4, 16), "k_cache": zeros(2, 9, 2, 16), "v_cache": zeros(2, 9, 2, 16), "k": NEW, "v": NEW}
GOOD |= {"cache_seqlens": tensor([3, 8]), "cu_seqlens_q": tensor([0, 2, 3])}
TREE = torch.ones(2, 2, dtype=torch.bool)
BAD = [
    ({"q": zeros(2, 1, 4, 16)}, "q has shape.*cu_seqlens_q"),
    ({"cu_seqlens_q": None}, "cu_seqlens_q"),
    ({"cu_seqlens_q": [0, 2, 3]}, "cu_seqlens_q"),
    ({"cu_seqlens_q": tensor([0.0, 2, 3])}, "cu_seqlens_q"),
    ({"cu_seqlens_q": tensor([0, 3])}, "k_cache has 2 rows"),
    ({"k": NEW[None], "v": NEW[None]}, "k has shape"),
    ({"k": NEW[:2], "v": NEW[:2]}, "k has shape"),
    ({"mask": TREE.float()}, "mask has dtype"),
    ({"mask": TREE[:1]}, "mask has shape"),
    ({"mask": TREE.expand(3, 2, 2)}, "mask has shape"),
    ({"mask": TREE, "rotary_cos": zeros(9, 4), "rotary_sin": zeros(9, 4)}, "rotary_cos is given with mask"),
    ({"sparsity": Pattern.from_ranges(tensor([[0], [0]]), tensor([[4], [4]]), 8)}, "capacity"),
]


@pytest.mark.parametrize(("changes", "message"), BAD, ids=["+".join(changes) for changes, _ in BAD])
def test_errors(changes, message):
    attention_with_kvcache(**GOOD)
    with pytest.raises((ValueError, TypeError), match=message):
        attention_with_kvcache(**GOOD | changes)


def test_it_compiles_whole():
    def step(q, k, k_cache, v_cache):
        return attention_with_kvcache(
            **GOOD | {"q": q, "k": k, "v": k, "k_cache": k_cache, "v_cache": v_cache}, mask=tree
        )

    q, k, caches, tree = torch.randn(3, 4, 16), torch.randn(3, 2, 16), torch.randn(2, 2, 9, 2, 16), TREE.tril()
    copies = [x.clone() for x in caches]
    got = torch.compile(step, fullgraph=True, backend="aot_eager")(q, k, *copies)
    assert_same({"out": got, "caches": torch.stack(copies)}, {"out": step(q, k, *caches), "caches": caches})
