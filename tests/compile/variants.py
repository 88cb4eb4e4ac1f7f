"""Plans training calls of many sizes for an H100, and prints how many compilations each kernel would take.

python tests/compile/variants.py hopper thd
"""

import collections
import json
import random
import sys

import torch
from kernels import MACHINES, empty, ints

from attnkit import planner
from attnkit.backends.launch import Launch, _types
from attnkit.functional.arguments import parse
from attnkit.view import signature


def steps(backend, layout, batch, queries, keys):
    if layout == "thd":
        q, k, lse = empty(batch * queries, 4, 64), empty(batch * keys, 2, 64), empty(4, batch * queries)
        given = {"layout": layout, "cu_seqlens_q": ints(batch + 1), "cu_seqlens_k": ints(batch + 1)}
    else:
        q, k, lse, given = empty(batch, queries, 4, 64), empty(batch, keys, 2, 64), empty(batch, 4, queries), {}
    inputs, options = parse(q, k, k, causal=True, **given)
    options, machine = options._replace(backend=backend), MACHINES["sm_90"]
    yield from planner.forward(options, signature(inputs), machine)[0].steps
    yield from planner.backward(
        options, signature((*inputs, q, None, q, lse.to(torch.float32), None)), True, machine
    ).plan.steps


def main(backend, layout):
    draw, variants = random.Random(0), set()
    for _ in range(300):
        sizes = (int(2 ** draw.uniform(0, bits)) for bits in (6, 14, 14))
        for step in steps(backend, layout, *sizes):
            if isinstance(step, Launch):
                facts = []
                types = _types(step.arguments, (), facts)
                variants.add((step.kernel.__name__, repr((types, facts, step.options))))
    print(json.dumps(collections.Counter(name for name, _ in variants)))


if __name__ == "__main__":
    main(*sys.argv[1:])
