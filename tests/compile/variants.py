"""Plans training calls of many sizes for an H100, and prints how many compilations each kernel would take.

python tests/compile/variants.py hopper thd
"""

import collections
import json
import random
import sys

from cards import CARDS
from kernels import empty, ints, training_plans

from attnkit.runtime.compiler import specialisation
from attnkit.runtime.launch import Launch


def steps(backend, layout, batch, queries, keys):
    q, kv, given = empty(batch, queries, 4, 64), empty(batch, keys, 2, 64), {}
    if layout == "thd":
        q, kv = q.flatten(0, 1), kv.flatten(0, 1)
        given = {"cu_seqlens_q": ints(batch + 1), "cu_seqlens_k": ints(batch + 1)}
    for plan in training_plans(CARDS["sm_90"], backend, q, kv, layout=layout, causal=True, **given):
        yield from plan.steps


def main(backend, layout):
    draw, variants = random.Random(0), set()
    for _ in range(300):
        sizes = (int(2 ** draw.uniform(0, bits)) for bits in (6, 14, 14))
        for step in steps(backend, layout, *sizes):
            if isinstance(step, Launch):
                variants.add((step.kernel.__name__, repr((specialisation(step.arguments), step.options))))
    print(json.dumps(collections.Counter(name for name, _ in variants)))


if __name__ == "__main__":
    main(*sys.argv[1:])
