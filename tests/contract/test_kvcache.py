"""attention_with_kvcache. In `check_cache`, every slot that no query can see holds NaN."""

import pytest
import torch
from support.backends import Backend
from support.caches import E4M3, check_cache, rotary_tables
from support.compare import assert_forward_accurate, assert_same
from support.faults import faulty
from support.shapes import Shape
from support.strides import outer_axes_reversed, padded
from torch import bfloat16, float16, float32, tensor, zeros

from attnkit import attention_with_kvcache

# The keys are the cache's capacity.
SMALL = Shape(2, 1, 70, 2, 1)
STEPS = [SMALL, Shape(3, 1, 1000, 8, 2), Shape(1, 1, 20_000, 4, 1), Shape(150, 1, 300, 8, 2)]
CHUNKS = [Shape(2, 3, 70, 2, 1), Shape(3, 4, 1000, 8, 2), Shape(40, 2, 700, 6, 2)]


@pytest.mark.parametrize(("dtype", "dim"), [(float16, 64), (bfloat16, 128)], ids=str)
def test_one_new_token(backend, dtype, dim):
    for shape in backend.affordable(STEPS):
        check_cache(backend, shape, new=1, causal=True, dtype=dtype, dim=dim)


def test_empty_and_full_caches_without_new_keys(backend):
    shape = backend.affordable([Shape(3, 2, 70, 1, 1), Shape(3, 2, 1024, 8, 2)])[-1]
    out, lse = check_cache(backend, shape, backend.ints([0, shape.keys, 1]), causal=True)
    assert not out[0].any() and lse[0].isneginf().all() and lse[2, :, 0].isneginf().all()


def test_the_first_and_the_last_slots_take_new_keys(backend):
    check_cache(backend, CHUNKS[0], backend.ints([0, 67], torch.int64), new=3, causal=True, store=padded)


def test_any_number_of_queries(backend):
    for queries in backend.sample([5, 16, 17, 64, 65, 300], 9):
        shape = Shape(2, queries, 2 * queries + 50, *((2, 1) if backend.interpreted else (8, 2)))
        check_cache(backend, shape, new=queries, causal=True, store=outer_axes_reversed)


def test_one_length_for_the_whole_batch(backend):
    q, k, v = backend.qkv(SMALL)
    k[:, 41:] = v[:, 41:] = torch.nan
    out, lse = attention_with_kvcache(q, k, v, cache_seqlens=41, causal=True, return_lse=True)
    assert_forward_accurate(out, lse, q, k[:, :41], v[:, :41], label="an int")
    assert torch.equal(out, attention_with_kvcache(q, k, v, cache_seqlens=41, causal=True))


@pytest.mark.parametrize("page", [1, 16, 24, 256])
def test_pages_of_any_size(backend, page):
    for shape in backend.affordable([CHUNKS[0], STEPS[2], *CHUNKS[1:]]):
        check_cache(backend, shape, new=shape.queries, page=page, causal=True)


