"""Runs each provider's cases in child processes, and turns crashes and hangs into results."""

import math
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import asdict
from typing import Any, NamedTuple

from hotshoe.child import Child, ChildTimeoutError, cores
from hotshoe.conformance.cases import plain_request
from hotshoe.core.causes import error_line
from hotshoe.core.devices import checked_device, synchronize
from hotshoe.core.errors import Reason, UnavailableError
from hotshoe.core.host import detect_host
from hotshoe.selection import names
from hotshoe.verify.results import Finding, Result

Step = Callable[[str, str, str], Finding]  # takes a provider's name, a device and a case's name

_POLL_SECONDS = 0.02


class Job(NamedTuple):
    """Cases of one provider that share a process. `step` runs each of them."""

    stage: str
    step: Step
    provider: str
    device: str
    cases: Sequence[str]


def run(
    jobs: Iterable[Job], deadline: float, processes: int = 1, case_seconds: float = math.inf
) -> Iterator[Result]:
    """Yields each result as it arrives. Jobs start in their order, and no process outlives this.

    A process that dies costs one case, and a new one takes the rest of its job. One that needs more
    than `case_seconds` for a case is stopped, and the rest of its job has no results. Nor has
    whatever is unfinished at the `deadline`, which is a time of `time.monotonic`.
    """
    waiting = deque(jobs)
    running: list[_Worker] = []
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < processes:
                running.append(_Worker(waiting.popleft(), processes))
            wait([worker.answer for worker in running], _POLL_SECONDS, FIRST_COMPLETED)
            for worker in list(running):
                for result in worker.poll(case_seconds):
                    if result.case is None:
                        waiting = deque(it for it in waiting if it.provider != result.provider)
                    yield result
                if worker.is_over:
                    running.remove(worker)
                    worker.child.stop()
                    if worker.left:
                        waiting.appendleft(worker.job._replace(cases=worker.left))
    finally:
        for worker in running:
            worker.child.stop()


class _Worker:
    """A child that loads a job's provider, and then runs the cases that are `left`, in turn."""

    def __init__(self, job: Job, processes: int) -> None:
        self.job, self.left, self.is_over = job, list(job.cases), False
        self._has_loaded = False
        self._build: str | None = None
        # A kernel's compiler, in a process of its own, needs the same packages as the child.
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        environment.pop("HOTSHOE_RECEIPTS", None)
        if processes > 1:
            environment.setdefault("OMP_NUM_THREADS", str(max(1, cores() // processes)))
        # With "" first, `import:` finds a module in the working folder.
        self.child = Child(environment=environment, path=["", *sys.path])
        self._submit(_load, job)

    def poll(self, case_seconds: float) -> list[Result]:
        """Takes the child's answer, if there is one, and starts the next case."""
        if not self.answer.done():
            if time.monotonic() - self._submitted <= case_seconds:
                return []
            results, self.left = self._crashes(ChildTimeoutError(case_seconds)), []
            return results
        if error := self.answer.exception():
            return self._crashes(error)
        answer, results = self.answer.result(), []
        if self._has_loaded:
            results.append(self._result(self.left.pop(0), answer))
            # After a failed launch on an accelerator, every later one in that process fails too.
            self.is_over = answer.status == "crashed" and self.job.device != "cpu"
        elif isinstance(answer, Finding):
            results, self.left = [self._result(None, answer)], []
        else:
            self._has_loaded, self._build = True, answer
        self.is_over = self.is_over or not self.left
        if not self.is_over:
            self._submit(_run_case, self.job, self.left[0])
        return results

    def _submit(self, function: Callable[..., Any], *arguments: object) -> None:
        self.answer, self._submitted = self.child.submit(function, *arguments), time.monotonic()

    def _crashes(self, error: BaseException) -> list[Result]:
        """Marks the current case as crashed, or every case if the provider never loaded."""
        count = 1 if self._has_loaded else len(self.left)
        cases, self.left, self.is_over = self.left[:count], self.left[count:], True
        detail = str(error) if self._has_loaded else f"as the provider loaded, {error}"
        return [self._result(case, Finding("crashed", detail)) for case in cases]

    def _result(self, case: str | None, finding: Finding) -> Result:
        return Result(self.job.stage, self.job.provider, case, finding, self._build)


# The rest runs in the child.


def _load(job: Job) -> str | Finding | None:
    """Returns the provider's build, or the finding that it can serve no call on the device."""
    checked_device(job.device)
    if job.provider == names.AUTO:
        return None
    try:
        kernel, host = names.provider_named(job.provider).load(), detect_host(job.device)
    except UnavailableError as error:
        return _skipped(error.reasons)
    refusals = kernel.capabilities.unsupported_reasons(plain_request(job.device), host)
    reasons = kernel.capabilities.unavailable_reasons(host) or [
        it for it in refusals if not it.is_about_the_call or it.code == "unsupported-device"
    ]
    return _skipped(reasons) if reasons else kernel.build


def _skipped(reasons: Sequence[Reason]) -> Finding:
    detail = "; ".join(reason.message for reason in reasons)
    return Finding("skipped", detail, {"unavailable": list(map(asdict, reasons))})


def _run_case(job: Job, case: str) -> Finding:
    finding = Finding("passed")
    try:
        finding = job.step(job.provider, job.device, case)
        synchronize(job.device)
    except Exception as error:
        return Finding("crashed", error_line(error) if finding.holds else finding.detail)
    return finding
