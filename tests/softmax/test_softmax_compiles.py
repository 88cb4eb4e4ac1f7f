"""The kernels compile for GPUs that are not here. This runs in a process of its own, without Triton's interpreter."""

import os
import pathlib
import re
import subprocess
import sys
import tempfile

import pytest
import torch

from attnkit.ops.softmax import planner
from attnkit.runtime.machine import Machine
from attnkit.runtime.plan_cache import plan_for

triton = pytest.importorskip("triton")

HOPPER = Machine("cuda", 90, 132)


def kernels(machine, shape, p):
    """Forward and backward, for bf16 with a key mask and a shared bias."""
    from attnkit.runtime.launch import Launch

    batch, heads, queries, keys = shape
    x, mask, bias = (
        torch.empty(*rows, keys, dtype=torch.bfloat16, device="meta")
        for rows in ((batch, heads, queries), (batch, 1, 1), (heads, queries))
    )
    tensors = {"x": x, "mask": mask, "bias": bias}
    if p:
        tensors["rng_state"] = torch.empty(2, dtype=torch.int64, device="meta")
    plans = [plan_for(planner.forward, tensors, {"p": p}, machine)]
    if p:
        settings = {"p": p, "dbias_shape": tuple(bias.shape), "dbias_dtype": x.dtype}
        plans.append(plan_for(planner.backward, tensors | {"dout": x}, settings, machine))
    return [step.compiled for plan in plans for step in plan.steps if isinstance(step, Launch)]


def cuobjdump(kernel, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        pathlib.Path(file.name).write_bytes(kernel.asm["cubin"])
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def check_kernels():
    usual = kernels(HOPPER, (64, 8, 128, 1024), 0.1)
    for kernel in usual + kernels(HOPPER, (64, 8, 128, 1024), 0.0):
        code = cuobjdump(kernel, "-sass")
        assert "STACK:0 " in cuobjdump(kernel, "-res-usage"), f"{kernel.name} spills"
        assert set(re.findall(r"STG\.E\S*", code)) == {"STG.E.128"}
        assert len(re.findall(r"LDG\.E(?!\.128)", code)) <= 2, "only the RNG state is read in less than 16 bytes"
        # A thread's 32 elements take 4 Philox calls, of 20 products each.
        assert code.count(" IMAD.WIDE.U32") < 2 * 4 * 20, "Philox calls are repeated"
    assert kernels(HOPPER, (70_000, 3, 333, 520), 0.1) == usual, "a new shape compiled a new kernel"
    for machine in (Machine("cuda", 80, 108), Machine("hip", "gfx942", 304)):
        compiled = kernels(machine, (2, 2, 2, 20_000), 0.1)
        assert [kernel.name for kernel in compiled] == ["measure", "forward", "measure", "backward"]
        assert all(kernel.metadata.shared <= 64 * 1024 for kernel in compiled)


def test_kernels_compile_to_tidy_code():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    check_kernels()