def test_left_padding(backend):
    for shape in backend.affordable(CHUNKS):
        lengths = backend.randint(0, shape.keys - shape.queries, shape.batch)
        check_cache(backend, shape, lengths, new=shape.queries, cache_leftpad=lengths * 2 // 3)


def test_a_batch_index_with_left_padding(backend):
    for shape in backend.affordable(CHUNKS):
        lengths = backend.randint(0, shape.keys - 2, shape.batch)
        check_cache(backend, shape, lengths, new=2, indexed=True, cache_leftpad=lengths // 3, causal=True)


@pytest.mark.parametrize(
    ("interleaved", "size", "options"),
    [(True, 64, {"causal": True}), (False, 32, {"causal": True}), (True, 16, {}), (False, 64, {"window": (30, 0)})],
    ids=str,
)
def test_rotary_embedding(backend, interleaved, size, options):
    """Without causal or a window, every query stands at the position of the first new key."""
    for shape in backend.affordable(CHUNKS[:2]):
        tables = rotary_tables(backend, shape.keys, size, float16 if interleaved else float32)
        check_cache(backend, shape, new=shape.queries, rotary_interleaved=interleaved, **tables, **options)


def score_terms(backend, shape):
    return {
        "scale": 0.1,
        "causal": True,
        "window": (shape.keys // 3, None),
        "alibi_slopes": backend.slopes(shape.batch, shape.heads) / 8,
        "softcap": 6.0,
        "sinks": 3 + backend.randn(shape.heads, dtype=float32),
    }


def test_a_window_and_every_score_term(backend):
    for shape in backend.affordable(CHUNKS):
        check_cache(backend, shape, new=shape.queries, **score_terms(backend, shape))


def test_everything_at_once_over_pages(backend):
    for shape in backend.affordable(CHUNKS):
        options = score_terms(backend, shape) | rotary_tables(backend, shape.keys, 32, float16)
        check_cache(backend, shape, new=shape.queries, page=16, num_splits=3, **options)


@pytest.mark.parametrize("page", [None, 16])
def test_an_e4m3_cache(backend, page):
    """New keys and values are divided by their descale as they are stored."""
    for shape in backend.affordable([CHUNKS[0], STEPS[1], STEPS[2]]):
        per_head = (1 + torch.rand(2, shape.batch, shape.key_heads, device=backend.device)) / 40
        descale = (None, 0.03, 0.05) if page else (None, *per_head)
        options = {"dtype": bfloat16, "dim": 128, "causal": True}
        check_cache(backend, shape, new=shape.queries, page=page, descale=descale, **options)


def test_any_number_of_splits(backend):
    shape = backend.affordable([Shape(1, 1, 200, 2, 1), Shape(3, 1, 1000, 8, 2)])[-1]
    for num_splits in backend.sample([7, 2, 1, 64], 2):  # some have more splits than tiles of keys
        check_cache(backend, shape, new=1, causal=True, num_splits=num_splits)


def test_with_fixed_splits_a_sequence_does_not_depend_on_its_batch(backend):
    shape = backend.affordable([Shape(2, 1, 190, 2, 1), Shape(9, 1, 1000, 4, 2), Shape(200, 1, 3000, 8, 2)])[-1]
    q, k, v = backend.qkv(shape)
    lengths = backend.randint(1, shape.keys, shape.batch)
    lengths[0], lengths[1] = shape.keys, shape.keys * 3 // 4

    def decode(rows):
        options = {"cache_seqlens": lengths[rows], "causal": True, "num_splits": 4, "return_lse": True}
        return dict(zip(("out", "lse"), attention_with_kvcache(q[rows], k[rows], v[rows], **options), strict=True))

    together = decode(slice(None))
    assert_same(decode(slice(1, 2)), {name: x[1:2] for name, x in together.items()}, exactly=True)


def call_past_the_cache(backend, monkeypatch, name, shape, slots, **options):
    """Where the call runs, it changes only `slots` of the caches, which lie in the middle of a larger buffer."""
    q, k, v = backend.qkv(Shape(2, 3, 3, 2, 1))
    memory = backend.randn(2, shape[0] + 4, shape[1], 1, 64)
    before = memory.clone()
    arguments = (q, *memory[:, 2:-2])
    if backend.name != "cpu":
        assert (
            faulty(backend, lambda: attention_with_kvcache(*arguments, k=k, v=v, causal=True, **options), name)
            .isnan()
            .all()
        )
        for slot in slots:
            memory[:, 2:-2][:, *slot] = before[:, 2:-2][:, *slot]
        monkeypatch.setenv("ATTNKIT_CHECK", "1")
    with pytest.raises(ValueError, match=name):
        attention_with_kvcache(*arguments, k=k, v=v, causal=True, **options)
    assert torch.equal(memory, before)


@pytest.mark.parametrize("lengths", [[30, 31], [2**31 - 1, 40], [-2, -50]], ids=str)
def test_an_append_past_either_end(backend, monkeypatch, lengths):
    call_past_the_cache(backend, monkeypatch, "cache_seqlens", (2, 32), [], cache_seqlens=backend.ints(lengths))


@pytest.mark.parametrize("pages", [(4, -1), (5, 2**31 - 1)], ids=str)
def test_a_page_out_of_range(backend, monkeypatch, pages):
    options = {"cache_seqlens": backend.ints([15, 20])}
    options["block_table"] = backend.ints([[1, pages[0]], [2, pages[1]]])
    call_past_the_cache(backend, monkeypatch, "block_table", (4, 16), [(1, 15)], **options)


def test_a_batch_index_out_of_range(backend, monkeypatch):
    options = {"cache_seqlens": backend.ints([5, 5]), "cache_batch_idx": backend.ints([-1, 3])}
    call_past_the_cache(backend, monkeypatch, "cache_batch_idx", (3, 32), [], **options)


@pytest.mark.gpu
def test_one_graph_serves_growing_lengths(gpu_backend):
    shape = Shape(3, 1, 5000, 8, 2)
    q, keys, values = gpu_backend.qkv(shape)
    caches = [torch.full_like(x, torch.nan) for x in (keys, values)]
    lengths, rows = gpu_backend.ints([0, 0, 0]), torch.arange(3, device="cuda")
    k, v = keys[:, :1].clone(), values[:, :1].clone()

    def step():
        return attention_with_kvcache(q, *caches, k=k, v=v, cache_seqlens=lengths, causal=True, return_lse=True)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # in which a wait for the device is an error
        out, lse = step()
    for length in (0, 1, 127, 128, 1500, 4997):
        lengths.copy_(gpu_backend.ints([length, length // 2, length + 2]))
        for cache, new, whole in zip(caches, (k, v), (keys, values), strict=True):
            past = torch.arange(shape.keys, device="cuda") < lengths[:, None]
            cache.copy_(whole.where(past[..., None, None], torch.nan))
            new.copy_(whole[rows, lengths][:, None])
        graph.replay()
        assert_forward_accurate(out, lse, q, keys, values, key_range=(None, lengths + 1), label=f"length {length}")


@pytest.mark.gpu
def test_caches_past_2_to_the_32_elements():
    """k and v are halves of one buffer of 8.4 GiB, as rows and then as pages."""
    memory = torch.empty(2**32 + 2**27, dtype=float16, device="cuda")
    gpu, shape = Backend("triton", "cuda"), Shape(1, 1, 1024, 8, 2)
    q, keys, values = gpu.qkv(shape)
    for page in (1024, 16):
        k_cache, v_cache = memory.view(-1, 2, page, 2, 64).unbind(1)
        last = torch.arange(len(k_cache) - 1024 // page, len(k_cache), dtype=torch.int32, device="cuda")
        for cache, whole in ((k_cache, keys), (v_cache, values)):
            cache[last] = whole.view(-1, page, 2, 64)
            cache[-1, -1] = torch.nan
        options = {"cache_batch_idx": last} if page == 1024 else {"block_table": last[None]}
        options |= {"k": keys[:, -1:], "v": values[:, -1:], "cache_seqlens": gpu.ints([1023]), "causal": True}
        out, lse = attention_with_kvcache(q, k_cache, v_cache, return_lse=True, **options)
        assert_forward_accurate(out, lse, q, keys, values, label=f"pages of {page}")
        assert torch.equal(k_cache[-1, -1], keys[0, -1]) and torch.equal(v_cache[-1, -1], values[0, -1])


NEW, ANGLES = zeros(2, 1, 2, 16), zeros(9, 4)
GOOD = {"q": zeros(2, 1, 4, 16), "k_cache": zeros(2, 9, 2, 16), "v_cache": zeros(2, 9, 2, 16), "k": NEW, "v": NEW}
GOOD |= {"cache_seqlens": tensor([3, 8])}
ROTARY = {"rotary_cos": ANGLES, "rotary_sin": ANGLES}
BAD = [
    ({"cache_seqlens": tensor([3.0, 8.0])}, "cache_seqlens"),
    ({"cache_seqlens": tensor([1, 2, 3])}, "cache_seqlens"),
    ({"cache_seqlens": 9}, "cache_seqlens"),
    ({"v": None}, r"\bv\b"),
    ({"k": NEW[:, :, :1]}, r"\bk\b"),
    ({"v": zeros(2, 2, 2, 16)}, r"\bv\b"),
    ({"k": NEW.double()}, r"\bk\b"),
    ({"v_cache": zeros(2, 8, 2, 16)}, r"\bv(_cache)?\b"),
    ({"k_cache": zeros(1, 9, 2, 16), "v_cache": zeros(1, 9, 2, 16)}, r"\bk(_cache)?\b"),
    ({"block_table": tensor([0, 1])}, "block_table"),
    ({"block_table": zeros(2, 1)}, "block_table"),
    ({"cache_batch_idx": tensor([0, 1, 1])}, "cache_batch_idx"),
    ({"cache_leftpad": tensor([0.0, 1.0])}, "cache_leftpad"),
    ({"rotary_cos": ANGLES}, "rotary_sin"),
    ({"rotary_cos": zeros(9, 9), "rotary_sin": zeros(9, 9)}, "rotary"),
    ({"rotary_cos": ANGLES[:8], "rotary_sin": ANGLES[:8]}, "rotary"),
    (ROTARY | {"k": None, "v": None}, "rotary"),
    ({"num_splits": -1}, "num_splits"),
    ({"num_splits": 1.5}, "num_splits"),
    ({"descale": (None, 0.5, 0.5)}, "descale"),
    ({"k_cache": GOOD["k_cache"].to(E4M3)}, "e4m3"),
    ({"window": (-2, 0)}, "window"),
]


@pytest.mark.parametrize(("changes", "name"), BAD, ids=["+".join(changes) for changes, _ in BAD])
def test_errors_leave_the_cache_alone(changes, name):
    attention_with_kvcache(**GOOD)
    arguments = GOOD | changes
    arguments |= {cache: torch.ones_like(arguments[cache]) for cache in ("k_cache", "v_cache")}
    with pytest.raises((ValueError, TypeError), match=name):
        attention_with_kvcache(**arguments)
    assert arguments["k_cache"].float().all() and arguments["v_cache"].all()


def test_there_is_no_backward():
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=r"forward|gradient|backward"):
        attention_with_kvcache(**GOOD | {"q": GOOD["q"].clone().requires_grad_()}).sum().backward()
