"""attnkit inside the attention layers of a diffusers model.

diffusers' list of back ends is closed, and its older processors do not use it. But by default they all end in
PyTorch's `scaled_dot_product_attention`, so a patched layer catches that call for as long as it runs.
"""

import warnings
from collections.abc import Callable
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import attnkit
from attnkit.compat.sdpa import scaled_dot_product_attention
from attnkit.integrations._extras import require
from attnkit.runtime import internals

__all__ = ["Patch", "patch"]

Mode = Literal["dense", "fp8", "sla"]


def patch(model: nn.Module, mode: Mode = "dense", **sla_options: Any) -> "Patch":
    """Makes the model's attention layers run attnkit, until the result's `remove()` or the end of a `with` block.

    Args:
        model: A module such as `pipe.transformer` or `pipe.unet`, or any part of one.
        mode: What self-attention runs: "dense", "fp8" or "sla". Cross-attention is always dense.
        sla_options: For "sla", the arguments of `attnkit.nn.SparseLinearAttention` after `head_dim`. Each
            self-attention layer gets its own, as the submodule `sla`, with the weights of an earlier patch if any.
    """
    require("diffusers")
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a module, such as a pipeline's transformer")
    if mode not in ("dense", "fp8", "sla"):
        raise ValueError(f"mode is {mode!r}; expected 'dense', 'fp8' or 'sla'")
    if sla_options and mode != "sla":
        raise TypeError(f"{', '.join(sla_options)} given with mode {mode!r}; expected mode 'sla'")
    if mode == "sla" and "topk" not in sla_options:
        raise TypeError("topk is missing; mode 'sla' needs the fraction of key blocks to keep")
    layers = [module for module in model.modules() if getattr(module, "processor", None) is not None]
    if not layers:
        raise ValueError(f"model, a {type(model).__name__}, has no diffusers attention layer with a processor")
    if any(hasattr(layer, "_attnkit_forward") for layer in layers):
        raise ValueError("model is already patched; remove that patch first")
    # Whatever can fail comes before the first change.
    forwards = [_Forward(layer, "dense" if _is_cross(layer) else mode, sla_options) for layer in layers]
    for forward in forwards:
        forward.install()
    return Patch(forwards)


class Patch:
    """The undo of a `patch`."""

    def __init__(self, forwards: list["_Forward"]) -> None:
        self._forwards = forwards

    def remove(self) -> None:
        """Restores the layers. SLA weights that are no longer zero stay in the model."""
        while self._forwards:
            self._forwards.pop().remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def _is_cross(layer: nn.Module) -> bool:
    return bool(getattr(layer, "is_cross_attention", False))


class _Forward:
    """Stands in for one layer's `forward`. As an object and not a closure, it follows the layer through a deep copy."""

    def __init__(self, layer: Any, mode: Mode, sla_options: dict[str, Any]) -> None:
        self.layer, self.mode, self.active = layer, mode, False
        self.__wrapped__, self.shadows = layer.forward, "forward" in vars(layer)
        self.processor, self.backend = layer.processor, getattr(layer.processor, "_attention_backend", None)
        self.sla = _sla_for(layer, sla_options) if mode == "sla" else None

    def install(self) -> None:
        from diffusers.models.attention_dispatch import AttentionBackendName

        self.layer.forward = self.layer._attnkit_forward = self
        self.active = True
        if hasattr(self.processor, "_attention_backend"):
            self.processor._attention_backend = AttentionBackendName.NATIVE
        if self.sla is not None:
            vars(self.layer).pop("sla", None)
            self.layer.sla = self.sla

    def remove(self) -> None:
        self.active = False  # a hook that has since wrapped this one goes on calling it
        del self.layer._attnkit_forward
        if self.layer.forward is self and self.shadows:
            self.layer.forward = self.__wrapped__
        elif self.layer.forward is self:
            del self.layer.forward
        if hasattr(self.processor, "_attention_backend"):
            self.processor._attention_backend = self.backend
        if self.sla is not None:
            _set_aside(self.layer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.active:
            return self.__wrapped__(*args, **kwargs)
        if getattr(self.layer.processor, "_parallel_config", None) is not None:
            raise ValueError("the model uses diffusers' context parallelism, which attnkit's patch does not offer")
        catch = _Catch(self.attend)
        with catch:
            result = self.__wrapped__(*args, **kwargs)
        if not catch.caught:
            warnings.warn(
                f"{type(self.layer.processor).__name__} ran without attnkit: it has its own attention code, "
                "or another back end was set after the patch",
                stacklevel=1,
            )
        return result

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """PyTorch's signature and meaning, on (B, H, S, D)."""
        if self.mode == "dense" or query.shape[-2] != key.shape[-2]:  # not every cross-attention layer says so
            return scaled_dot_product_attention(
                query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )
        if self.mode == "fp8":
            options: dict[str, Any] = {"precision": "fp8", "scale": scale, "causal": is_causal, "dropout_p": dropout_p}
            if attn_mask is not None:
                options["bias" if attn_mask.requires_grad else "mask"] = attn_mask
            return attnkit.attention(*(x.transpose(-2, -3) for x in (query, key, value)), **options).transpose(-2, -3)
        if attn_mask is not None or dropout_p or is_causal or scale not in (None, query.shape[-1] ** -0.5):
            raise ValueError(
                f"{type(self.layer).__name__} asks for a mask, dropout, causality or a scale of its own, "
                "which SLA does not offer; use mode 'dense' or 'fp8'"
            )
        return self.layer.sla(query, key, value)


def _sla_for(layer: Any, options: dict[str, Any]) -> nn.Module:
    from attnkit.nn import SparseLinearAttention

    if hasattr(layer, "inner_dim") and hasattr(layer, "heads"):
        head_dim = layer.inner_dim // layer.heads
    elif (head_dim := getattr(layer, "head_dim", None)) is None:
        raise ValueError(f"{type(layer).__name__} has neither head_dim nor inner_dim and heads, which size SLA")
    sla, earlier = SparseLinearAttention(head_dim, **options), getattr(layer, "sla", None)
    if isinstance(earlier, SparseLinearAttention):
        sla.proj_l = earlier.proj_l  # the same parameters, which an optimizer may hold
    elif earlier is not None:
        raise ValueError(f"{type(layer).__name__} already has an attribute sla, a {type(earlier).__name__}")
    return sla.to(next(layer.parameters()).device).train(layer.training)


def _set_aside(layer: Any) -> None:
    """Keeps a layer's SLA weights for a later patch. Those that hold nothing leave its state dict meanwhile."""
    sla = layer.sla
    if any(weight.is_meta or weight.any() for weight in sla.parameters()):  # offloaded weights may hold anything
        sla.register_load_state_dict_pre_hook(_keep_what_is_missing)
    else:
        del layer.sla
        vars(layer)["sla"] = sla


def _keep_what_is_missing(sla: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A model that is not patched takes a checkpoint with no SLA weights."""
    for name, weight in sla.state_dict(prefix=prefix).items():
        state.setdefault(name, weight)


class _Catch(TorchFunctionMode):
    """Sends this thread's calls of `scaled_dot_product_attention` to `attend`."""

    def __init__(self, attend: Callable[..., Tensor]) -> None:
        super().__init__()
        self.attend, self.caught = attend, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (internals.sdpa, nn.functional.scaled_dot_product_attention):  # They differ under our patch.
            func, self.caught = self.attend, True
        elif func is Tensor.unflatten:  # the compiler cannot trace the method from inside a mode
            func = torch.unflatten
        return func(*args, **(kwargs or {}))
