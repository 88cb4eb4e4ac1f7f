"""Loads and launches compiled kernels through CUDA's driver, with their parameters laid out once.

A launch then only writes what has changed. Triton's launcher converts each of a hundred arguments and encodes each
tensor map anew, which takes longer than most decoding steps do. It also needs a C compiler and Python's headers.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Sequence
from ctypes import byref, c_float, c_int, c_int64, c_uint32, c_void_p
from dataclasses import dataclass
from typing import Any

import torch

from attnkit.runtime import internals
from attnkit.runtime.sizes import Size
from attnkit.runtime.view import Shape, View

MAP_BYTES = 128
MAP_TYPES = {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}
"""CUtensorMapDataType. Bytes are 0."""
L2_LINES = 2
"""CU_TENSOR_MAP_L2_PROMOTION_L2_128B."""
PDL = 6
"""CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION."""
DYNAMIC_SHARED = 8
"""CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES."""
PREFER_SHARED = 1
"""CU_FUNC_CACHE_PREFER_SHARED."""
RELAXED_CAPTURE = 2
"""CU_STREAM_CAPTURE_MODE_RELAXED."""
NON_BLOCKING = 1
"""CU_STREAM_NON_BLOCKING."""


@dataclass(frozen=True)
class Descriptor:
    """A tensor map. `view` may reach outside its tensor, as long as no copy does. Never inside a tuple."""

    view: View
    block: Shape
    layout: Any


@dataclass(frozen=True)
class HostWord:
    """A 64-bit word of a contiguous tensor on the host, passed by value."""

    slot: int
    index: int


Parameter = int | float | View | Descriptor | HostWord


class _Config(ctypes.Structure):
    _fields_ = (
        ("programs", c_uint32),
        ("other_axes", c_uint32 * 2),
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


@functools.cache
def load(cubin: bytes, name: str, device: int, shared: int) -> c_void_p:
    """A kernel's handle on the current device, with leave to take `shared` bytes of shared memory."""
    module, function = c_void_p(), c_void_p()
    _enter_context(device)
    _check(_driver().cuModuleLoadData(byref(module), cubin))
    _check(_driver().cuModuleGetFunction(byref(function), module, name.encode()))
    if shared > 48 * 1024:
        _check(_driver().cuFuncSetCacheConfig(function, PREFER_SHARED))
        _check(_driver().cuFuncSetAttribute(function, DYNAMIC_SHARED, shared))
    return function


def allocate_zeros(device: int, size: int) -> int:
    """The address of `size` zero bytes, which are never freed. It may be called while a CUDA graph is captured."""
    address, stream, mode = c_void_p(), c_void_p(), c_int(RELAXED_CAPTURE)
    _enter_context(device)
    _check(_driver().cuThreadExchangeStreamCaptureMode(byref(mode)))
    try:
        _check(_driver().cuMemAlloc_v2(byref(address), ctypes.c_size_t(size)))
        _check(_driver().cuStreamCreate(byref(stream), NON_BLOCKING))  # Its own, so as to wait for no other work.
        _check(_driver().cuMemsetD8Async(address, 0, ctypes.c_size_t(size), stream))
        _check(_driver().cuStreamSynchronize(stream))
        _check(_driver().cuStreamDestroy_v2(stream))
    finally:
        _check(_driver().cuThreadExchangeStreamCaptureMode(byref(mode)))
    return address.value or 0


def launch_data(programs: int, parameters: Sequence[Parameter]) -> tuple[Any, ...]:
    """What a `CudaCall` takes at each run: all that may vary with the sizes."""
    views = [x for x in parameters if isinstance(x, View) and x.slot >= 0]
    maps = [x.view for x in parameters if isinstance(x, Descriptor)]
    return (
        programs,
        tuple(x for x in parameters if isinstance(x, Size)),
        tuple((at, x.slot, x.offset * x.dtype.itemsize) for at, x in enumerate(views)),
        # CUDA counts a map's axes from the innermost, whose stride it leaves out.
        tuple(
            (x.offset * x.dtype.itemsize, (*x.shape[::-1], *(step * x.dtype.itemsize for step in x.strides[-2::-1])))
            for x in maps
        ),
    )


