"""Lets the layers of a forward pass share what the first of them works out from its inputs."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers.utils.import_utils import is_tracing

T = TypeVar("T")


class Memo:
    """Holds one result, for as long as the tensors that it came from are the same and unchanged."""

    def __init__(self) -> None:
        self._sources: list[Tensor] = []  # held so that no other tensor takes their ids
        self._state: list[tuple[int, int | None]] = []
        self._layers: set[int] = set()
        self._result: Any = None

    def get(self, sources: list[Tensor], layer: nn.Module, make: Callable[[], T]) -> T:
        if is_tracing(sources[0]):  # in a graph, a checkpointed layer may change no input
            return make()
        state = [(id(x), None if x.is_inference() else x._version) for x in sources]
        # Writes to an inference tensor are not counted. There, a layer that comes again marks the next forward pass.
        if state != self._state or (id(layer) in self._layers and any(x.is_inference() for x in sources)):
            with torch.inference_mode(False):  # a later pass may save the result for its backward
                self._result = make()
            self._sources, self._state, self._layers = sources, state, set()
        self._layers.add(id(layer))
        return self._result
