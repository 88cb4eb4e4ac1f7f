"""Run suites: compile ahead in parallel, measure each case in a worker, and carry on past whatever breaks."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from queue import Empty, SimpleQueue
from time import perf_counter

import torch

from attnkit.tools.bench.cases import Case, Result, Suite
from attnkit.tools.bench.contention import slowdown_case
from attnkit.tools.bench.entrants import Entrant
from attnkit.tools.bench.first_call import first_call
from attnkit.tools.bench.measure import race_case, warm, weigh_case
from attnkit.tools.bench.report import SuiteReport
from attnkit.tools.bench.wall_time import ManyLengths, wall_case
from attnkit.tools.bench.worker import Lost, Worker
from attnkit.tools.bench.workloads import Workload

MEASURE = {
    "speed": race_case,
    "wall time": wall_case,
    "slowdown": slowdown_case,
    "memory": weigh_case,
    "first call": first_call,
}


class Casualties:
    """The calls that took a process down. Meeting one again would cost a timeout and a restart."""

    STRIKES = 2  # sizes lost, after which a variant's untried sizes are given up

    def __init__(self) -> None:
        self._outcomes: dict[Hashable, dict[Workload, str | None]] = defaultdict(dict)

    def record(self, case: Case, entrant: Entrant, lost: Lost | None) -> None:
        self._of(case, entrant)[case.workload_of(entrant)] = str(lost) if lost else None

    def reason(self, case: Case, entrant: Entrant) -> str | None:
        """Why the entrant is not to run the case, if it is not."""
        outcomes, workload = self._of(case, entrant), case.workload_of(entrant)
        if workload in outcomes:
            return outcomes[workload]
        losses = [f"{other.label}: {reason}" for other, reason in list(outcomes.items()) if reason]
        return f"not run, after {losses[0]}" if len(losses) >= self.STRIKES else None

    def _of(self, case: Case, entrant: Entrant) -> dict[Workload, str | None]:
        return self._outcomes[entrant.bind, entrant.context, case.workload_of(entrant).variant, case.phase == "forward"]


class Runner:
    def __init__(self, worker: Worker, time_scale: float = 1.0) -> None:
        self.worker = worker
        self.time_scale = time_scale
        self._casualties = Casualties()

    def compile_ahead(self, suites: Sequence[Suite], jobs: int, advance: Callable[[], None] = lambda: None) -> None:
        """Fill the compilers' disk caches from `jobs` processes, while the worker fills the caches that it keeps.

        A kernel that hangs or faults mostly does so here, where the process that it ruins holds nothing of value.
        """
        shared: SimpleQueue[list[Case]] = SimpleQueue()
        own: SimpleQueue[list[Case]] = SimpleQueue()
        for task in compile_tasks(suites):
            (own if task[0].entrants[0].compiles == "process" else shared).put(task)
        device = torch.device("cuda" if any(suite.device == "cuda" for suite in suites) else "cpu")
        traced: SimpleQueue[list[Case]] = SimpleQueue()

        def drain(worker: Worker, queue: SimpleQueue[list[Case]]) -> None:
            for task in _taken(queue):
                for case in task:
                    self._warm(worker, case, device)
                if task[0].entrants[0].compiles == "shape":
                    traced.put(task)
                advance()

        def drain_own() -> None:
            drain(self.worker, own)
            # Even with Inductor's cache full, torch.compile takes seconds in a new process. Spend them while waiting.
            for task in _taken(traced):
                self._warm(self.worker, task[0], device)

        with ThreadPoolExecutor(jobs + 1) as threads, ExitStack() as stack:
            helpers = [stack.enter_context(Worker(self.worker.timeout)) for _ in range(jobs)]
            stack.callback(lambda: [list(_taken(x)) for x in (shared, own, traced)])  # stops the threads on Ctrl-C
            for thread in [threads.submit(drain_own), *(threads.submit(drain, helper, shared) for helper in helpers)]:
                thread.result()

    def run(self, suite: Suite) -> Iterator[SuiteReport]:
        """The report so far, after each case. A goal is not shown until all its cases are in."""
        start = perf_counter()
        measured: list[tuple[Case, list[Result]]] = [(case, []) for case in suite.cases]
        for case, found in measured:
            found += self._fresh(suite, case) if suite.kind == "first call" else self._case(suite, case)
            findings = [finding for goal in suite.goals if (finding := goal.judge(measured))]
            results = [result for _, each in measured for result in each]
            yield SuiteReport(
                suite.name, suite.title, suite.kind, suite.unit, perf_counter() - start, results, findings
            )

    def _warm(self, worker: Worker, case: Case, device: torch.device) -> None:
        (entrant,) = case.entrants
        if not self._casualties.reason(case, entrant):
            try:
                worker.call(warm, case, device)
                self._casualties.record(case, entrant, None)
            except Lost as lost:
                if lost.during:  # and not as the process started
                    self._casualties.record(case, entrant, lost)

    def _measure(self, worker: Worker, suite: Suite, case: Case) -> list[Result]:
        return worker.call(MEASURE[suite.kind], case, torch.device(suite.device), suite.budget * self.time_scale)

    def _worker_for(self, case: Case) -> AbstractContextManager[Worker]:
        """Only in a new process is every length new."""
        return Worker(self.worker.timeout) if isinstance(case.workload, ManyLengths) else nullcontext(self.worker)

    def _case(self, suite: Suite, case: Case) -> list[Result]:
        """Measure the case again without whichever entrant loses the process, until the rest get through."""
        reasons = {entrant: self._casualties.reason(case, entrant) for entrant in case.entrants}
        results = {entrant.name: _failed(case, entrant, reason) for entrant, reason in reasons.items() if reason}
        while left := [entrant for entrant in case.entrants if entrant.name not in results]:
            try:
                with self._worker_for(case) as worker:
                    results |= {result.entrant: result for result in self._measure(worker, suite, case.among(left))}
            except Lost as lost:
                culprits = [entrant for entrant in left if entrant.name == lost.during]
                for entrant in culprits:
                    self._casualties.record(case, entrant, lost)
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
                    size = (workload.variant, entrant.compiles == "shape" and workload.label.split()[0])
                    # attnkit trains with the forward that it has anyway, and a peer compiles another.
                    tasks[entrant.bind, entrant.context, size, backward and not entrant.ours][alone] = None

    def cost(task: list[Case]) -> tuple[bool, bool]:
        return task[0].entrants[0].compiles == "shape", any(case.phase == "both" for case in task)

    return sorted(map(list, tasks.values()), key=cost, reverse=True)


def _taken(queue: SimpleQueue[list[Case]]) -> Iterator[list[Case]]:
    with suppress(Empty):
        while True:
            yield queue.get_nowait()


def _failed(case: Case, entrant: Entrant, note: str) -> Result:
    return replace(Result.of(case, entrant), status="failed", note=note)
