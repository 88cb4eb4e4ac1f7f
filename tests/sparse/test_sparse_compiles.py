"""The selectors' and the linear branch's kernels compile for GPUs that are not here, without Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch

from attnkit.runtime.machine import Machine
from attnkit.runtime.plan_cache import plan_for

pytest.importorskip("triton")

HOPPER, SMALLEST = Machine("cuda", 90, 132, 227 * 1024), Machine("cuda", 86, 80, 99 * 1024)


def kernels(machine, batch, length, heads, dtype):
    from attnkit.ops.linear import gpu as linear
    from attnkit.ops.selection import gpu as selectors
    from attnkit.runtime.launch import Launch

    def blank(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device="meta")

    x, lines = blank(batch, length, heads, 128, dtype=dtype).transpose(1, 2), blank(batch, heads, 9, dtype=torch.int64)
    summary = [blank(batch, heads, -(-length // 1024), rows, 128) for rows in (128, 1)]
    tensors = dict.fromkeys(("x", "q", "k", "v", "base", "dout"), x) | {"columns": lines, "distances": lines}
    tensors |= dict(zip(("products", "totals", "dproducts", "dtotals"), summary * 2, strict=True)) | {
        "bias": blank(128)
    }
    settings = {
        "count": 3,
        "causal": True,
        "block_q": 128,
        "block_k": 64,
        "block": 64,
        "queries": length,
        "keys": length,
    }
    settings |= {"feature_map": "softmax", "chunk": 1024, "dtype": torch.float32, "eps": 1e-5}
    planners = (
        selectors.best_blocks,
        selectors.pool,
        selectors.list_lines,
        linear.summarise,
        linear.summarise_backward,
    )
    plans = [
        plan_for(build, tensors, settings, machine) for build in (*planners, linear.consult, linear.consult_backward)
    ]
    plans.append(
        plan_for(selectors.weigh_lines, {"q": x[:, :, -64:], "k": x, "lse": blank(batch, heads, 64)}, {}, machine)
    )
    return [step.compiled for plan in plans for step in plan.steps if isinstance(step, Launch)]


def check_kernels():
    usual = kernels(HOPPER, 1, 32_760, 12, torch.bfloat16)
    assert kernels(HOPPER, 3, 777, 5, torch.bfloat16) == usual, "a new shape compiled a new kernel"
    for machine, compiled in ((HOPPER, usual), (SMALLEST, kernels(SMALLEST, 1, 777, 5, torch.float16))):
        assert len(compiled) == 10 and all(kernel.metadata.shared <= machine.shared_memory for kernel in compiled)


def test_kernels_compile_once_and_fit():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    check_kernels()
