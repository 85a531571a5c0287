"""Runs the matrix for one provider in child processes, and outlives whatever happens to them."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hotshoe.checks.verify import child
from hotshoe.checks.verify.matrix import CASES, Outcome, outcome_of
from hotshoe.core.errors import Reason
from hotshoe.core.host import detect_host
from hotshoe.selection import names


@dataclass
class Report:
    provider: str
    build: str | None = None
    unavailable: list[Reason] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)

    @property
    def has_passed_any(self) -> bool:
        return any(outcome.status == "passed" for outcome in self.outcomes)


def providers_of(backend: str, device: str) -> list[str]:
    return [provider.name for provider in names.candidates(backend, detect_host(device))]


def holds(reports: Sequence[Report], backends: Sequence[str], device: str) -> bool:
    """Nothing is wrong or crashed, and each name that was asked for has computed something."""
    working = {report.provider for report in reports if report.has_passed_any}
    asked = (name for backend in backends for name in names.parse(backend))
    return all(outcome.holds for report in reports for outcome in report.outcomes) and all(
        working.intersection(providers_of(name, device)) for name in asked
    )


def verify(provider: str, device: str, seconds: float) -> Report:
    """A child that dies costs one case: the next child starts after it."""
    report = Report(provider)
    deadline = time.monotonic() + seconds
    while len(report.outcomes) < len(CASES) and not report.unavailable:
        done = len(report.outcomes)
        lines, ending = _run_child(provider, device, done, deadline)
        for line in lines:
            report.build = line.get("build", report.build)
            report.unavailable += [Reason(**reason) for reason in line.get("unavailable", ())]
            if "outcome" in line:
                report.outcomes.append(Outcome(**line["outcome"]))
        left = CASES[len(report.outcomes) :]
        stopped_itself = len(report.outcomes) > done and ending == _exited(0, "")
        stopped_itself = stopped_itself and report.outcomes[-1].status == "crashed"
        if not left or report.unavailable or stopped_itself:
            continue
        if ending is None:
            ending = f"its {seconds:g} seconds ran out; --timeout allows more"
        elif lines:
            left = left[:1]
        else:
            ending = f"as it loaded, {ending}"
        report.outcomes += [outcome_of(case, "crashed", ending) for case in left]
    return report


def _run_child(
    provider: str, device: str, first_case: int, deadline: float
) -> tuple[list[dict[str, Any]], str | None]:
    """What it reported, and how it ended; None if its time ran out."""
    with tempfile.TemporaryDirectory(prefix="hotshoe-verify-") as folder:
        report, log = Path(folder, "report"), Path(folder, "log")
        report.touch()
        command = [sys.executable, "-m", child.__name__, report, provider, device, str(first_case)]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        environment.pop("HOTSHOE_RECEIPTS", None)
        ending = None
        with log.open("wb") as output:
            try:
                status = subprocess.run(
                    list(map(str, command)),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=environment,
                    timeout=max(0.0, deadline - time.monotonic()),
                ).returncode
            except subprocess.TimeoutExpired:
                pass
            else:
                ending = _exited(status, log.read_text(encoding="utf-8", errors="replace"))
        whole_lines = report.read_text(encoding="utf-8").split("\n")[:-1]
    return [json.loads(line) for line in whole_lines], ending


def _exited(status: int, output: str) -> str:
    if status == 0:
        return "its process ended"
    cause = f"status {status}" if status > 0 else signal.strsignal(-status) or f"signal {-status}"
    last_words = output.strip().rpartition("\n")[2][:300]
    return f"its process ended with {cause}{': ' if last_words else ''}{last_words}"
