"""What a function computes with while it is traced: `Symbol`s, which note each operation in a `Recording`.

PyTorch hands them its calls by `__torch_function__`. This is all plain Python that torch.compile can follow, so under
it a trace is made while the program is compiled, and is guarded as the program is.
"""

import math
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attnkit.mods import callers
from attnkit.mods.graph import LIMIT, NUMBERS, SIGNATURES, Graph

KINDS = "bif"
"""In the order of promotion."""
DTYPES = {"b": torch.bool, "i": torch.int64, "f": torch.float32}
LOADABLE = (
    *(torch.bool, torch.uint8, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)

NARROW = (torch.uint8, torch.int8, torch.int16)
WRAPPING = ("add", "sub", "mul", "neg", "abs", "pow", "bitwise_not", "bitwise_left_shift")
"""In PyTorch these overflow in a narrow integer, and here they would not."""

BRANCH = "a branch on a score or an index (if, and, or, not, min, max); use torch.where, &, | and ~"
AS_NUMBER = "a score or an index as a Python number (float, int, math, a list's index); use torch's own"

RULES: dict[str, Callable[..., Any]] = {}
"""By the name of a function or method of PyTorch's. lowering.py fills it."""


class Unsupported(NotImplementedError):
    """A function does something that cannot be lowered."""


def kind_of(x: Any) -> str:
    if isinstance(x, Symbol):
        return x.kind
    if isinstance(x, Tensor):
        x = x.dtype
    if isinstance(x, torch.dtype):
        return "b" if x == torch.bool else "f" if x.is_floating_point else "i"
    if isinstance(x, (bool, torch.SymBool)):
        return "b"
    if isinstance(x, (int, torch.SymInt)):
        return "i"
    if isinstance(x, (float, torch.SymFloat)):
        return "f"
    if hasattr(x, "item"):  # One of NumPy's.
        return kind_of(x.item())
    raise Unsupported(f"an operand of type {type(x).__name__}")


def is_symbolic(x: float) -> bool:
    """Whether torch.compile has seen it change. To the code that it follows, such a number is still a float."""
    if not is_dynamo_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value  # It loads SymPy, as the compiler has by now.

    return not has_static_value(x)


class Recording:
    """A graph, and the tensors and numbers that its nodes stand for."""

    def __init__(self, device: torch.device) -> None:
        self.graph, self.device = Graph(), device
        self.tensors: list[Tensor] = []
        self.numbers: list[Any] = []
        self.asker: callers.Asker | None = None

    def check_asker(self) -> None:
        """Forgets it too, since an operator on tensors may then make a node of its own."""
        asker, self.asker = self.asker, None
        if asker and asker.has_applied():
            raise Unsupported(callers.own_backward())

    def node(self, op: str, kind: str, operands: tuple[int, ...] = (), value: Any = None) -> "Symbol":
        at = self.graph.add(op, kind, operands, value)
        if kind == "f" and op not in ("const", "float", "detach") and not torch.is_grad_enabled():
            at = self.graph.add("detach", kind, (at,))
        return Symbol(self, at, kind)

    def number(self, op: str, value: Any) -> "Symbol":
        """Each use has a place of its own, so that the text does not depend on which numbers happen to be equal."""
        self.numbers.append(value)
        return self.node(op, "f" if op == "float" else "i", (), len(self.numbers) - 1)

    def symbol(self, x: Any, kind: str) -> "Symbol":
        """A symbol, a tensor of one element or a number, as a symbol of this kind."""
        if not isinstance(x, Symbol) and isinstance(x, Tensor):
            if x.numel() != 1:
                raise Unsupported(f"a captured tensor of shape {tuple(x.shape)} that is not indexed down to an element")
            x = self.load(x, [self.node("const", "i", (), 0)] * x.ndim)
        if isinstance(x, Symbol):
            if x.writes != x.storage.writes:
                raise Unsupported("a value that was changed in place under another name; write x = x + y for x += y")
            if x.kind == kind:
                return x
            return (
                self.apply("ne", x, self.node("const", "i", (), 0)) if kind == "b" else self.node("cast", kind, (x.at,))
            )
        kind_of(x)
        if kind == "b":
            return self.node("const", "b", (), bool(x))
        if kind == "i":
            x = x if isinstance(x, (int, torch.SymInt)) and not isinstance(x, bool) else int(x)
            if not -(2**63) <= x < 2**63:
                raise Unsupported("an integer of more than 64 bits")
            return self.number("int" if -LIMIT < x < LIMIT else "long", x)
        x = float(x)
        return self.number("float", x) if is_symbolic(x) or -math.inf < x < math.inf else self.node("const", "f", (), x)

    def apply(self, op: str, *operands: Any) -> "Symbol":
        """With PyTorch's promotion: the first of the operation's signatures that holds all its operands."""
        kinds = [kind_of(x) for x in operands]
        for signature in SIGNATURES[op]:
            if all([KINDS.index(own) <= KINDS.index(signature[at]) for at, own in enumerate(kinds)]):  # noqa: C419
                symbols = [self.symbol(x, signature[at]) for at, x in enumerate(operands)]
                result = self.node(op, signature[-1], tuple([x.at for x in symbols]))
                if result.kind == "i" and self._are_narrow([x for at, x in enumerate(symbols) if kinds[at] == "i"]):
                    if op in WRAPPING:
                        raise Unsupported(f"{op} of integers of 8 or 16 bits, which may overflow; call long() first")
                    result.is_narrow = True
                return result
        raise Unsupported(f"{op} of {' and '.join([str(DTYPES[kind]) for kind in kinds])}")

    def _are_narrow(self, integers: list["Symbol"]) -> bool:
        """A number takes the dtype of the tensor beside it."""
        own = [x.is_narrow for x in integers if self.graph.nodes[x.at].op not in ("const", *NUMBERS)]
        return len(own) > 0 and all(own)

    def load(self, tensor: Tensor, indices: list[Any]) -> Any:
        """With too few indices, what takes the rest."""
        if len(indices) > tensor.ndim:
            raise Unsupported(f"{len(indices)} indices into a tensor of shape {tuple(tensor.shape)}")
        for x in indices:
            if x is None or x is Ellipsis or isinstance(x, slice) or kind_of(x) != "i":
                raise Unsupported("an index that is not an integer, such as a slice, a float or a bool")
        if len(indices) < tensor.ndim:
            return Indexed(self, tensor if torch.is_grad_enabled() else tensor.detach(), indices)
        is_narrow = tensor.dtype in NARROW
        if tensor.dtype in (torch.int8, torch.int16):
            tensor = tensor.int()
        if tensor.dtype not in LOADABLE:
            raise Unsupported(f"a captured tensor of dtype {tensor.dtype}")
        places = [at for at, x in enumerate(self.tensors) if x is tensor]
        if not places:
            places = [len(self.tensors)]
            self.tensors.append(tensor)
        element = self.node("load", kind_of(tensor), tuple([self.symbol(x, "i").at for x in indices]), places[0])
        element.is_narrow = is_narrow
        return element


def recording_of(values: Any) -> Recording | None:
    for x in values:
        if isinstance(x, (Symbol, Indexed)):
            return x.recording
        if isinstance(x, (tuple, list)) and (found := recording_of(x)) is not None:
            return found
    return None


def call(name: str, arguments: Any, keywords: dict[str, Any]) -> Any:
    if name not in RULES:
        raise Unsupported(f"the operation {name}")
    if "input" in keywords:
        arguments, keywords = (keywords["input"], *arguments), {k: x for k, x in keywords.items() if k != "input"}
    try:
        return RULES[name](recording_of([*arguments, *keywords.values()]), *arguments, **keywords)
    except TypeError as error:
        raise Unsupported(f"{name} with these arguments") from error


def name_of(function: Any) -> str:
    """Its key in `RULES` if it is PyTorch's own, and otherwise its full name.

    `torch.special.expit` is called special_expit, and `torch.ops.aten.add.Tensor` add.Tensor.
    """
    if function is Tensor.where:
        return "where_self"
    name, module = f"{function.__name__}", f"{getattr(function, '__module__', None)}"  # torch.compile needs the format.
    if module.startswith("torch._ops.") and module != "torch._ops.aten":
        return f"torch.ops.{module[len('torch._ops.') :]}.{name}"
    if module.split(".")[0] not in ("torch", "_operator", "None"):
        return f"{module}.{name}"
    return name.replace("special_", "").split(".")[0]


class _StandIn:
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks this before it says no."""
        frame, recording = sys._getframe(1), vars(self).get("recording")  # torch.compile's own instances are blank.
        if recording and not frame.f_code.co_filename.startswith(callers.OURS):
            if callers.is_type_test(frame):
                raise Unsupported(callers.TYPE_TEST)
            recording.check_asker()
            recording.asker = callers.Asker.at(frame)
        return type(self)


class Storage:
    """Shared by the symbols whose tensors would share memory. A write leaves the earlier ones out of date."""

    def __init__(self) -> None:
        self.writes = 0


class Symbol(_StandIn):
    """One element: a score, an index, or something worked out from them."""

    shape, ndim = torch.Size(), 0
    __array_ufunc__ = None  # NumPy's numbers then leave their operators to ours.

    def __init__(self, recording: Recording, at: int, kind: str) -> None:
        self.recording, self.at, self.kind = recording, at, kind
        self.storage, self.writes, self.is_narrow = Storage(), 0, False

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.kind]

    @property
    def device(self) -> torch.device:
        return self.recording.device

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        return call(name_of(function), arguments, keywords or {})

    def __getattr__(self, name: str) -> Any:
        """The methods that can be lowered are set on the class."""
        if name.startswith("_"):
            raise AttributeError(name)
        raise Unsupported(f"the operation {name}")

    def __bool__(self) -> NoReturn:
        raise Unsupported(BRANCH)

    def __float__(self) -> NoReturn:
        raise Unsupported(AS_NUMBER)

    __int__ = __index__ = __float__


class Indexed(_StandIn):
    """A captured tensor with its first indices, as in `table[h][i]`."""

    def __init__(self, recording: Recording, tensor: Tensor, indices: list[Any]) -> None:
        self.recording, self.tensor, self.indices = recording, tensor, indices

    def __getitem__(self, index: Any) -> Any:
        return self.recording.load(self.tensor, [*self.indices, *(index if isinstance(index, tuple) else [index])])

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> NoReturn:
        raise Unsupported(f"{name_of(function)} of a tensor that is not indexed down to an element")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise Unsupported(f"{name} of a tensor that is not indexed down to an element")
