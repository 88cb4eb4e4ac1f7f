"""A problem's score function, or its pattern's rule, as a kernel's argument."""

import torch

from attnkit.mods.derive import gain_of, is_shift
from attnkit.mods.emit import Dialect, Mod, mod_of
from attnkit.problem import SCORE_MOD, ModFields, Problem


def has_quick_tanh(problem: Problem) -> bool:
    return problem.machine.kind == "cuda" and problem.dtype != torch.float32


def mod_in(problem: Problem, fields: ModFields, wanted: tuple[int, ...] = ()) -> Mod | None:
    if (text := getattr(problem.options, fields.text)) is None:
        return None
    return _mod(problem, fields, text, wanted)


def gain_mod_in(problem: Problem) -> Mod | None:
    """The score function's derivative by the score."""
    text = problem.options.score_mod
    return None if text is None or is_shift(text) else _mod(problem, SCORE_MOD, gain_of(text), ())


def _mod(problem: Problem, fields: ModFields, text: str, wanted: tuple[int, ...]) -> Mod:
    dialect = Dialect(is_nvidia=problem.machine.kind == "cuda", quick_tanh=has_quick_tanh(problem))
    return mod_of(text, fields.tensors_in(problem.inputs), getattr(problem.inputs, fields.words), dialect, wanted)
