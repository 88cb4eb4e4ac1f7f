"""Integers that a plan gets only when it runs: lengths, batch sizes and strides.

A planner computes with a `Size` as with an int. Arithmetic is recorded. A comparison is answered from an example, and
leaves a *bound* behind, so the plan serves exactly those calls that would have taken the same branches. Whatever needs
the value itself (`int`, `range`, a dictionary's key) *pins* it, which is always right and only costs more plans.
`Trace.compile` turns the record into one Python function, which checks the bounds and works out the plan's numbers.
"""

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "{0} + {1}": operator.add,
    "{0} - {1}": operator.sub,
    "{0} * {1}": operator.mul,
    "{0} // {1}": operator.floordiv,
    "{0} % {1}": operator.mod,
    "{0} if {0} < {1} else {1}": min,
    "{0} if {0} > {1} else {1}": max,
    "gcd({0}, {1})": math.gcd,
}
ADD, SUB, MUL, DIV, MOD, MIN, MAX, GCD = OPERATIONS


class Size:
    """Not a subclass of int, or C code could read its example without pinning it."""

    __slots__ = ("example", "high", "low", "name", "operands", "operation", "trace")

    def __init__(self, trace: "Trace", example: int, operation: str = "", operands: tuple[Any, ...] = ()) -> None:
        self.trace, self.example, self.operation, self.operands = trace, example, operation, operands
        self.low: float = -math.inf
        self.high: float = math.inf
        self.name = f"n{len(trace.sizes)}"
        trace.sizes.append(self)

    def __add__(self, other: Any) -> Any:
        return _apply(ADD, self, other)

    def __sub__(self, other: Any) -> Any:
        return _apply(SUB, self, other)

    def __rsub__(self, other: Any) -> Any:
        return _apply(SUB, other, self)

    def __mul__(self, other: Any) -> Any:
        return _apply(MUL, self, other)

    def __floordiv__(self, other: Any) -> Any:
        return _apply(DIV, self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _apply(DIV, other, self)

    def __mod__(self, other: Any) -> Any:
        return _apply(MOD, self, other)

    def __rmod__(self, other: Any) -> Any:
        return _apply(MOD, other, self)

    def __neg__(self) -> Any:
        return 0 - self

    __radd__, __rmul__ = __add__, __mul__

    def __le__(self, other: Any) -> bool:
        if isinstance(other, Size):
            return self - other <= 0
        if self.example <= other:
            self.high = min(self.high, math.floor(other))
        else:
            self.low = max(self.low, math.floor(other) + 1)
        return self.example <= other

    def __lt__(self, other: Any) -> bool:
        return self - other < 0 if isinstance(other, Size) else self <= math.ceil(other) - 1

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size | int) and self <= other and self >= other

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self.low = self.high = self.example
        return self.example

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        """For error messages, after which no plan is kept."""
        return repr(self.example)


def cdiv(a: int, b: int) -> int:
    return (a + (b - 1)) // b


def next_power_of_2(size: int) -> int:
    """Pins it."""
    return 1 << max(int(size) - 1, 0).bit_length()


def least(a: int, b: int) -> int:
    """`min`, where both outcomes can share a plan."""
    return _apply(MIN, a, b)


def most(a: int, b: int) -> int:
    """`max`, likewise."""
    return _apply(MAX, a, b)


def gcd(a: int, b: int) -> int:
    return _apply(GCD, a, b)


def _apply(operation: str, a: Any, b: Any) -> Any:
    if not (isinstance(a, Size) or isinstance(b, Size)):
        return OPERATIONS[operation](a, b)
    if not (isinstance(a, Size | int) and isinstance(b, Size | int)):
        return NotImplemented
    if operation in (ADD, MUL, MIN, MAX, GCD) and not isinstance(a, Size):
        a, b = b, a
    if (simpler := _simplified(operation, a, b)) is not None:
        return simpler
    trace = (a if isinstance(a, Size) else b).trace
    key = (operation, *(x.name if isinstance(x, Size) else x for x in (a, b)))
    if key not in trace.known:
        example = OPERATIONS[operation](*(getattr(x, "example", x) for x in (a, b)))
        trace.known[key] = Size(trace, example, operation, (a, b))
    return trace.known[key]


