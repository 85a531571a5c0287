"""Diagnose another machine from a paste and from `--set`. The report never quotes the paste."""

from collections.abc import Iterator, Sequence

from hotshoe.core.errors import InputError, Reason
from hotshoe.diagnosis import hub_status, packages, paste
from hotshoe.diagnosis.facts import read_reports
from hotshoe.diagnosis.machine import Facts, Machine
from hotshoe.diagnosis.pasted_errors import error_findings
from hotshoe.diagnosis.report import Finding, Report, Status, state_for
from hotshoe.hub.sources import SOURCES, Source, source_named


def diagnose(text: str | None, settings: Facts, required: Sequence[str] = ()) -> Report:
    wanted = {backend: _sources(backend) for backend in required}
    readings = paste.readings(text) if text is not None else []
    facts, doubts, wheel = read_reports(readings) if readings else ({}, {}, None)
    machine = Machine(facts).amended(settings)
    stack = machine.stack
    report = Report(host=dict(machine.facts))
    findings = report.findings

    findings += packages.version_findings(machine, stack)
    findings += packages.install_findings(machine, wheel)
    findings[:0] = error_findings(text or "", readings, machine, findings[:])
    if wanted:
        for backend, sources in wanted.items():
            _check_required(backend, sources, machine, report)
    elif machine.target and "kernels" in machine.facts:
        report.providers = list(hub_status.predict_all(machine, stack))
        blamed = {finding.provider for finding in findings}
        findings += hub_status.faults(
            [it for it in report.providers if it.name not in blamed], stack
        )
        findings.append(hub_status.dated_notice())
    elif all(finding.code != "hub-client-too-old" for finding in findings):
        findings += packages.old_client_findings(machine)
    findings += _unknowns(machine, {key: why for key, why in doubts.items() if key not in settings})
    return report.settled()


def _check_required(
    backend: str, sources: dict[str, Source], machine: Machine, report: Report
) -> None:
    """Add to the report whether any provider of a required backend has a build that fits."""
    statuses = []
    for name, source in sources.items():
        published = hub_status.published_builds(source, report.findings)
        if isinstance(published, Reason):
            statuses.append(Status.of(name, state_for(published), published))
        else:
            statuses.append(hub_status.predict(name, source, published, machine, machine.stack))
            report.findings += [hub_status.dated_notice()] if published.dates else []
    served = next((status.name for status in statuses if status.state == "ready"), None)
    report.required[backend] = served
    report.providers += statuses
    report.findings += [] if served else [status.finding("error") for status in statuses]


def _sources(backend: str) -> dict[str, Source]:
    named = [source_named(name.strip()) for name in backend.split(",")]
    if None in named:
        raise InputError(
            f"with --from or --set, only Hub providers can be required ({', '.join(SOURCES)}, "
            f"hub:org/name@v1), got {backend!r:.60}; run doctor on that machine for the others"
        )
    return dict(filter(None, named))


def _unknowns(machine: Machine, doubts: dict[str, str]) -> Iterator[Finding]:
    """Yield the facts that are doubtful or missing, and how to supply them."""
    for key, why in doubts.items():
        yield Finding("version-uncertain", "warning", why, f"settle it with --set {key}=<version>")
    target = machine.target
    unknown = {}
    if machine.version("torch") is None:
        unknown["torch"] = "torch's version"
    if machine.backend is None:
        unknown["cuda"] = "what torch was built for"
    for package in ("kernels", "transformers"):
        if package not in machine.facts:
            unknown[package] = f"{package}' version"
    if "capability" not in machine.facts and machine.major_minor("cuda"):
        unknown["gpu"] = "the GPU"
    if target and "os" not in machine.facts:
        unknown["os"] = f"the OS ({target.os} assumed)"
    if target and "arch" not in machine.facts:
        unknown["arch"] = f"the CPU ({target.arch} assumed)"
    if unknown:
        yield Finding(
            hub_status.CANNOT_TELL,
            "info",
            f"could not tell {', '.join(unknown.values())}; a package that a report does not "
            f"list may still be installed",
            f"paste `pip list` too, or add {hub_status.settings_for(unknown)}",
        )
