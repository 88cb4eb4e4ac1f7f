"""From a Python function to its text and what it captures."""

import os
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from attnkit.mods import guards
from attnkit.mods.graph import INPUTS, MOST_TENSORS, NUMBERS, Node, Traced, line_of, needed
from attnkit.mods.symbols import DTYPES, Indexed, Recording, Symbol, Unsupported, call, kind_of, name_of, recording_of

MOST_TRACES = 1024
METADATA = ("shape", "ndim", "dtype", "device", "size", "dim", "numel", "__len__")
"""What a guard knows of a tensor."""

_traces: dict[Any, tuple[Traced, tuple[int, ...]]] = {}
"""Each without its tensors, and with their places among those that the guard finds."""


def trace_score_mod(function: Callable[..., Any], device: torch.device) -> Traced:
    """`function(score, b, h, i, j)` gives a score."""
    return _trace(function, device, "score_mod")


def trace_mask_mod(function: Callable[..., Any], device: torch.device) -> Traced:
    """`function(b, h, i, j)` gives a bool."""
    return _trace(function, device, "mask_mod")


def _trace(function: Callable[..., Any], device: torch.device, name: str) -> Traced:
    if not callable(function):
        raise TypeError(f"{name} is a {type(function).__name__}; expected a function")
    if is_dynamo_compiling():
        recording = Recording(device)
        with _Watch(recording):
            traced = _record(function, recording, name)
        return _on_device(traced, device, name)
    state = guards.state_of(function)
    if state and (known := _traces.get((name, device, state[0]))):
        (text, _, floats, ints), places = known
        return Traced(text, tuple([state[1][at] for at in places]), floats, ints)
    recording = Recording(device)
    try:
        with _Watch(recording) as watch:
            traced = _record(function, recording, name)
    except Unsupported as error:
        raise Unsupported(f"{name} cannot be lowered: it uses {error}{_users_line(error)}") from None
    traced = _on_device(traced, device, name)
    if state and watch.is_pure and (after := guards.state_of(function)) and after[0] == state[0]:
        found = {id(x): at for at, x in enumerate(state[1])}
        if all(id(x) in found for x in traced.tensors):
            for old in list(_traces)[:-MOST_TRACES] if len(_traces) >= 2 * MOST_TRACES else ():
                _traces.pop(old, None)
            _traces[name, device, state[0]] = traced._replace(tensors=()), tuple(found[id(x)] for x in traced.tensors)
    return traced


class _Watch(TorchFunctionMode):
    """Notes whether the function works on tensors alone, which it must then do anew at each call."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self.is_pure = recording, True

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if function in (torch.tensor, torch.scalar_tensor) and arguments and type(arguments[0]) in (bool, int, float):
            # Making it on a GPU would synchronise.
            default = arguments[0] if function is torch.tensor else 0.0
            return self.recording.symbol(arguments[0], kind_of(keywords.get("dtype") or default))
        if recording_of([*arguments, *keywords.values()]) is not None:  # torch.compile would not look into an index.
            return call(name_of(function), arguments, keywords)
        if not is_dynamo_compiling():
            own = function.__self__ if function.__name__ == "__get__" else function
            self.is_pure = self.is_pure and getattr(own, "__name__", "") in METADATA
        return function(*arguments, **keywords)


def _record(function: Callable[..., Any], recording: Recording, name: str) -> Traced:
    inputs = [Symbol(recording, at, recording.graph.nodes[at].kind) for at in range(len(INPUTS))]
    result = function(*(inputs if name == "score_mod" else inputs[1:]))
    if not isinstance(result, (Symbol, Tensor, bool, int, float)):
        what = "a tensor that is not indexed down to an element" if isinstance(result, Indexed) else repr(result)
        raise TypeError(f"{name} returns {what}; expected {'a score' if name == 'score_mod' else 'a bool'}")
    if name == "mask_mod" and kind_of(result) != "b":
        raise TypeError(f"mask_mod returns {DTYPES[kind_of(result)]}; expected torch.bool")
    return _canonical(recording, recording.symbol(result, "f" if name == "score_mod" else "b").at)


def _canonical(recording: Recording, result: int) -> Traced:
    """Without the nodes, tensors and numbers that the result does not need."""
    nodes, places = recording.graph.nodes, {at: at for at in range(len(INPUTS))}
    lines: list[str] = []
    used: list[int] = []
    numbers: dict[str, list[Any]] = {"f": [], "i": []}
    for at in needed(nodes, [result]):
        if at >= len(INPUTS):
            op, kind, operands, value = nodes[at]
            if op in NUMBERS:
                numbers[kind].append(recording.numbers[value])
                value = len(numbers[kind]) - 1
            elif op == "load":
                used += [] if value in used else [value]
                value = used.index(value)
            places[at] = len(INPUTS) + len(lines)
            lines.append(line_of(Node(op, kind, tuple([places[x] for x in operands]), value)))
    tensors = tuple([recording.tensors[at] for at in used])
    return Traced(" ".join([*lines, str(places[result])]), tensors, tuple(numbers["f"]), tuple(numbers["i"]))


def _on_device(traced: Traced, device: torch.device, name: str) -> Traced:
    """As in PyTorch, a tensor with no axes may be on the CPU."""
    if name == "score_mod" and len(traced.tensors) > MOST_TENSORS:
        raise ValueError(
            f"score_mod captures {len(traced.tensors)} tensors; expected at most {MOST_TENSORS}: stack some"
        )
    tensors = []
    for x in traced.tensors:
        if x.numel() == 0:
            raise ValueError(f"{name} indexes a tensor of shape {tuple(x.shape)}; expected one with elements")
        if x.device.type != device.type or (device.index is not None and x.device != device):
            if x.ndim or x.device.type != "cpu":
                raise ValueError(f"{name} captures a tensor on {x.device}; expected it on {device}")
            is_plain = type(x) is Tensor and not (x.requires_grad or is_compiling())
            x = torch.full((), x.item(), dtype=x.dtype, device=device) if is_plain else x.to(device, non_blocking=True)
        tensors.append(x)
    return Traced(traced.text, tuple(tensors), traced.floats, traced.ints)


def _users_line(error: Exception) -> str:
    ours = tuple(os.path.dirname(path) + os.sep for path in (__file__, torch.__file__))
    frames = [x for x in traceback.extract_tb(error.__traceback__) if not x.filename.startswith(ours)]
    return "".join(f"\n  at {x.filename}, line {x.lineno}: {x.line}" for x in frames[-1:])
