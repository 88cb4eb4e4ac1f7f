"""Plans calls of many sizes for an H100, each from scratch and through the plans traced so far, which must agree.

python tests/compile/run_time_sizes.py

It prints how many plans each kind of call took.
"""

import json
import random

import torch
from cards import CARDS
from kernels import RESULTS, empty, ints

from attnkit.functional.arguments import parse
from attnkit.ops.attention import operators, planner, rules
from attnkit.ops.softmax import planner as softmax
from attnkit.runtime.compiler import specialisation
from attnkit.runtime.launch import Launch
from attnkit.runtime.plan_cache import plan_for, traced_plan
from attnkit.runtime.sizes import Size
from attnkit.sparse import Pattern

H100 = CARDS["sm_90"]


def training(q, kv, **options):
    tensors, settings = parse(q, kv, kv, options)
    tracked = settings | operators.forward.derivative.asks(tensors, settings | {"backend": "hopper"})
    yield planner.forward, tensors, tracked
    saved = dict(zip(RESULTS, rules.fake_forward(tensors, tracked), strict=True))
    saved = {name: x for name, x in saved.items() if x is not None} | {"dout": q}
    yield planner.backward, tensors | saved, settings | {"want_dbias": True, "fp8": False, "whole_rows": True}


def dense(size=64, dtype=torch.bfloat16, **options):
    return lambda b, n: training(empty(b, n, 8, size, dtype=dtype), empty(b, n, 2, size, dtype=dtype), **options)


def decoding(b, n):
    q, new, cache = empty(b, 1, 32, 128), empty(b, 1, 8, 128), empty(b, 8, n, 128).transpose(1, 2)
    yield (
        planner.kvcache,
        {"q": q, "k": cache, "v": cache, "new_k": new, "new_v": new, "key_end": ints(b)},
        {"interleaved": True},
    )


def blocks(b, n):
    pattern = Pattern.from_block_map(empty(b, 8, -(-n // 128), -(-n // 64), dtype=torch.bool))
    return dense(128, sparsity=pattern)(b, n)


def ranges(b, n):
    return dense(sparsity=Pattern.from_ranges(ints(b, 1, n, b), ints(b, 1, n, b), n))(b, n)


KINDS = {
    "causal": dense(causal=True),
    "window": dense(128, window=(200, 0), deterministic=True),
    "wide": dense(256),
    "fp32": dense(dtype=torch.float32),
    "fp8": dense(128, precision="fp8"),
    "bhsd": lambda b, n: training(empty(b, 8, n, 64), empty(b, 8, n + 5, 64), layout="bhsd", q_offset=n // 2),
    "packed": lambda b, n: training(empty(n, 8, 64), empty(n, 8, 64), layout="thd", cu_seqlens_q=ints(b + 1)),
    "padded": lambda b, n: dense(mask=empty(b, 1, 1, n, dtype=torch.bool))(b, n),
    "bias": lambda b, n: dense(bias=empty(8, n, n))(b, n),
    "blocks": blocks,
    "ranges": ranges,
    "mask": lambda b, n: dense(mask=empty(b, 1, 16 * n, 16 * n, dtype=torch.bool))(b, 16 * n),
    "decoding": decoding,
    "softmax": lambda b, n: [(softmax.forward, {"x": empty(b, 8, n, n), "bias": empty(8, n, n)}, {"p": 0.0})],
}


def spelled_out(plan, data):
    """Each step's data. For a launch: its kernel, and each parameter's value."""
    for step, own in zip(plan.steps, data, strict=True):
        if isinstance(step, Launch):
            programs, sizes, views, maps = own
            sizes = iter(sizes)
            numbers = [
                next(sizes) if isinstance(x, Size) else x for x in step.parameters if isinstance(x, Size | int | float)
            ]
            yield (
                step.kernel.__name__,
                specialisation(step.arguments),
                step.options,
                step.at_once,
                programs,
                numbers,
                views,
                maps,
            )
        else:
            yield repr(own)


def main():
    draw, counts = random.Random(0), {}
    for name, calls in KINDS.items():
        known = {}
        for _ in range(40):
            for build, tensors, settings in calls(draw.randint(2, 9), draw.randint(300, 5000)):
                sizes = [size for x in tensors.values() for size in (x.shape, x.stride())]
                sizes += [x for x in settings.values() if type(x) is int]
                plans = known.setdefault(build, [])
                if not any(resolve(*sizes) for _, resolve in plans):
                    plans.append(traced_plan(build, tensors, settings, H100))
                fresh = plan_for(build, tensors, settings, H100)
                for plan, resolve in plans:
                    if data := resolve(*sizes):
                        assert [*spelled_out(plan, data)] == [*spelled_out(fresh, fresh.data)], (name, sizes)
        counts[name] = max(map(len, known.values()))
    print(json.dumps(counts))


if __name__ == "__main__":
    main()
