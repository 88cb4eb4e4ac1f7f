"""Continuous batching (`generate_batch`), during which a model's implementation goes by another name.

In transformers 5.17 the attention function updates the cache. In later releases the layer has done that already, or
has looked up the pages for it.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.generation.continuous_batching import cache as caches
from transformers.generation.continuous_batching import continuous_api, initialization

from attnkit import attention, attention_with_kvcache

LAYER_UPDATES = not hasattr(initialization, "ensure_decode_fast_path_is_available")
NAME = "attnkit_paged" if LAYER_UPDATES else "paged|attnkit"
ENSURE = "ensure_block_table_is_available" if LAYER_UPDATES else "ensure_decode_fast_path_is_available"
UNSERVED = ("position_bias", "indices", "block_indices")


@functools.cache
def admit_continuous_batching() -> None:
    """transformers goes by an implementation's name. Without "flash" in it, it would put FlashAttention in our place if
    it found that, never read the cache through a table, and budget for masks. Other names are treated as before.
    """
    manager: Any = continuous_api.ContinuousBatchingManager
    switch, ensure = manager.switch_to_cb_friendly_attn, getattr(initialization, ENSURE, None)
    is_flash = initialization.is_flash_attention_requested

    @functools.wraps(switch)
    def switch_and_stay(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation == "attnkit":
            model.set_attn_implementation(NAME)
            self._original_attn_impl = "attnkit"
        elif model.config._attn_implementation != NAME:
            switch(self, model, *args, **kwargs)

    def ensure_for_others(config: Any, cb_config: Any, *args: Any, **kwargs: Any) -> None:
        if config._attn_implementation != NAME and ensure:
            ensure(config, cb_config, *args, **kwargs)
        elif LAYER_UPDATES:
            names = vars(initialization)
            allocators = (names["ATTN_TYPE_TO_ALLOCATOR"][x] for x in names["group_layers_by_attn_type"](config))
            if not all(allocator.supports_block_table for allocator in allocators):
                cb_config.max_blocks_per_request = 0

    @functools.wraps(is_flash)
    def needs_no_mask(config: Any = None, *args: Any, **kwargs: Any) -> bool:
        return getattr(config, "_attn_implementation", None) == NAME or is_flash(config, *args, **kwargs)

    AttentionInterface.register(NAME, attend_updated if LAYER_UPDATES else update_and_attend)
    manager.switch_to_cb_friendly_attn = switch_and_stay
    vars(initialization)[ENSURE] = ensure_for_others
    for module in (initialization, caches):
        vars(module).update(is_flash_attention_requested=needs_no_mask)
    if hasattr(manager, "_create_batch_processor"):
        manager._create_batch_processor = _waiting_for_buffers(manager._create_batch_processor)


def _waiting_for_buffers(create: Any) -> Any:
    """transformers 5.17 clears its input buffers on one stream and fills them on another, with nothing between. Where
    the GPU is busy, the clearing comes last and wipes a batch.
    """

    @functools.wraps(create)
    def create_and_wait(self: Any) -> Any:
        processor = create(self)
        if self.model.config._attn_implementation == NAME and self.model.device.type == "cuda":
            torch.cuda.synchronize(self.model.device)
        return processor

    return create_and_wait


def attend_updated(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    cu_seq_lens_q: Any = None,
    cu_seq_lens_k: Any = None,
    block_table: Tensor | None = None,
    k_cache: Any = None,
    v_cache: Any = None,
    sliding_window: int | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From a step's packed tokens, (1, H, total, D), to (1, total, H, Dv).

    Without a table, `key` and `value` hold the whole sequences. With one they are new, and go into the pages.
    """
    terms = {"attention_mask": attention_mask} | {name: others.get(name) for name in UNSERVED}
    if given := [name for name, x in terms.items() if x is not None]:
        raise ValueError(f"{type(module).__name__} passes {given[0]}, which attnkit's continuous batching cannot take")
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux, "causal": True}
    options["window"] = (sliding_window - 1 if sliding_window else None, None)
    if cu_seq_lens_q is None:  # transformers runs the model once to see what its layers cache.
        return attention(query, key, value, layout="bhsd", **options).transpose(1, 2), None
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    if block_table is None:
        out = attention(q, k, v, layout="thd", cu_seqlens_q=cu_seq_lens_q, cu_seqlens_k=cu_seq_lens_k, **options)
    else:
        options |= {"cache_seqlens": (cu_seq_lens_k - cu_seq_lens_q).diff(), "cu_seqlens_q": cu_seq_lens_q}
        out = attention_with_kvcache(q, k_cache, v_cache, k=k, v=v, block_table=block_table, **options)
    return out[None], None


def update_and_attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    cache: Any = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The same, after doing with `cache` what the layers of later releases do."""
    if cache is None:
        raise ValueError(f"{NAME!r} serves only continuous batching; expected attn_implementation='attnkit'")
    width, window = value.shape[-1], cache.sliding_windows[module.layer_idx]  # 1 stands for no window.
    if width < key.shape[-1]:  # The cache has one head size for both.
        value = F.pad(value, (0, key.shape[-1] - width))
    others["sliding_window"] = window if window > 1 else None
    if isinstance(others["cu_seq_lens_k"], dict):
        others["cu_seq_lens_k"] = others["cu_seq_lens_k"]["sliding_attention" if window > 1 else "full_attention"]
    if others.get("block_table") is None:
        whole = cache.update(key, value, module.layer_idx, others["read_index"], others["write_index"])
        key, value = (x.transpose(0, 1)[None] for x in whole)
    else:
        group, layer = cache.layer_index_to_group_indices[module.layer_idx]
        pages = (x[layer].unflatten(0, (-1, cache.block_size)) for x in (cache.key_cache, cache.value_cache))
        others |= dict(zip(("k_cache", "v_cache"), pages, strict=True), block_table=others["block_table"][group])
    return attend_updated(module, query, key, value, attention_mask, **others)[0][..., :width], None
