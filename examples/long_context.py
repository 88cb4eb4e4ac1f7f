"""Trains a small causal language model on one sequence that is sharded across all the ranks.

    torchrun --nproc-per-node 2 examples/long_context.py [--method ring] [--tokens 2048] [--steps 5] [--check]

It uses NCCL if there is a GPU for each rank, and gloo on the CPU if not. With --check, rank 0 then trains the same
model alone on the whole sequence, and prints those losses too.
"""

import argparse
import functools
import os
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

import attnkit
from attnkit import parallel

VOCABULARY, HEADS, KEY_HEADS, HEAD_SIZE = 64, 8, 2, 16
WIDTH = HEADS * HEAD_SIZE


class Model(nn.Module):
    """Only attention mixes tokens, so every other layer works on a shard as it is."""

    def __init__(self, attend: Callable[..., Tensor]) -> None:
        super().__init__()
        self.attend = attend
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KEY_HEADS) * HEAD_SIZE)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.slopes = nn.Buffer(2.0 ** -torch.arange(1, HEADS + 1))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        q, k, v = self.qkv(x).unflatten(-1, (-1, HEAD_SIZE)).split([HEADS, KEY_HEADS, KEY_HEADS], dim=-2)
        return self.head(x + self.attend(q, k, v, causal=True, alibi_slopes=self.slopes).flatten(-2))


def train(attend: Callable[..., Tensor], inputs: Tensor, targets: Tensor, steps: int, sharded: bool) -> str:
    torch.manual_seed(0)  # the same weights on every rank
    model = Model(attend).to(inputs.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    losses = []
    for _ in range(steps):
        with torch.autocast("cuda", torch.bfloat16, enabled=inputs.is_cuda):
            loss = nn.functional.cross_entropy(model(inputs).mT, targets)
        optimizer.zero_grad()
        loss.backward()
        if sharded:  # The whole loss is the mean of the ranks' losses. DistributedDataParallel would do this too.
            for x in (loss.detach(), *(parameter.grad for parameter in model.parameters())):
                dist.all_reduce(x.div_(dist.get_world_size()))
        optimizer.step()
        losses.append(f"{loss.item():.5f}")
    return " ".join(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--method", choices=["ring", "ulysses"], default="ring")
    parser.add_argument("--tokens", type=int, default=2048, help="a multiple of twice the number of ranks")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--check", action="store_true", help="also train in one process")
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")

    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("cpu:gloo,cuda:nccl")  # with gloo beside NCCL, the checks do not wait for the GPU
    else:
        device = torch.device("cpu")
        dist.init_process_group("gloo")

    # Each token comes four times, so attention has something to learn. Targets are shifted before sharding.
    text = torch.randint(VOCABULARY, (1, arguments.tokens), generator=torch.Generator().manual_seed(0))
    text = text.repeat_interleave(4, dim=1)[:, : arguments.tokens + 1].to(device)
    whole = text[:, :-1], text[:, 1:]
    method = parallel.ring_attention if arguments.method == "ring" else parallel.ulysses_attention
    mine = [parallel.shard(x, zigzag=True) for x in whole]
    losses = train(functools.partial(method, zigzag=True), *mine, arguments.steps, sharded=True)
    if dist.get_rank() == 0:
        print(f"{arguments.method} on {dist.get_world_size()} ranks: {losses}")
        if arguments.check:
            print(f"one process: {train(attnkit.attention, *whole, arguments.steps, sharded=False)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
