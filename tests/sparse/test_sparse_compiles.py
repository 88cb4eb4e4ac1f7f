"""The selectors' and the linear branch's kernels compile for GPUs that are not here, without Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch

from attnkit.runtime.machine import Machine
from attnkit.runtime.view import signature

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
    plans = [
        build(*settings, signature(tensors), machine)
        for build, settings, tensors in (
            (selectors.best_blocks, (3, True, 128, 64), (x, x)),
            (selectors.pool, (64,), (x,)),
            (selectors.weigh_lines, (), (x[:, :, -64:], x, blank(batch, heads, 64))),
            (selectors.list_lines, (length, length), (lines, lines)),
            (linear.summarise, ("softmax", 1024, torch.float32), (x, x)),
            (linear.summarise_backward, ("softmax", 1024), (x, x, *summary)),
            (linear.consult, ("softmax", 1024, 1e-5), (x, *summary, x, blank(128))),
            (linear.consult_backward, ("softmax", 1024, 1e-5), (x, *summary, x)),
        )
    ]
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
