"""Compiles a Triton or Gluon kernel once for each kind of arguments.

Triton's own launcher compiles again when an integer becomes 1 or a multiple of 16. Here an argument's Python type alone
says what the compiler may assume:

    View                 a pointer            int, Size        32 bits      None, tl.constexpr   a constant
    Descriptor           a TMA descriptor     Long, HostWord   64 bits      tuple, named tuple   a group of these
    float                fp32                 Multiple         an integer with a known factor
"""

import ast
import collections
import functools
import importlib
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITCallable

from attnkit.runtime.cuda_driver import Descriptor, HostWord
from attnkit.runtime.machine import Machine
from attnkit.runtime.sizes import Size
from attnkit.runtime.view import ALIGNMENT, Shape, View

TRITON_VERSIONS = ("3.6", "3.7", "3.8", "3.9")
"""Those whose Gluon and whose calling convention we know."""

TYPE_NAMES = {
    torch.bool: "u8",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float8_e4m3fn: "u8",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
SCALARS = {int: "i32", Size: "i32", HostWord: "i64", float: "fp32"}


@dataclass(frozen=True)
class Long:
    """A 64-bit integer. Strides are these, which makes every offset computed from them 64 bits wide."""

    value: int


@dataclass(frozen=True)
class Multiple:
    value: int | Long
    factor: int


def is_known_triton() -> bool:
    return ".".join(triton.__version__.split(".")[:2]) in TRITON_VERSIONS


def compile_kernel(kernel: Any, device: torch.device, machine: Machine, arguments: Any, options: dict[str, Any]) -> Any:
    """Needs no GPU. `arguments` are `sealed`."""
    target = GPUTarget(machine.kind, machine.arch, 64 if str(machine.arch)[:4] == "gfx9" else 32)
    _hash_callees_first(kernel)
    return _compile(kernel, device, target, *specialisation(arguments), tuple(options.items()))


def specialisation(arguments: Any) -> tuple[Any, tuple[Any, ...]]:
    """The arguments' types in Triton's notation, and their constants and known factors."""
    facts: list[Any] = []
    return _types(arguments, (), facts), tuple(facts)


def sealed(value: Any) -> Any:
    """Pins the sizes in constants, and ends each named tuple with a constant.

    Triton 3.6 recomputes a tuple's type only when one of its own members is set, and sets the constants last. Without
    one at the very end, those of a nested tuple would be missing from that type, and turn into None in a branch.
    """
    if isinstance(value, tl.constexpr) and isinstance(value.value, Size):
        return tl.constexpr(int(value.value))
    if not isinstance(value, tuple):
        return value
    members = [sealed(member) for member in value]
    return _with_end(type(value))(*members, tl.constexpr(0)) if hasattr(value, "_fields") else tuple(members)


def like(group: tuple[Any, ...], members: list[Any]) -> tuple[Any, ...]:
    return tuple.__new__(type(group), members)


@functools.cache
def _with_end(kind: Any) -> Any:
    return collections.namedtuple(kind.__name__, (*kind._fields, "END"))


def _types(value: Any, path: Shape, facts: list[Any]) -> Any:
    match value:
        case tuple():
            return like(value, [_types(member, (*path, at), facts) for at, member in enumerate(value)])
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
        case Long():
            return "i64"
        case Descriptor():
            name = "fp8e4nv" if value.view.dtype == torch.float8_e4m3fn else TYPE_NAMES[value.view.dtype]
            return f"tensordesc<{name}{[int(size) for size in value.block]},{value.layout!r}>"
    return SCALARS[type(value)]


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
    """The device is part of the key because Triton's launcher loads a compiled kernel into one context."""
    source = triton.compiler.ASTSource
    if kernel.is_gluon():
        source = importlib.import_module("triton.experimental.gluon._runtime").GluonASTSource
    constants = {path: value for path, kind, value in facts if kind == "constant"}
    factors = {path: [["tt.divisibility", value]] for path, kind, value in facts if kind == "factor"}
    signature = dict(zip(kernel.arg_names, types, strict=True))
    return triton.compile(
        source(kernel, signature, constants, factors), target, {"enable_fp_fusion": True, **dict(options)}
    )
