"""The mask that travels from a model to its layers.

transformers expects a 4-D tensor, and some models compute with it. So this one has the value of eager attention's
mask, and carries the `Ranges` that say the same. Whatever is computed from it is an ordinary dense mask.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import (
    and_masks,
    bidirectional_mask_function,
    causal_mask_function,
    eager_mask,
    packed_sequence_mask_function,
)
from transformers.utils.import_utils import is_tracing

from attnkit.integrations.transformers.packing import documents_of
from attnkit.integrations.transformers.positions import breaks_in, number_tokens, positions_of_caller
from attnkit.integrations.transformers.ranges import Ranges, describe, present_keys
from attnkit.integrations.transformers.rules import Rule
from attnkit.runtime import internals

# What models, autograd and the compiler ask of a tensor without reading its elements.
_METADATA = frozenset(
    "__len__ _base _is_view device dim dtype element_size get_device grad grad_fn is_conj is_contiguous is_cpu is_cuda "
    "is_floating_point is_inference is_leaf is_meta is_mkldnn is_neg is_nested is_quantized is_sparse layout ndim "
    "numel requires_grad shape size storage_offset stride untyped_storage".split()
)


def create_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Rule = causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **hints: Any,
) -> Tensor | None:
    """The function for `AttentionMaskInterface`."""
    shape = (batch_size, q_length, kv_length)
    present = present_keys(attention_mask, batch_size, kv_length, kv_offset)
    may_be_packed = 1 < q_length == kv_length
    # transformers looks for packed documents only if there is no cache and no padding mask. This covers the rest.
    if q_length > 1 and not is_tracing(present) and not kv_offset and not q_offset:
        positions, is_cross = positions_of_caller()
        if is_cross:
            may_be_packed = False
        elif q_length <= kv_length and number_tokens(positions, batch_size, q_length) and not is_tracing(positions):
            mask_function, may_be_packed = _parted(mask_function, positions.to(device), present, shape), False

    ranges = describe(mask_function, shape, q_offset, kv_offset, present, device)
    hides_nothing = mask_function is bidirectional_mask_function and ranges is not None and not ranges.options
    if hides_nothing and hints.get("allow_is_bidirectional_skip"):
        return None
    dense: Callable[[], Any] = functools.partial(
        eager_mask,
        *shape,
        q_offset=q_offset.clone() if isinstance(q_offset, Tensor) else q_offset,  # a static cache advances it in place
        kv_offset=kv_offset,
        mask_function=mask_function,
        attention_mask=attention_mask,
        dtype=dtype,
        device=device,
        use_vmap=hints.get("use_vmap", False),
    )
    if ranges is None:
        mask = dense()
        if not may_be_packed:
            return mask
        ranges, dense = Ranges(shape, {"mask": mask}, present), mask.detach
    ranges.may_be_packed = may_be_packed and ranges.edges is None and "q_offset" not in ranges.options
    # A plain tensor is the least work for the compiler, which never computes unused elements; and a static cache's
    # decoding step, which `generate` hands to a compiled model, has only one row.
    is_step = q_length == 1 and not hints.get("allow_is_causal_skip", True)
    if is_step or (torch.compiler.is_compiling() and "sparsity" not in ranges.options):
        mask = dense()
        mask.attnkit_ranges = ranges
        return mask
    return LazyMask.of(ranges, dense, dtype, device)


def _parted(rule: Rule, positions: Tensor, present: Tensor | None, shape: tuple[int, int, int]) -> Rule:
    """`rule`, kept within each packed document. Keys past the last query are a static cache's empty slots."""
    batch, queries, keys = shape
    breaks = breaks_in(positions, None if present is None else present[:, :queries], batch)
    if not breaks.any():
        return rule
    documents = documents_of(torch.nn.functional.pad(breaks, (0, keys - queries)))
    return and_masks(rule, packed_sequence_mask_function(documents))


class LazyMask(Tensor):
    """A (B, 1, Sq, Sk) mask whose elements are made only if something asks for them."""

    attnkit_ranges: Ranges | None
    _make: Callable[[], Tensor]
    _is_made: bool

    @classmethod
    def of(cls, ranges: Ranges, make: Callable[[], Tensor], dtype: torch.dtype, device: torch.device | str) -> Tensor:
        batch, queries, keys = ranges.shape
        blank = torch.full((), torch.nan, dtype=dtype, device=device)  # NaN shows if anything reads it by another way
        mask = blank.expand(batch, 1, queries, keys).as_subclass(cls)
        mask.attnkit_ranges, mask._make, mask._is_made = ranges, make, False
        return mask

    def elements(self) -> Tensor:
        """The caller may write to them, and outdate the ranges."""
        if not self._is_made:
            dense, ranges = self._make(), self.attnkit_ranges
            self.attnkit_ranges, self._make, self._is_made = None, lambda: dense, True
            if not torch.compiler.is_compiling():
                warnings.warn(
                    "this model computes with its attention mask, so attnkit builds a dense one; "
                    "layers that have attention code of their own do not run attnkit",
                    stacklevel=1,
                )
            elif ranges is not None and ranges.may_be_packed:  # the layers have yet to part the documents
                self.attnkit_ranges = Ranges(ranges.shape, {"mask": dense}, ranges.present, may_be_packed=True)
        return self._make()

    def _plain(self) -> Tensor:
        """For a part of a graph that can write to no input. Elements that it does not use are never computed."""
        mask = self._make().view(self.shape)
        mask.attnkit_ranges = self.attnkit_ranges  # type: ignore[attr-defined]
        return mask

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = f"{getattr(func, '__name__', '')}"  # torch.compile needs the formatting
        if name in ("__get__", "__set__"):
            name = f"{func.__self__.__name__}"
        with internals.as_plain_tensors():
            if name in _METADATA:
                return func(*args, **kwargs)
            mask = args[0] if args else None
            # Checkpointing detaches a layer's inputs, and a model on several devices moves them.
            if name in ("contiguous", "detach", "to") and isinstance(mask, cls) and not mask._is_made:
                target = func(mask.new_empty(0, 0, 0, 0), *args[1:], **kwargs)
                if target.dtype == mask.dtype and not kwargs.get("copy"):
                    return mask if target.device == mask.device else mask._moved(target.device)
        # torch.compile hands over a call of `checkpoint` as it does any other function of a mask.
        args, kwargs = tree_map_only(cls, cls._plain if "checkpoint" in name else cls.elements, (args, kwargs))
        return func(*args, **kwargs)

    def _moved(self, device: torch.device) -> Tensor:
        assert self.attnkit_ranges is not None
        return self.of(self.attnkit_ranges.to(device), lambda: self._make().to(device), self.dtype, device)
