"""Finds code that would take a symbol for something other than a tensor, and so go another way in silence.

That is a test of its type, and an `autograd.Function`, which would run its forward and drop its backward. In eager
code both ask the symbol for its `__class__`. torch.compile asks nothing, so there the code that it followed is read.
"""

import dis
import functools
import linecache
import os
import sys
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from attnkit.runtime import internals

OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
TORCHS = os.path.dirname(torch.__file__) + os.sep
FACTORIES = ("rand", "randn", "randint")
"""Older versions of torch.compile show these to no `TorchFunctionMode`."""
TYPE_TEST = "a test of whether a score or an index is a tensor (isinstance, torch.is_tensor); leave it out"


def is_type_test(frame: FrameType) -> bool:
    """For a frame that asks a symbol for its class."""
    code = frame.f_code
    is_users = not code.co_filename.startswith(TORCHS)
    return code is torch.is_tensor.__code__ or (is_users and frame.f_lineno in _type_tests(code))


class Asker(NamedTuple):
    """A call that has asked a symbol for its class. `Function.apply` may be built in, and have no frame of its own."""

    frame: int
    instruction: int
    nodes: int
    has_tangents: bool
    """Whether forward mode was on. A Function turns it off for its forward."""

    @classmethod
    def at(cls, frame: FrameType) -> "Asker":
        return cls(id(frame), frame.f_lasti, internals.autograd_nodes_made(), internals.grad_modes()[1])

    def has_applied(self) -> bool:
        """Whether it has made an autograd node. A later Function, of tensors alone, is seen from inside its forward."""
        made = internals.autograd_nodes_made() - self.nodes
        if made != 1 or not self.has_tangents or internals.grad_modes()[1]:
            return made > 0
        running = traceback.walk_stack(sys._getframe())
        return any((id(x), x.f_lasti) == (self.frame, self.instruction) for x, _ in running)


@internals.while_compiling
def count_followed() -> int:
    return len(internals.followed_code())


@internals.while_compiling
def objection_to_followed(start: int) -> str:
    """The same for what torch.compile has followed since `count_followed`, with the line. Empty if all is well."""
    forwards = {getattr(x.forward, "__code__", None): x for x in _subclasses(torch.autograd.Function)}
    for code in internals.followed_code()[start:]:
        if code in forwards:
            return own_backward(forwards[code]) + _place(code.co_filename, code.co_firstlineno)
        if not code.co_filename.startswith((OURS, TORCHS)):
            for line, is_of_local in _type_tests(code).items():
                if is_of_local:
                    return TYPE_TEST + _place(code.co_filename, line)
            if "torch" in code.co_names and (draws := [x for x in FACTORIES if x in code.co_names]):
                return f"the random operation {draws[0]}" + _place(code.co_filename, code.co_firstlineno)
    return ""


def users_line(error: Exception) -> str:
    """The last one in its traceback, to end a message with."""
    frames = [x for x in traceback.extract_tb(error.__traceback__) if not x.filename.startswith((OURS, TORCHS))]
    return _place(frames[-1].filename, frames[-1].lineno or 0) if frames else ""


def _place(path: str, line: int) -> str:
    return f"\n  at {path}, line {line}: {linecache.getline(path, line).strip()}"


def own_backward(function: type | None = None) -> str:
    what = f"the autograd.Function {function.__name__}" if function else "an autograd.Function"
    return f"{what}, whose backward would be lost; use x + (f(x) - x).detach()"


def _subclasses(base: Any) -> Iterator[Any]:
    for x in base.__subclasses__():
        yield x
        yield from _subclasses(x)


@functools.lru_cache(1024)
def _type_tests(code: CodeType) -> dict[int, bool]:
    """The lines that test for a tensor, and whether they test a local variable, which may hold a symbol."""
    names = {"is_tensor", "isinstance"} if "Tensor" in code.co_names else {"is_tensor"}
    steps = [x for x in dis.get_instructions(code) if x.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    found: dict[int, bool] = {}
    for step, subject, after in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD") and step.argval in names:
            line = next(line for start, end, line in code.co_lines() if start <= step.offset < end) or 0
            is_local = "LOAD_FAST" in subject.opname or subject.argval in code.co_cellvars
            found[line] = found.get(line, False) or (is_local and after.opname != "LOAD_ATTR")
    return found
