"""What this machine has: recorded with every measurement, and shown by `attnkit info`."""

import os
import platform
from importlib import metadata

import torch

import attnkit


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def memory_bytes(device: torch.device) -> int | None:
    """All that the device has, where the system tells."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else None


def hardware() -> dict[str, str]:
    capability = torch.backends.cpu.get_cpu_capability()
    found = {"system": platform.platform(), "cpu": f"{platform.machine()}, {capability}"}
    found["threads"] = str(torch.get_num_threads())
    if torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        found["gpu"] = gpu.name
        found["gpu details"] = (
            f"capability {gpu.major}.{gpu.minor}, {gpu.multi_processor_count} SMs, {gpu.total_memory / 2**30:.0f} GiB"
        )
    return found


def libraries() -> dict[str, str]:
    """Versions of attnkit, of what it runs on, and of the peers that are installed."""
    versions = {
        "attnkit": attnkit.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": _triton(),
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
        "cudnn": torch.backends.cudnn.version(),
        "flash-attn-4": _installed("flash-attn-4"),
    }
    return {name: str(version) for name, version in versions.items() if version}


def headline(hardware: dict[str, str], libraries: dict[str, str]) -> str:
    processor = hardware.get("gpu") or f"CPU ({hardware['cpu']}), threads {hardware['threads']}"
    return f"{processor}; " + ", ".join(f"{name} {version}" for name, version in libraries.items())


def _triton() -> str | None:
    """From the module, since each build of PyTorch brings it under a name of its own."""
    try:
        import triton
    except ImportError:
        return None
    return triton.__version__


def _installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
