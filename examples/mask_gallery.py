"""A gallery of masks and a learned bias, drawn and timed beside compiled FlexAttention. It prints a Markdown table.

    python examples/mask_gallery.py --picture gallery.png

A time is that of the forward and the backward together. FlexAttention has no backward on a CPU, and sits out there.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import attnkit
from attnkit.sparse import Pattern
from attnkit.tools.timing import race

Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
PIXELS = 256


def documents(length: int, device: str) -> Rule:
    ends = (torch.tensor([0.05, 0.3, 0.38, 0.7, 0.9], device=device) * length).long()
    document = torch.bucketize(torch.arange(length, device=device), ends, right=True).int()
    return lambda b, h, i, j: (document[i] == document[j]) & (j <= i)


def prefix_lm(length: int, device: str) -> Rule:
    prefix = length // 4
    return lambda b, h, i, j: (j < prefix) | (j <= i)


def neighbours_2d(length: int, device: str) -> Rule:
    width = math.isqrt(length)
    reach = max(width // 10, 1)
    return lambda b, h, i, j: ((i // width - j // width).abs() <= reach) & ((i % width - j % width).abs() <= reach)


def neighbours_3d(length: int, device: str) -> Rule:
    frame = max(length // 8, 1)
    in_frame = neighbours_2d(frame, device)
    return lambda b, h, i, j: ((i // frame - j // frame).abs() <= 1) & in_frame(b, h, i % frame, j % frame)


def block_diffusion(length: int, device: str) -> Rule:
    """A noised copy of the tokens, then a clean one. A block sees itself, and the clean blocks before it."""
    half, size = length // 2, max(length // 32, 1)

    def rule(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        own, other = i % half // size, j % half // size
        return ((own == other) & ((i < half) == (j < half))) | ((j >= half) & (other < own))

    return rule


def tree(length: int, device: str) -> Rule:
    """A binary tree of 15 runs of tokens, in breadth-first order. A token sees its ancestors and its own run's past."""
    node = torch.arange(length, device=device) * 15 // length + 1
    depth = node.float().log2().long()
    return lambda b, h, i, j: (j <= i) & (node[i] >> (depth[i] - depth[j]).clamp(min=0) == node[j])


def causal(length: int, device: str) -> Rule:
    return lambda b, h, i, j: j <= i


MASKS = {
    "documents": documents,
    "prefix LM": prefix_lm,
    "2-D neighbourhood": neighbours_2d,
    "3-D neighbourhood": neighbours_3d,
    "block diffusion": block_diffusion,
    "tree": tree,
    "learned relative bias": causal,
}


def relative_bias(table: Tensor) -> Callable[..., Tensor]:
    reach = table.shape[1] - 1
    return lambda score, b, h, i, j: score + table[h, (i - j).clamp(0, reach)]


def drawing(rule: Rule, score_mod: Any, length: int, device: str) -> Tensor:
    """A sample of the scores: NaN where hidden, and otherwise what the first head adds."""
    at = torch.arange(0, length, max(length // PIXELS, 1) | 1, device=device)  # An odd step shows every column.
    zero, i, j = at[0], at[:, None], at
    added = torch.zeros(len(at), len(at), device=device)
    added = score_mod(added, zero, zero, i, j).detach() if score_mod else added
    return added.masked_fill(~rule(zero, zero, i, j), math.nan).cpu()


def measure(rule: Rule, pattern: Pattern, score_mod: Any, leaves: list[Tensor]) -> list[str]:
    """The two times, their ratio, and how far apart the results are."""
    q, k, v = leaves[:3]
    dout, length = torch.randn_like(q), q.shape[2]

    def both_passes(attend: Callable[[], Tensor]) -> Callable[[], list[Tensor]]:
        return lambda: [out := attend(), *torch.autograd.grad(out, leaves, dout)]

    calls = {
        "ours": both_passes(lambda: attnkit.attention(q, k, v, layout="bhsd", sparsity=pattern, score_mod=score_mod))
    }
    note = "not run"
    if q.is_cuda:
        torch.compiler.reset()
        blocks = torch.compile(create_block_mask)(rule, None, None, length, length, q.device)
        compiled: Any = torch.compile(flex_attention, dynamic=False)
        theirs = both_passes(lambda: compiled(q, k, v, score_mod, blocks))
        try:
            pairs = zip(calls["ours"](), theirs(), strict=True)
            apart = max(((x - y).float().norm() / y.float().norm()).item() for x, y in pairs)
            calls["flex"] = theirs
        except RuntimeError as error:  # Its backward may not fit in shared memory.
            note = f"failed: {type(error).__name__}"
    times = {name: x.seconds * 1e3 for name, x in race(calls, device=q.device, graph_below=0).items()}
    if "flex" not in times:
        return [f"{times['ours']:.2f}", note, "", ""]
    return [f"{times['ours']:.2f}", f"{times['flex']:.2f}", f"{times['flex'] / times['ours']:.2f}", f"{apart:.1e}"]


def main(
    length: Annotated[int, typer.Option(min=16, help="Tokens.")] = 16384 if torch.cuda.is_available() else 1024,
    heads: Annotated[int, typer.Option(min=1)] = 16,
    picture: Annotated[Path | None, typer.Option(help="Where to draw the masks.")] = None,
) -> None:
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    qkv = [torch.randn(1, heads, length, 128, device=device, dtype=dtype, requires_grad=True) for _ in range(3)]
    table = torch.linspace(2, 0, 256, device=device).repeat(heads, 1).requires_grad_()
    figure = Figure(figsize=(2.4 * len(MASKS), 2.7), layout="constrained")
    print("| mask | blocks visited | attnkit, ms | Flex, ms | speed over Flex | relative difference |")
    print("|---|--:|--:|--:|--:|--:|")
    for (name, make), axes in zip(MASKS.items(), figure.subplots(1, len(MASKS)), strict=True):
        rule, score_mod = make(length, device), relative_bias(table) if make is causal else None
        pattern = Pattern.from_function(rule, length, length, device=device)
        cells = measure(rule, pattern, score_mod, [*qkv, table] if score_mod else qkv)
        print(f"| {name} | {pattern.density():.0%} | {' | '.join(cells)} |", flush=True)
        axes.imshow(drawing(rule, score_mod, length, device), vmin=0, vmax=2, interpolation="nearest")
        axes.set(title=name, xticks=[], yticks=[])
    if picture:
        figure.savefig(picture)


if __name__ == "__main__":
    typer.run(main)
