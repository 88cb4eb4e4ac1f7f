"""Finds packed documents from `position_ids`: one starts where a row goes back to its lowest position."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary
from transformers import PreTrainedModel
from transformers.utils.import_utils import is_tracing

from attnkit.integrations.transformers.packing import edges_of
from attnkit.runtime import internals

_READ = WeakTensorKeyDictionary()


def number_tokens(positions: Any, batch: int, length: int) -> bool:
    """Other position ids are coordinates in an image or a video, or belong to another sequence."""
    return isinstance(positions, Tensor) and positions.shape in ((1, length), (batch, length))


def breaks_in(positions: Tensor, present: Tensor | None, batch: int) -> Tensor:
    """(B, S - 1): True between two documents."""
    if present is None:
        return (positions[:, 1:] == positions.amin(1, keepdim=True)).expand(batch, -1)
    positions = positions.to(present.device)
    lowest = torch.where(present, positions, positions.amax()).amin(1, keepdim=True)  # padding's mean nothing
    return (positions[:, 1:] == lowest) & present[:, 1:] & present.cumsum(1)[:, :-1].bool()


def edges_in(positions: Tensor, present: Tensor | None, batch: int) -> Tensor | None:
    """None if each row is one document."""
    breaks = breaks_in(positions, present, batch)
    if is_tracing(breaks):
        internals.assert_async(
            ~breaks.any(), "position_ids hold packed documents; in a graph, attnkit needs cu_seq_lens_q to part them"
        )
        return None
    return edges_of(breaks) if breaks.any() else None


def remembered_edges_in(positions: Tensor, batch: int, layer: nn.Module) -> Tensor | None:
    """`edges_in` for layers that share no mask to keep the answer on. Only the first of them waits for the device."""
    if is_tracing(positions):
        return edges_in(positions, None, batch)
    # Writes to an inference tensor are not counted. There, a layer that comes again marks the next forward pass.
    state = (batch, id(getattr(layer, "config", None)) if positions.is_inference() else positions._version)
    known, layers, edges = _READ.get(positions, (None, None, None))
    if known != state or (positions.is_inference() and id(layer) in layers):
        with torch.inference_mode(False):  # a later pass may save the edges for its backward
            layers, edges = set(), edges_in(positions, None, batch)
        _READ[positions] = state, layers, edges
    layers.add(id(layer))
    return edges


def positions_of_caller() -> tuple[Any, bool]:
    """The `position_ids` of the model that is asking for a mask, and whether it is a mask for cross-attention.

    transformers withholds both from a mask function, and many models pass their layers no positions either, or compute
    with the mask first. That leaves the call stack. It is read as far as the call of the nearest model, and only for
    what was passed: a model's own variable of that name may mark padding, or hold coordinates.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("attnkit."):
        frame = frame.f_back
    if frame is not None and frame.f_locals.get("encoder_hidden_states") is not None:
        return None, True
    while frame is not None:
        positions, code = None, frame.f_code
        is_model = code.co_varnames[:1] == ("self",) and isinstance(frame.f_locals.get("self"), PreTrainedModel)
        if frame.f_globals.get("__name__") == "transformers.masking_utils":
            positions = frame.f_locals.get("position_ids")
        elif is_model and isinstance(keywords := frame.f_locals.get("kwargs"), dict):
            positions = keywords.get("position_ids")
        if positions is not None or (is_model and frame.f_globals.get("__name__") == nn.Module.__module__):
            return positions, False
        frame = frame.f_back
    return None, False
