"""Each selector against its definition, written out with loops in fp64."""

import pytest
import torch
from support.backends import BACKENDS

import attnkit
from attnkit.ops.selection import operators as ops
from attnkit.sparse import similarity_blocks, topk_blocks, vertical_slash

# (batch, queries, keys, heads, key heads): ragged and grouped; more queries than keys; less than a block.
SHAPES = [(2, 200, 450, 2, 1), (1, 330, 130, 2, 2), (1, 5, 9, 1, 1)]
LARGE = [(1, 3000, 40_001, 4, 2)]


@pytest.fixture(params=BACKENDS[:2], ids=lambda backend: backend.name)
def backend(request):
    with attnkit.use_backend(request.param.name):
        yield request.param


def means(x, block, heads):
    """(B, H, N, D) from (B, S, Hk, D)."""
    pooled = torch.stack([part.mean(1) for part in x.double().cpu().split(block, 1)], 2)
    return pooled.repeat_interleave(heads // x.shape[2], 1)


def causal_maps(queries, keys, block_q, block_k):
    """The blocks that hold a pair which causal attention sees, and those that hold a query's own position or key 0."""
    visible = torch.zeros(-(-queries // block_q), -(-keys // block_k), dtype=torch.bool)
    own = visible.clone()
    for query in range(max(queries - keys, 0), queries):
        block = (query + keys - queries) // block_k
        visible[query // block_q, : block + 1] = own[query // block_q, block] = True
    own[:, 0] = visible[:, 0]
    return visible, own


def assert_best(kept, scores, among):
    """No block that is left out scores better than one that is kept."""
    worst_kept = scores.masked_fill(~(kept & among), torch.inf).amin(-1)
    assert (scores.masked_fill(kept | ~among, -torch.inf).amax(-1) <= worst_kept + 1e-4).all()


@pytest.mark.parametrize("causal", [False, True])
def test_topk_keeps_the_best_blocks(backend, causal):
    for shape in [*SHAPES, (1, 400, 800, 1, 1)] + LARGE * (not backend.interpreted):
        q, k, _ = backend.qkv(shape, torch.bfloat16)
        k += 3  # A common offset changes no rank.
        block_q, block_k = (64, 128) if shape[1] > shape[2] else (128, 64)
        pattern = topk_blocks(q, k, 0.45, causal=causal, block_q=block_q, block_k=block_k)
        assert (pattern.block_q, pattern.block_k) == (block_q, block_k)
        kept, scores = pattern.block_map.cpu(), means(q, block_q, shape[3]) @ means(k, block_k, shape[3]).mT
        count = max(int(0.45 * scores.shape[-1]), 1)
        visible, own = causal_maps(*shape[1:3], block_q, block_k)
        if not causal:
            visible, own = torch.ones_like(own), torch.zeros_like(own)
        assert (kept >= own).all() and (kept <= visible).all()
        assert (kept.sum(-1) == visible.sum(-1).clamp(max=count).maximum(own.sum(-1))).all()
        assert_best(kept, scores, visible & ~own)


def test_topk_breaks_ties_early_in_rows_of_any_length(backend):
    k = torch.zeros(1, 600, 64, 1, 16, dtype=torch.float16, device=backend.device)
    k[:, 590:], k[:, :20] = 1, -1
    kept = topk_blocks(torch.ones_like(k[:, 0]), k.flatten(1, 2), 0.875).block_map
    assert kept.flatten().nonzero().flatten().tolist() == [*range(20, 535), *range(590, 600)]


def test_topk_takes_any_layout_and_strides(backend):
    q, k = (backend.randn(2, 1, 2, length, 2 * 24)[..., ::2] for length in (70, 300))
    kept = topk_blocks(q, k, 0.4, layout="bhsd").block_map.cpu()
    scores = means(q[:, 0].transpose(1, 2), 128, 2) @ means(k[:, 0].transpose(1, 2), 64, 2).mT
    assert kept.shape == (2, 1, 2, 1, 5) and (kept.sum(-1) == 2).all()
    assert_best(kept[:, 0], scores, torch.tensor(True))


def clustered(backend, shape, strength):
    """Inputs whose rows lean one way in most blocks of 128, and in the rest do not."""
    tensors = backend.qkv(shape, torch.bfloat16)[:2]
    for x in tensors:
        for part in x.split(128, 1):
            lean = backend.randn(*part[:, :1].shape) * backend.coins(*part[:, :1, :, :1].shape, p=0.8)
            part += strength * part.std() * lean
    return tensors


def mean_cosines(x, block, heads):
    units = torch.nn.functional.normalize(x.double().cpu(), dim=-1).transpose(1, 2)
    cosines = torch.stack([(part @ part.mT).mean((2, 3)) for part in units.split(block, 2)], 2)
    return cosines.repeat_interleave(heads // x.shape[2], 1)


@pytest.mark.parametrize("causal", [False, True])
def test_similarity_follows_each_heads_thresholds(backend, causal):
    mass, bar = torch.tensor([0.6, 0.95, 1.0, 0.6]), torch.tensor([0.1, 0.1, 0.1, 0.9])
    for queries, keys in ((400, 900), (330, 200)):
        q, k = clustered(backend, (1, queries, keys, 4, 2), 0.7)
        options = {"mass": mass.to(q.device), "min_similarity": bar.to(q.device), "causal": causal}
        kept = similarity_blocks(q, k, **options).block_map.cpu()[0]
        scores = (means(q, 128, 4) @ means(k, 64, 4).mT / 8)[0]
        sure_q, sure_k = mean_cosines(q, 128, 4)[0] > bar[:, None], mean_cosines(k, 64, 4)[0] > bar[:, None]
        visible, own = causal_maps(queries, keys, 128, 64)
        visible, own = (visible, own) if causal else (torch.ones_like(own), torch.zeros_like(own))
        want = (~sure_q[:, :, None] | ~sure_k[:, None]) & visible | own
        for head, row in torch.ones(want.shape[:2]).nonzero().tolist():
            ranked = (sure_k[head] & visible[row]).nonzero().flatten()
            probs, order = scores[head, row, ranked].softmax(0).sort(descending=True)
            want[head, row, ranked[order[: max(int((probs.cumsum(0) <= mass[head].item() + 1e-9).sum()), 1)]]] = True
        assert torch.equal(kept, want)
        assert (kept[2:] == visible).all() and (keys < 900 or kept[0].sum() < visible.sum())


def test_pooling_takes_zero_rows_and_wide_heads(backend):
    x = backend.randn(1, 70, 1, 300) + 1
    x[:, 3:9] = 0
    pooled, cosines = ops.pool(x.transpose(1, 2), 64)
    torch.testing.assert_close(pooled.cpu(), means(x, 64, 1).float())
    torch.testing.assert_close(cosines.cpu(), mean_cosines(x, 64, 1).float())


def test_lines_are_weighed_by_the_last_queries(backend):
    for batch, queries, keys, heads, key_heads in SHAPES:
        q, k, _ = backend.qkv(
            (batch, min(queries, 64), keys if queries < keys else 40, heads, key_heads), torch.bfloat16
        )
        q, k = q.transpose(1, 2), k.transpose(1, 2)
        keys = k.shape[2]
        distance = torch.arange(keys - q.shape[2], keys)[:, None] - torch.arange(keys)
        scores = q.double().cpu() @ k.double().cpu().repeat_interleave(heads // key_heads, 1).mT / 8
        scores.masked_fill_(distance < 0, -torch.inf)
        probs = scores.softmax(-1).nan_to_num()
        columns, diagonals = ops.weigh_lines(q, k, scores.logsumexp(-1).float().to(q.device))
        want = torch.stack([probs[..., distance == each].sum(-1) for each in range(keys)], -1)
        torch.testing.assert_close(columns.cpu(), probs.sum(2).float(), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(diagonals.cpu(), want.float(), atol=1e-4, rtol=1e-4)


def listed_by_rule(columns, distances, end, keys):
    """The runs and columns of the query block that ends at key position `end`."""
    runs = []
    for distance in (x for x in distances if x < end):
        until = max(end - distance, 64)
        if not runs or until > runs[-1] + 128:
            runs.append(until - 64)
        elif until > runs[-1] + 64:
            runs.append(runs[-1] + 64)
    runs = [x for x in runs if x < keys]
    return runs, [x for x in columns if x < end and not any(start <= x < start + 64 for start in runs)]


@pytest.mark.parametrize(
    "case", [(450, 450, 30, 5), (70, 2500, 1100, 9), (300, 100, 0, 3), (130, 130, 130, 130)], ids=str
)
def test_lines_become_runs_and_columns(backend, case):
    queries, keys, *totals = case
    columns, distances = (torch.rand(1, 2, keys).argsort()[..., :total].sort().values for total in totals)
    distances[..., 0] = 0
    lists = ops.list_lines(columns.to(backend.device), distances.flip(-1).to(backend.device), queries, keys)
    for head in range(2):
        for row, (runs, starts, count, index) in enumerate(zip(*(x[0, head].tolist() for x in lists), strict=True)):
            end = 64 * (row + 1) + keys - queries
            want = listed_by_rule(columns[0, head].tolist(), distances[0, head].tolist()[::-1], end, keys)
            assert (starts[:runs], index[:count]) == want


def test_vertical_slash_finds_planted_lines(backend):
    length, distance, columns = 500, 210, [3, 150]
    q, k, v = backend.qkv((1, length, length, 2, 1), torch.bfloat16)
    q[:, distance:] = 1.5 * k[:, :-distance]
    q[..., 0], k[..., 0] = 8, 0
    k[:, columns] = 0
    k[:, columns, :, 0] = 11
    pattern = vertical_slash(q, k, columns=2, diagonals=2)
    counts, rows = pattern.counts(length)[0].cpu(), torch.arange(length)
    assert counts.max() == 1 and pattern.density(length) < 0.25
    for seen in (rows, (rows - distance)[distance:], *(torch.full((length - x,), x) for x in columns)):
        assert counts[:, rows[-len(seen) :] // 64, seen].all()
    with attnkit.use_backend("cpu"):
        pattern = attnkit.sparse.Pattern.from_lists(*(x.cpu() for x in pattern.lists))
        got, want = (
            attnkit.attention(q.cpu(), k.cpu(), v.cpu(), causal=True, sparsity=x)[:, distance:] for x in (pattern, None)
        )
    assert (got - want).float().norm() < 0.1 * want.float().norm()


SELECTORS = {
    "topk": lambda q, k, **options: topk_blocks(q, k, 0.5, **options),
    "similarity": lambda q, k, **options: similarity_blocks(q, k, mass=0.6, causal=True, **options),
    "slash": lambda q, k, **options: vertical_slash(q, k, columns=20, diagonals=3, **options),
}


@pytest.mark.parametrize("name", SELECTORS)
def test_empty_inputs(backend, name):
    for shape in ((0, 70, 70, 2, 1), (1, 0, 70, 2, 1), (1, 70, 0, 2, 1), (1, 70, 70, 0, 0)):
        q, k, v = backend.qkv(shape, torch.bfloat16)
        assert not attnkit.attention(q, k, v, sparsity=SELECTORS[name](q, k)).any()


@pytest.mark.parametrize("name", SELECTORS)
def test_selectors_compile_once_for_all_lengths(name):
    backend = BACKENDS[-1] if BACKENDS[-1].on_gpu else BACKENDS[0]
    torch.compiler.reset()
    compiled = torch.compile(lambda q, k: SELECTORS[name](q, k), fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in ((300, "default"), (700, "fail_on_recompile")):
        q, k = clustered(backend, (1, length, length, 4, 2), 0.7)
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(q, k).counts(length), SELECTORS[name](q, k).counts(length))


@pytest.mark.parametrize("name", SELECTORS)
def test_autocast_and_gradients_change_nothing(name):
    q, k = clustered(BACKENDS[0], (1, 300, 900, 4, 2), 0.7)
    with torch.autocast("cpu"):
        got = SELECTORS[name](q.float().requires_grad_(), k)
    assert torch.equal(got.counts(900), SELECTORS[name](q, k).counts(900))


@pytest.mark.gpu
@pytest.mark.parametrize("name", SELECTORS)
def test_selectors_replay_in_a_cuda_graph(name):
    """Capture fails if anything waits for the device."""
    first, second = (clustered(BACKENDS[-1], (1, 900, 900, 4, 2), 0.7) for _ in range(2))
    want, graph = SELECTORS[name](*second).counts(900), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        pattern = SELECTORS[name](*first)
    for old, new in zip(first, second, strict=True):
        old.copy_(new)
    graph.replay()
    assert torch.equal(pattern.counts(900), want)


X = torch.zeros(1, 70, 4, 8)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: topk_blocks(X, X, 3), ValueError, "keep is 3"),
        (lambda: topk_blocks(X, X, "all"), TypeError, "keep is 'all'"),
        (lambda: topk_blocks(X, X, 0.5, block_k=32), ValueError, "block_k is 32"),
        (lambda: topk_blocks(X, X, 0.5, layout="thd"), ValueError, "layout is 'thd'"),
        (lambda: topk_blocks(X, X[:, :, :3], 0.5), ValueError, "k has 3 heads"),
        (lambda: topk_blocks(X, X[..., :4], 0.5), ValueError, r"k has shape \(1, 70, 4, 4\)"),
        (lambda: topk_blocks(X[0, 0], X, 0.5), ValueError, r"q has shape \(4, 8\)"),
        (lambda: topk_blocks(X.int(), X, 0.5), TypeError, "q has dtype torch.int32"),
        (lambda: topk_blocks(X, X.to("meta"), 0.5), ValueError, "k is on device meta"),
        (lambda: topk_blocks(X, None, 0.5), TypeError, "k is a NoneType"),
        (lambda: similarity_blocks(X, X, mass=90), ValueError, "mass is 90"),
        (lambda: similarity_blocks(X, X, min_similarity=torch.ones(3)), ValueError, r"min_similarity has shape \(3,\)"),
        (lambda: vertical_slash(X, X, columns=-1, diagonals=1), ValueError, "columns is -1"),
        (lambda: vertical_slash(X, X, columns=1, diagonals=0), ValueError, "diagonals is 0"),
        (lambda: vertical_slash(X, X, columns=0.1, diagonals=1), TypeError, "columns is 0.1"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
