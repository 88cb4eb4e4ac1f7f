"""Trains a small diffusion transformer with two losses that differentiate through attention twice over.

MeanFlow's target holds the network's own JVP, and a gradient penalty needs the backward of the backward. Each is
trained from the same start with attnkit and with eager attention. The losses agree step by step.

    python examples/meanflow.py [--tokens 4096] [--steps 10]
"""

import argparse
import copy
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from triangle_block import peak_bytes

import attnkit

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
Network = Callable[[Tensor, Tensor, Tensor], Tensor]

PATCH, HEADS, HEAD_SIZE, LAYERS = 8, 2, 32, 2
WIDTH = HEADS * HEAD_SIZE


def eager_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * HEAD_SIZE**-0.5
    return torch.einsum("bhij,bjhd->bihd", scores.softmax(-1), v)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.modulation = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x: Tensor, times: Tensor, attend: Attend) -> Tensor:
        shift, scale = self.modulation(times).chunk(2, -1)
        q, k, v = self.qkv(self.norm(x) * (1 + scale) + shift).unflatten(-1, (3, HEADS, HEAD_SIZE)).unbind(-3)
        x = x + self.out(attend(q, k, v).flatten(-2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    """From noisy patches z at time t, to their mean velocity since time r."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.predict = nn.Linear(PATCH, WIDTH), nn.Linear(WIDTH, PATCH)
        self.times = nn.Sequential(nn.Linear(2, WIDTH), nn.SiLU())
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))

    def forward(self, z: Tensor, r: Tensor, t: Tensor, attend: Attend) -> Tensor:
        x, times = self.embed(z), self.times(torch.cat([t - r, t], -1))
        for block in self.blocks:
            x = block(x, times, attend)
        return self.predict(x)


def meanflow_loss(network: Network, z: Tensor, r: Tensor, t: Tensor, velocity: Tensor) -> Tensor:
    mean, rate = torch.func.jvp(network, (z, r, t), (velocity, torch.zeros_like(r), torch.ones_like(t)))
    return (mean - (velocity - (t - r) * rate).detach()).square().mean()


def penalised_loss(network: Network, z: Tensor, r: Tensor, t: Tensor, velocity: Tensor) -> Tensor:
    guess = network(z := z.detach().requires_grad_(), r, t)
    (slope,) = torch.autograd.grad((guess * velocity).sum(), z, create_graph=True)
    return (guess - velocity).square().mean() + slope.square().mean()


LOSSES = {"MeanFlow": meanflow_loss, "a gradient penalty": penalised_loss}


class Run(NamedTuple):
    losses: list[float]
    seconds: float
    """Of the quickest step."""
    peak: int


def train(model: Transformer, attend: Attend, loss_of: Callable[..., Tensor], batch: list[Tensor], steps: int) -> Run:
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    losses, seconds = [], []

    def step() -> None:
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = loss_of(lambda *x: model(*x, attend), *batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)

    for _ in range(steps - 1):
        step()
    peak = peak_bytes(step, batch[0].device)
    return Run(losses, min(seconds), peak)


def compare(loss: str, tokens: int, steps: int, device: torch.device) -> list[Run]:
    """attnkit's run, and the eager one."""
    torch.manual_seed(0)
    clean = (torch.linspace(0, 20, tokens * PATCH, device=device) * torch.rand(2, 1, device=device)).sin()
    clean, noise = clean.view(2, tokens, PATCH), torch.randn(2, tokens, PATCH, device=device)
    r, t = torch.rand(2, 2, 1, 1, device=device).aminmax(dim=0)
    model, batch = Transformer().to(device), [clean.lerp(noise, t), r, t, noise - clean]
    return [train(copy.deepcopy(model), x, LOSSES[loss], batch, steps) for x in (attnkit.attention, eager_attention)]


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=4096 if device.type == "cuda" else 2048)
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()
    if min(arguments.tokens, arguments.steps) < 1:
        parser.error("--tokens and --steps must be 1 or more")
    for loss in LOSSES:
        ours, eager = compare(loss, arguments.tokens, arguments.steps, device)
        print(f"{loss}: {arguments.tokens} tokens, fp32, on {device}")
        print(f"{'':<12}{'attnkit':>12}{'eager':>12}")
        for step, losses in enumerate(zip(ours.losses, eager.losses, strict=True), 1):
            print(f"{f'loss {step}':<12}{losses[0]:>12.6f}{losses[1]:>12.6f}")
        print(f"{'ms a step':<12}{ours.seconds * 1e3:>12.1f}{eager.seconds * 1e3:>12.1f}")
        print(f"{'peak MiB':<12}{ours.peak / 2**20:>12.1f}{eager.peak / 2**20:>12.1f}\n")


if __name__ == "__main__":
    main()
