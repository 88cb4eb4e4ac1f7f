"""What `attnkit bench` does, once its arguments are known to be good."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from attnkit.tools.bench.cases import Suite
from attnkit.tools.bench.report import Report, show_suite
from attnkit.tools.bench.runner import Runner, compile_tasks
from attnkit.tools.bench.worker import Worker
from attnkit.tools.tables import show


def run_suites(suites: Sequence[Suite], output: Path, *, jobs: int, time_scale: float, timeout: float) -> Report:
    """Print each suite as it finishes, and save the results after each case, so that a killed run keeps them."""
    report = Report()
    show(report.headline)
    with Worker(timeout) as worker:
        runner = Runner(worker, time_scale)
        if jobs and (tasks := len(compile_tasks(suites))):
            start = perf_counter()
            with _progress("compiling", tasks) as advance:
                runner.compile_ahead(suites, min(jobs, tasks), advance)
            show(f"Compiled {tasks} variants in {perf_counter() - start:.0f} s.")
        for number, suite in enumerate(suites):
            with _progress(suite.name, len(suite.cases)) as advance:
                for so_far in runner.run(suite):
                    report.suites[number:] = [so_far]
                    report.save(output)
                    advance()
            show_suite(report.suites[-1])
    return report


@contextmanager
def _progress(title: str, total: int) -> Iterator[Callable[[], None]]:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(title, total=total)
        yield lambda: progress.advance(task)
