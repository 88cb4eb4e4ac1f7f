"""Holds a call with a score function to the error rule, and draws random functions."""

import functools

import torch

import attnkit
from support.compare import assert_accurate, describe, differentiate, oracle_for, random_dout, to_rows


def check_mod(q, k, v, function, captured, *, label="", stand_in=None, **options):
    """`function(score, b, h, i, j, **captured)`. Returns the results, with the gradients of what is captured.

    `stand_in` is a pattern that attnkit gets in place of the reference's `mask`.
    """
    __tracebackhide__ = True
    layout = options.get("layout", "bshd")
    if options.get("dropout_p"):
        options.setdefault("rng_state", torch.randint(2**40, (2,), device=q.device))
    inputs = {"q": q, "k": k, "v": v} | {name: options.pop(name) for name in ("bias", "sinks") if name in options}
    dout, dlse = random_dout(q, v), to_rows(torch.randn(q.shape[:-1], device=q.device), layout).contiguous()
    reference = oracle_for(q, k, options)
    if stand_in is not None:
        options = options | {"mask": None, "sparsity": stand_in}

    def with_mod(x):
        own = {name: x.pop(name) for name in captured}
        return x | {"score_mod": functools.partial(function, **own)}

    def oracle(dtype, **x):
        return reference(dtype, **with_mod(x))

    got = differentiate(
        lambda **x: attnkit.attention(**with_mod(x), **options, return_lse=True), inputs | captured, dout, dlse
    )
    # A function may take a tanh as the softcap does, and scale it by a few.
    rule = {"label": f"{label} {describe(**inputs, **options)}", "layout": layout, "softcap": 8.0}
    assert_accurate(got, oracle, inputs | captured, dout, dlse, **rule)
    return got


INDICES = (
    "i", "j", "h", "b", "{0} - {1}", "{0} + {1}", "{0} // {n}", "{0} % {n}", "({0}).abs()", "-({0})", "({0}) * {n}",
    "({0}).clamp(-{n}, {m})", "torch.where({c}, {0}, {1})", "torch.maximum({0}, {1})", "ids[j]", "ids[i]", "i - j",
)  # fmt: skip
CONDITIONS = (
    "{0} >= {1}",
    "({0}) % {n} != 1",
    "i - j < {m}",
    "({0} < {1}) ^ (h == 1)",
    "(ids[i] == ids[j]) | (j < {n})",
)
RULES = ("{c} & (j <= i + {m})", "{c} | ((i - j).abs() < {m})", "({c} ^ {c}) & (i // 128 >= j // 128)", "~{c} | {c}")
TERMS = (
    "table[h, ({0}) % 24]", "table[h, ({0}).clamp(-24, 23)]", "rows[b, i]", "rows[-1, j]", "gains[h]",
    "(({0}) / {m}).sin()", "(({0}).abs() + 1).log() / {n}", "torch.exp2(-(h + 1) / {n})", "({c}) * {x}",
)  # fmt: skip
SCORES = (
    "{s} + {t}", "{s} - {t} * {u}", "({s}) * (1 + ({t}).tanh() / 2)", "{n} * torch.tanh(({s}) / {n})",
    "torch.where({c}, {s}, {t})", "F.softplus({s}) - {t}", "({s}) / (1 + ({t}) ** 2)", "F.silu({s} + {t})",
    "({s}) * ({t}).sigmoid() + ({s}).cos() * {x}", "({s}).atan() * {n} + ({s}).detach().sin() * {t}",
)  # fmt: skip


def _drawing(rng):
    """Gives a function that draws one of some forms, and fills it in to a depth."""

    class Parts(dict):
        def __missing__(self, name):
            depth = self["depth"] - 1
            return {
                "n": lambda: rng.randint(2, 7),
                "m": lambda: rng.randint(8, 40),
                "x": lambda: round(rng.uniform(-1, 1), 2),
                "index": lambda: f"({draw(INDICES if depth > 0 else INDICES[:3], depth)})",
                "c": lambda: f"({draw(CONDITIONS, depth)})",
                "t": lambda: draw(TERMS, 2),
                "u": lambda: draw(TERMS, 1),
                "s": lambda: f"({draw(SCORES, depth)})" if depth > 0 else "s",
            }[name]()

    def draw(forms, depth):
        return rng.choice(forms).replace("{0}", "{index}").replace("{1}", "{index}").format_map(Parts(depth=depth))

    return draw


def random_rule(rng, ids):
    """The source of a `mask_mod`, and the function."""
    source = f"lambda b, h, i, j: {_drawing(rng)(RULES, 3)}"
    return source, eval(source, {"torch": torch, "ids": ids})


def random_function(rng, ids):
    """The source of a function for `check_mod`, and the function. It may use `table`, `rows` and `gains`.

    It is smooth in the score, since a 16-bit score on the other side of a kink would be no fault.
    """
    draw = _drawing(rng)
    body = draw(SCORES, rng.randint(1, 3))
    if rng.random() < 0.3:
        body = f"torch.where({draw(CONDITIONS, 2)}, {body}, -torch.inf)"
    source = f"lambda s, b, h, i, j, table=None, rows=None, gains=None: {body}"
    return source, eval(source, {"torch": torch, "F": torch.nn.functional, "ids": ids})
