"""From a Python function to its text and what it captures."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from attnkit.mods import callers, guards
from attnkit.mods.graph import INPUTS, MOST_TENSORS, NUMBERS, Node, Traced, line_of, needed
from attnkit.mods.lowering import ARITHMETIC, converted
from attnkit.mods.symbols import (
    DTYPES,
    Indexed,
    Recording,
    Symbol,
    Unsupported,
    call,
    is_symbolic,
    kind_of,
    name_of,
    recording_of,
)
from attnkit.runtime import internals

MOST_TRACES = 1024
METADATA = ("shape", "ndim", "dtype", "device", "size", "dim", "numel", "__len__")
"""What a guard knows of a tensor."""
RANDOM = "rand randn randint rand_like randn_like randint_like bernoulli normal poisson multinomial".split()
RANDOM += "bernoulli_ normal_ uniform_ random_ exponential_ cauchy_ geometric_ log_normal_".split()
WRITES = ("setitem", "__setitem__", *(form.format(name) for name in ARITHMETIC for form in ("i{}", "__i{}__")))
"""Besides the names that end in one underscore."""
ROOM = {"score_mod": MOST_TENSORS, "mask_mod": 3}
"""How many tensors a function can hand to the attention kernels. A `BlockMask`'s lists may take a rule's fourth."""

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
        start = callers.count_followed()
        traced = internals.with_passing_effects(_watched, function, device, name)[0]
        if objection := callers.objection_to_followed(start):
            raise Unsupported(f"{name} cannot be lowered: it uses {objection}")
        return _on_device(traced, device, name)
    state = guards.state_of(function)
    if state and (known := _traces.get((name, device, state[0]))):
        (text, _, floats, ints), places = known
        return Traced(text, tuple([state[1][at] for at in places]), floats, ints)
    try:
        # After a graph break torch.compile would take up the function's own frames, where `callers` sees nothing.
        traced, is_pure = (_watched_eagerly if "torch._dynamo" in sys.modules else _watched)(function, device, name)
    except Unsupported as error:
        raise Unsupported(f"{name} cannot be lowered: it uses {error}{callers.users_line(error)}") from None
    traced = _on_device(traced, device, name)
    if state and is_pure and (after := guards.state_of(function)) and after[0] == state[0]:
        found = {id(x): at for at, x in enumerate(state[1])}
        if all(id(x) in found for x in traced.tensors):
            for old in list(_traces)[:-MOST_TRACES] if len(_traces) >= 2 * MOST_TRACES else ():
                _traces.pop(old, None)
            _traces[name, device, state[0]] = traced._replace(tensors=()), tuple(found[id(x)] for x in traced.tensors)
    return traced


def _watched(function: Callable[..., Any], device: torch.device, name: str) -> tuple[Traced, bool]:
    """Gradients are on meanwhile, so that the text shows where the function turns them off, whoever calls it."""
    recording = Recording(device)
    watch = _Watch(recording, torch.is_grad_enabled())
    with contextlib.nullcontext() if watch.has_gradients else torch.enable_grad(), watch:
        result = _record(function, recording, name)
    return _canonical(recording, result, ROOM[name]), watch.is_pure


_watched_eagerly = internals.outside_dynamo(_watched)


class _Watch(TorchFunctionMode):
    """Notes whether the function works on tensors alone, which it must then do anew at each call."""

    def __init__(self, recording: Recording, has_gradients: bool) -> None:
        self.recording, self.has_gradients, self.is_pure = recording, has_gradients, True

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords, name = keywords or {}, name_of(function)
        self.recording.check_asker()
        if name in ("tensor", "as_tensor", "scalar_tensor") and len(arguments) == 1:
            if type(arguments[0]) in (bool, int, float):  # Making it on a GPU would synchronise.
                default = DTYPES["f" if name == "scalar_tensor" else kind_of(arguments[0])]
                return converted(self.recording, arguments[0], keywords.get("dtype") or default)
        if name == "custom_function_call" and recording_of(arguments) is not None:  # Under `torch.func`.
            raise Unsupported(callers.own_backward(arguments[0]))
        if recording_of([*arguments, *keywords.values()]) is not None:  # torch.compile would not look into an index.
            return call(name, arguments, keywords)
        if not is_dynamo_compiling():
            own = function.__self__ if function.__name__ == "__get__" else function
            self.is_pure = self.is_pure and getattr(own, "__name__", "") in METADATA
        if self.recording.tensors and _writes(name, keywords):  # The kernels read them only after the trace.
            raise Unsupported(f"{name}, which writes to a tensor after one was read; do that outside the function")
        if self.has_gradients or name == "_set_grad_enabled":
            result = function(*arguments, **keywords)
        else:
            with torch.no_grad():
                result = function(*arguments, **keywords)
        if name in RANDOM and result.numel() == 1:
            raise Unsupported(f"the random operation {name}, whose one draw all scores would share")
        return result


def _writes(name: str, keywords: dict[str, Any]) -> bool:
    is_named = name in WRITES or (name.endswith("_") and not name.endswith("__"))
    return is_named or keywords.get("out") is not None or bool(keywords.get("inplace"))


def _record(function: Callable[..., Any], recording: Recording, name: str) -> int:
    inputs = [Symbol(recording, at, recording.graph.nodes[at].kind) for at in range(len(INPUTS))]
    result = function(*(inputs if name == "score_mod" else inputs[1:]))
    recording.check_asker()
    if not isinstance(result, (Symbol, Tensor, bool, int, float)):
        what = "a tensor that is not indexed down to an element" if isinstance(result, Indexed) else repr(result)
        raise TypeError(f"{name} returns {what}; expected {'a score' if name == 'score_mod' else 'a bool'}")
    if name == "mask_mod" and kind_of(result) != "b":
        raise TypeError(f"mask_mod returns {DTYPES[kind_of(result)]}; expected torch.bool")
    return recording.symbol(result, "f" if name == "score_mod" else "b").at


def _canonical(recording: Recording, result: int, room: int) -> Traced:
    """Without the nodes, tensors and numbers that the result does not need.

    torch.compile keeps a float symbolic only in arithmetic with tensors, and never as an operator's argument. So those
    that it has seen change become one more captured tensor, if there is room.
    """
    nodes, places = recording.graph.nodes, {at: at for at in range(len(INPUTS))}
    live = needed(nodes, [result])
    used = list({nodes[at].value: None for at in live if nodes[at].op == "load"})
    lines: list[str] = []
    changing: list[float] = []
    numbers: dict[str, list[Any]] = {"f": [], "i": []}
    for at in live:
        if at >= len(INPUTS):
            op, kind, operands, value = nodes[at]
            operands = tuple([places[x] for x in operands])
            if op == "float" and len(used) < room and is_symbolic(recording.numbers[value]):
                lines.append(line_of(Node("const", "i", (), len(changing))))
                changing.append(recording.numbers[value])
                op, operands, value = "load", (len(INPUTS) + len(lines) - 1,), len(used)
            elif op in NUMBERS:
                numbers[kind].append(recording.numbers[value])
                value = len(numbers[kind]) - 1
            elif op == "load":
                value = used.index(value)
            places[at] = len(INPUTS) + len(lines)
            lines.append(line_of(Node(op, kind, operands, value)))
    tensors = [recording.tensors[at] for at in used]
    if changing:
        one = torch.ones((), dtype=torch.float64, device=recording.device)
        tensors.append(torch.stack([one * x for x in changing]))
    return Traced(" ".join([*lines, str(places[result])]), tuple(tensors), tuple(numbers["f"]), tuple(numbers["i"]))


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
