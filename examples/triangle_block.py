"""Trains an Evoformer-style pair block twice from the same start: with attnkit's triangle attention, and eagerly.

The losses agree step by step. The eager form holds N^3 scores for each head, and attnkit's holds none.

    python examples/triangle_block.py [--residues 256] [--steps 10]
"""

import argparse
import copy
import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

import attnkit

Attend = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]

CHANNELS, HEADS, HEAD_SIZE = 32, 4, 16


def eager_triangle_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    scores = q @ k.mT * q.shape[-1] ** -0.5 + bias
    return scores.masked_fill(~mask, -1e9).softmax(-1) @ v


class TriangleAttention(nn.Module):
    """Pair (i, j) attends to the pairs (i, k), with a bias from the triangle's third edge, (j, k)."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(CHANNELS)
        self.qkv = nn.Linear(CHANNELS, 3 * HEADS * HEAD_SIZE, bias=False)
        self.bias = nn.Linear(CHANNELS, HEADS, bias=False)
        self.gate = nn.Linear(CHANNELS, HEADS * HEAD_SIZE)
        self.out = nn.Linear(HEADS * HEAD_SIZE, CHANNELS)

    def forward(self, pair: Tensor, mask: Tensor, attend: Attend) -> Tensor:
        """pair is (B, N, N, C), and mask (B, N, N)."""
        pair = self.norm(pair)
        q, k, v = self.qkv(pair).unflatten(-1, (3, HEADS, HEAD_SIZE)).permute(3, 0, 1, 4, 2, 5)  # (B, N, H, N, D)
        bias = self.bias(pair).permute(0, 3, 1, 2)[:, None]  # (B, 1, H, N, N)
        mixed = attend(q, k, v, bias, mask[:, :, None, None, :]).transpose(2, 3).flatten(-2)
        return self.out(self.gate(pair).sigmoid() * mixed)


class PairBlock(nn.Module):
    """From noisy distances to clean ones, by attention around each pair's starting node and then its ending node."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.predict = nn.Linear(1, CHANNELS), nn.Linear(CHANNELS, 1)
        self.starting, self.ending = TriangleAttention(), TriangleAttention()

    def forward(self, distances: Tensor, mask: Tensor, attend: Attend) -> Tensor:
        pair = self.embed(distances[..., None])
        pair = pair + self.starting(pair, mask, attend)
        pair = pair + self.ending(pair.transpose(1, 2), mask.mT, attend).transpose(1, 2)
        return self.predict(pair)[..., 0]


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most that PyTorch allocates during `work`, beyond what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        work()
    events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def train(
    model: PairBlock, attend: Attend, noisy: Tensor, clean: Tensor, mask: Tensor, steps: int
) -> tuple[list[float], int]:
    """Each step's loss, and the peak memory of the last."""
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    losses = []

    def step() -> None:
        optimizer.zero_grad()
        loss = (model(noisy, mask, attend) - clean)[mask].square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    for _ in range(steps - 1):
        step()
    return losses, peak_bytes(step, noisy.device)


def compare(residues: int, steps: int, device: torch.device) -> dict[str, tuple[list[float], int]]:
    torch.manual_seed(0)
    points = torch.randn(1, residues, 3, device=device)
    clean = torch.cdist(points, points)
    noisy = clean + 0.3 * torch.randn_like(clean)
    present = torch.arange(residues, device=device)[None] < residues - residues // 8  # The rest is padding.
    mask = present[:, :, None] & present[:, None, :]
    model = PairBlock().to(device)
    forms = {"attnkit": attnkit.triangle_attention, "eager": eager_triangle_attention}
    return {name: train(copy.deepcopy(model), attend, noisy, clean, mask, steps) for name, attend in forms.items()}


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--residues", type=int, default=256 if device.type == "cuda" else 128)
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()
    if min(arguments.residues, arguments.steps) < 1:
        parser.error("--residues and --steps must be 1 or more")
    (ours, our_peak), (eager, eager_peak) = compare(arguments.residues, arguments.steps, device).values()
    print(f"{arguments.residues} residues, fp32, on {device}")
    print(f"{'':<12}{'attnkit':>12}{'eager':>12}")
    for step, losses in enumerate(zip(ours, eager, strict=True), 1):
        print(f"{f'loss {step}':<12}{losses[0]:>12.6f}{losses[1]:>12.6f}")
    print(f"{'peak MiB':<12}{our_peak / 2**20:>12.1f}{eager_peak / 2**20:>12.1f}")


if __name__ == "__main__":
    main()
