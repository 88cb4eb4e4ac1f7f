"""The `attnkit` command: its arguments and their checks. The work is in the modules beside this one."""

import math
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from typer import Argument, Option
from typer.core import TyperGroup

from attnkit.backends import dispatch
from attnkit.tools import accuracy as errors
from attnkit.tools import demo as demonstration
from attnkit.tools import system_info
from attnkit.tools.bench.command import run_suites
from attnkit.tools.bench.report import Report, show_suite
from attnkit.tools.bench.suites import SUITES, select
from attnkit.tools.files import check_writable, unused
from attnkit.tools.tables import show, show_table

RESULTS = Path("attnkit-bench.json")
LONGEST = 2**20  # tokens in `accuracy`, whose fp64 reference takes time in the square of the length


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """A value that Typer refuses is reported as those that we refuse are."""
        with _usage_errors(typer.BadParameter):
            return super().invoke(ctx)


app = typer.Typer(
    cls=_Commands,
    help="Fused attention kernels for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # a program under `attnkit run` keeps its ordinary traceback
)


class Distribution(StrEnum):
    RANDOM_NORM = "random-norm"
    NORMAL = "normal"


class Dtype(StrEnum):
    BF16 = "bf16"
    FP16 = "fp16"
    FP32 = "fp32"


class Device(StrEnum):
    CPU = "cpu"
    CUDA = "cuda"


@contextmanager
def _usage_errors(*kinds: type[Exception]) -> Iterator[None]:
    """Ends with one line and status 2. By default, for a bad value, a bad path or a size that does not fit."""
    kinds = kinds or (ValueError, OSError, MemoryError, torch.OutOfMemoryError)
    try:
        yield
    except kinds as error:
        message = error.format_message() if isinstance(error, typer.BadParameter) else str(error)
        typer.echo(f"attnkit: {' '.join(message.splitlines()) or type(error).__name__}", err=True)
        raise typer.Exit(2) from error


@app.command()
def demo() -> None:
    """Run one forward and backward on the best device, beside PyTorch's."""
    if not demonstration.demo():
        raise typer.Exit(1)


@app.command()
def info() -> None:
    """Show the hardware, the libraries, and which back ends can run here."""
    for name, value in (system_info.hardware() | system_info.libraries()).items():
        show(f"{name + ':':16}{value}")
    for name, reason in dispatch.availability().items():
        show(f"{f'backend {name}:':16}{'available' if reason is None else f'unavailable: {reason}'}")


@app.command()
def accuracy(
    inputs: Annotated[Distribution | None, Option(help="Random inputs.", show_default="random-norm")] = None,
    file: Annotated[Path | None, Option(help="Take q, k and v from this safetensors file instead.")] = None,
    lengths: Annotated[
        str | None, Option(help="Comma-separated.", show_default="768,1536,3072; a file's quarter, half and whole")
    ] = None,
    head_size: Annotated[int | None, Option(min=1, max=512, help="Of random inputs.", show_default="64")] = None,
    causal: Annotated[bool | None, Option("--causal/--full", show_default="full, or what the file says")] = None,
    dtype: Annotated[Dtype | None, Option(show_default="bf16, or the file's")] = None,
    backend: Annotated[str | None, Option(help="Force a back end: cpu, triton or hopper.")] = None,
    device: Annotated[Device | None, Option(show_default="the best that the back end can use")] = None,
) -> None:
    """Measure the error against fp64 of the output and each gradient, beside PyTorch's."""
    with _usage_errors():
        sizes = None if lengths is None else _lengths(lengths)
        where = _device_for(backend, device)
        if file is None:
            distribution = inputs or Distribution.RANDOM_NORM
            shapes = [(2, length, 2, head_size or 64) for length in sizes or (768, 1536, 3072)]
            errors.check_memory(max(shapes), where)
            samples = (errors.random_sample(distribution, shape, bool(causal)) for shape in shapes)
            source, precision = f"{distribution} inputs", errors.DTYPES[dtype or Dtype.BF16]
        elif inputs or head_size:
            raise ValueError("--inputs and --head-size describe random inputs, and cannot go with --file")
        else:
            whole = errors.load_sample(file, causal)
            sizes = sizes or sorted({math.ceil(whole.length / n) for n in (4, 2, 1)})
            errors.check_memory(whole.prefix(max(sizes)).q.shape, where)
            samples = (whole.prefix(n) for n in sizes)
            source, precision = str(file), errors.DTYPES[dtype] if dtype else whole.q.dtype
        rows = []
        for sample in samples:  # one at a time in memory
            rows += errors.measure(sample, where, precision, backend)

    batch, _, heads, size = sample.q.shape
    shape = f"batch {batch}, {heads} heads over {sample.k.shape[2]}, D {size}"
    show(system_info.headline(system_info.hardware(), system_info.libraries()))
    show(f"{source}: {shape}, {'causal' if sample.causal else 'full'}, {precision}, on {where}", "bold")
    errors.show_errors(rows)
    if not all(math.isfinite(row.ours[0]) for row in rows):
        raise typer.Exit(1)


@app.command()
def bench(
    suites: Annotated[
        list[str] | None,
        Argument(help=f"all, {', '.join(SUITES)}.", show_default="forward and backward; cpu without a GPU"),
    ] = None,
    entrants: Annotated[str | None, Option(help="Only these, comma-separated: attnkit,cudnn.")] = None,
    case: Annotated[
        list[str] | None, Option(help="Only cases whose name has all these words: 'D128 causal 4k'. Repeatable.")
    ] = None,
    jobs: Annotated[int, Option(min=0, max=1024, help="First compile every kernel, in this many processes.")] = 0,
    time_scale: Annotated[float, Option(help="Multiplies the time spent timing.")] = 1.0,
    timeout: Annotated[float, Option(help="Seconds after which an entrant counts as hung.")] = 120.0,
    output: Annotated[
        Path | None, Option(help="The JSON file to write.", show_default=f"{RESULTS}, numbered if that exists")
    ] = None,
    plot: Annotated[Path | None, Option(help="A .png, .svg or .pdf.", show_default="the JSON's name, as .png")] = None,
    load: Annotated[Path | None, Option(help="Measure nothing: print and plot this saved run.")] = None,
    list_cases: Annotated[bool, Option("--list", help="Measure nothing: list the cases and their entrants.")] = False,
) -> None:
    """Check attnkit and its peers against fp64, then time them. Exits with 1 if attnkit is wrong or fails."""
    with _usage_errors():
        if load and (suites or entrants or case or list_cases):
            raise ValueError("--load shows a whole saved run, and takes no suites, --entrants, --case or --list")
        names = [name.strip() for name in entrants.split(",")] if entrants is not None else []
        if list_cases:
            chosen = select(suites or ["all"], names, case or [], any_machine=True)
            rows = [[s.name, c.label, ",".join(x.name for x in c.entrants)] for s in chosen for c in s.cases]
            show_table(["suite", "case", "entrants"], rows, labels=3)
            return
        for option, value, most in (("--time-scale", time_scale, 1e3), ("--timeout", timeout, 1e6)):
            if not 0 < value <= most:
                raise ValueError(f"{option} must be above 0 and at most {most:g}, got {value}")
        saved = Report.load(load) if load else None
        if not load:
            chosen = select(suites or [], names, case or [])
            check_writable(output or RESULTS)
        results = load or output or RESULTS
        picture = plot or results.with_suffix(".png")
        if picture.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise ValueError(f"--plot must end in .png, .svg or .pdf, got {picture}")
        if picture.resolve() == results.resolve():
            raise ValueError(f"the plot would overwrite the results in {picture}")
        check_writable(picture)

    from attnkit.tools.bench.plot import save_plot

    # Only a file that the user named is ever replaced.
    with _usage_errors(OSError), nullcontext(results) if load or output else unused(results, ".png") as results:
        report = saved or run_suites(chosen, results, jobs=jobs, time_scale=time_scale, timeout=timeout)
        if saved:
            show(saved.headline)
            for suite in saved.suites:
                show_suite(suite)
        with nullcontext(plot) if plot else unused(results.with_suffix(".png")) as picture:
            save_plot(report, picture)
    show(f"\nWrote {picture}." if saved else f"\nWrote {results} and {picture}.")
    if report.faults:
        show(f"attnkit was wrong or failed in {len(report.faults)} of its results.", "red")
        raise typer.Exit(1)


# Parsing stops at the target, so that whatever follows it, --help included, belongs to the program.
@app.command(context_settings={"allow_interspersed_args": False})
def run(
    target: Annotated[str, Argument(metavar="SCRIPT", help="A Python file, or with -m a module.")],
    args: Annotated[list[str] | None, Argument(help="Passed to the program untouched.")] = None,
    module: Annotated[bool, Option("-m", help="Run a module, as `python -m` does.")] = False,
    quiet: Annotated[bool, Option("--quiet", help="Do not say at exit what served the calls.")] = False,
) -> None:
    """Run a program written for flash-attn, SDPA, cuEquivariance, FlagGems or Uni-Core on attnkit, unchanged."""
    from attnkit.tools.run import run_program

    run_program(target, args or [], module=module, quiet=quiet)


def _lengths(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and 0 < float(word) <= LONGEST for word in words):
        given = reprlib.repr(text)
        raise ValueError(f"--lengths takes positive integers up to {LONGEST} with commas between them, got {given}")
    return [int(word) for word in words]


def _device_for(backend: str | None, device: Device | None) -> torch.device:
    if backend is not None:
        reasons = dispatch.availability()
        if backend not in reasons:
            raise ValueError(f"there is no back end {backend!r}; choose from {', '.join(reasons)}")
        if reasons[backend]:
            raise ValueError(f"the back end {backend!r} cannot run here: {reasons[backend]}")
    if device == Device.CUDA and not torch.cuda.is_available():
        raise ValueError("--device cuda needs a GPU, and PyTorch finds none")
    if device is None and backend != "cpu":
        return system_info.best_device()
    return torch.device(device.value if device else "cpu")
