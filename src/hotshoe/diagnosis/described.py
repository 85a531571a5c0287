"""The diagnosis of another machine, from a paste and from `--set`. The paste is never echoed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from hotshoe.core.causes import Signature, signatures_in, squeezed
from hotshoe.core.errors import InputError, Reason
from hotshoe.diagnosis import forecast, paste, pasted_misses, wheels
from hotshoe.diagnosis.facts import Wheel, read_reports
from hotshoe.diagnosis.forecast import NOT_KNOWN
from hotshoe.diagnosis.machine import ABSENT, Facts, Machine
from hotshoe.diagnosis.packages import version_findings
from hotshoe.diagnosis.report import Finding, Report, Status, state_for
from hotshoe.hub import pairs
from hotshoe.hub.builds import dotted
from hotshoe.hub.repairs import repair
from hotshoe.hub.sources import SOURCES, Source, dated_listings, source_named

_GENERATIONS = {"flash-attn": "fa2-hub", "flash-attn-3": "fa3-hub", "flash-attn-4": "fa4-hub"}
_FIRST_WITHOUT_EXACT_FA3 = (2, 13)


def diagnose(text: str | None, settings: Facts, required: Sequence[str] = ()) -> Report:
    wanted = {backend: _sources(backend) for backend in required}
    readings = paste.readings(text) if text is not None else []
    facts, doubts, wheel = read_reports(readings) if readings else ({}, {}, None)
    machine = Machine(facts).amended(settings)
    stack = machine.stack
    report = Report(host=dict(machine.facts))
    findings = report.findings

    findings += version_findings(machine, stack)
    findings += _install_findings(machine, wheel)
    findings += _error_findings([squeezed(reading) for reading in readings], machine, findings[:])
    if wanted:
        for backend, sources in wanted.items():
            _judge(backend, sources, machine, report)
    elif machine.target and "kernels" in machine.facts:
        report.providers = list(forecast.unasked_forecasts(machine, stack))
        blamed = {finding.provider for finding in findings}
        findings += forecast.faults([it for it in report.providers if it.name not in blamed], stack)
        findings.append(forecast.dated_notice())
    elif all(finding.code != "hub-client-too-old" for finding in findings):
        findings += _blind_client(machine)
    findings += _unknowns(machine, {key: why for key, why in doubts.items() if key not in settings})
    return report.settled()


def _judge(backend: str, sources: dict[str, Source], machine: Machine, report: Report) -> None:
    statuses = []
    for name, source in sources.items():
        published = forecast.ask_the_hub(source, report.findings)
        if isinstance(published, Reason):
            statuses.append(Status.of(name, state_for(published), published))
        else:
            statuses.append(forecast.forecast(name, source, published, machine, machine.stack))
            report.findings += [forecast.dated_notice()] if published.dates else []
    served = next((status.name for status in statuses if status.state == "ready"), None)
    report.required[backend] = served
    report.providers += statuses
    report.findings += [] if served else [status.finding("error") for status in statuses]


def _sources(backend: str) -> dict[str, Source]:
    named = [source_named(name.strip()) for name in backend.split(",")]
    if None in named:
        raise InputError(
            f"of a described machine, only Hub providers can be judged, and {backend!r:.60} is not "
            f"one ({', '.join(SOURCES)}, hub:org/name@v1); run doctor there for the others"
        )
    return dict(filter(None, named))


def _error_findings(
    texts: Sequence[str], machine: Machine, earlier: Sequence[Finding]
) -> Iterator[Finding]:
    found = dict.fromkeys(signature for text in texts for signature in signatures_in(text))
    conflicts = [finding for finding in earlier if finding.code == "client-pin-conflict"]
    for signature in found:
        if signature.code == "hub-variant-missing":
            yield from pasted_misses.findings(signature, texts[-1], machine)
        elif signature.code == "client-pin-conflict" and "kernels" in signature.meaning:
            yield from _pin_conflict(signature, machine, conflicts)
        else:
            yield wheels.error_finding(signature, texts, machine)


def _pin_conflict(
    signature: Signature, machine: Machine, conflicts: Sequence[Finding]
) -> Iterator[Finding]:
    """The error proves a conflict. Its fix has to suit the versions, as far as they are known."""
    stack, unversioned = machine.stack, "without a kernel version" in signature.meaning
    if any(conflict.severity == "error" for conflict in conflicts):
        return
    message, fix = signature.meaning, signature.fix
    transformers = stack.versions.get("transformers")
    if unversioned and transformers and pairs.checks_range(transformers):
        message = "kernels 0.15 or later is called without a kernel version, which it demands"
        fix = "pass version= to get_kernel, or upgrade the package in the traceback that calls it"
    elif conflicts:
        fix = conflicts[0].fix
    elif transformers and "kernels" not in stack.versions:
        fix = repair(stack, pairs.STABLE_ABI_CLIENT)
    yield Finding(signature.code, "error", message, fix)


def _blind_client(machine: Machine) -> Iterator[Finding]:
    """Where too little is known to say which build would fit."""
    client, torch = machine.version("kernels"), machine.pair("torch")
    if client and client < pairs.STABLE_ABI_CLIENT and torch and torch >= _FIRST_WITHOUT_EXACT_FA3:
        message = (
            f"kernels {client} cannot select stable-ABI builds, and flash-attn3 has no others "
            f"for torch {dotted(torch)}{dated_listings(SOURCES['fa3-hub'].repository).basis()}"
        )
        fix = repair(machine.stack, pairs.STABLE_ABI_CLIENT)
        yield Finding("hub-client-too-old", "warning", message, fix, "fa3-hub")


def _install_findings(machine: Machine, wheel: Wheel | None) -> Iterator[Finding]:
    """What a live doctor would learn by importing."""
    for package, provider in _GENERATIONS.items():
        if machine.version(package) and (reason := forecast.wrong_gpu(provider, machine)):
            message = f"{package} is installed; {reason.message}"
            yield Finding.of(replace(reason, message=message), "warning")
    installed = [package for package in _GENERATIONS if machine.version(package)]
    if installed and machine.facts.get("cuda") == ABSENT and "gpu" in machine.facts:
        message = f"{installed[0]} is installed beside a torch that was built without CUDA"
        fix = "install the same version of torch, built for CUDA"
        yield Finding("torch-without-cuda", "warning", message, fix)
    flash_attn, glibc = machine.pair("flash-attn"), machine.pair("glibc")
    if flash_attn == (2, 8) and glibc and glibc < (2, 32):
        message = f"the wheels of flash-attn 2.8 need glibc 2.32, and it is {dotted(glibc)}"
        fix = "unless it was built from source here, use a newer system image"
        yield Finding("glibc-too-old", "warning", message, fix)
    if flash_attn == (2, 8) and machine.version("flash-attn-4"):
        message = "flash-attn 2.8 and flash-attn-4 both write flash_attn/cute; the later one wins"
        fix = "pip install --pre --force-reinstall --no-deps flash-attn-4"
        yield Finding("namespace-collision", "warning", message, fix)
    if wheel is not None:
        yield from wheels.wheel_findings(machine, wheel)


def _unknowns(machine: Machine, doubts: dict[str, str]) -> Iterator[Finding]:
    for key, why in doubts.items():
        yield Finding("version-uncertain", "warning", why, f"settle it with --set {key}=<version>")
    missing = {
        "torch": "torch's version" * (machine.version("torch") is None),
        "cuda": "what torch was built for" * (machine.backend is None),
        **{
            package: f"{package}' version" * (package not in machine.facts)
            for package in ("kernels", "transformers")
        },
        "gpu": "the GPU" * ("capability" not in machine.facts and bool(machine.pair("cuda"))),
    }
    if target := machine.target:
        missing["os"] = f"the OS ({target.os} assumed)" * ("os" not in machine.facts)
        missing["arch"] = f"the CPU ({target.arch} assumed)" * ("arch" not in machine.facts)
    if unknown := {key: what for key, what in missing.items() if what}:
        yield Finding(
            NOT_KNOWN,
            "info",
            f"could not tell {', '.join(unknown.values())}; a package that a report does not "
            f"list may still be installed",
            f"paste `pip list` too, or add {forecast.settings_for(unknown)}",
        )
