"""What the tests run on each rank. It lives apart from them, since the ranks have to import it."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from support.compare import differentiate
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import attnkit
from attnkit import parallel, use_backend
from attnkit.ops.attention import operators
from attnkit.parallel import ring


def attend(method, inputs, dout, dlse=None, *, zigzag=False, group=None, wrap=lambda function: function, **options):
    """From whole tensors to whole results, by way of this rank's shards."""
    tokens = -2 if options.get("layout") == "bhsd" else -3
    cut = {"group": group, "zigzag": zigzag}

    def function(**tensors):
        result = getattr(parallel, method)(**tensors, **cut, **options, return_lse=dlse is not None)
        return (result, None) if dlse is None else result

    mine = inputs | {name: parallel.shard(inputs[name], tokens, **cut) for name in "qkv"}
    cotangents = parallel.shard(dout, tokens, **cut), None if dlse is None else parallel.shard(dlse, -1, **cut)
    results = differentiate(wrap(function), mine, *cotangents)
    for name, x in results.items():
        if name in ("dbias", "dsinks"):
            results[name] = parallel.gather(x[None], 0, group=group).sum(0)
        else:
            results[name] = parallel.gather(x, -1 if name == "lse" else tokens, **cut)
    return results


def attend_in_checkpoint(*arguments, **options):
    def wrap(function):
        return lambda **tensors: checkpoint(function, use_reentrant=False, **tensors)

    return attend(*arguments, wrap=wrap, **options)


def attend_compiled(method, inputs, dout):
    def model(q, k, v):
        q, k, v = (parallel.shard(x, zigzag=True) for x in (q, k, v))
        return parallel.gather(getattr(parallel, method)(q, k, v, causal=True, zigzag=True), zigzag=True), None

    results = differentiate(torch.compile(model, backend="eager"), inputs, dout / dist.get_world_size())
    for name in inputs:
        dist.all_reduce(results[f"d{name}"])
    return results


def attend_in_autocast(*arguments, **options):
    return attend(*arguments, wrap=torch.autocast("cpu", torch.bfloat16), **options)


def attend_before_autocast(*arguments, **options):
    """Only the backward runs under autocast."""
    with torch.autocast("cpu", torch.bfloat16):
        return attend(*arguments, wrap=torch.autocast("cpu", enabled=False), **options)


def attend_on_mesh(method, cases):
    """Each column of the mesh is a group of its own, whose ranks are not neighbours, and has its own case."""
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("cp", "dp"))
    return attend(method, *cases[mesh["dp"].get_local_rank()], group=mesh["cp"], zigzag=True, causal=True)


def seeded(function, *arguments, **options):
    torch.manual_seed(1)
    return function(*arguments, **options)


def on_backend(name, function, *arguments, **options):
    with use_backend(name) if name else contextlib.nullcontext():
        return function(*arguments, **options)


def hops(q, k, v, dout=None, **options):
    """How often a ring's forward and backward send something on."""
    with mock.patch.object(ring, "shift", wraps=ring.shift) as shift:
        attend("ring_attention", {"q": q, "k": k, "v": v}, torch.ones_like(q) if dout is None else dout, **options)
    return shift.call_count


def in_inference_mode(method, q, k, v):
    with torch.inference_mode():
        return parallel.gather(getattr(parallel, method)(*map(parallel.shard, (q, k, v)), causal=True))


def loss_by_rank(method, inputs, dout, dlse):
    """Rank 0 reads only its LSE, and the others only their outputs."""
    leaves = [parallel.shard(inputs[name]).requires_grad_() for name in "qkv"]
    out, lse = getattr(parallel, method)(*leaves, return_lse=True)
    loss = out * parallel.shard(dout) if dist.get_rank() else lse * parallel.shard(dlse, -1)
    gradients = torch.autograd.grad(loss.sum(), leaves)
    return {name: parallel.gather(x) for name, x in zip(("out", "dq", "dk", "dv"), (out, *gradients), strict=True)}


