"""Sparse-Linear Attention as a module. docs/sparse.md has the details."""

import torch
from torch import Tensor

from attnkit.functional.attention import attention
from attnkit.nn.linear_branch import add_linear_branch
from attnkit.ops.attention.validate import MAX_HEAD_SIZE
from attnkit.ops.checks import flag, integer, require_tensors
from attnkit.sparse import selectors
from attnkit.sparse.sla import checked_feature_map, in_compute_dtype, share_kept


class SparseLinearAttention(torch.nn.Module):
    """Exact attention over each query block's best key blocks, plus projected linear attention. It is not causal.

    The arguments and the state dict are those of the released SLA module. The projection `proj_l` starts at zero, so a
    new module is sparse attention alone.

    Args:
        head_dim: D.
        topk: The fraction of key blocks that each query block attends to exactly. At least one block is kept.
        feature_map: "softmax" over D, "elu" for elu(x) + 1, or "relu".
        BLKQ, BLKK: The queries and keys in a block: 64 or 128.
        use_bf16: Whether fp32 inputs are computed in bf16 or in fp16. Other inputs keep q's dtype.
        tie_feature_map_qk: These feature maps have no weights, so tied and untied are the same.
        linear_keys: The keys of the linear branch: "all", as the released checkpoints expect, or "unselected".
    """

    def __init__(
        self,
        head_dim: int,
        topk: float,
        feature_map: str = "softmax",
        BLKQ: int = 64,
        BLKK: int = 64,
        use_bf16: bool = True,
        tie_feature_map_qk: bool = True,
        *,
        linear_keys: str = "all",
    ) -> None:
        super().__init__()
        if not 1 <= integer(head_dim, "head_dim") <= MAX_HEAD_SIZE:
            raise ValueError(f"head_dim is {head_dim}; expected 1 to {MAX_HEAD_SIZE}")
        if linear_keys not in ("all", "unselected"):
            raise ValueError(f"linear_keys is {linear_keys!r}; expected 'all' or 'unselected'")
        flag(tie_feature_map_qk, "tie_feature_map_qk")
        self.topk, self.feature_map = selectors.fraction(topk, "topk"), checked_feature_map(feature_map)
        self.BLKQ, self.BLKK = selectors.block_size(BLKQ, "BLKQ"), selectors.block_size(BLKK, "BLKK")
        self.use_bf16, self.linear_keys = flag(use_bf16, "use_bf16"), linear_keys
        self.proj_l = torch.nn.Linear(head_dim, head_dim, dtype=torch.float32)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.zeros_(self.proj_l.weight)
        torch.nn.init.zeros_(self.proj_l.bias)

    def extra_repr(self) -> str:
        return ", ".join(f"{x}={getattr(self, x)!r}" for x in ("topk", "feature_map", "BLKQ", "BLKK", "linear_keys"))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, return_sparsity: bool = False) -> Tensor | tuple[Tensor, float]:
        """q (B, H, Sq, D), k and v (B, Hk, Sk, D) give a tensor like q. `return_sparsity` adds the fraction kept."""
        require_tensors(q=q, k=k, v=v)
        dtype, (q, k, v) = q.dtype, in_compute_dtype(q, k, v, self.use_bf16)
        if not isinstance(self.proj_l, torch.nn.Linear):  # It is never called, so an adapter would have no effect.
            raise TypeError(f"proj_l is a {type(self.proj_l)}; expected a torch.nn.Linear, with any adapter merged in")
        weight, bias = self.proj_l.weight, self.proj_l.bias
        for name, x in (("q", q), ("k", k), ("v", v)):
            if x.dim() != 4 or x.shape[-1] != len(weight):
                raise ValueError(f"{name} has shape {tuple(x.shape)}; expected (B, H, S, {len(weight)})")
        if weight.device != q.device:
            raise ValueError(f"proj_l is on device {weight.device}; expected q's device, {q.device}")
        with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
            pattern = selectors.topk_blocks(q, k, self.topk, layout="bhsd", block_q=self.BLKQ, block_k=self.BLKK)
            out = attention(q, k, v, layout="bhsd", sparsity=pattern)
            skipped = pattern if self.linear_keys == "unselected" else None
            out = add_linear_branch(out, q, k, v, weight, bias, self.feature_map, skipped).to(dtype)
        return (out, share_kept(self.topk, k.shape[2], self.BLKK)) if return_sparsity else out
