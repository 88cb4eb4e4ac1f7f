"""The rotary kernel compiles for GPUs that are not here. This runs in a process of its own, without the interpreter."""

import os
import pathlib
import re
import subprocess
import sys
import tempfile

import pytest
import torch

from attnkit.ops.rotary import planner
from attnkit.runtime.machine import Machine
from attnkit.runtime.plan_cache import plan_for

triton = pytest.importorskip("triton")

HOPPER = Machine("cuda", 90, 132)


def kernel(machine, shape, pairs, interleaved, table_dtype=torch.bfloat16):
    from attnkit.runtime.launch import Launch

    table = torch.empty(9000, pairs, dtype=table_dtype, device="meta")
    tensors = {"x": torch.empty(shape, dtype=torch.bfloat16, device="meta"), "cos": table, "sin": table}
    if len(shape) == 3:
        tensors["cu_seqlens"] = torch.empty(shape[0] // 100, dtype=torch.int32, device="meta")
    settings = {"offset": shape[1], "interleaved": interleaved, "conjugate": False, "check": False}
    return [s for s in plan_for(planner.copied, tensors, settings, machine).steps if isinstance(s, Launch)][-1].compiled


def cuobjdump(compiled, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        pathlib.Path(file.name).write_bytes(compiled.asm["cubin"])
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def check_kernels():
    for interleaved in (False, True):
        for shape, pairs, dtype in [((4, 4096, 32, 128), 64, torch.bfloat16), ((4, 1000, 3, 96), 24, torch.float32)]:
            compiled = kernel(HOPPER, shape, pairs, interleaved, dtype)
            code = cuobjdump(compiled, "-sass")
            assert "STACK:0 " in cuobjdump(compiled, "-res-usage"), "it spills"
            assert set(re.findall(r"STG\.E\S*", code)) == {"STG.E.128"}
            assert set(re.findall(r"LDG\.E\S*", code)) == {"LDG.E.128"}
        assert kernel(HOPPER, (7, 33, 5, 96), 24, interleaved, dtype) is compiled, "a new shape compiled a new kernel"
        packed = cuobjdump(kernel(HOPPER, (5000, 8, 128), 64, interleaved), "-sass")
        assert packed.count("STG.E.128") == 2 and ".U16" not in "".join(re.findall(r"(?:LD|ST)G\.E\S*", packed))
    kernel(Machine("hip", "gfx942", 304), (5000, 8, 128), 32, True)


def test_the_kernel_moves_sixteen_bytes_at_a_time():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run([sys.executable, "-P", __file__], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    check_kernels()
