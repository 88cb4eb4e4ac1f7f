"""PyTorch's pointwise functions, methods and operators, in the operations of graph.py. `r` is the `Recording`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnkit.mods.graph import LIMIT, NARROWINGS, SIGNATURES
from attnkit.mods.symbols import KINDS, RULES, Indexed, Recording, Symbol, Unsupported, call, kind_of

Rule = Callable[..., Any]


def _is_number(x: Any) -> bool:
    return not isinstance(x, (Symbol, Tensor))


def _widest(*operands: Any) -> str:
    return KINDS[max([KINDS.index(kind_of(x)) for x in operands])]


def _own(r: Recording, x: Any) -> Any:
    return r.symbol(x, kind_of(x))


def _float(r: Recording, x: Any) -> Any:
    return r.symbol(x, "f")


def _const(r: Recording, value: Any) -> Any:
    return r.node("const", kind_of(value), (), value)


def _copy(r: Recording, x: Any, *, memory_format: Any = None) -> Any:
    x = _own(r, x)
    copy = r.node("detach", "f", (x.at,)) if x.kind == "f" and not torch.is_grad_enabled() else Symbol(r, x.at, x.kind)
    copy.is_narrow = x.is_narrow
    return copy


def _sharing(view: Symbol, x: Symbol) -> Symbol:
    view.storage, view.writes = x.storage, x.writes
    return view


def _detach(r: Recording, x: Any) -> Any:
    return _sharing(r.apply("detach", x), x) if x.kind == "f" else x


def _view(r: Recording, x: Any, *sizes: Any) -> Any:
    """An element broadcasts alike with any number of axes."""
    for size in sizes[0] if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)) else sizes:
        if not _is_number(size) or size not in (1, -1):
            raise Unsupported("a view of several elements")
    return _sharing(_copy(r, x), x)


def _in_place(rule: Rule) -> Rule:
    def written(r: Recording, x: Any, *arguments: Any, **keywords: Any) -> Any:
        result = _copy(r, rule(r, x, *arguments, **keywords))
        x.storage.writes += 1
        return result

    return written


def _activation(rule: Rule) -> Rule:
    def activation(r: Recording, *arguments: Any, inplace: bool = False, **keywords: Any) -> Any:
        return (_in_place(rule) if inplace else rule)(r, *arguments, **keywords)

    return activation


def _unary(op: str) -> Rule:
    return lambda r, x: r.apply(op, x)


def _binary(op: str, of_bools: str = "") -> Rule:
    return lambda r, x, other: r.apply(of_bools if of_bools and _widest(x, other) == "b" else op, x, other)


def _logical(op: str) -> Rule:
    return lambda r, x, other: r.apply(op, r.symbol(x, "b"), r.symbol(other, "b"))


def _scaled(rule: Rule) -> Rule:
    return lambda r, x, other, *, alpha=None: rule(r, x, other if alpha is None else other * alpha)


def _swapped(rule: Rule) -> Rule:
    return lambda r, x, other: rule(r, other, x)


def _rounding(op: str) -> Rule:
    return lambda r, x: r.apply(op, x) if x.kind == "f" else _copy(r, x)


def _divisor(r: Recording, x: Any, y: Any) -> Any:
    """Kernels divide by a positive number with one multiplication."""
    if not _is_number(y) or _widest(x, y) == "f":
        return y
    if y == 0:
        raise ZeroDivisionError("integer division or modulo by zero")
    return r.number("divisor", y + 0) if 0 < y < LIMIT else y


def _floor_divide(r: Recording, x: Any, other: Any) -> Any:
    return r.apply("floor_divide", x, _divisor(r, x, other))


def _remainder(r: Recording, x: Any, other: Any) -> Any:
    if _widest(x, other) != "f":
        return r.apply("remainder", x, _divisor(r, x, other))
    x, other = _float(r, x), _float(r, other)
    return x - x // other * other


def _div(r: Recording, x: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return r.apply("div", x, other)
    if rounding_mode == "floor":
        return _floor_divide(r, x, other)
    if rounding_mode != "trunc":
        raise Unsupported(f"div with rounding_mode {rounding_mode!r}")
    if _widest(x, other) == "f":
        return r.apply("div", x, other).trunc()
    x, other = _own(r, x), _own(r, other)
    return abs(x) // abs(other) * (x.sign() * other.sign())


def _pow(r: Recording, x: Any, exponent: Any) -> Any:
    """Small whole exponents and square roots are part of the text."""
    if _is_number(exponent):
        x = r.symbol(x, _widest(x, exponent, 0))
        if x.kind == "i" and exponent < 0:
            raise Unsupported("an integer to a negative integer power")
        if exponent == 0.5 or exponent == -0.5:
            return r.apply("sqrt" if exponent > 0 else "rsqrt", x)
        for power in (1, 2, 3, 4):
            if abs(exponent) == power:
                product = x if power == 1 else x * x if power == 2 else x * x * x if power == 3 else (x * x) * (x * x)
                return _copy(r, product) if exponent > 0 else product.reciprocal()
    return r.apply("pow", x, exponent)


def _clamp(r: Recording, x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else r.apply("clamp_min", x, min)
    return x if max is None else r.apply("clamp_max", x, max)


def _extreme(op: str, of_bools: str) -> Rule:
    def rule(r: Recording, x: Any, other: Any = None, **keywords: Any) -> Any:
        if keywords or _is_number(other):
            raise Unsupported(f"the reduction {op[:3]}")
        return _binary(op, of_bools)(r, x, other)

    return rule


def _where(r: Recording, condition: Any, input: Any, other: Any) -> Any:
    return r.apply("where", condition, input, other)


def _to(r: Recording, x: Any, *targets: Any, **keywords: Any) -> Any:
    for target in (*targets, keywords.get("dtype"), keywords.get("other"), keywords.get("tensor")):
        if isinstance(target, (Symbol, Tensor)):
            return converted(r, x, target.dtype)
        if target is not None and not isinstance(target, (torch.device, str, int)):
            return converted(r, x, target)
    return x


def converted(r: Recording, x: Any, dtype: Any) -> Any:
    """It is rounded or wrapped to fit, and is then an element of its kind like any other."""
    if dtype not in (torch.bool, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise Unsupported(f"a cast to {dtype}")
    x = r.symbol(x, kind_of(dtype))
    for op in NARROWINGS:
        if dtype == getattr(torch, op):
            return r.node(op, x.kind, (x.at,))
    return Symbol(r, x.at, x.kind) if x.is_narrow else x


def _cast(dtype: torch.dtype) -> Rule:
    return lambda r, x: converted(r, x, dtype)


def _as_tensor(r: Recording, data: Any, dtype: Any = None, device: Any = None) -> Any:
    return _own(r, data) if dtype is None else converted(r, data, dtype)


def _filled(value: int) -> Rule:
    def rule(r: Recording, x: Any, size: Any = (), *, dtype: Any = None, device: Any = None) -> Any:
        if len(size):
            raise Unsupported("a new tensor of several elements")
        kind = kind_of(x if dtype is None else dtype)
        return _const(r, bool(value) if kind == "b" else value if kind == "i" else float(value))

    return rule


def _full_like(r: Recording, x: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Any:
    return converted(r, fill_value, x.dtype if dtype is None else dtype)


def _new_full(r: Recording, x: Any, size: Any, fill_value: Any, **keywords: Any) -> Any:
    return _full_like(r, _filled(0)(r, x, size), fill_value, **keywords)


def _getitem(r: Recording, tensor: Tensor, index: Any) -> Any:
    return r.load(tensor, list(index) if isinstance(index, (tuple, list)) else [index])


def _embedding(r: Recording, index: Any, weight: Tensor, *options: Any, **keywords: Any) -> Any:
    given = {**dict(zip(("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq"), options)), **keywords}  # noqa: B905
    if given.get("padding_idx") is not None or given.get("max_norm") is not None or given.get("scale_grad_by_freq"):
        raise Unsupported("an embedding with padding_idx, max_norm or scale_grad_by_freq")
    return r.load(weight, [index])


def _sign(r: Recording, x: Any) -> Any:
    zero = _const(r, 0)
    return r.symbol(r.apply("sub", x > zero, x < zero), x.kind)


def _softplus(r: Recording, x: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Any:
    scaled = x * beta
    return _where(r, scaled > threshold, x, scaled.clamp(max=threshold).exp().log1p() / beta)


def _gelu(r: Recording, x: Any, approximate: str = "none") -> Any:
    inner = (x * 0.5**0.5).erf() if approximate == "none" else ((x + 0.044715 * x**3) * (2 / math.pi) ** 0.5).tanh()
    return 0.5 * x * (1 + inner)


def _hardtanh(r: Recording, x: Any, min_val: Any = -1.0, max_val: Any = 1.0) -> Any:
    """Unlike `clamp`, it has no slope at its bounds."""
    low, high = r.symbol(min_val, x.kind), r.symbol(max_val, x.kind)
    return _where(r, x <= low, low, _where(r, x >= high, high, x))


def _same(r: Recording, x: Any) -> Any:
    return x


UNARY = [op for op, kinds in SIGNATURES.items() if kinds[0].index(">") == 1 and op not in ("cast", *NARROWINGS)]
RULES.update({op: _unary(op) for op in UNARY})
RULES.update({op: _binary(op) for op, kinds in SIGNATURES.items() if kinds[0].index(">") == 2})
RULES.update({op: _rounding(op) for op in ("floor", "ceil", "round")})
RULES.update({f"logical_{op}": _logical(f"bitwise_{op}") for op in ("and", "or", "xor")})
RULES.update({name: _cast(getattr(torch, name)) for name in "float double half bfloat16 int long bool".split()})
RULES.update(
    add=_scaled(_binary("add", "bitwise_or")),
    sub=_scaled(_binary("sub")),
    rsub=_swapped(_binary("sub")),
    mul=_binary("mul", "bitwise_and"),
    div=_div,
    floor_divide=_floor_divide,
    remainder=_remainder,
    fmod=lambda r, x, other: x - _div(r, x, other, rounding_mode="trunc") * other,
    pow=_pow,
    square=lambda r, x: x * x,
    reciprocal=lambda r, x: r.apply("div", _const(r, 1.0), x),
    gt=_swapped(_binary("lt")),
    ge=_swapped(_binary("le")),
    logical_not=lambda r, x: ~r.symbol(x, "b"),
    minimum=_binary("minimum", "bitwise_and"),
    maximum=_binary("maximum", "bitwise_or"),
    min=_extreme("minimum", "bitwise_and"),
    max=_extreme("maximum", "bitwise_or"),
    clamp=_clamp,
    clamp_min=lambda r, x, min: _clamp(r, x, min),
    clamp_max=lambda r, x, max: _clamp(r, x, None, max),
    where=_where,
    where_self=lambda r, x, condition, other: _where(r, condition, x, other),
    masked_fill=lambda r, x, mask, value: _where(r, mask, r.symbol(value, kind_of(x)), x),
    lerp=lambda r, x, end, weight: x + weight * (end - x),
    sign=_sign,
    trunc=lambda r, x: _where(r, x < _const(r, 0), x.ceil(), x.floor()),
    frac=lambda r, x: x - x.trunc(),
    log10=lambda r, x: x.log2() * _const(r, math.log10(2)),
    tan=lambda r, x: x.sin() / x.cos(),
    sinh=lambda r, x: (x.expm1() - (-x).expm1()) * _const(r, 0.5),
    cosh=lambda r, x: (x.exp() + (-x).exp()) * _const(r, 0.5),
    isnan=lambda r, x: x != x,
    isinf=lambda r, x: abs(x) == math.inf,
    isfinite=lambda r, x: abs(x) < math.inf,
    relu=_activation(lambda r, x: _where(r, x <= _const(r, 0), _const(r, 0), x)),
    leaky_relu=_activation(lambda r, x, negative_slope=0.01: _where(r, x > _const(r, 0), x, x * negative_slope)),
    silu=_activation(lambda r, x: x * x.sigmoid()),
    hardtanh=_activation(_hardtanh),
    log_sigmoid=lambda r, x: -_softplus(r, -x),
    softplus=_softplus,
    gelu=_gelu,
    to=_to,
    type=lambda r, x, dtype: converted(r, x, dtype),
    type_as=_to,
    as_tensor=_as_tensor,
    zeros_like=_filled(0),
    ones_like=_filled(1),
    new_zeros=_filled(0),
    new_ones=_filled(1),
    full_like=_full_like,
    new_tensor=lambda r, x, data, **keywords: _detach(r, _copy(r, _full_like(r, x, data, **keywords))),
    new_full=_new_full,
    clone=_copy,
    detach=_detach,
    view=_view,
    reshape=_view,
    squeeze=lambda r, x, dim=None: _view(r, x),
    contiguous=_same,
    positive=_same,
    embedding=_embedding,
    __getitem__=_getitem,
    getitem=_getitem,
)
SYNONYMS = {
    **{"absolute": "abs", "negative": "neg", "subtract": "sub", "multiply": "mul", "divide": "div", "clip": "clamp"},
    **{"true_divide": "div", "expit": "sigmoid", "less": "lt", "less_equal": "le", "greater": "gt"},
    **{"greater_equal": "ge", "not_equal": "ne", "arctan": "atan"},
}
RULES.update({name: RULES[other] for name, other in SYNONYMS.items()})

ARITHMETIC = {
    **{"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "floordiv": "floor_divide", "mod": "remainder"},
    **{"pow": "pow", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"},
    **{"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"},
}
OPERATORS = {
    **ARITHMETIC,
    **{name: name for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs")},
    **{"invert": "bitwise_not", "pos": "positive"},
}
RULES.update({f"__{name}__": RULES[other] for name, other in OPERATORS.items()})
RULES.update({f"__r{name}__": _swapped(RULES[other]) for name, other in ARITHMETIC.items()})


def _method(name: str) -> Rule:
    def method(*arguments: Any, **keywords: Any) -> Any:
        return call(name, arguments, keywords)

    return method


def _augmented(rule: Rule) -> Rule:
    return lambda x, other: _in_place(rule)(x.recording, x, other)


def _not_an_element(self: Indexed, *_: Any) -> Any:
    raise Unsupported(f"a captured tensor of shape {tuple(self.tensor.shape)} that is not indexed down to an element")


for _name in RULES.keys() - {"__getitem__"}:
    setattr(Symbol, _name, _method(_name))
    if _name.startswith("__"):
        setattr(Indexed, _name, _not_an_element)
Symbol.where = _method("where_self")  # type: ignore[attr-defined]
for _name, _other in ARITHMETIC.items():
    setattr(Symbol, f"__i{_name}__", _augmented(RULES[_other]))
