"""Runs the cases of `hotshoe verify` for one provider, and gathers their outcomes."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field

from hotshoe.conformance.matrix import CASES, Case, Outcome, judge
from hotshoe.core.errors import Reason
from hotshoe.core.host import detect_host
from hotshoe.selection import names
from hotshoe.verify import workers
from hotshoe.verify.results import Finding, Result

STAGE = "verify"
CASES_BY_NAME = {f"{case.feature}, {case.direction}": case for case in CASES}


@dataclass
class Report:
    """One provider's part of `hotshoe verify --json`."""

    provider: str
    build: str | None = None
    unavailable: list[Reason] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)


def providers_of(backend: str, device: str) -> list[str]:
    return [provider.name for provider in names.candidates(backend, detect_host(device))]


def holds(reports: Sequence[Report], backends: Sequence[str], device: str) -> bool:
    """Whether nothing was wrong or crashed, and each backend that was named passed some case."""
    working = {it.provider for it in reports for case in it.outcomes if case.status == "passed"}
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
    """Cases that are unfinished after `seconds` count as crashed."""
    report = Report(provider)

    def note(result: Result) -> None:
        on_result(result)
        report.build = result.build or report.build
        if result.case is None:
            report.unavailable += [Reason(**it) for it in result.finding.data["unavailable"]]
        else:
            report.outcomes.append(_outcome_of(CASES_BY_NAME[result.case], result.finding))

    job = workers.Job(STAGE, step, provider, device, cases)
    for result in workers.run([job], time.monotonic() + seconds):
        note(result)
    late = Finding("crashed", f"the provider's {seconds:g} seconds ran out; --timeout allows more")
    for case in () if report.unavailable else cases[len(report.outcomes) :]:
        note(Result(STAGE, provider, case, late, report.build))
    return report


def step(provider: str, device: str, case: str) -> Finding:
    return finding_of(judge(names.provider_named(provider), CASES_BY_NAME[case], device))


def finding_of(outcome: Outcome) -> Finding:
    """Converts an outcome to the form that result files hold. `_outcome_of` is the inverse."""
    elsewhere = ("feature", "direction", "status", "detail", "required")
    data = {name: it for name, it in asdict(outcome).items() if it and name not in elsewhere}
    return Finding(outcome.status, outcome.detail, data, outcome.required)


def _outcome_of(case: Case, finding: Finding) -> Outcome:
    assert finding.status != "skipped"
    verdict = finding.status, finding.required
    return Outcome(case.feature, case.direction, *verdict, detail=finding.detail, **finding.data)
