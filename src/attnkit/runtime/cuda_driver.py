"""Launches a compiled kernel through CUDA's driver, with its parameters laid out once.

A launch then only writes the addresses that change. Triton's launcher converts each of a hundred arguments and encodes
each tensor map anew, which takes longer than most decoding steps do.
"""

import ctypes
import functools
import threading
from collections.abc import Sequence
from ctypes import byref, c_float, c_int, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch

from attnkit.runtime.view import Shape, View

MAP_WORDS = 16
MAP_TYPES = {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}
"""CUtensorMapDataType. Bytes are 0."""
L2_LINES = 2
"""CU_TENSOR_MAP_L2_PROMOTION_L2_128B."""
OVERLAP = 6
"""CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION."""


class Map(NamedTuple):
    view: View
    box: Shape
    swizzle: int
    """A CUtensorMapSwizzle."""


Parameter = int | float | View | Map


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("shared", c_uint32),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("count", c_uint32),
    )


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA error {status}: {(text.value or b'unknown').decode()}")


def _enter_context(device: int) -> None:
    """A new thread has none until it calls CUDA's runtime, which tensors from PyTorch's cache never make it do."""
    context = c_void_p()
    _check(_driver().cuCtxGetCurrent(byref(context)))
    if not context:
        _check(_driver().cuDevicePrimaryCtxRetain(byref(context), device))
        _check(_driver().cuCtxSetCurrent(context))
    _thread.has_context = True


class CudaCall:
    """A step of a plan. Threads share it, so a lock guards its parameters until the driver has copied them."""

    def __init__(
        self, function: int, metadata: Any, device: int, programs: int, parameters: Sequence[Parameter]
    ) -> None:
        # A word for each parameter, of which the driver reads as much as it needs. Maps follow, on 128-byte lines.
        maps = sum(isinstance(x, Map) for x in parameters)
        self.words = (c_uint64 * (len(parameters) + (maps + 1) * MAP_WORDS))()
        first = ctypes.addressof(self.words)
        places = [first + 8 * at for at in range(len(parameters))]
        lines = iter(range(-(-(places[-1] + 8) // 128) * 128, 2**64, 128))
        self.pointers: list[tuple[int, int, int]] = []
        self.maps: list[tuple[int, int, int, tuple[Any, ...], tuple[Any, ...]]] = []
        for at, x in enumerate(parameters):
            if isinstance(x, Map):
                places[at] = next(lines)
                self.maps.append((at, x.view.slot, x.view.offset * x.view.dtype.itemsize, *_encoding(x, places[at])))
            elif isinstance(x, View):
                self.pointers += [(at, x.slot, x.offset * x.dtype.itemsize)] * (x.slot >= 0)
            else:
                self.words[at] = c_uint32.from_buffer(c_float(x)).value if isinstance(x, float) else x
        self.places = (c_void_p * len(places))(*places)

        self.attribute = (c_int * 18)(OVERLAP, 0, 1)
        block = (32 * metadata.num_warps, 1, 1)
        self.config = _Config((programs, 1, 1), block, metadata.shared, None, ctypes.addressof(self.attribute))
        self.config.count = metadata.launch_pdl
        self.arguments = (byref(self.config), c_void_p(function), self.places, None)
        self.device, self.lock = device, threading.Lock()
        self.launch, self.encode = _driver().cuLaunchKernelEx, _driver().cuTensorMapEncodeTiled
        self.move = _driver().cuTensorMapReplaceAddress

    def __call__(self, slots: list[Any]) -> None:
        if not _thread.has_context:
            _enter_context(self.device)
        words = self.words
        with self.lock:
            for at, slot, offset in self.pointers:
                words[at] = slots[slot].data_ptr() + offset
            for at, slot, offset, before, after in self.maps:
                if (address := slots[slot].data_ptr() + offset) != words[at]:  # Its word holds the last address.
                    if words[at]:
                        _check(self.move(before[0], c_void_p(address)))
                    else:
                        _check(self.encode(*before, c_void_p(address), *after))
                    words[at] = address
            self.config.stream = torch._C._cuda_getCurrentRawStream(self.device)
            _check(self.launch(*self.arguments))


def _encoding(tensor: Map, place: int) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The arguments of cuTensorMapEncodeTiled, before and after the address. CUDA counts axes from the innermost."""
    view, rank = tensor.view, len(tensor.box)
    strides = [stride * view.dtype.itemsize for stride in view.strides[-2::-1]]
    axes = ((c_uint64 * rank)(*view.shape[::-1]), (c_uint64 * rank)(*strides), (c_uint32 * rank)(*tensor.box[::-1]))
    rest = ((c_uint32 * rank)(*[1] * rank), 0, tensor.swizzle, L2_LINES, 0)
    return (c_void_p(place), MAP_TYPES.get(view.dtype, 0), rank), (*axes, *rest)
