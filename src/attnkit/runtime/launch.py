"""Adds a Triton or Gluon kernel to a plan: compiled once for each kind of arguments, then launched directly.

Triton's own launcher inspects every argument on every call, and compiles again when an integer becomes 1 or a
multiple of 16. Here an argument's Python type alone says what the compiler may assume:

    View                 a pointer            int     32 bits            None, tl.constexpr   a constant
    Descriptor           a TMA descriptor     Long    64 bits            tuple, named tuple   a group of these
    float                fp32                 Multiple   an integer with a known factor
"""

import ast
import collections
import functools
import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITCallable

from attnkit.runtime.cuda_driver import CudaCall, Map, Parameter
from attnkit.runtime.machine import Machine
from attnkit.runtime.plan import Plan, Step
from attnkit.runtime.view import ALIGNMENT, Shape, View

TYPE_NAMES = {
    torch.bool: "u8",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float8_e4m3fn: "u8",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
MAX_PROGRAMS = 2**31 - 1


class Long(int):
    """A 64-bit integer. Strides are these, which makes every offset computed from them 64 bits wide."""


@dataclass(frozen=True)
class Multiple:
    value: int
    """An int or a `Long`."""
    factor: int


@dataclass(frozen=True)
class Descriptor:
    """A tensor map. `view` may reach outside its tensor, as long as no copy does. Never inside a tuple."""

    view: View
    block: Shape
    layout: Any


def launch(
    plan: Plan,
    machine: Machine,
    kernel: Any,
    programs: int,
    *arguments: Any,
    at_once: int | None = None,
    **options: Any,
) -> None:
    """Adds a launch on a one-dimensional grid, the only kind that is not limited to 65,535 programs.

    If a kernel's last argument is EARLY, that is filled in here. On GPUs that can, the kernel then starts while the one
    before it still runs, and must call `await_earlier` before it touches global memory.

    `at_once` limits the programs on an SM of NVIDIA's, by claiming shared memory that they do not use.
    """
    if kernel.arg_names[-1] == "EARLY":
        able = machine.kind == "cuda" and int(machine.arch) >= 90
        arguments, options = (*arguments, tl.constexpr(able)), options | ({"launch_pdl": True} if able else {})
    if programs > MAX_PROGRAMS:
        raise ValueError(f"this call has {programs} tiles of work; expected at most {MAX_PROGRAMS}")
    if isinstance(kernel, InterpretedFunction):
        plan.steps.append(lambda slots: kernel[(programs,)](*_real(arguments, slots)))
    else:
        plan.steps.append(
            Launch(plan.device, machine, kernel, programs, tuple(map(_sealed, arguments)), options, at_once)
        )


@triton.jit
def await_earlier(EARLY: tl.constexpr) -> None:
    if EARLY:
        CODE: tl.constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(CODE, "=r", [], tl.int32, False, 1)


@dataclass
class Launch:
    """A step of a plan."""

    device: torch.device
    machine: Machine
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    at_once: int | None

    @functools.cached_property
    def compiled(self) -> Any:
        """Needs no GPU."""
        facts: list[Any] = []
        types = _types(self.arguments, (), facts)
        target = GPUTarget(self.machine.kind, self.machine.arch, 64 if str(self.machine.arch)[:4] == "gfx9" else 32)
        _hash_callees_first(self.kernel)
        return _compile(self.kernel, self.device, target, types, tuple(facts), tuple(self.options.items()))

    def parameters(self) -> list[Parameter]:
        """The compiled kernel's. Triton adds two pointers to scratch memory, which these kernels do not use."""
        layouts = iter(getattr(self.compiled.metadata, "tensordesc_meta", None) or ())
        found: list[Parameter] = []
        for x in _leaves(self.arguments):
            if isinstance(x, Descriptor):
                layout = next(layouts)
                found += [Map(x.view, tuple(layout["block_size"]), layout["swizzle"]), *x.view.shape, *x.view.strides]
            else:
                found.append(x)
        return [*found, 0, 0]

    @functools.cached_property
    def _call(self) -> Step:
        kernel = self.compiled
        if self.machine.kind != "cuda":
            return lambda slots: kernel[(self.programs, 1, 1)](*_real(self.arguments, slots))
        claimed = self.machine.shared_memory // (self.at_once + 1) + 1 if self.at_once else 0
        metadata = kernel.metadata._replace(shared=max(kernel.metadata.shared, claimed))
        function = _load(kernel, self.device.index, metadata.shared)
        return CudaCall(function, metadata, self.device.index, self.programs, self.parameters())

    def __call__(self, slots: list[Any]) -> None:
        self._call(slots)


@functools.cache
def _load(kernel: Any, device: int, shared: int) -> int:
    return triton.runtime.driver.active.utils.load_binary(kernel.name, kernel.kernel, shared, device)[1]


def _hash_callees_first(function: Any, callers: tuple[int, ...] = ()) -> None:
    """Gives a kernel the same place in Triton's disk cache, whichever kernels ran before it.

    Triton's hash of a function takes in a callee's constants only if that callee has been hashed already.
    """
    if isinstance(function, JITCallable) and function.hash is None and id(function) not in callers:
        scope, callers = function.__globals__, (*callers, id(function))
        for node in ast.walk(function.parse()):
            match node:
                case ast.Name(name):
                    _hash_callees_first(scope.get(name), callers)
                case ast.Attribute(ast.Name(module), name):
                    _hash_callees_first(getattr(scope.get(module), name, None), callers)
        hash(function)


@functools.cache
def _compile(kernel: Any, _device: torch.device, target: GPUTarget, types: Any, facts: Any, options: Any) -> Any:
    """The device is part of the key because a compiled kernel is loaded into one context."""
    source = triton.compiler.ASTSource
    if kernel.is_gluon():
        source = importlib.import_module("triton.experimental.gluon._runtime").GluonASTSource
    constants = {path: value for path, kind, value in facts if kind == "constant"}
    factors = {path: [["tt.divisibility", value]] for path, kind, value in facts if kind == "factor"}
    signature = dict(zip(kernel.arg_names, types, strict=True))
    return triton.compile(
        source(kernel, signature, constants, factors), target, {"enable_fp_fusion": True, **dict(options)}
    )


def _like(group: tuple[Any, ...], members: list[Any]) -> tuple[Any, ...]:
    return tuple.__new__(type(group), members)


def _sealed(value: Any) -> Any:
    """Ends each named tuple with a constant.

    Triton 3.6 recomputes a tuple's type only when one of its own members is set, and sets the constants last. Without
    one at the very end, those of a nested tuple would be missing from that type, and turn into None in a branch.
    """
    if not isinstance(value, tuple):
        return value
    members = [_sealed(member) for member in value]
    return _with_end(type(value))(*members, tl.constexpr(0)) if hasattr(value, "_fields") else tuple(members)


@functools.cache
def _with_end(kind: Any) -> Any:
    return collections.namedtuple(kind.__name__, (*kind._fields, "END"))


def _types(value: Any, path: Shape, facts: list[Any]) -> Any:
    """The argument's type in Triton's notation. Its constants and known factors go into `facts`."""
    match value:
        case tuple():
            return _like(value, [_types(member, (*path, at), facts) for at, member in enumerate(value)])
        case None | tl.constexpr():
            facts.append((path, "constant", getattr(value, "value", None)))
            return "constexpr"
        case View():
            if value.aligned:
                facts.append((path, "factor", ALIGNMENT))
            return "*" + TYPE_NAMES[value.dtype]
        case Multiple():
            facts.append((path, "factor", value.factor))
            return _types(value.value, path, facts)
        case Descriptor():
            name = "fp8e4nv" if value.view.dtype == torch.float8_e4m3fn else TYPE_NAMES[value.view.dtype]
            return f"tensordesc<{name}{list(value.block)},{value.layout!r}>"
    return {Long: "i64", int: "i32", float: "fp32"}[type(value)]


def _leaves(value: Any) -> Iterator[Any]:
    """What is left of an argument at run time, in order."""
    if isinstance(value, tuple):
        for member in value:
            yield from _leaves(member)
    elif value is not None and not isinstance(value, tl.constexpr):
        yield value.value if isinstance(value, Multiple) else value


def _real(value: Any, slots: list[Any]) -> Any:
    """The argument as Triton's own launcher takes it, on AMD and in the interpreter."""
    match value:
        case tuple():
            return _like(value, [_real(member, slots) for member in value])
        case View():
            tensor = value.on(slots) if value.slot >= 0 else slots[0].new_empty(1, dtype=value.dtype)
            return tensor.detach().view(torch.uint8 if value.dtype.itemsize == 1 else value.dtype)
        case Multiple():
            return int(value.value)
        case Long():
            return int(value)
    return value
