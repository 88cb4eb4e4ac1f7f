"""Tells when an earlier trace of a function still holds, by reading everything that its code could read.

The bytecode says which cells and globals those are, and which of their attributes. If each leads to a constant, a
tensor, a pure function or another function of which the same is true, they are all that a trace can depend on.
"""

import builtins
import contextlib
import dis
import functools
import math
import operator
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkit.mods.lowering import RULES

MOST_CODES = 1024
MOST_VALUES = 512
"""Beyond this a trace is cheaper. It also ends the reading of a function that calls itself."""

CONSTANTS = frozenset({int, bool, str, type(None), torch.dtype, torch.device, torch.Size, range})
TENSORS = (Tensor, torch.nn.Parameter)
PURE = {
    id(x): x
    for x in (
        *(abs, min, max, pow, round, divmod, sum, all, any, len, range, zip, enumerate, reversed, isinstance),
        *(bool, int, float, tuple, list, torch.tensor, torch.scalar_tensor, torch.finfo, torch.iinfo),
        *(x for x in vars(math).values() if callable(x)),
        *(getattr(operator, name, abs) for name in RULES if name.startswith("__")),
        *(getattr(x, name, abs) for x in (torch, torch.special, torch.nn.functional) for name in RULES),
    )
}
"""By identity. What PyTorch's do with tensors alone, trace.py sees for itself."""
IMPURE = ("STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_", "IMPORT_", "LOAD_NAME", "LOAD_BUILD")

GLOBAL, SELF = -1, -2


class Read(NamedTuple):
    source: int
    """The place of a cell in the closure, GLOBAL, or SELF for the first parameter."""
    name: str
    attributes: tuple[str, ...]


class _Unknown(Exception):
    pass


def state_of(function: Any) -> tuple[tuple[Any, ...], list[Tensor]] | None:
    """A key that is equal where the traces are, and the tensors within reach. None if there is no telling."""
    key: list[Any] = []
    tensors: list[Tensor] = []
    try:
        _note(function, key, tensors)
    except Exception:  # Also an empty cell or a missing attribute, in a branch that may never run.
        return None
    return tuple(key), tensors


def _note(x: Any, key: list[Any], tensors: list[Tensor]) -> None:
    kind = type(x)
    if id(x) in PURE:
        key.append(x)
    elif kind in CONSTANTS:
        key += kind, x
    elif kind is float:
        key += kind, x or repr(x)  # The two zeros are equal.
    elif kind in TENSORS:
        twin = -1
        for at, other in enumerate(tensors):
            twin = at if other is x else twin
        key += Tensor, twin, x.dtype, x.shape, x.device
        tensors.append(x)
        if x.__dict__:
            _note(x.__dict__, key, tensors)
    elif len(key) > MOST_VALUES:
        raise _Unknown
    elif kind is FunctionType:
        _note_function(x, None, key, tensors)
    elif kind is MethodType and type(x.__func__) is FunctionType:
        _note_function(x.__func__, x.__self__, key, tensors)
    elif kind is functools.partial:
        key.append(kind)
        _note((x.func, x.args, x.keywords, x.__dict__), key, tensors)
    elif kind in (tuple, list, dict) and len(x) < MOST_VALUES:
        key += kind, len(x)
        for member in x.items() if kind is dict else x:
            _note(member, key, tensors)
    else:
        raise _Unknown


def _note_function(function: FunctionType, owner: Any, key: list[Any], tensors: list[Tensor]) -> None:
    raw, is_bound = function.__code__, owner is not None
    code = _codes.get((id(raw), is_bound)) or _new_code(raw, is_bound)
    if code.reads is None:
        raise _Unknown
    key.append(code)
    cells: Any = function.__closure__
    for source, name, attributes in code.reads:
        if source >= 0:
            x = cells[source].cell_contents
        elif source == SELF:
            x = owner
        else:
            x = function.__globals__[name] if name in function.__globals__ else getattr(builtins, name)
        for attribute in attributes:
            if type(x) in TENSORS:
                break
            x = getattr(x, attribute)
        _note(x, key, tensors)
    if function.__defaults__ or function.__kwdefaults__ or function.__dict__:
        key.append(FunctionType)
        _note((function.__defaults__, function.__kwdefaults__, function.__dict__), key, tensors)
    key.append(CodeType)


class _Code:
    """Stands for a code object in a key, and is far quicker to hash. `reads` is None if it may do more than read."""

    def __init__(self, code: CodeType, is_bound: bool) -> None:
        self.code = code  # Held, so that its identity stays its own.
        sources = {name: at for at, name in enumerate(code.co_freevars)}
        if is_bound and code.co_argcount:
            sources[code.co_varnames[0]] = SELF
        self.reads: tuple[Read, ...] | None = None
        if code.co_argcount or not is_bound:
            with contextlib.suppress(_Unknown):
                self.reads = tuple(dict.fromkeys(_scan(code, sources)))


_codes: dict[tuple[int, bool], _Code] = {}


def _new_code(code: CodeType, is_bound: bool) -> _Code:
    if len(_codes) >= MOST_CODES:
        _codes.clear()
    return _codes.setdefault((id(code), is_bound), _Code(code, is_bound))


def _scan(code: CodeType, sources: dict[str, int]) -> Iterator[Read]:
    read = None
    for step in dis.get_instructions(code):
        op = step.opname
        if op == "EXTENDED_ARG":
            continue
        if read and op in ("LOAD_ATTR", "LOAD_METHOD"):
            read = read._replace(attributes=(*read.attributes, step.argval))
            continue
        if read:
            yield read
        read = None
        if op.startswith(IMPURE) or (op == "STORE_DEREF" and step.argval in sources):
            raise _Unknown
        if op == "LOAD_GLOBAL":
            read = Read(GLOBAL, step.argval, ())
        elif op == "LOAD_DEREF" or "LOAD_FAST" in op:
            # From Python 3.13 on, one instruction may load two variables.
            *earlier, last = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            yield from (Read(sources[name], name, ()) for name in earlier if name in sources)
            read = Read(sources[last], last, ()) if last in sources else None
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _scan(inner, {name: sources[name] for name in inner.co_freevars if name in sources})
