"""What the back ends need to know about a device."""

import functools
from typing import NamedTuple

import torch


class Machine(NamedTuple):
    kind: str
    """"cuda" or "hip" for a GPU, and otherwise the device's type."""
    arch: int | str = 0
    """90 for sm_90; a name such as "gfx942" on AMD."""
    processors: int = 1
    shared_memory: int = 0
    """Bytes that one program may use."""

    @property
    def is_gpu(self) -> bool:
        return self.kind in ("cuda", "hip")

    @property
    def has_tensor_memory(self) -> bool:
        """Blackwell's data-centre cards keep a product's accumulator there, and not in registers."""
        return self.kind == "cuda" and 100 <= int(self.arch) < 120


@functools.cache
def machine_of(device: torch.device) -> Machine:
    if device.type != "cuda":
        return Machine(device.type)
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Machine("hip", card.gcnArchName.split(":")[0], card.multi_processor_count, card.shared_memory_per_block)
    shared_memory = card.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Machine("cuda", 10 * card.major + card.minor, card.multi_processor_count, shared_memory)
