"""Runs the matrix for one provider in child processes, and gathers its report."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field

from hotshoe.checks import workers
from hotshoe.checks.results import Finding, Result
from hotshoe.checks.verify.matrix import CASES, Case, Outcome, judge
from hotshoe.core.errors import Reason
from hotshoe.core.host import detect_host
from hotshoe.selection import names

STAGE = "verify"
CASES_BY_NAME = {f"{case.feature}, {case.direction}": case for case in CASES}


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


def verify(
    provider: str,
    device: str,
    seconds: float,
    cases: Sequence[str] = tuple(CASES_BY_NAME),
    on_result: Callable[[Result], None] = lambda result: None,
) -> Report:
    report = Report(provider)

    def note(result: Result) -> None:
        on_result(result)
        report.build = result.build or report.build
        if result.case is None:
            report.unavailable += [Reason(**it) for it in result.finding.data["unavailable"]]
        else:
            report.outcomes.append(_outcome_of(CASES_BY_NAME[result.case], result.finding))

    job = workers.Job(STAGE, workers.name_of(step), provider, device, cases)
    for result in workers.run([job], time.monotonic() + seconds):
        note(result)
    late = Finding("crashed", f"its {seconds:g} seconds ran out; --timeout allows more")
    for case in () if report.unavailable else cases[len(report.outcomes) :]:
        note(Result(STAGE, provider, case, late, report.build))
    return report


def step(provider: str, device: str, case: str) -> Finding:
    return finding_of(judge(names.provider_named(provider), CASES_BY_NAME[case], device))


def finding_of(outcome: Outcome) -> Finding:
    elsewhere = ("feature", "direction", "status", "detail", "required")
    data = {name: it for name, it in asdict(outcome).items() if it and name not in elsewhere}
    return Finding(outcome.status, outcome.detail, data, outcome.required)


def _outcome_of(case: Case, finding: Finding) -> Outcome:
    assert finding.status != "skipped"
    verdict = finding.status, finding.required
    return Outcome(case.feature, case.direction, *verdict, detail=finding.detail, **finding.data)
