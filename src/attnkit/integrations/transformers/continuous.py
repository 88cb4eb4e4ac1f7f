"""Continuous batching (`generate_batch`), during which a model's implementation is named "paged|attnkit"."""

import functools
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, __version__
from transformers.generation.continuous_batching import cache as caches
from transformers.generation.continuous_batching import continuous_api, initialization

from attnkit import attention, attention_with_kvcache

NAME = "paged|attnkit"
UNSERVED = ("position_bias", "indices", "block_indices")
IS_KNOWN = hasattr(initialization, "ensure_decode_fast_path_is_available")
"""Later releases have rebuilt continuous batching."""


@functools.cache
def admit_continuous_batching() -> None:
    """transformers goes by an implementation's name. Without "flash" in it, it would put FlashAttention in our place if
    it found that, never read the cache through a table, and budget for masks. Other names are treated as before.
    """
    manager: Any = continuous_api.ContinuousBatchingManager
    switch = manager.switch_to_cb_friendly_attn

    @functools.wraps(switch)
    def switch_and_stay(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != "attnkit":
            switch(self, model, *args, **kwargs)
        elif IS_KNOWN:
            model.set_attn_implementation(NAME)
            self._original_attn_impl = "attnkit"
        else:
            raise NotImplementedError(
                f"attnkit does not serve the continuous batching of transformers {__version__}; expected that of 5.17"
            )

    manager.switch_to_cb_friendly_attn = switch_and_stay
    if not IS_KNOWN:
        return
    AttentionInterface.register(NAME, attend_paged)
    ensure, is_flash = initialization.ensure_decode_fast_path_is_available, initialization.is_flash_attention_requested

    @functools.wraps(ensure)
    def ensure_for_others(config: Any, *args: Any, **kwargs: Any) -> None:
        if config._attn_implementation != NAME:
            ensure(config, *args, **kwargs)

    @functools.wraps(is_flash)
    def needs_no_mask(config: Any = None, *args: Any, **kwargs: Any) -> bool:
        return getattr(config, "_attn_implementation", None) == NAME or is_flash(config, *args, **kwargs)

    vars(initialization).update(ensure_decode_fast_path_is_available=ensure_for_others)
    for module in (initialization, caches):
        vars(module).update(is_flash_attention_requested=needs_no_mask)


def attend_paged(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    cache: Any = None,
    cu_seq_lens_q: Any = None,
    cu_seq_lens_k: Any = None,
    block_table: Tensor | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From a step's packed tokens, (1, H, total, D), to (1, total, H, Dv). Their keys and values go into `cache`."""
    if cache is None:
        raise ValueError(f"{NAME!r} serves only continuous batching; expected attn_implementation='attnkit'")
    terms = {"attention_mask": attention_mask} | {name: others.get(name) for name in UNSERVED}
    if given := [name for name, x in terms.items() if x is not None]:
        raise ValueError(f"{type(module).__name__} passes {given[0]}, which attnkit's continuous batching cannot take")
    width = value.shape[-1]
    if width < key.shape[-1]:  # The cache has one head size for both.
        value = F.pad(value, (0, key.shape[-1] - width))
    reach = cache.sliding_windows[module.layer_idx] - 1  # 0 stands for no window.
    if isinstance(cu_seq_lens_k, dict):
        cu_seq_lens_k = cu_seq_lens_k["sliding_attention" if reach else "full_attention"]
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux, "cu_seqlens_q": cu_seq_lens_q}
    options |= {"causal": True, "window": (reach or None, None)}

    q = query[0].transpose(0, 1)
    if block_table is None:
        k, v = cache.update(key, value, module.layer_idx, others["read_index"], others["write_index"])
        out = attention(q, k, v, layout="thd", cu_seqlens_k=cu_seq_lens_k, **options)
    else:
        group, layer = cache.layer_index_to_group_indices[module.layer_idx]
        k_pages, v_pages = (x[layer].unflatten(0, (-1, cache.block_size)) for x in (cache.key_cache, cache.value_cache))
        options |= {"k": key[0].transpose(0, 1), "v": value[0].transpose(0, 1), "block_table": block_table[group]}
        out = attention_with_kvcache(
            q, k_pages, v_pages, cache_seqlens=(cu_seq_lens_k - cu_seq_lens_q).diff(), **options
        )
    return out[None, ..., :width], None
