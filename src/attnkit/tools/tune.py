"""Finds the portable kernels' tile sizes for this GPU, and writes them to their table.

python -m attnkit.tools.tune
"""

import json
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, NamedTuple
from unittest import mock

import torch
import typer

from attnkit.backends.triton import tuning
from attnkit.backends.triton.tuning import Tiles
from attnkit.ops.attention import operators, planner, validate
from attnkit.runtime import plan_cache
from attnkit.runtime.launch import Launch
from attnkit.runtime.machine import Machine, machine_of
from attnkit.runtime.plan import Plan
from attnkit.runtime.plan_cache import Tensors
from attnkit.tools.exact import exact_attention
from attnkit.tools.files import check_writable, write_whole
from attnkit.tools.timing import race

RESULTS = {"forward": {"out": 0}, "dq": {"dq": 0}, "dkdv": {"dk": 1, "dv": 2}}
"""What each kernel makes, and where that stands in its plan's results."""
LENGTH = 4096
TOLERANCE = 0.01

CALL = {"right": 0, "backend": "triton", "want_dbias": False}


class Trial(NamedTuple):
    kernel: str
    head_size: int
    tiles: Tiles


def trials(kernel: str, head_size: int) -> Iterator[Trial]:
    """Those whose sums and scores leave a thread some of its 255 registers."""
    for tiles in map(Tiles._make, product((32, 64, 128), (32, 64, 128), (4, 8), (2, 3))):
        sums, scores = head_size * (2 if kernel == "dkdv" else 1), tiles.streamed * (1 if kernel == "forward" else 2)
        if 48 <= tiles.owned * (sums + scores) // (32 * tiles.warps) <= 192:
            yield Trial(kernel, head_size, tiles)


def plan_of(trial: Trial, machine: Machine, tensors: Tensors) -> Plan | None:
    """A causal call under a table that holds the trial's tiles. None if they do not fit the card."""
    table, row_bytes = tuning.table_of(machine), 2 * trial.head_size
    with mock.patch.object(tuning, "table_of", lambda _: {row_bytes: table[row_bytes] | {trial.kernel: trial.tiles}}):
        problem = validate.problem_of(machine, plan_cache.views_of(tensors), CALL)
        if tuning.choose_tiles(problem, trial.kernel) != trial.tiles:
            return None
        return plan_cache.plan_for(
            planner.forward if trial.kernel == "forward" else planner.backward, tensors, CALL, machine
        )


def _inputs(head_size: int, device: str) -> Tensors:
    """For both passes. v stands in for dout."""
    q, k, v = (torch.randn(4, LENGTH, 2048 // head_size, head_size, dtype=torch.bfloat16, device=device) for _ in "qkv")
    out, lse, *_ = operators.forward({"q": q, "k": k, "v": v}, CALL)
    return {"q": q, "k": k, "v": v, "dout": v, "out": out, "lse": lse}


def _compile(machine: Machine, trial: Trial) -> bool:
    """Fills Triton's cache. Returns whether the trial can run."""
    plan = plan_of(trial, machine, _inputs(trial.head_size, "meta"))
    launches = [step for step in plan.steps if isinstance(step, Launch)] if plan else []
    return bool(launches) and all(step.compiled.metadata.shared <= machine.shared_memory for step in launches)


def _fastest(runnable: list[Trial], machine: Machine) -> Tiles:
    """Of trials for one kernel and head size. A wrong result is an error, and not merely a loser."""
    kernel, head_size, _ = runnable[0]
    tensors = _inputs(head_size, "cuda")
    exact = exact_attention(*(tensors[name][:1, :, :1] for name in ("q", "k", "v", "dout")), causal=True)
    calls = {}
    for trial in runnable:
        plan = plan_of(trial, machine, tensors)
        assert plan
        calls[trial.tiles] = partial(lambda plan: plan.run([*tensors.values()], plan.data), plan)
        results = calls[trial.tiles]()
        for name, at in RESULTS[kernel].items():
            if not (error := (results[at][:1, :, :1] - exact[name]).norm() / exact[name].norm()) < TOLERANCE:
                raise RuntimeError(f"{trial} gives {name} a relative error of {error:.3g}")
    timings = race({str(tiles): call for tiles, call in calls.items()})
    return min(calls, key=lambda tiles: timings[str(tiles)].seconds)


def save(path: Path, machine: Machine, found: dict[int, dict[str, Tiles]]) -> None:
    """Replaces these rows of this GPU's table, and keeps all else."""
    tables = json.loads(path.read_text())
    tables.setdefault(str(machine.arch), {}).update({str(size): row for size, row in found.items()})
    rows = {name: (f"  {json.dumps(size)}: {json.dumps(row)}" for size, row in x.items()) for name, x in tables.items()}
    blocks = [f" {json.dumps(name)}: {{\n" + ",\n".join(lines) + "\n }" for name, lines in rows.items()]
    write_whole(path, ("{\n" + ",\n".join(blocks) + "\n}\n").encode())


def tune(head_size: Annotated[list[int] | None, typer.Option(help="64, 128 or 256. By default all.")] = None) -> None:
    """Times the portable kernels under every sensible tile size, and keeps the fastest for this kind of GPU."""
    sizes = head_size or [64, 128, 256]
    if not set(sizes) <= {64, 128, 256}:
        raise typer.BadParameter(f"the head sizes are {sizes}; expected 64, 128 or 256")
    if not torch.cuda.is_available():
        raise typer.BadParameter("tuning needs a GPU, and PyTorch finds none")
    check_writable(tuning.TABLES)
    machine = machine_of(torch.device("cuda", torch.cuda.current_device()))
    every = [trial for size, kernel in product(sizes, RESULTS) for trial in trials(kernel, size)]
    typer.echo(f"Compiling {len(every)} trials.")
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        runnable = [x for x, fits in zip(every, pool.map(partial(_compile, machine), every), strict=True) if fits]
    for size in sizes:
        row = dict(tuning.table_of(machine)[2 * size])
        for kernel in RESULTS:
            if own := [trial for trial in runnable if trial[:2] == (kernel, size)]:
                row[kernel] = _fastest(own, machine)
            typer.echo(f"head size {size}, {kernel}: {row[kernel]}")
        save(tuning.TABLES, machine, {2 * size: row})
    typer.echo(f"Wrote {tuning.TABLES}")


if __name__ == "__main__":
    typer.run(tune)
