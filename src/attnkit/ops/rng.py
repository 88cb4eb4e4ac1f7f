"""Where dropout's state comes from: PyTorch's generator, as `torch.randint` draws from it."""

import threading

import torch
from torch import Tensor
from torch.compiler import is_compiling

from attnkit.ops.define import PLAIN
from attnkit.runtime import internals

_lock = threading.Lock()


def draw_rng_state(device: torch.device) -> Tensor:
    """A fresh (seed, offset). Drawn on the device, so each replay of a CUDA graph draws its own."""
    return torch.randint(2**63 - 1, (2,), dtype=torch.int64, device=device)


def reserve_rng_state(q: Tensor) -> Tensor:
    """The same, or where nothing records the call, the generator's own state. That saves a launch of 15 µs.

    The attention kernel then works out the two numbers that `torch.randint` would have drawn from it.
    """
    if is_compiling() or type(q) not in PLAIN or not q.is_cuda or internals.is_watched() or internals.is_capturing():
        return draw_rng_state(q.device)
    generator = torch.cuda.default_generators[q.get_device()]
    with _lock:
        state = generator.get_state()
        generator.set_offset(generator.get_offset() + 4)
    return state
