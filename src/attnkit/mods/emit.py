"""Writes a graph as a Triton function `(mod, score, b, h, query, key, factor=1.0)`. The score is score * factor.

It makes no tensor from nothing, so it serves Gluon too, with the queries down or across. Each value has the smallest
shape that it can: what depends on the head alone is a scalar, and the compiler takes it out of the loops.
"""

import functools
import hashlib
import linecache
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attnkit.mods import device
from attnkit.mods.derive import derive
from attnkit.mods.graph import KEY, LIMIT, QUERY, SCORE, Node, inputs_of, needed, parse
from attnkit.runtime.compiler import Long
from attnkit.runtime.cuda_driver import HostWord
from attnkit.runtime.view import View

INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "lt": "<", "le": "<=", "eq": "==", "ne": "!="},
    **{"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"},
}
IN_TRITON = ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "sin", "cos", "erf", "floor", "ceil", "abs")
COMPARISONS = ("lt", "le", "eq", "ne")
RANGES = {torch.uint8: (0, 255), torch.int32: (-(2**31), 2**31 - 1)}
ANY = (-(2**63), 2**63 - 1)


class Captured(NamedTuple):
    pointer: tl.tensor
    sizes: tuple[int, ...]
    strides: tuple[Any, ...]


class Mod(NamedTuple):
    """A function and what it captures, as a kernel's argument."""

    FUNCTION: tl.constexpr
    tensors: tuple[Captured, ...]
    words: tuple[HostWord | None, ...]
    """See words.py. Those that it does not read are None."""


class Dialect(NamedTuple):
    is_nvidia: bool = False
    quick_tanh: bool = False
    """A tanh of the score may be as coarse as fp16."""


PORTABLE = Dialect()


def mod_of(
    text: str, tensors: Sequence[View], words: View, dialect: Dialect = PORTABLE, slopes: tuple[int, ...] = ()
) -> Mod:
    """A mask rule's FUNCTION returns its result. A score function's returns (result, gain, loads).

    `loads` holds (indices, the result's derivative by that element), for each load from the tensors listed in `slopes`.
    """
    function, used = _emitted(text, tuple(x.dtype for x in tensors), dialect, slopes)
    passed = tuple(HostWord(words.slot, at) if at in used else None for at in range(max(used, default=-1) + 1))
    return Mod(tl.constexpr(function), tuple(map(captured_of, tensors)), passed)


def captured_of(view: View) -> Captured:
    is_small = sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)) < 2**31
    strides: list[Any] = [x if is_small else Long(x) for x in view.strides]
    if strides and view.strides[-1] == 1:
        strides[-1] = tl.constexpr(1)
    # Its alignment is of no use to a gather, and would only make more kernels.
    return Captured(View(view.slot, view.dtype, view.shape, view.strides, view.offset, 1), view.shape, tuple(strides))


@functools.cache
def _emitted(
    text: str, dtypes: tuple[torch.dtype, ...], dialect: Dialect, slopes: tuple[int, ...]
) -> tuple[Any, set[int]]:
    body, used = source_of(text, dtypes, dialect, slopes)
    name = f"mod_{hashlib.sha256(body.encode()).hexdigest()[:16]}"  # Triton tells constant functions apart by name.
    source, path = f"def {name}(mod, score, batch, head, query, key, factor=1.0):\n{body}", f"<attnkit {name}>"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)  # Where Triton looks for it.
    helpers = {name: x for name, x in vars(device).items() if not name.startswith("_")}
    scope = {**helpers, "__name__": __name__}
    exec(compile(source, path, "exec"), scope)
    return triton.jit(scope[name]), used


def source_of(
    text: str, dtypes: Sequence[torch.dtype], dialect: Dialect = PORTABLE, slopes: tuple[int, ...] = ()
) -> tuple[str, set[int]]:
    """The function's body, and the words that it reads."""
    function = parse(text)
    if function.nodes[function.result].kind == "b":
        writer = _Writer(function.nodes, [function.result], function.floats, dtypes, dialect)
        return writer.body(f"v{function.result}"), writer.words
    derived = derive(text)
    loads = [(derived.nodes[at].operands, slope) for at, slope in derived.slopes if derived.nodes[at].value in slopes]
    results = [derived.result, derived.gain, *(x for indices, slope in loads for x in (*indices, slope))]
    writer = _Writer(derived.nodes, results, function.floats, dtypes, dialect)
    listed = "".join(f"({_tuple(indices)}, v{slope}), " for indices, slope in loads)
    return writer.body(f"tl.broadcast(v{derived.result}, score)[0], v{derived.gain}, ({listed})"), writer.words


def _tuple(places: Sequence[int]) -> str:
    return f"({''.join(f'v{at}, ' for at in places)})"


