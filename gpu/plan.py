"""What `make gpu` runs, in which order, and what is left after the results so far."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from gpu import calls, models, timings, watching
from hotshoe.core.host import detect_host
from hotshoe.providers.registry import PROVIDERS, auto_order
from hotshoe.verify import runner, workers
from hotshoe.verify.results import Finding, Result, selected
from hotshoe.verify.workers import Job

TIMINGS = "bench"
_SHARE_OF_CHECKS = 0.6  # of the budget, before the timings have their turn
_VERIFY_SHARE = 0.25  # of the processes, for one provider: some compile anew for every case


class Stage(NamedTuple):
    name: str
    step: workers.Step
    cases: Sequence[str]
    left_out: tuple[str, ...] = ()  # backends for which the stage would show nothing
    missing: str = ""  # why the stage cannot run on this device


def stages(device: str) -> list[Stage]:
    """Returns the stages, with the most informative first in case the time runs out."""
    no_graphs = "" if calls.graph_class(device) else f"torch cannot capture graphs on {device}"
    return [
        Stage("packed", calls.packed, list(calls.PACKED)),
        Stage(runner.STAGE, runner.step, list(runner.CASES_BY_NAME), ("auto",)),
        Stage("compile", calls.compiled, list(calls.COMPILED)),
        Stage("capture", calls.captured, list(calls.CAPTURED), ("reference",), no_graphs),
        Stage("model", models.attached, list(models.MODELS), ("reference",)),
        Stage("watch", watching.watched, watching.CASES, ("reference",)),
        Stage(TIMINGS, timings.timed, timings.cases(device), ("reference",)),
    ]


def filtered(stages: Sequence[Stage], patterns: Sequence[str] | None) -> list[Stage]:
    """Keeps the cases whose "stage: case" contains one of the patterns."""
    kept = selected((f"{it.name}: {case}" for it in stages for case in it.cases), patterns)
    return [it._replace(cases=[c for c in it.cases if f"{it.name}: {c}" in kept]) for it in stages]


def backends(device: str) -> list[str]:
    """Returns `auto` and its providers in its order, without the Hub's, which need a network.

    Providers for other devices are listed for a CPU too, so that a rehearsal imports the kit.
    """
    host = detect_host(device)
    local = [
        name
        for name, provider in PROVIDERS.items()
        if not provider.remote
        and (device == "cpu" or host.device_type in (provider.capabilities.devices or ()))
    ]
    ordered = dict.fromkeys(["auto", *auto_order(host), *local])
    return sorted(ordered, key=lambda name: name == "torch-flex")  # last: it compiles every shape


class Plan:
    """The work of a run. `results` starts with those of earlier runs with the same setup."""

    def __init__(
        self, stages: Sequence[Stage], backends: Sequence[str], device: str, done: Iterable[Result]
    ) -> None:
        self.stages, self.backends, self.device = stages, backends, device
        self.results = list(done)

    def pending(self) -> Iterator[tuple[Stage, str, list[str]]]:
        done = {(it.stage, it.provider, it.case) for it in self.results}
        unavailable = self._unavailable()
        for stage in self.stages:
            for backend in self.backends:
                cases = [it for it in stage.cases if (stage.name, backend, it) not in done]
                if cases and backend not in unavailable and backend not in stage.left_out:
                    yield stage, backend, cases

    def cases_left(self) -> int:
        return sum(len(cases) for _, _, cases in self.pending())

    def run(
        self,
        deadline: float,
        processes: int,
        case_seconds: float,
        on_result: Callable[[Result], None],
    ) -> None:
        """Checks run side by side, and then timings one at a time, in turns until the deadline."""
        pause = time.monotonic() + _SHARE_OF_CHECKS * (deadline - time.monotonic())
        while self.cases_left() and time.monotonic() < deadline:
            has_timings = any(stage.name == TIMINGS for stage, _, _ in self.pending())
            until = pause if has_timings else deadline
            self._record(
                workers.run(self._checks(processes), until, processes, case_seconds), on_result
            )
            self._record(self._skipped(), on_result)
            self._record(workers.run(self._timings(), deadline, 1, case_seconds), on_result)
            pause = deadline

    def _record(self, results: Iterable[Result], on_result: Callable[[Result], None]) -> None:
        for result in results:
            # Several jobs of one provider may find at once that it is unavailable.
            if result.case is not None or result.provider not in self._unavailable():
                self.results.append(result)
                on_result(result)

    def _unavailable(self) -> set[str]:
        return {it.provider for it in self.results if it.case is None}

    def _checks(self, processes: int) -> Iterator[Job]:
        for stage, backend, cases in self.pending():
            if stage.name != TIMINGS and not stage.missing:
                parts = math.ceil(processes * _VERIFY_SHARE) if stage.name == runner.STAGE else 1
                for part in range(min(parts, len(cases))):
                    yield self._job(stage, backend, cases[part::parts])

    def _timings(self) -> list[Job]:
        return [self._job(*it) for it in self.pending() if it[0].name == TIMINGS]

    def _skipped(self) -> list[Result]:
        return [
            Result(stage.name, backend, case, Finding("skipped", stage.missing))
            for stage, backend, cases in self.pending()
            for case in cases
            if stage.missing
        ]

    def _job(self, stage: Stage, backend: str, cases: Sequence[str]) -> Job:
        return Job(stage.name, stage.step, backend, self.device, cases)
