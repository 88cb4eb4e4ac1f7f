"""A pointwise function as a list of nodes, and as the text that stands for it in operators, plans and stored programs.

A value is of one of three kinds: "b" (bool), "i" (an integer, as exact as int64) or "f" (a float, of the softmax's
precision). The text holds no captured value, shape or finite number, so all of those can change under one kernel.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

LIMIT = 2**26
"""Positions, heads, batch entries and an "int" number are below this, so most sums are known to fit in 32 bits."""
MOST_TENSORS = 8

SCORE, BATCH, HEAD, QUERY, KEY = range(5)
"""The nodes that every graph starts with."""
IDENTITY = str(SCORE)
"""The text of a function that returns the score."""

SIGNATURES: dict[str, tuple[str, ...]] = {
    "score": (">f",),
    **dict.fromkeys(("batch", "head", "query", "key"), (">i",)),
    "const": (">b", ">i", ">f"),
    # Run-time numbers. A "long" has any size, and a "divisor" is a positive "int".
    "float": (">f",),
    **dict.fromkeys(("int", "long", "divisor"), (">i",)),
    "cast": ("b>i", "b>f", "i>f", "f>i"),
    **dict.fromkeys("exp exp2 expm1 log log2 log1p sqrt rsqrt sin cos tanh sigmoid erf".split(), ("f>f",)),
    **dict.fromkeys(("floor", "ceil", "round", "atan", "detach"), ("f>f",)),
    # To that dtype and back.
    **{"float16": ("f>f",), "bfloat16": ("f>f",), "int32": ("i>i",)},
    **dict.fromkeys(("neg", "abs"), ("i>i", "f>f")),
    **dict.fromkeys("add sub mul pow floor_divide minimum maximum clamp_min clamp_max".split(), ("ii>i", "ff>f")),
    "div": ("ff>f",),
    **dict.fromkeys(("remainder", "bitwise_left_shift", "bitwise_right_shift"), ("ii>i",)),
    **dict.fromkeys(("lt", "le", "eq", "ne"), ("ii>b", "ff>b")),
    **dict.fromkeys(("bitwise_and", "bitwise_or", "bitwise_xor"), ("bb>b", "ii>i")),
    "bitwise_not": ("b>b", "i>i"),
    "where": ("bbb>b", "bii>i", "bff>f"),
}
"""The kinds of each operation's operands and result. It means what PyTorch's of that name does. "load" is the only
other one: it takes an index for each axis of a captured tensor."""
NARROWINGS = ("float16", "bfloat16", "int32")
INPUTS = ("score", "batch", "head", "query", "key")
NUMBERS = ("float", "int", "long", "divisor")


class Node(NamedTuple):
    op: str
    kind: str
    operands: tuple[int, ...] = ()
    """Earlier nodes."""
    value: Any = None
    """A constant, or the place of a run-time number or a captured tensor in its list."""


class Traced(NamedTuple):
    """A function, and what it captured."""

    text: str
    tensors: tuple[Tensor, ...]
    floats: tuple[float, ...]
    ints: tuple[int, ...]


class Graph:
    """Nodes in the order of their making. Equal ones are made once."""

    def __init__(self, nodes: Sequence[Node] = ()) -> None:
        self.nodes = list(nodes) or [Node(name, SIGNATURES[name][0][-1]) for name in INPUTS]
        self.places = {line_of(node): at for at, node in enumerate(self.nodes)}

    def add(self, op: str, kind: str, operands: tuple[int, ...] = (), value: Any = None) -> int:
        node = Node(op, kind, operands, value)
        line = line_of(node)
        if line not in self.places:
            self.places[line] = len(self.nodes)
            self.nodes.append(node)
        return self.places[line]


def needed(nodes: Sequence[Node], results: Sequence[int]) -> list[int]:
    """The nodes that these depend on, themselves included, in order."""
    live = [at in results for at in range(len(nodes))]
    for at in range(len(nodes) - 1, -1, -1):
        if live[at]:
            for operand in nodes[at].operands:
                live[operand] = True
    return [at for at in range(len(nodes)) if live[at]]


def inputs_of(nodes: Sequence[Node]) -> list[frozenset[int]]:
    """For each node, those of SCORE, QUERY and KEY that it depends on. With none, a whole tile shares its value."""
    found: list[frozenset[int]] = []
    for at, node in enumerate(nodes):
        found.append(frozenset({at} & {SCORE, QUERY, KEY}).union(*(found[x] for x in node.operands)))
    return found


def reads(text: str, place: int) -> bool:
    """Whether a function uses one of its inputs. torch.compile can follow this, and not `parse`."""
    return str(place) in [x for line in text.split(" ")[:-1] for x in line.split(":")[2].split(",")]


def line_of(node: Node) -> str:
    operands = ",".join([str(x) for x in node.operands])
    return f"{node.op}:{node.kind}:{operands}:{'' if node.value is None else node.value}"


class Function(NamedTuple):
    """A parsed text."""

    nodes: tuple[Node, ...]
    result: int
    tensors: tuple[tuple[str, int], ...]
    """The kind and the rank of each captured tensor."""
    floats: int
    ints: int
    """How many run-time numbers it takes."""


@functools.lru_cache(1024)
def parse(text: str) -> Function:
    """A text is the lines of the nodes after the inputs, and then the result's place, all parted by spaces.

    It may come from a stored program, and source code is written from it. So only known names and numbers pass.
    """
    nodes = Graph().nodes
    tensors: dict[int, tuple[str, int]] = {}
    try:
        *lines, last = text.split(" ")
        for line in lines:
            nodes.append(node := _node(line, nodes))
            if node.op == "load":
                _require(tensors.setdefault(node.value, own := (node.kind, len(node.operands))) == own)
        _require(0 <= int(last) < len(nodes) and sorted(tensors) == list(range(len(tensors))))
    except (ValueError, KeyError):
        raise ValueError(f"{text[:200]!r} is not a function that this version of attnkit has traced") from None
    counts = [max((x.value + 1 for x in nodes if x.op in NUMBERS and x.kind == kind), default=0) for kind in "fi"]
    return Function(tuple(nodes), int(last), tuple(tensors[at] for at in sorted(tensors)), *counts)


def _node(line: str, earlier: list[Node]) -> Node:
    op, kind, listed, text = line.split(":")
    operands = tuple(int(x) for x in listed.split(",") if x)
    _require(all(0 <= x < len(earlier) for x in operands) and kind in ("b", "i", "f") and op not in INPUTS)
    kinds = "".join(earlier[x].kind for x in operands)
    _require(set(kinds) <= {"i"} if op == "load" else f"{kinds}>{kind}" in SIGNATURES[op])
    value: Any = None
    if op == "const":
        value = {"True": True, "False": False}[text] if kind == "b" else int(text) if kind == "i" else float(text)
    elif op == "load" or op in NUMBERS:
        _require((value := int(text)) >= 0)
    return Node(op, kind, operands, value)


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError
