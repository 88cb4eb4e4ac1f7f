"""`flash_attn.utils.distributed`. The file runs itself as two ranks."""

import subprocess
import sys

import torch
import torch.distributed as dist

from attnkit.compat.flash_attn.utils import distributed


def check(rank):
    xs, douts = torch.arange(16.0).view(2, 4, 2), torch.arange(32.0).view(2, 8, 2) ** 2
    mine = slice(2 * rank, 2 * rank + 2)
    for function, dout, want, gradient in [
        (distributed.all_gather, douts[rank], xs.flatten(0, 1), douts.sum(0).chunk(2)[rank]),
        (distributed.reduce_scatter, douts[rank, :2], xs.sum(0)[mine], douts[:, :2].flatten(0, 1)),
        (distributed.all_reduce, douts[rank, :4], xs.sum(0), douts[rank, :4]),
    ]:
        x = xs[rank].clone().requires_grad_()
        out = function(x * 1, None)
        torch.testing.assert_close((out, *torch.autograd.grad(out, x, dout)), (want, gradient))

    layer = torch.nn.Linear(2, 3)
    for x in layer.parameters():
        x.data, x.grad = torch.full_like(x, 5 + rank), torch.full_like(x, 1 + rank)
    layer.bias._shared_params = layer.weight._sequence_parallel = True
    distributed.sync_shared_params(layer, dist.group.WORLD)
    distributed.allreduce_sequence_parallel_grad(layer, None)
    found = [x.unique().item() for x in (layer.bias, layer.weight, layer.weight.grad, layer.bias.grad)]
    assert found == [5, 5 + rank, 3, 1 + rank]


def test_collectives_on_two_ranks(tmp_path):
    commands = [[sys.executable, "-P", __file__, str(rank), (tmp_path / "store").as_uri()] for rank in range(2)]
    ranks = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for command in commands]
    try:
        for rank in ranks:
            errors = rank.communicate(timeout=120)[1]
            assert rank.returncode == 0, errors
    finally:
        for rank in ranks:
            rank.kill()


def test_a_dimension_is_dealt_out_in_units():
    assert [distributed.get_dim_for_local_rank(56, 3, rank, 8) for rank in range(3)] == [24, 16, 16]


if __name__ == "__main__":
    dist.init_process_group("gloo", sys.argv[2], rank=int(sys.argv[1]), world_size=2)
    check(dist.get_rank())
    dist.destroy_process_group()
