"""What models that stray from transformers' attention interface need."""

import functools
import sys
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.utils.output_capturing import _active_collector


@functools.cache
def admit_models_with_own_attention() -> None:
    """Falcon, GPT-J and others look their layer's class up by the implementation's name, in a table of their own.

    They get the eager class. Its mask is still attnkit's, which parts packed documents.
    """
    check = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(check)
    def check_and_admit(model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
        implementation = check(model, *args, **kwargs)
        if implementation == "attnkit":
            for kind in type(model).__mro__:
                for name, table in _neighbours(kind).items():
                    if name.endswith("ATTENTION_CLASSES") and "eager" in table:
                        table.setdefault("attnkit", table["eager"])
        return implementation

    PreTrainedModel.get_correct_attn_implementation = check_and_admit


def weights_are_wanted() -> bool:
    """For `attend` to ask, if it is not given `output_attentions`.

    GPT-2, OPT and others keep that from their layers, and take the weights with a hook. Falcon's layer keeps it.
    """
    if torch.compiler.is_compiling():
        recorded = _active_collector.global_var
    else:
        recorded, layer = _active_collector.get(), sys._getframe(2)
        if "output_attentions" in layer.f_code.co_varnames and layer.f_locals.get("output_attentions") is True:
            return True
    return bool(recorded) and any(name.endswith("attentions") for name in recorded)


def is_causal(layer: nn.Module) -> bool:
    """Eager attention never reads a layer's `is_causal`, so in a model that has no other kind it may be wrong."""
    return getattr(layer, "is_causal", False) and _has_fused_attention(type(layer))


def is_cross_attention(layer: nn.Module, causal: bool) -> bool:
    in_decoder = getattr(layer, "is_decoder", False) and not causal
    return in_decoder or getattr(layer, "is_cross_attention", False) or "Cross" in type(layer).__name__


_FUSED: dict[type, bool] = {}


@torch.compiler.assume_constant_result
def _has_fused_attention(kind: type) -> bool:
    if kind not in _FUSED:
        classes: list[Any] = [x for x in _neighbours(kind).values() if isinstance(x, type)]
        models = [x for x in classes if x.__module__ == kind.__module__ and PreTrainedModel in x.__mro__]
        _FUSED[kind] = not models or any(x._supports_sdpa or x._supports_flash_attn for x in models)
    return _FUSED[kind]


def _neighbours(kind: type) -> dict[str, Any]:
    """All that is in the file that defines a class."""
    return getattr(sys.modules.get(kind.__module__), "__dict__", {})