class _TensorMap:
    """It is encoded again only for another geometry, and otherwise moved to the new address."""

    def __init__(self, descriptor: Descriptor, meta: dict[str, Any]) -> None:
        box = meta["block_size"]
        self.slot, self.offset, self.address = descriptor.view.slot, 0, 0
        self.geometry: tuple[int, ...] = ()
        self.memory, self.axes = ctypes.create_string_buffer(2 * MAP_BYTES), (c_int64 * (2 * len(box)))()
        self.place = c_void_p(-(-ctypes.addressof(self.memory) // MAP_BYTES) * MAP_BYTES)
        self.pointer, self.encoded = c_void_p(), False
        self.pack = struct.Struct(f"{2 * len(box) - 1}q").pack_into
        self.encoding = (
            *(self.place, MAP_TYPES.get(descriptor.view.dtype, 0), len(box), self.pointer),
            *(self.axes, byref(self.axes, 8 * len(box)), (c_uint32 * len(box))(*box[::-1])),
            *((c_uint32 * len(box))(*[1] * len(box)), 0, meta["swizzle"], L2_LINES, 0),
        )
        self.encode, self.move = _driver().cuTensorMapEncodeTiled, _driver().cuTensorMapReplaceAddress

    def reshape(self, offset: int, geometry: tuple[int, ...]) -> None:
        self.offset = offset
        if geometry != self.geometry:
            self.pack(self.axes, 0, *geometry)
            self.geometry, self.encoded, self.address = geometry, False, 0

    def point_at(self, address: int) -> None:
        self.pointer.value = address
        if status := self.move(self.place, self.pointer) if self.encoded else self.encode(*self.encoding):
            _check(status)
        self.address, self.encoded = address, True


class CudaCall:
    """A step of a plan. Threads share it, so a lock guards its parameters until the driver has copied them."""

    def __init__(self, function: c_void_p, metadata: Any, device: int, parameters: Sequence[Parameter]) -> None:
        # A word for each parameter, of which the driver reads as much as it needs. They are grouped by what sets them.
        self.pointers, self.sizes, self.others = ((c_int64 * len(parameters))() for _ in range(3))
        pointers, sizes = (iter(range(ctypes.addressof(x), 2**64, 8)) for x in (self.pointers, self.sizes))
        layouts = iter(getattr(metadata, "tensordesc_meta", None) or ())
        self.maps: list[_TensorMap] = []
        self.host_words: list[tuple[int, int, int]] = []
        places = [ctypes.addressof(self.others) + 8 * at for at in range(len(parameters))]
        for at, x in enumerate(parameters):
            if isinstance(x, Descriptor):
                self.maps.append(_TensorMap(x, next(layouts)))
                places[at] = self.maps[-1].place.value or 0
            elif isinstance(x, HostWord):
                self.host_words.append((at, x.slot, 8 * x.index))
            elif isinstance(x, View):
                places[at] = next(pointers) if x.slot >= 0 else places[at]
            elif isinstance(x, Size):
                places[at] = next(sizes)
            else:
                self.others[at] = c_uint32.from_buffer(c_float(x)).value if isinstance(x, float) else x
        self.pack = struct.Struct(f"{sum(isinstance(x, Size) for x in parameters)}q").pack_into
        self.data: Any = None

        self.attribute = (c_int * 18)(PDL, 0, 1)
        block = (32 * metadata.num_warps, 1, 1)
        self.config = _Config(0, (1, 1), block, metadata.shared, None, ctypes.addressof(self.attribute))
        self.config.count = metadata.launch_pdl
        self.arguments = (byref(self.config), function, (c_void_p * len(places))(*places), None)
        self.device, self.lock, self.launch = device, threading.Lock(), _driver().cuLaunchKernelEx

    def __call__(self, slots: list[Any], data: tuple[Any, ...]) -> None:
        if not _thread.has_context:
            _enter_context(self.device)
        programs, sizes, views, maps = data
        pointers, config = self.pointers, self.config
        with self.lock:
            if data is not self.data:
                config.programs = programs
                self.pack(self.sizes, 0, *sizes)
                if self.data is None or maps is not self.data[3]:
                    for tensor_map, own in zip(self.maps, maps):  # noqa: B905
                        tensor_map.reshape(*own)
                self.data = data
            for at, slot, offset in views:
                pointers[at] = slots[slot].data_ptr() + offset
            for tensor_map in self.maps:
                if (address := slots[tensor_map.slot].data_ptr() + tensor_map.offset) != tensor_map.address:
                    tensor_map.point_at(address)
            for at, slot, offset in self.host_words:
                self.others[at] = c_int64.from_address(slots[slot].data_ptr() + offset).value
            config.stream = internals.current_stream(self.device)
            if status := self.launch(*self.arguments):
                _check(status)