class _Writer:
    """Node n is the variable vn. An integer is int32 where its range is known to fit, and otherwise int64.

    A sum of positions and scalars is also kept as base + step, as positions.py has them. The compiler folds the step to
    a constant, so comparing such a sum, or making it a float, is one instruction for each score. Likewise a
    float is kept as a tile times a scalar, so that a run of scalar factors costs one multiplication.
    """

    def __init__(
        self, nodes: Sequence[Node], results: list[int], floats: int, dtypes: Sequence[torch.dtype], dialect: Dialect
    ) -> None:
        self.nodes, self.floats, self.dtypes, self.dialect = nodes, floats, dtypes, dialect
        self.varies = inputs_of(nodes)
        self.lines: list[str] = []
        self.words: set[int] = set()
        self.ranges: dict[int, tuple[int, int]] = {}
        self.splits: dict[int, tuple[str, str]] = {}
        self.multiples = {SCORE: ("score", "factor")}
        # A quotient of indices that is rounded or compared must be the exact one: a bucket's edge depends on it.
        steps = [
            at for at, x in enumerate(nodes) if x.kind != "f" or x.op in ("floor", "ceil", "round", "floor_divide")
        ]
        self.exact = {at for at in needed(nodes, steps) if SCORE not in self.varies[at]}
        for at in needed(nodes, results):
            if nodes[at].kind == "i":
                low, high = self._range(nodes[at])
                self.ranges[at] = (low, high) if ANY[0] <= low and high <= ANY[1] else ANY
            self.lines.append(f"v{at} = {self._split(at) or self._multiple(at) or self._expression(at)}")

    def body(self, result: str) -> str:
        return "".join(f"    {line}\n" for line in (*self.lines, f"return {result}"))

    def _is_long(self, at: int) -> bool:
        return at in self.ranges and max(-self.ranges[at][0] - 1, self.ranges[at][1]) >= 2**31

    def _type(self, at: int) -> str:
        return {"b": "tl.int1", "f": "tl.float32"}.get(self.nodes[at].kind, f"tl.int{64 if self._is_long(at) else 32}")

    def _word(self, node: Node, second: bool = False) -> str:
        self.words.add(at := 2 * (node.value + (node.kind == "i") * self.floats) + second)
        return f"tl.cast(mod.words[{at}], tl.int64)"  # The interpreter types an integer by its value.

    def _range(self, node: Node) -> tuple[int, int]:
        if node.op == "load":
            return RANGES.get(self.dtypes[node.value], ANY)
        if node.op == "cast":
            return (0, 1) if self.nodes[node.operands[0]].kind == "b" else ANY
        if not node.operands:
            known = {"const": (node.value,) * 2, "long": ANY, "int": (-LIMIT, LIMIT), "divisor": (1, LIMIT)}
            return known.get(node.op, (0, 2 * LIMIT))  # A tile may reach past the last position.
        (a, b), (c, d) = self.ranges[node.operands[node.op == "where"]], self.ranges[node.operands[-1]]
        size = max(-a, b, -c, d)
        bits = 2 ** size.bit_length()
        return {
            "add": (a + c, b + d),
            "sub": (a - d, b - c),
            "mul": (min(a * c, a * d, b * c, b * d), max(a * c, a * d, b * c, b * d)),
            "neg": (-b, -a),
            "int32": (a, b) if size < 2**31 else RANGES[torch.int32],
            "abs": (0, size),
            "floor_divide": (min(a, 0), max(b, 0)) if c >= 0 else (-max(-a, b), max(-a, b)),
            "remainder": (min(c, 0), max(d, 0)),
            **dict.fromkeys(("minimum", "clamp_max"), (min(a, c), min(b, d))),
            **dict.fromkeys(("maximum", "clamp_min"), (max(a, c), max(b, d))),
            "where": (min(a, c), max(b, d)),
            "bitwise_not": (~b, ~a),
            "bitwise_right_shift": (min(a, 0), max(b, 0)),
            **dict.fromkeys(("bitwise_and", "bitwise_or", "bitwise_xor"), (0 if min(a, c) >= 0 else -bits, bits - 1)),
        }.get(node.op, ANY)

    def _parts(self, at: int) -> tuple[str, str] | None:
        """A value's base and step, if it has them and is small enough for any difference of bases to fit."""
        if at not in self.ranges or max(map(abs, self.ranges[at])) >= 2**29:
            return None
        return self.splits.get(at) if self.varies[at] else (f"v{at}", "0")

    def _split(self, at: int) -> str | None:
        """The node's expression, where bases and steps give a cheaper one."""
        op, kind, operands, _ = self.nodes[at]
        if at in (QUERY, KEY):
            self.splits[at] = (f"{op}.base", f"{op}.step")
            return f"tl.cast({op}.at, tl.int32)"
        if op == "cast" and kind == "f" and self.nodes[operands[0]].op == "abs":
            inner = self.splits.get(self.nodes[operands[0]].operands[0])
            return inner and f"tl.abs({inner[0]}.to(tl.float32) + {inner[1]}.to(tl.float32))"
        parts = [part for x in operands if (part := self._parts(x))]
        if not self.varies[at] or len(parts) < len(operands) or not parts:
            return None
        (base, step), (other_base, other_step) = parts[0], parts[-1]
        if op == "cast":
            return f"{base}.to(tl.float32) + {step}.to(tl.float32)"
        if op in COMPARISONS:
            return f"{step} - {other_step} {INFIX[op]} {other_base} - {base}"
        if op in ("add", "sub"):
            self.lines.append(f"base{at}, step{at} = {base} {INFIX[op]} {other_base}, {step} {INFIX[op]} {other_step}")
        elif op == "neg":
            self.lines.append(f"base{at}, step{at} = -{base}, -{step}")
        elif op == "int32":
            self.lines.append(f"base{at}, step{at} = {base}, {step}")
        else:
            return None
        self.splits[at] = (f"base{at}", f"step{at}")
        return f"tl.cast(base{at} + step{at}, tl.int32)"

    def _multiple(self, at: int) -> str | None:
        """The node's expression, if it is a tile times or over a scalar."""
        op, kind, operands, _ = self.nodes[at]
        if op in ("mul", "div") and kind == "f" and at not in self.exact:
            x, by = operands if op == "div" or self.varies[operands[0]] else operands[::-1]
            if self.varies[x] and not self.varies[by]:
                tile, factor = self.multiples.get(x, (f"v{x}", "1.0"))
                self.lines.append(f"factor{at} = {factor} * {f'v{by}' if op == 'mul' else self._reciprocal(by)}")
                self.multiples[at] = (tile, f"factor{at}")
        return " * ".join(self.multiples[at]) if at in self.multiples else None

    def _reciprocal(self, at: int) -> str:
        node = self.nodes[at]
        return f"low_float({self._word(node, second=True)} >> 32)" if node.op == "float" else f"(1.0 / v{at})"

    def _pointers(self, load: Node) -> str:
        """The scalar indices go first, so that their part is worked out once."""
        x, parts = f"mod.tensors[{load.value}]", sorted(enumerate(load.operands), key=lambda x: len(self.varies[x[1]]))
        offsets = (f"clamped(v{at}, {x}.sizes[{axis}]) * {x}.strides[{axis}]" for axis, at in parts)
        return " + ".join([f"{x}.pointer", *offsets])

    def _expression(self, at: int) -> str:
        node, own = self.nodes[at], self._type(at)
        if node.op == "load":
            value = f"{'gather' if self.dialect.is_nvidia else 'tl.load'}({self._pointers(node)})"
            return f"tl.where({value} != 0, True, False)" if node.kind == "b" else f"{value}.to({own})"
        if node.op == "const":
            return f"tl.cast({node.value if math.isfinite(node.value) else f'float({str(node.value)!r})'}, {own})"
        if node.op == "float":
            return f"low_float({self._word(node, second=True)})"
        if not node.operands:
            return f"tl.cast({node.op if node.value is None else self._word(node)}, {own})"
        if node.op == "cast":
            return f"v{node.operands[0]}.to({own})"
        is_long = any(map(self._is_long, (at, *node.operands)))
        names = [f"v{x}.to(tl.int64)" if is_long and x in self.ranges else f"v{x}" for x in node.operands]
        value = self._operation(at, names, is_long)
        return f"({value}).to({own})" if is_long and own == "tl.int32" else value

    def _operation(self, at: int, names: list[str], is_long: bool) -> str:
        op, kind, operands, _ = self.nodes[at]
        a, b, last = names[0], names[-1], self.nodes[operands[-1]]
        if op in COMPARISONS and not self.varies[at]:  # The interpreter would broadcast it in its operands' dtype.
            return f"tl.where({a} {INFIX[op]} {b}, True, False)"
        if op in INFIX:
            return f"{a} {INFIX[op]} {b}"
        if op in ("detach", "int32"):  # `_expression` narrows the second.
            return a
        if op == "float16":
            return f"{a}.to(tl.float16).to(tl.float32)"
        if op in ("neg", "bitwise_not"):
            return f"{'-' if op == 'neg' else '~'}{a}"
        if op in ("minimum", "maximum", "clamp_min", "clamp_max"):
            name = "minimum" if op in ("minimum", "clamp_max") else "maximum"
            return f"tl.{name}({a}, {b}{', tl.PropagateNan.ALL' * (kind == 'f')})"
        if op == "div":
            if at in self.exact:
                return f"tl.div_rn({a}, {b})"
            return f"{a} * {self._reciprocal(operands[1])}" if last.op == "float" else f"{a} / {b}"
        if op in ("floor_divide", "remainder") and last.op == "divisor" and not is_long:
            quotient = f"quotient({a}, {self._word(last, second=True)}, {self.ranges[operands[0]][0] < 0})"
            return quotient if op == "floor_divide" else f"{a} - {quotient} * {b}"
        if op == "tanh":
            return f"tanh({a}, {self.dialect.quick_tanh and SCORE in self.varies[at]})"
        if op == "sqrt" and at in self.exact:
            return f"tl.sqrt_rn({a})"
        return f"{'tl.' * (op in (*IN_TRITON, 'where'))}{op}({', '.join(names)})"
