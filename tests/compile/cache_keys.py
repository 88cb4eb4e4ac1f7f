"""Prints the keys under which Triton would keep many kernels on disk, were they met in this order or the reverse.

python tests/compile/cache_keys.py reverse
"""

import json
import sys

import triton
from cards import CARDS
from kernels import launches

CALLS = {"hopper": ("fp8", "plain", "wide", "terms", "blocks"), "triton": ("plain", "lists-terms", "decode-e4m3")}


def main(order="forward"):
    triton.compile = lambda source, *_: source.hash()
    steps = [step for backend in CALLS for call in CALLS[backend] for step in launches(CARDS["sm_90"], backend, call)]
    keys = [(step.kernel.__name__, step.compiled) for step in (steps[::-1] if order == "reverse" else steps)]
    for step in steps:  # Triton sorts the constants that share a name by their modules' addresses.
        found = {(name, repr(x)) for (name, _), (x, _) in step.kernel.used_global_vals.items() if hasattr(x, "value")}
        assert len(found) == len(dict(found)), sorted(found)
    print(json.dumps(sorted(keys)))


if __name__ == "__main__":
    main(*sys.argv[1:])