def second_derivative(method):
    def penalised(attend, q):
        (dq,) = torch.autograd.grad(attend(q.requires_grad_(), q, q).sum(), q, create_graph=True)
        return torch.autograd.grad(dq.square().sum() + q.sum(), q)[0]

    q = torch.randn(1, 16, 4, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    got = penalised(getattr(parallel, method), parallel.shard(q).clone())
    torch.testing.assert_close(parallel.gather(got), penalised(attnkit.attention, q))


def call(calls):
    """`calls` has a function's name and its keywords for each rank."""
    name, keywords = calls[dist.get_rank()]
    return getattr(parallel, name)(**keywords)


def call_with_whole_mesh():
    parallel.shard(torch.zeros(1, 8), group=init_device_mesh("cpu", (1, dist.get_world_size())))


def call_with_dtensor(method):
    from torch.distributed.tensor import DTensor, Shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    q = DTensor.from_local(torch.zeros(1, 4, 4, 8), mesh, [Shard(1)])
    getattr(parallel, method)(q, q, q, group=mesh)


def shard_and_gather(x, dim, zigzag):
    mine = parallel.shard(x, dim, zigzag=zigzag)
    return mine, parallel.gather(mine, dim, zigzag=zigzag)


def gradient_through_gather(x, weights):
    x.requires_grad_()
    whole = parallel.gather(parallel.shard(x, zigzag=True), zigzag=True)
    return torch.autograd.grad(whole, x, weights[dist.get_rank()])[0]


def ring_events(**options):
    """What a ring of 8 bf16 tokens a rank does, in order: (event, detail)."""
    events, shift = [], ring.shift

    def watched_shift(group, tensors, hops):
        arrival = shift(group, tensors, hops)
        events.append(("send", tensors[0].dtype))
        return lambda: events.append(("wait", tensors[0].dtype)) or arrival()

    def watch(name, operator):
        real = operator.run

        def watched(tensors, settings):
            events.append((name, (settings["out_dtype"], settings["backend"])))
            return real(tensors, settings)

        return mock.patch.object(operator, "run", watched)

    q = torch.randn(1, 8, 2, 8, dtype=torch.bfloat16, requires_grad=True)
    with contextlib.ExitStack() as stack:
        for patch in (
            mock.patch.object(ring, "shift", watched_shift),
            watch("attention", operators.forward),
            watch("attention_backward", operators.backward),
        ):
            stack.enter_context(patch)
        with use_backend("cpu"):
            out = parallel.ring_attention(q, q, q, **options)
        out.sum().backward()
    return events


def on_dtensors(function, inputs, placements, compiled=False):
    """The whole result and gradients, and the result's placements. Inputs without placements stay plain tensors."""
    from torch.distributed.tensor import distribute_tensor

    mesh = init_device_mesh("cpu", (2, dist.get_world_size() // 2))
    placed = {name: distribute_tensor(inputs[name], mesh, own) for name, own in placements.items()}
    leaves = {name: x.detach().requires_grad_(x.is_floating_point()) for name, x in placed.items()}
    out = (torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function)(**inputs | leaves)
    found = {"out": out.full_tensor().detach()}
    if out.requires_grad:
        learned = {name: x for name, x in leaves.items() if x.requires_grad}
        gradients = torch.autograd.grad(out.full_tensor().sin().sum(), [*learned.values()])
        found |= {name: x.full_tensor() for name, x in zip(learned, gradients, strict=True)}
    return found, out.placements


def attention(**inputs):
    return attnkit.attention(**inputs, causal=True)


def dropout(**inputs):
    return attnkit.attention(**inputs, dropout_p=0.5, rng_state=torch.tensor([1, 2]))


def decode(q, k, v, new, lengths):
    with torch.no_grad():
        return attnkit.attention_with_kvcache(q, k, v, k=new, v=new, cache_seqlens=lengths) + k[:, 3:4, :1]


def topk_attention(q, k, v):
    return attnkit.attention(q, k, v, sparsity=attnkit.sparse.topk_blocks(q, k, 0.5, block_q=64))


def tilted(score, b, h, i, j):
    return score * (1 + h / 8) - (i - j).abs() / (9 + b)
