"""Other GPUs than the one at hand."""

import sys

from attnkit.runtime import launch, machine
from attnkit.runtime.machine import Machine

CARDS = {
    "sm_80": Machine("cuda", 80, 108, 163 * 1024),
    "sm_86": Machine("cuda", 86, 84, 99 * 1024),
    "sm_90": Machine("cuda", 90, 132, 227 * 1024),
    "sm_100": Machine("cuda", 100, 148, 227 * 1024),
    "sm_120": Machine("cuda", 120, 170, 99 * 1024),
    "gfx942": Machine("hip", "gfx942", 304, 64 * 1024),
}


def stand_in_for(card):
    """Plans and compiles for an older card, and has the driver translate that PTX for this one."""
    machine_of, compile_kernel = machine.machine_of, launch.compile_kernel

    def as_ptx(*arguments):
        kernel = compile_kernel(*arguments)
        kernel.kernel = kernel.asm["ptx"].encode()
        return kernel

    launch.compile_kernel = as_ptx
    for name, module in sys.modules.copy().items():
        if name.startswith("attnkit.") and getattr(module, "machine_of", None) is machine_of:
            module.machine_of = lambda device: CARDS[card] if device.type == "cuda" else machine_of(device)
