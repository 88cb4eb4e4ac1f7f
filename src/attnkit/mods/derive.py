"""A function's derivatives, as more nodes of its graph. At a kink they are the ones that PyTorch chooses."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from attnkit.mods.graph import INPUTS, SCORE, Graph, Node, inputs_of, line_of, parse


class Derived(NamedTuple):
    nodes: tuple[Node, ...]
    result: int
    gain: int
    """The result's derivative by the score."""
    slopes: tuple[tuple[int, int], ...]
    """Each load of a float on which the result depends smoothly, and the result's derivative by it."""


@functools.lru_cache(1024)
def derive(text: str) -> Derived:
    """In reverse mode, so that one pass serves the score and all the loads."""
    function = parse(text)
    graph = _Arithmetic(function.nodes)
    is_variable: list[bool] = []
    for node in function.nodes:
        own = node.op in ("score", "load") or any(is_variable[x] for x in node.operands)
        is_variable.append(own and node.kind == "f")
    slopes = {function.result: graph.const(1)}
    for at in reversed(range(len(function.nodes))):
        if at in slopes and is_variable[at]:
            for operand, share in _shares(graph, at, slopes[at]):
                if is_variable[operand]:
                    slopes[operand] = graph.op("add", slopes[operand], share) if operand in slopes else share
    loads = tuple((at, slopes[at]) for at, x in enumerate(function.nodes) if x.op == "load" and at in slopes)
    gain = graph.const(1) if is_shift(text) else slopes.get(SCORE, graph.const(0))
    return Derived(tuple(graph.nodes), function.result, gain, loads)


def gain_of(text: str) -> str:
    """The derivative by the score, as a function with the same captures. Its own gain is the second derivative."""
    derived = derive(text)
    return " ".join([*map(line_of, derived.nodes[len(INPUTS) :]), str(derived.gain)])


@functools.lru_cache(1024)
def is_shift(text: str) -> bool:
    """Whether the result is the score plus something that does not depend on it, which may be -inf."""
    nodes, result = parse(text)[:2]
    is_free = [SCORE not in inputs for inputs in inputs_of(nodes)]
    shifts = {SCORE}
    for at, (op, _, x, value) in enumerate(nodes):
        if (
            (op == "const" and value == -math.inf)
            or (op in ("add", "sub") and x[0] in shifts and is_free[x[1]])
            or (op == "add" and x[1] in shifts and is_free[x[0]])
            or (op == "where" and is_free[x[0]] and shifts >= {*x[1:]})
        ):
            shifts.add(at)
    return result in shifts


@functools.lru_cache(1024)
def is_tame(text: str) -> bool:
    """Whether the function and its gain are harmless at positions that are hidden or do not exist.

    Kernels work on whole tiles. There `log(i - j)` or an unwritten entry of a table may give NaN, which a probability
    of 0 does not remove. So the backward of a function that is not tame spends an instruction or two on each score.
    """
    nodes = parse(text).nodes
    varies = inputs_of(nodes)
    infinite: set[int] = set()
    for at, (op, _, operands, value) in enumerate(nodes):
        if op in ("div", "floor_divide") and nodes[at].kind == "f" and varies[operands[1]]:
            return False
        if op in ("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "pow", "load", "float16"):
            if varies[at] and nodes[at].kind == "f":
                return False
        if (op == "const" and value == -math.inf) or (op in ("where", "add") and infinite & {*operands}):
            infinite.add(at)
        elif (op == "const" and not math.isfinite(value)) or infinite & {*operands}:
            return False
    return True


class _Arithmetic(Graph):
    def const(self, value: float) -> int:
        return self.add("const", "f", (), float(value))

    def op(self, op: str, *operands: int) -> int:
        if op == "mul" and self.const(1) in operands:
            return operands[operands[0] == self.const(1)]
        return self.add(op, "b" if op in ("lt", "le", "eq", "ne") else "f", operands)

    def only(self, condition: int, x: int) -> int:
        return self.op("where", condition, x, self.const(0))


def _shares(graph: _Arithmetic, y: int, dy: int) -> Iterator[tuple[int, int]]:
    """What a node hands on to its operands, of the result's derivative by it."""
    node, op, const, only = graph.nodes[y], graph.op, graph.const, graph.only
    if node.op in ("score", "load", "floor", "ceil", "round", "floor_divide", "detach"):
        return
    a, b = node.operands[0], node.operands[-1]
    match node.op:
        case "add":
            yield from ((a, dy), (b, dy))
        case "float16" | "bfloat16":
            yield a, dy
        case "sub":
            yield from ((a, dy), (b, op("neg", dy)))
        case "mul":
            yield from ((a, op("mul", dy, b)), (b, op("mul", dy, a)))
        case "div":
            yield from ((a, op("div", dy, b)), (b, op("neg", op("mul", op("div", dy, b), y))))
        case "pow":
            by_base = op("mul", b, op("pow", a, op("sub", b, const(1))))
            yield a, only(op("ne", b, const(0)), op("mul", dy, by_base))
            yield b, only(op("ne", a, const(0)), op("mul", dy, op("mul", y, op("log", a))))
        case "where":
            yield from ((node.operands[1], only(a, dy)), (b, op("where", a, const(0), dy)))
        case "minimum" | "maximum":
            share = op("where", op("eq", a, b), op("mul", dy, const(0.5)), dy)
            yield from ((x, only(op("eq", x, y), share)) for x in (a, b))
        case "clamp_min" | "clamp_max":
            yield from ((a, only(op("eq", a, y), dy)), (b, only(op("ne", a, y), dy)))
        case "abs":
            yield a, op("where", op("lt", a, const(0)), op("neg", dy), only(op("lt", const(0), a), dy))
        case _:
            yield a, op("mul", dy, _slope(graph, node.op, a, y))


def _slope(graph: _Arithmetic, name: str, x: int, y: int) -> int:
    """dy / dx, for y = name(x)."""
    op, const = graph.op, graph.const
    return {
        "neg": lambda: const(-1),
        "exp": lambda: y,
        "exp2": lambda: op("mul", y, const(math.log(2))),
        "expm1": lambda: op("add", y, const(1)),
        "log": lambda: op("div", const(1), x),
        "log2": lambda: op("div", const(1 / math.log(2)), x),
        "log1p": lambda: op("div", const(1), op("add", x, const(1))),
        "sqrt": lambda: op("div", const(0.5), y),
        "rsqrt": lambda: op("mul", op("mul", y, y), op("mul", y, const(-0.5))),
        "sin": lambda: op("cos", x),
        "cos": lambda: op("neg", op("sin", x)),
        "atan": lambda: op("div", const(1), op("add", const(1), op("mul", x, x))),
        "tanh": lambda: op("sub", const(1), op("mul", y, y)),
        "sigmoid": lambda: op("mul", y, op("sub", const(1), y)),
        "erf": lambda: op("mul", op("exp", op("neg", op("mul", x, x))), const(2 / math.sqrt(math.pi))),
    }[name]()
