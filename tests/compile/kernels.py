"""Compiles a call's kernels for a GPU that is not here, and prints what the compiler made of them.

    python tests/compile/kernels.py sm_90 hopper plain fp8

It is a script because Triton's interpreter, which the other tests use, takes over a whole process.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
from cards import CARDS
from descriptors import lost_operands, stale_descriptors

from attnkit.functional.arguments import parse
from attnkit.mods import trace_mask_mod
from attnkit.ops.attention import operators, planner, rules
from attnkit.problem import E4M3, Sparsity, Tangents
from attnkit.runtime.plan_cache import plan_for
from attnkit.sparse import Pattern

B, S, H = 4, 2048, 8


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def ints(*shape):
    return empty(*shape, dtype=torch.int32)


def blocks(block_q, block_k):
    return Pattern.from_block_map(empty(B, H, S // block_q, S // block_k, dtype=torch.bool), block_q, block_k)


def lists():
    return Pattern.from_lists(*[ints(32), ints(32, 9)] * 2)


def ranges():
    return Pattern.from_ranges(ints(S, 2), ints(S, 2), S)


def bits():
    return Pattern.from_function(lambda b, h, i, j: j <= i, S, S, device="meta")


def terms():
    dropout = {"dropout_p": 0.1, "rng_state": empty(2, dtype=torch.int64)}
    scores = {"bias": empty(H, S, S), "alibi_slopes": empty(H), "softcap": 30.0, "sinks": empty(H)}
    return dropout | scores | {"mask": empty(B, 1, 1, S, dtype=torch.bool), "window": (500, 20)}


def arithmetic(s, b, h, i, j):
    return 30 * torch.tanh(s / 30) - torch.exp2(-(h + 1) / 2) * (i - j).abs()


def learned(table):
    return lambda s, b, h, i, j: s + table[h, (i - j).clamp(0, 255)]


def gated(gains, by_query, by_key):
    return lambda s, b, h, i, j: s * gains[h] * by_query[b, i].sigmoid() + by_key[h, j // 16]


def flex():
    """As a compiled program passes a `BlockMask`."""
    ids, slopes, slots = empty(S, dtype=torch.int64), empty(H), ints(S // 128, S // 128)
    rule = trace_mask_mod(lambda b, h, i, j: (ids[i] == ids[j]) & (j <= i), ids.device)
    sparsity = Sparsity(128, 128, blocks(128, 128)._tensors | {"tile_slots": slots}, (S, S), rule)
    return {"sparsity": sparsity, "score_mod": lambda s, b, h, i, j: torch.tanh(s / 9) - slopes[h] * ((i - j) // 3)}


# The head size, the dtype and the options.
CALLS = {
    "plain": lambda: (128, torch.bfloat16, {"causal": True}),
    "narrow": lambda: (64, torch.float16, {"deterministic": True, "key_range": (ints(B), ints(B))}),
    "odd": lambda: (96, torch.bfloat16, {}),
    "wide": lambda: (256, torch.bfloat16, {"causal": True}),
    "widest": lambda: (512, torch.bfloat16, {}),
    "latent": lambda: (576, torch.bfloat16, {"causal": True}),
    "invariant": lambda: (128, torch.bfloat16, {"causal": True, "batch_invariant": True}),
    "invariant-terms": lambda: (256, torch.bfloat16, terms() | {"batch_invariant": True}),
    "indices": lambda: (128, torch.bfloat16, {"sparsity": Pattern.from_indices(ints(B, 1, S, 256)), "causal": True}),
    "latent-fp32": lambda: (576, torch.float32, {}),
    "latent-terms": lambda: (576, torch.bfloat16, terms() | {"score_mod": learned(empty(H, 256))}),
    "fp32": lambda: (64, torch.float32, {}),
    "terms": lambda: (128, torch.bfloat16, terms()),
    "blocks": lambda: (128, torch.bfloat16, {"sparsity": blocks(128, 64)}),
    "lists": lambda: (128, torch.bfloat16, {"sparsity": lists()}),
    "blocks-terms": lambda: (64, torch.bfloat16, terms() | {"sparsity": blocks(64, 128)}),
    "crowded": lambda: (128, torch.bfloat16, terms() | {"sparsity": ranges()}),
    "large-terms": lambda: (64, torch.bfloat16, {"bias": empty(S, S, dtype=torch.float32), "mask": empty(S, S)}),
    "lists-terms": lambda: (64, torch.bfloat16, terms() | {"sparsity": lists()}),
    "pair": lambda: (32, torch.bfloat16, {"bias": empty(H, S, S), "mask": empty(B, 1, 1, S, dtype=torch.bool)}),
    "wide-terms": lambda: (192, torch.bfloat16, terms() | {"sparsity": blocks(64, 128)}),
    "bias": lambda: (128, torch.bfloat16, {"bias": empty(H, S, S), "deterministic": True}),
    "ranges": lambda: (128, torch.bfloat16, {"sparsity": ranges()}),
    "bits": lambda: (128, torch.bfloat16, {"sparsity": bits()}),
    "ranges-terms": lambda: (64, torch.bfloat16, terms() | {"sparsity": ranges()}),
    "bits-terms": lambda: (64, torch.bfloat16, terms() | {"sparsity": bits()}),
    "bool-mask": lambda: (128, torch.bfloat16, {"mask": empty(S, S, dtype=torch.bool)}),
    "odd-mask": lambda: (128, torch.bfloat16, {"mask": empty(S, S + 1, dtype=torch.bool)[:, 1:]}),
    "float-mask": lambda: (128, torch.bfloat16, {"mask": empty(S, S)}),
    "arithmetic": lambda: (128, torch.bfloat16, {"score_mod": arithmetic, "causal": True}),
    "table": lambda: (128, torch.bfloat16, {"score_mod": learned(empty(H, 256, dtype=torch.float32)), "causal": True}),
    "gated": lambda: (
        64,
        torch.float16,
        {"score_mod": gated(empty(H), empty(B, S), empty(H, S)), "deterministic": True},
    ),
    "flex": lambda: (128, torch.bfloat16, flex()),
    "fp8": lambda: (128, torch.bfloat16, {"precision": "fp8"}),
}


RESULTS = ("out", "lse", "lse_rest", "out_rest", "out_gain")


def training_plans(machine, backend, q, kv, v=None, found=None, **given):
    """`found` has the settings that an operator would find when it runs."""
    tensors, settings = parse(q, kv, kv if v is None else v, given)
    tensors, settings = operators.as_planned(tensors, settings)
    settings |= (found or {}) | {"backend": backend}
    tracked = settings | operators.forward.derivative.asks(tensors, settings)
    plans = [plan_for(planner.forward, tensors, tracked, machine)]
    if "fp8" in settings:
        return plans
    saved = dict(zip(RESULTS, rules.fake_forward(tensors, tracked), strict=True))
    saved = {name: x for name, x in saved.items() if x is not None} | {"dout": saved["out"]}
    plans.append(
        plan_for(planner.backward, tensors | saved, settings | {"want_dbias": True, "whole_rows": True}, machine)
    )
    if "captured_0" in tensors and backend == "triton":
        wanted = tuple(at for at in range(8) if f"captured_{at}" in tensors)
        plans.append(plan_for(planner.captured_backward, tensors | saved, settings | {"wanted": wanted}, machine))
    if "dropout_p" in settings and backend == "triton":
        plans.append(plan_for(planner.probabilities, tensors, settings, machine))
    return plans


def derivative_plans(machine, backend, q, **given):
    tensors, settings = operators.as_planned(*parse(q, q, q, given))
    saved = dict(zip(RESULTS, rules.fake_forward(tensors, settings), strict=True))
    tensors |= {f"tangent_{name}": tensors[name] for name in Tangents._fields if name in tensors}
    saved = {name: x for name, x in saved.items() if x is not None}
    return [
        plan_for(planner.dual, tensors, settings | {"backend": backend}, machine),
        plan_for(planner.hessian, tensors | saved | {"dout": saved["out"]}, settings | {"want_dbias": True}, machine),
    ]


def decoding_plans(machine, dtype):
    q, pages, new, angles = empty(B, 1, 32, 128), empty(999, 16, 8, 128, dtype=dtype), empty(B, 1, 8, 128), empty(S, 64)
    tensors = {"q": q, "k": pages, "v": pages, "key_end": ints(B), "block_table": ints(B, 128)}
    tensors |= {"new_k": new, "new_v": new, "rotary_cos": angles, "rotary_sin": angles}
    return [plan_for(planner.kvcache, tensors, {"interleaved": True}, machine)]


def pages(dim, heads=8, dtype=torch.bfloat16):
    return empty(999, 16, heads, dim, dtype=dtype)


def packed(total, dtype=torch.bfloat16):
    new, cache = empty(total, 8, 128), pages(128, dtype=dtype)
    tensors = {"q": empty(total, 32, 128), "k": cache, "v": cache, "new_k": new, "new_v": new}
    return tensors | {"cu_seqlens_q": ints(B + 1)}, {"layout": "thd", "right": 0}


def latent(heads, dtype=torch.bfloat16):
    cache = pages(576, 1, dtype)
    tensors = {"q": empty(B, 1, heads, 576), "k": cache, "v": cache[..., :512], "new_k": empty(B, 1, 1, 576)}
    return tensors, {"v_in_k": True}


def with_tensors(call, **tensors):
    return call[0] | tensors, call[1]


# The tensors and settings of a call over pages.
SERVING = {
    "mixed": lambda: with_tensors(packed(S), rotary_cos=empty(S, 64), rotary_sin=empty(S, 64)),
    "drafts": lambda: with_tensors(packed(4 * B, E4M3), tree_mask=empty(B, 8, 8, dtype=torch.bool)),
    "invariant-pages": lambda: (packed(B)[0], packed(B)[1] | {"batch_invariant": True}),
    "indices-pages": lambda: (
        latent(64)[0] | {"key_indices": ints(B, 1, 1, S)},
        {"v_in_k": True, "block_q": 1, "block_k": 1},
    ),
    "latent-16": lambda: latent(16),
    "latent-128": lambda: latent(128),
    "latent-e4m3": lambda: latent(16, E4M3),
}


def serving_plans(machine, backend, tensors, settings):
    tensors = tensors | {"key_end": ints(B), "block_table": ints(B, 128)}
    return [plan_for(planner.kvcache, tensors, settings | {"interleaved": True, "backend": backend}, machine)]


def building_plans(machine):
    from attnkit.mods import trace_mask_mod
    from attnkit.mods.words import words_of
    from attnkit.ops.patterns import gpu

    documents = ints(S)
    rule = trace_mask_mod(lambda b, h, i, j: (documents[i] == documents[j]) & (i // 7 >= j // 7), documents.device)
    tensors = {"blocks": empty(9, dtype=torch.int64), "words": words_of(rule.floats, rule.ints), "own": documents}
    settings = {"text": rule.text, "heads": H, "queries": S, "keys": S}
    return [
        *(plan_for(gpu.evaluate_rule, tensors, settings | {"packs": packs}, machine) for packs in (False, True)),
        plan_for(gpu.sort_ranges, {"starts": ints(S, 2), "ends": ints(S, 2)}, {"keys": S}, machine),
        plan_for(
            gpu.pack_ranges,
            {"starts": ints(S, 9), "ends": ints(S, 9), "blocks": tensors["blocks"]},
            {"keys": S},
            machine,
        ),
        plan_for(gpu.pack_blocks, {"kept": empty(9, 128, 128, dtype=torch.bool)}, {}, machine),
        plan_for(gpu.list_slots, {"slots": ints(16, 16)}, {}, machine),
    ]


def describe(launch):
    from triton import knobs

    kernel = launch.compiled
    found = {"name": kernel.name, "shared": kernel.metadata.shared}
    if launch.plan.machine.kind == "cuda":
        with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
            file.write(kernel.asm["cubin"])
            code = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True)
        found |= {
            "products": len(re.findall(r"[HQ]GMMA", code)),
            "waits": code.count("WARPGROUP.DEPBAR"),
            "stale": stale_descriptors(code) + lost_operands(code) if kernel.name.startswith("hopper_") else [],
            "surprise": launch.surprise(),
        }
    return found


def launches(machine, backend, call):
    from attnkit.runtime.launch import Launch

    caches = {"decode": torch.bfloat16, "decode-e4m3": E4M3}
    if call in caches:
        plans = decoding_plans(machine, caches[call])
    elif call in SERVING:
        plans = serving_plans(machine, backend, *SERVING[call]())
    elif call == "triangle":
        q, terms = empty(64, H, S, 32), {"bias": empty(H, S, S), "mask": empty(64, 1, 1, S, dtype=torch.bool)}
        plans = [
            plan_for(planner.forward, dict.fromkeys("qkv", q) | terms, {"layout": "bhsd", "fill_masked": True}, machine)
        ]
    elif call == "latent-indices":
        k, pattern = empty(1, S, 1, 576), Pattern.from_indices(ints(1, 1, S, 256))
        plans = training_plans(
            machine, backend, empty(1, S, 64, 576), k, k[..., :512], {"v_in_k": True}, sparsity=pattern
        )
    elif call == "narrow-values":
        q = empty(B, S, H, 256)
        plans = training_plans(machine, backend, q, q, empty(B, S, H, 64), causal=True, sparsity=blocks(128, 128))
    elif call == "building":
        plans = building_plans(machine)
    elif call.startswith("second-"):
        size, dtype, given = CALLS[call.removeprefix("second-")]()
        plans = derivative_plans(machine, backend, empty(B, S, H, size, dtype=dtype), **given)
    else:
        size, dtype, given = CALLS[call]()
        q = empty(B, S, H, size, dtype=dtype)
        plans = training_plans(machine, backend, q, q, q[..., :512], **given)
    return [step for plan in plans for step in plan.steps if isinstance(step, Launch)]


def main(card, backend, *calls):
    machine = CARDS[card]
    for call in calls:
        for step in launches(machine, backend, call):
            print(json.dumps({"call": call, "limit": machine.shared_memory} | describe(step)))


if __name__ == "__main__":
    main(*sys.argv[1:])
