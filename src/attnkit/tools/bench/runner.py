"""Run suites: compile ahead in parallel, measure each case in a worker, and carry on past whatever breaks."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from queue import Empty, SimpleQueue
from time import perf_counter

import torch

from attnkit.tools.bench.cases import Case, Result
from attnkit.tools.bench.entrants import Entrant
from attnkit.tools.bench.first_call import first_call
from attnkit.tools.bench.measure import race_case, warm, weigh_case
from attnkit.tools.bench.report import SuiteReport
from attnkit.tools.bench.suites import Suite
from attnkit.tools.bench.worker import Lost, Worker

MEASURE = {"speed": race_case, "memory": weigh_case, "first call": first_call}


class Runner:
    def __init__(self, worker: Worker, time_scale: float = 1.0) -> None:
        self.worker = worker
        self.time_scale = time_scale
        # Kernels that took a process down. Meeting them again would cost a timeout and a restart in every case.
        self._fatal: dict[tuple[str, ...], str] = {}

    def compile_ahead(self, suites: Sequence[Suite], jobs: int, advance: Callable[[], None] = lambda: None) -> None:
        """Fill the compilers' disk caches from `jobs` processes, while the worker fills the caches that it keeps."""
        shared: SimpleQueue[list[Case]] = SimpleQueue()
        own: SimpleQueue[list[Case]] = SimpleQueue()
        for task in compile_tasks(suites):
            (own if task[0].entrants[0].compiles == "process" else shared).put(task)
        device = torch.device("cuda" if any(suite.device == "cuda" for suite in suites) else "cpu")

        def drain(worker: Worker, queue: SimpleQueue[list[Case]]) -> None:
            for task in _taken(queue):
                with suppress(Lost):  # the measurement will meet the same fault, and report it
                    worker.call(warm, task, device)
                advance()

        with ThreadPoolExecutor(jobs + 1) as threads, ExitStack() as stack:
            helpers = [stack.enter_context(Worker(self.worker.timeout)) for _ in range(jobs)]
            stack.callback(lambda: [list(_taken(queue)) for queue in (shared, own)])  # stops the threads on Ctrl-C
            running = [threads.submit(drain, self.worker, own), *(threads.submit(drain, h, shared) for h in helpers)]
            for thread in running:
                thread.result()

    def run(self, suite: Suite, advance: Callable[[], None] = lambda: None) -> SuiteReport:
        start = perf_counter()
        measured = []
        for case in suite.cases:
            measured.append((case, self._fresh(suite, case) if suite.kind == "first call" else self._case(suite, case)))
            advance()
        findings = [finding for goal in suite.goals if (finding := goal.judge(measured))]
        results = [result for _, each in measured for result in each]
        return SuiteReport(suite.name, suite.title, suite.kind, suite.unit, perf_counter() - start, results, findings)

    def _measure(self, worker: Worker, suite: Suite, case: Case) -> list[Result]:
        return worker.call(MEASURE[suite.kind], case, torch.device(suite.device), suite.budget * self.time_scale)

    def _case(self, suite: Suite, case: Case) -> list[Result]:
        """Measure the case again without whichever entrant loses the process, until the rest get through."""
        results = {
            entrant.name: _failed(case, entrant, f"not run, after {self._fatal[_kernel(case, entrant)]}")
            for entrant in case.entrants
            if _kernel(case, entrant) in self._fatal
        }
        while left := [entrant for entrant in case.entrants if entrant.name not in results]:
            try:
                results |= {result.entrant: result for result in self._measure(self.worker, suite, case.among(left))}
            except Lost as lost:
                culprits = [entrant for entrant in left if entrant.name == lost.during]
                for entrant in culprits:
                    self._fatal[_kernel(case, entrant)] = f"{case.label}: {lost}"
                note = str(lost) if culprits else f"the whole case was lost: {lost}"
                results |= {entrant.name: _failed(case, entrant, note) for entrant in culprits or left}
        return [results[entrant.name] for entrant in case.entrants]

    def _fresh(self, suite: Suite, case: Case) -> list[Result]:
        """A new process for each entrant; side by side where there are cores to spare, since compiling takes one."""

        def measure(entrant: Entrant) -> Result:
            try:
                with Worker(self.worker.timeout) as worker:
                    return self._measure(worker, suite, case.among([entrant]))[0]
            except Lost as lost:
                return _failed(case, entrant, str(lost))

        with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 4)) as threads:
            return list(threads.map(measure, case.entrants))


def compile_tasks(suites: Sequence[Suite]) -> list[list[Case]]:
    """Cases of one entrant each, grouped by the kernels that they share, with the slowest to compile first.

    A group keeps every size, in case one picks other tiles. A size that does not costs only one call.
    """
    tasks: dict[tuple[object, ...], dict[Case, None]] = defaultdict(dict)
    for suite in suites:
        for case in suite.cases if suite.kind != "first call" else ():
            for entrant in case.entrants:
                if entrant.compiles and (suite.device == "cuda" or not entrant.ours):
                    workload = case.workload_of(entrant)
                    backward = case.phase != "forward"
                    alone = Case(workload, "both" if backward else "forward", (replace(entrant, plain=False),))
                    size = workload if entrant.compiles == "shape" else workload.variant
                    tasks[entrant.bind, entrant.context, size, backward][alone] = None
    return sorted(map(list, tasks.values()), key=lambda task: task[0].phase == "forward")


def _taken(queue: SimpleQueue[list[Case]]) -> Iterator[list[Case]]:
    with suppress(Empty):
        while True:
            yield queue.get_nowait()


def _kernel(case: Case, entrant: Entrant) -> tuple[str, ...]:
    return entrant.name, case.workload_of(entrant).variant, "forward" if case.phase == "forward" else "training"


def _failed(case: Case, entrant: Entrant, note: str) -> Result:
    return replace(Result.of(case, entrant), status="failed", note=note)
