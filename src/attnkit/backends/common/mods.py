"""A problem's score function, or its pattern's rule, as a kernel's argument."""

import torch

from attnkit.mods.emit import Dialect, Mod, mod_of
from attnkit.problem import ModFields, Problem


def has_quick_tanh(problem: Problem) -> bool:
    return problem.machine.kind == "cuda" and problem.dtype != torch.float32


def mod_in(problem: Problem, fields: ModFields, wanted: tuple[int, ...] = ()) -> Mod | None:
    if (text := getattr(problem.options, fields.text)) is None:
        return None
    dialect = Dialect(is_nvidia=problem.machine.kind == "cuda", quick_tanh=has_quick_tanh(problem))
    return mod_of(text, fields.tensors_in(problem.inputs), getattr(problem.inputs, fields.words), dialect, wanted)
