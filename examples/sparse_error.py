"""What each selector, and FP8, costs in accuracy on a language model's own q, k and v. It prints Markdown tables.

    python examples/capture_activations.py capture.safetensors
    python examples/sparse_error.py capture.safetensors

Attention is causal. The density is the share of its scores that are computed, and the error is the norm of the
difference from dense attention in fp32, over that one's norm.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from safetensors import safe_open
from torch import Tensor

import attnkit
from attnkit.sparse import Pattern, similarity_blocks, topk_blocks, vertical_slash


def patterns(q: Tensor, k: Tensor) -> Iterator[tuple[str, str, Pattern]]:
    for keep in (0.05, 0.1, 0.2, 0.4):
        yield "`topk_blocks`", f"`keep={keep}`", topk_blocks(q, k, keep, causal=True)
    for mass, bar in ((0.5, 0.1), (0.9, 0.1), (0.99, 0.1), (0.999, 0.1), (0.9, 0.7)):
        pattern = similarity_blocks(q, k, mass=mass, min_similarity=bar, causal=True)
        yield "`similarity_blocks`", f"`mass={mass}, min_similarity={bar}`", pattern
    for columns, diagonals in ((64, 16), (256, 64), (1000, 64), (256, 256), (1000, 512)):
        pattern = vertical_slash(q, k, columns=columns, diagonals=diagonals)
        yield "`vertical_slash`", f"`columns={columns}, diagonals={diagonals}`", pattern


def causal_density(pattern: Pattern, length: int) -> float:
    visited = pattern.counts(length).bool()
    keys = torch.arange(length, device=visited.device)
    starts = keys[:: pattern.block_q, None]
    seen_by = ((starts + pattern.block_q).clamp(max=length) - starts.maximum(keys)).clamp(min=0)
    return ((visited * seen_by).sum((-2, -1)).double().mean() / seen_by.sum()).item()


def main(
    capture: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="From capture_activations.py.")],
) -> None:
    """Print error against density for each selector, and FP8's error."""
    with safe_open(capture, "pt", device="cuda" if torch.cuda.is_available() else "cpu") as file:
        q, k, v = (file.get_tensor(name) for name in "qkv")
        common = {"causal": True, "scale": float(file.metadata()["scale"])}
    exact = attnkit.attention(q.float(), k.float(), v.float(), **common)

    def errors(**options: Any) -> str:
        difference = attnkit.attention(q, k, v, **common, **options) - exact
        by_head = difference.norm(dim=(1, 3)) / exact.norm(dim=(1, 3))
        return f"{difference.norm() / exact.norm():.1%} | {by_head.max():.1%}"

    print("| selector | setting | density | error | worst head |\n|---|---|--:|--:|--:|")
    for name, setting, pattern in patterns(q, k):
        print(f"| {name} | {setting} | {causal_density(pattern, k.shape[1]):.1%} | {errors(sparsity=pattern)} |")
    print(f"\n| dense, on {q.device.type} | error | worst head |\n|---|--:|--:|")
    print(f'| bf16 | {errors()} |\n| `precision="fp8"` | {errors(precision="fp8")} |')


if __name__ == "__main__":
    typer.run(main)
