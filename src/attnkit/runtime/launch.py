"""Adds a Triton or Gluon kernel to a plan. `compiler.py` says what its arguments may be."""

import functools
import importlib
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

from attnkit.runtime import cuda_driver, interpreter
from attnkit.runtime.compiler import Long, Multiple, compile_kernel, is_known_triton, like, sealed, specialisation
from attnkit.runtime.cuda_driver import MAP_BYTES, CudaCall, Descriptor, HostWord, Parameter, launch_data
from attnkit.runtime.plan import Plan, Step
from attnkit.runtime.sizes import Size
from attnkit.runtime.view import View

MAX_PROGRAMS = 2**31 - 1


def launch(plan: Plan, kernel: Any, programs: int, *arguments: Any, at_once: int | None = None, **options: Any) -> None:
    """Adds a launch on a one-dimensional grid, the only kind that is not limited to 65,535 programs.

    If a kernel's last argument is PDL, that is filled in here. On GPUs with programmatic dependent launch, the kernel
    then starts while the one before it still runs, and must call `wait_for_previous` before it touches global memory.

    `at_once` limits the programs on an SM of NVIDIA's, by claiming shared memory that they do not use.
    """
    if kernel.arg_names[-1] == "PDL":
        able = plan.machine.kind == "cuda" and int(plan.machine.arch) >= 90
        arguments, options = (*arguments, tl.constexpr(able)), options | ({"launch_pdl": True} if able else {})
    if programs > MAX_PROGRAMS:
        raise ValueError(f"this call has {programs} tiles of work; expected at most {MAX_PROGRAMS}")
    step = Launch(plan, kernel, sealed(arguments), options, at_once)
    specialisation(step.arguments)  # It compiles later, but what it depends on must be bounded now.
    plan.add(step, launch_data(programs, step.parameters))


@triton.jit
def wait_for_previous(PDL: tl.constexpr) -> None:
    """Waits for the kernel before this one, and lets the next one start."""
    if PDL:
        CODE: tl.constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(CODE, "=r", [], tl.int32, False, 1)


@dataclass
class Launch:
    """A step of a plan."""

    plan: Plan
    kernel: Any
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    at_once: int | None

    @functools.cached_property
    def compiled(self) -> Any:
        return compile_kernel(self.kernel, self.plan.device, self.plan.machine, self.arguments, self.options)

    @functools.cached_property
    def parameters(self) -> list[Parameter]:
        """Triton adds two pointers to scratch memory, which these kernels do not use."""
        return [*(x for x, _ in _parameters(self.arguments)), 0, 0]

    def surprise(self) -> str | None:
        """How Triton departs from the calling convention that `CudaCall` assumes, or None."""
        if not is_known_triton():
            return f"its version is {triton.__version__}"
        metadata, entry = self.compiled.metadata, self.compiled.asm["ptx"].split(".entry")[1].split(")")[0]
        declared = re.findall(r"\.param[^,]*?\.[bsuf](\d+)[^,\[]*(?:\[(\d+)\])?", entry)
        expected = [*(size for _, size in _parameters(self.arguments)), 8, 8]
        if [int(bits) // 8 * int(count or 1) for bits, count in declared] != expected:
            return f"it gives {self.compiled.name} other parameters"
        if metadata.global_scratch_size or metadata.profile_scratch_size or metadata.num_ctas != 1:
            return f"it gives {self.compiled.name} scratch memory or a cluster"
        return None

    @functools.cached_property
    def _call(self) -> Step:
        machine = self.plan.machine
        if machine.kind != "cuda":
            return self._through_triton
        if (needed := self.compiled.metadata.shared) > machine.shared_memory:
            raise RuntimeError(
                f"with these options and head sizes, {self.compiled.name} needs {needed} bytes of shared memory, "
                f"and this GPU has {machine.shared_memory}"
            )
        if surprise := self.surprise():
            warnings.warn(f"attnkit uses Triton's own launcher, which is slower, since {surprise}", stacklevel=1)
            return self._through_triton
        claimed = machine.shared_memory // (self.at_once + 1) + 1 if self.at_once else 0
        kernel, device = self.compiled, self.plan.device.index
        metadata = kernel.metadata._replace(shared=max(kernel.metadata.shared, claimed))
        function = cuda_driver.load(kernel.kernel, kernel.name, device, metadata.shared)
        return CudaCall(function, metadata, device, self.parameters)

    def _through_triton(self, slots: list[Any], data: Any) -> None:
        """On AMD, in the interpreter, and after a surprise."""
        if is_interpreted := isinstance(self.kernel, InterpretedFunction):
            interpreter.keep_comparisons_bool()
        kernel = self.kernel if is_interpreted else self.compiled
        kernel[(data[0], 1, 1)](*_Realiser(slots, data).real(self.arguments))

    def __call__(self, slots: list[Any], data: Any) -> None:
        self._call(slots, data)


def _parameters(value: Any) -> Iterator[tuple[Parameter, int]]:
    """What is left of an argument at run time, in order, each with its bytes."""
    match value:
        case tuple():
            for member in value:
                yield from _parameters(member)
        case Descriptor():
            yield value, MAP_BYTES
            yield from ((x, 4) for x in value.view.shape)
            yield from ((x, 8) for x in value.view.strides)
        case Multiple():
            yield from _parameters(value.value)
        case Long():
            yield value.value, 8
        case View() | HostWord():
            yield value, 8
        case None | tl.constexpr():
            pass
        case _:
            yield value, 4


class _Realiser:
    """Gives arguments as Triton's own launcher takes them. It meets them in the order of `launch_data`."""

    def __init__(self, slots: list[Any], data: Any) -> None:
        self.slots = slots
        self.sizes, self.views, self.maps = map(iter, data[1:])

    def real(self, value: Any) -> Any:
        match value:
            case tuple():
                return like(value, [self.real(member) for member in value])
            case Multiple() | Long():
                return self.real(value.value)
            case Size():
                return next(self.sizes)
            case HostWord():
                return self.slots[value.slot].view(torch.int64)[value.index].item()
            case View():
                x = (
                    self._start(*next(self.views)[1:])
                    if value.slot >= 0
                    else self.slots[0].new_empty(8, dtype=value.dtype)
                )
                return x.view(torch.uint8 if value.dtype.itemsize == 1 else value.dtype)
            case Descriptor():
                kind = importlib.import_module("triton.experimental.gluon.nvidia.hopper").TensorDescriptor
                base, view = self._start(value.view.slot, next(self.maps)[0]), value.view
                return kind(
                    base, *(list(self.real(x)) for x in (view.shape, view.strides)), list(value.block), value.layout
                )
        return value

    def _start(self, slot: int, offset: int) -> torch.Tensor:
        """A tensor that starts this many bytes into a slot's. Only its address and dtype count."""
        if not isinstance(x := self.slots[slot], torch.Tensor):  # An `Address`, whose place new zeros can take.
            return self.slots[0].new_zeros(x.size // 4, dtype=torch.int32)
        x = x.detach()
        return x.as_strided((min(x.numel(), 1),), (1,), x.storage_offset() + offset // x.itemsize)