def _simplified(operation: str, a: Any, b: Any) -> Any:
    """The identities that strides are full of. Each saves the compiled function a line, or a bound."""
    if isinstance(b, Size):
        return 0 if operation == SUB and a is b else None
    if (operation, b) in ((ADD, 0), (SUB, 0), (MUL, 1), (DIV, 1)):
        return a
    if (operation, b) in ((MUL, 0), (MOD, 1)):
        return 0
    if a.operation == MUL and not isinstance(factor := a.operands[1], Size):
        if operation == MUL:
            return a.operands[0] * (factor * b)
        if operation in (DIV, MOD, GCD) and b > 0 and factor % b == 0:
            return a.operands[0] * (factor // b) if operation == DIV else 0 if operation == MOD else b
    return None


class Trace:
    """The sizes of one plan. Its *arguments* are ints and tuples of ints, in the order in which they are declared."""

    def __init__(self) -> None:
        self.sizes: list[Size] = []
        self.known: dict[tuple[Any, ...], Size] = {}
        self._arguments: list[Any] = []

    def integer(self, example: int) -> Any:
        self._arguments.append(Size(self, example))
        return self._arguments[-1]

    def tensor(self, shape: Sequence[int], strides: Sequence[int]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Declares two arguments. Planners branch on 0 and 1 anyway, so those are constants from the start."""
        twins = (x for x in self._arguments if isinstance(x, tuple) and _examples(x) == tuple(shape))
        sizes = next(twins, None) or tuple(self._free(size) for size in shape)
        # A stride that spans another axis is written as that product, which shows what it is a multiple of.
        steps: list[Any] = [None] * len(strides)
        spans: dict[int, Any] = {}
        for axis in sorted(range(len(strides)), key=strides.__getitem__):
            steps[axis] = spans[strides[axis]] if strides[axis] in spans else self._free(strides[axis])
            if strides[axis] and shape[axis]:
                spans[strides[axis] * shape[axis]] = sizes[axis] * steps[axis]
        self._arguments += [sizes, tuple(steps)]
        return sizes, tuple(steps)

    def _free(self, example: int) -> Any:
        return example if example <= 1 else Size(self, example)

    def compile(self, result: Any) -> Callable[..., Any]:
        """A function from the arguments to `result` with ints in it, or to None if this trace does not serve them."""
        writer = _Writer()
        writer.fold(self.sizes)
        names = [f"a{at}" for at in range(len(self._arguments))]
        writer.read(dict(zip(names, self._arguments, strict=True)))
        writer.check(self.sizes)
        writer.lines.append(f"return {writer.source(result)[0]}")
        exec(f"def resolve({', '.join(names)}):\n    " + "\n    ".join(writer.lines), writer.scope)
        return writer.scope["resolve"]


def _examples(values: tuple[Any, ...]) -> tuple[int, ...]:
    return tuple(getattr(x, "example", x) for x in values)


class _Writer:
    """Writes the lines of a trace's function."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.scope: dict[str, Any] = {"gcd": math.gcd}
        self.folded: dict[str, Any] = {}
        self.defined: set[str] = set()

    def fold(self, sizes: list[Size]) -> None:
        """Rebuilds each size with the pinned arguments as constants, and hands its bounds to what it becomes."""
        for size in sizes:  # The list grows on the way, by sizes that are folded already.
            if size.operation:
                twin = _apply(size.operation, *(self._folded(x) for x in size.operands))
            else:
                twin = size.example if size.low == size.high else size
            self.folded[size.name] = twin
            if isinstance(twin, Size):
                twin.low, twin.high = max(twin.low, size.low), min(twin.high, size.high)

    def _folded(self, x: Any) -> Any:
        return self.folded.get(x.name, x) if isinstance(x, Size) else x

    def read(self, arguments: dict[str, Any]) -> None:
        """Takes each free size from where it first stands, and compares the arguments with what they should be."""
        checks = []
        seen: dict[str, str] = {}
        for name, expected in arguments.items():
            members = expected if isinstance(expected, tuple) else (expected,)
            places = [f"{name}[{at}]" for at in range(len(members))] if members is expected else [name]
            free = {
                x.name: place
                for x, place in zip(map(self._folded, members), places, strict=True)
                if isinstance(x, Size) and not x.operation and x.name not in self.defined
            }
            if free and members is expected:
                self.lines.append(f"if len({name}) != {len(members)}: return None")
            self.lines += [f"{size} = {place}" for size, place in free.items()]
            self.defined |= free.keys()
            if len(free) < len(members) or not members:
                checks.append((name, expected))
        for name, expected in checks:
            source = self.source(expected)[0]
            self.lines.append(f"if {name} != {seen.get(source, source)}: return None")
            seen.setdefault(source, name)

    def check(self, sizes: list[Size]) -> None:
        """In the order of their making, so that a divisor's bounds come before the division."""
        for size in sizes:
            low, high = size.low > -math.inf, size.high < math.inf
            if (low or high) and self.folded[size.name] is size:
                self.lines.append(
                    f"if not {f'{size.low} <= ' * low}{self._name(size)}{f' <= {size.high}' * high}: return None"
                )

    def _name(self, x: Any) -> str:
        if not isinstance(x := self._folded(x), Size):
            return f"({x})"
        if x.name not in self.defined:
            self.lines.append(f"{x.name} = {x.operation.format(*map(self._name, x.operands))}")
            self.defined.add(x.name)
        return x.name

    def source(self, value: Any) -> tuple[str, bool]:
        """An expression for `value`, and whether it varies. Tuples and dataclasses are looked into."""
        if isinstance(value, Size):
            return self._name(value), isinstance(self._folded(value), Size)
        if isinstance(value, tuple):
            members = list(value)
        elif dataclasses.is_dataclass(value):
            members = [getattr(value, field.name) for field in dataclasses.fields(value)]
        else:
            return repr(value) if type(value) is int else self._constant(value), False
        parts = [self.source(member) for member in members]
        source = f"({''.join(f'{text}, ' for text, _ in parts)})"
        if hasattr(value, "_fields") or not isinstance(value, tuple):
            source = self._constant(type(value)) + source
        varies = any(varies for _, varies in parts)
        return source if varies else self._constant(eval(source, self.scope)), varies

    def _constant(self, value: Any) -> str:
        self.scope[name := f"c{len(self.scope)}"] = value
        return name
