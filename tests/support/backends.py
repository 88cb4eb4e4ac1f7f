"""The back ends that can run on this machine, and inputs that suit each."""

import importlib.util
import math
import os
from dataclasses import dataclass
from itertools import accumulate

import pytest
import torch

from support.shapes import tile_count


@dataclass(frozen=True)
class Backend:
    name: str
    device: str

    @property
    def on_gpu(self):
        return self.device == "cuda"

    @property
    def interpreted(self):
        return self.name == "triton" and not self.on_gpu

    def require(self, dtype):
        """Skip what lies outside the back end's stated limits."""
        if self.name == "hopper" and dtype == torch.float32:
            pytest.skip("hopper takes bf16 and fp16")

    def dtype(self, wanted):
        """The interpreter's bf16 matrix product is wrong, so fp16 stands in for it there."""
        return torch.float16 if self.interpreted and wanted == torch.bfloat16 else wanted

    def affordable(self, shapes):
        """The shapes that this back end gets through quickly."""
        limit = math.inf if self.on_gpu else 12 if self.interpreted else 600
        chosen = [shape for shape in shapes if tile_count(shape) <= limit]
        assert chosen, f"every shape is too large for {self}"
        return chosen

    def sample(self, cases, step):
        """Every case, but under the interpreter, where the smallest call takes a second, one in `step`."""
        return list(cases)[:: step if self.interpreted else 1]

    def randn(self, *shape, dtype=torch.float16):
        return torch.randn(shape, device=self.device).to(self.dtype(dtype))

    def coins(self, *shape, p=0.7):
        """A bool tensor that is True with probability p."""
        return torch.rand(shape, device=self.device) < p

    def slopes(self, *shape):
        """ALiBi slopes from 1/2 down to 1/512, so that some heads see far."""
        return 2 ** -(1 + 8 * torch.rand(shape, device=self.device))

    def ints(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def randint(self, low, high, count, dtype=torch.int32):
        """`count` integers from low to high, both included."""
        return torch.randint(low, high + 1, (count,), dtype=dtype, device=self.device)

    def qkv(self, shape, dtype=torch.float16, dim=64, value_dim=None):
        """(B, S, H, D) inputs whose scores have a deviation of 2.5: uniform attention would hide most faults."""
        batch, queries, keys, heads, key_heads = shape
        return (
            2.5 * self.randn(batch, queries, heads, dim, dtype=dtype),
            self.randn(batch, keys, key_heads, dim, dtype=dtype),
            self.randn(batch, keys, key_heads, value_dim or dim, dtype=dtype),
        )

    def packed(self, packing, dtype=torch.float16, dim=64, value_dim=None):
        """(q, k, v), and the options that describe their packing."""
        totals = (sum(packing.queries) + packing.spare, sum(packing.keys) + packing.spare)
        inputs = self.qkv((1, *totals, packing.heads, packing.key_heads), dtype, dim, value_dim)
        return [x[0] for x in inputs], {
            "layout": "thd",
            "cu_seqlens_q": self.ints([0, *accumulate(packing.queries)]),
            "cu_seqlens_k": self.ints([0, *accumulate(packing.keys)]),
        }


CPU = Backend("cpu", "cpu")
BACKENDS = [CPU]
if importlib.util.find_spec("triton"):
    BACKENDS.append(Backend("triton", "cuda" if torch.cuda.is_available() else "cpu"))
    is_hopper = torch.cuda.is_available() and torch.version.cuda and torch.cuda.get_device_capability() == (9, 0)
    if is_hopper and "ATTNKIT_CARD" not in os.environ:
        BACKENDS.append(Backend("hopper", "cuda"))
