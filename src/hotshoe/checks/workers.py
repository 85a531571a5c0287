"""Runs jobs in child processes, and outlives whatever happens to them."""

import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from hotshoe.checks.results import Finding, Result

Step = Callable[[str, str, str], Finding]  # takes a provider's name, a device and a case's name

_POLL_SECONDS = 0.02


class Job(NamedTuple):
    """Cases of one provider that share a process."""

    stage: str
    step: str  # the `Step` that runs each case, as "module:function"
    provider: str
    device: str
    cases: Sequence[str]


def name_of(step: Step) -> str:
    return f"{step.__module__}:{step.__name__}"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run(
    jobs: Iterable[Job], deadline: float, processes: int = 1, case_seconds: float = math.inf
) -> Iterator[Result]:
    """Each result as it arrives. Jobs start in their order, and no process outlives this.

    A process that dies costs one case, and a new one takes the rest of its job. One that needs more
    than `case_seconds` for a case is stopped, and the rest of its job has no results. Nor has
    whatever is unfinished at the `deadline`, which is a time of `time.monotonic`.
    """
    waiting = deque(jobs)
    running: list[_Worker] = []
    threads = max(1, cores() // processes) if processes > 1 else None
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < processes:
                running.append(_Worker(waiting.popleft(), threads))
            time.sleep(_POLL_SECONDS)
            for worker in list(running):
                for result in worker.poll(case_seconds):
                    if result.case is None:
                        waiting = deque(it for it in waiting if it.provider != result.provider)
                    yield result
                if worker.is_over:
                    running.remove(worker)
                    worker.close()
                    if worker.left:
                        waiting.appendleft(worker.job._replace(cases=worker.left))
    finally:
        for worker in running:
            worker.close()


class _Worker:
    def __init__(self, job: Job, threads: int | None) -> None:
        self.job, self.left = job, list(job.cases)
        self.is_over = False
        self._has_loaded = False
        self._build: str | None = None
        self._last_heard = time.monotonic()
        self._lines_read = 0
        self._folder = tempfile.TemporaryDirectory(prefix="hotshoe-checks-")
        self._report, self._log = Path(self._folder.name, "report"), Path(self._folder.name, "log")
        self._report.touch()
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        environment.pop("HOTSHOE_RECEIPTS", None)
        if threads is not None:
            environment.setdefault("OMP_NUM_THREADS", str(threads))
        arguments = [str(self._report), json.dumps(job), str(os.getpid())]
        with self._log.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "hotshoe.checks.child", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
            )

    def poll(self, case_seconds: float) -> Iterator[Result]:
        status = self._process.poll()  # asked first, so that its last lines are not missed
        yield from self._new_results()
        if self.is_over:
            return
        if status is not None:
            output = self._log.read_text(encoding="utf-8", errors="replace")
            yield from self._crashes(_exited(status, output))
        elif time.monotonic() - self._last_heard > case_seconds:
            yield from self._crashes(f"it gave no answer within {case_seconds:g} seconds")
            self.left = []

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._folder.cleanup()

    def _new_results(self) -> Iterator[Result]:
        whole_lines = self._report.read_text(encoding="utf-8").split("\n")[self._lines_read : -1]
        self._lines_read += len(whole_lines)
        for line in map(json.loads, whole_lines):
            self._last_heard = time.monotonic()
            if "build" in line:
                self._has_loaded, self._build = True, line["build"]
                continue
            result = Result.from_json(line["result"])
            self.left = [] if result.case is None else self.left[1:]
            self.is_over = not self.left or line["is_last"]
            yield result

    def _crashes(self, ending: str) -> list[Result]:
        """Of the case at hand, or of them all if the provider never loaded."""
        count = 1 if self._has_loaded else len(self.left)
        cases, self.left, self.is_over = self.left[:count], self.left[count:], True
        finding = Finding("crashed", ending if self._has_loaded else f"as it loaded, {ending}")
        return [Result(self.job.stage, self.job.provider, it, finding, self._build) for it in cases]


def _exited(status: int, output: str) -> str:
    if status == 0:
        return "its process ended"
    cause = f"status {status}" if status > 0 else signal.strsignal(-status) or f"signal {-status}"
    last_words = output.strip().rpartition("\n")[2][:300]
    return f"its process ended with {cause}{': ' if last_words else ''}{last_words}"
