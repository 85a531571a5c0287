"""The diagnosis of this machine. torch and the providers are imported in child processes only."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from hotshoe.core import stand_in
from hotshoe.core.environment import default_backend
from hotshoe.core.errors import InputError
from hotshoe.diagnosis import forecast
from hotshoe.diagnosis.child import Child, NoAnswerError
from hotshoe.diagnosis.machine import ABSENT, PACKAGES, Machine
from hotshoe.diagnosis.packages import version_findings
from hotshoe.diagnosis.report import Finding, Report, Status, state_for
from hotshoe.diagnosis.wheels import NEEDS_A_WHEEL, flash_attn_fix
from hotshoe.hub.builds import dotted
from hotshoe.hub.pairs import installed_stack, installed_version

_TORCH_TIMEOUT = 300.0  # the first import from a network drive is slow, and no provider's fault


def diagnose(required: Sequence[str], timeout: float, progress: Callable[[str], None]) -> Report:
    """With `required`, only those backends are probed."""
    examination = _Examination(timeout, progress)
    try:
        examination.run(required)
    finally:
        examination.child.stop()
    return examination.report.settled()


class _Examination:
    def __init__(self, timeout: float, progress: Callable[[str], None]) -> None:
        self.child = Child()
        self.timeout = timeout
        self.progress = progress
        self.report = Report(host={"python": dotted(sys.version_info[:3]), **_installed()})
        self.machine = Machine({"kernels": ABSENT} | self.report.host)
        self.statuses: dict[str, Status] = {}
        self.stopped: set[str] = set()  # providers that would stop a call, not be passed over

    def run(self, required: Sequence[str]) -> None:
        report, stack = self.report, installed_stack()
        report.required = dict.fromkeys(required)
        report.findings += version_findings(self.machine, stack)
        report.findings += map(_stand_in_notice, stand_in.generations())
        try:
            found = self.child.ask(_TORCH_TIMEOUT, "machine")
        except NoAnswerError as error:
            absent = "torch" not in report.host
            report.findings.append(
                Finding(
                    "not-installed" if absent else "torch-broken",
                    "error",
                    f"torch does not import, so no provider can run: {error.reason.message}",
                    "pip install torch" if absent else "reinstall the same version of torch",
                )
            )
            return
        report.host |= found["facts"]
        self.machine = Machine({"kernels": ABSENT} | report.host)
        for backend in required:
            report.required[backend] = self._served(backend)
        if not required:
            self._survey(found["providers"])
            self._forecast_hub()
        report.providers = list(self.statuses.values())

    def _survey(self, providers: Sequence[str]) -> None:
        for name in providers:
            if (status := self._status(name)).state == "broken":
                self.report.findings.append(status.finding("error"))
        if backend := default_backend():
            self.report.host["HOTSHOE_BACKEND"] = backend
            try:
                self._served(backend)
            except InputError as error:
                fix = "correct or unset HOTSHOE_BACKEND"
                self.report.findings.append(Finding("unknown-backend", "error", str(error), fix))
        self.progress("auto")
        try:
            self.report.auto = self._ask("auto")
        except NoAnswerError as error:
            self.report.findings.append(Finding.of(error.reason, "error", "auto"))

    def _forecast_hub(self) -> None:
        """Of the Hub providers that nobody named, so without the network."""
        stack = installed_stack()
        forecasts = forecast.unasked_forecasts(self.machine, stack)
        unnamed = [status for status in forecasts if status.name not in self.statuses]
        self.report.findings += forecast.faults(unnamed, stack)
        for status in unnamed:
            if status.state == "ready":
                status = replace(status, state="not-checked", fix=forecast.how_to_try(status.name))
            self.statuses[status.name] = status
        if "kernels" in stack.versions:
            self.report.findings.append(forecast.dated_notice())

    def _served(self, backend: str) -> str | None:
        """As a call would go: past providers that cannot load, but not past a crash or a lie."""
        tried = []
        try:
            members: list[str] = self.child.ask(_TORCH_TIMEOUT, "members", backend)["members"]
        except NoAnswerError as error:
            self.report.findings.append(Finding.of(error.reason, "error", backend))
            return None
        for name in members:
            tried.append(self._status(name))
            if tried[-1].state == "ready":
                passed = (status for status in tried if status.state == "broken")
                self.report.findings += [status.finding("warning") for status in passed]
                return name
            if name in self.stopped:
                break
        self.report.findings += [status.finding("error") for status in tried]
        return None

    def _status(self, name: str) -> Status:
        if name not in self.statuses:
            self.progress(name)
            try:
                status = Status(**self._ask("provider", name))
            except NoAnswerError as error:
                status = Status.of(name, state_for(error.reason), error.reason)
                self.stopped.add(name)
            if (status.code or "").startswith("wrong-"):
                self.stopped.add(name)
            # Another package's code may have left the device, or an op's name, unusable.
            if status.state == "broken" or (status.state != "absent" and not _is_builtin(name)):
                self.child.stop()
            self.statuses[name] = self._with_own_fix(status)
        return self.statuses[name]

    def _ask(self, *question: str) -> dict[str, Any]:
        if not self.child.is_running:
            self.child.ask(_TORCH_TIMEOUT, "machine")
        return self.child.ask(self.timeout, *question)

    def _with_own_fix(self, status: Status) -> Status:
        """Errors point here for the fix, so here it must be spelled out."""
        if status.code is None or status.fix is None or status.fix.startswith("none"):
            return status
        fix = status.fix.removesuffix("; `hotshoe doctor` names one")
        if status.name == "fa2-standalone" and status.code in (*NEEDS_A_WHEEL, "not-installed"):
            fix = flash_attn_fix(self.machine) or fix
        return replace(status, fix=fix)


def _stand_in_notice(generation: str) -> Finding:
    module = next(iter(stand_in.MODULES[generation]))
    return Finding(
        "stand-in",
        "info",
        f"`import {module}` gives hotshoe's stand-in here. This report is about what is behind it",
        "to import the real one, start without `hotshoe run` or `hotshoe.compat.install()`",
    )


def _is_builtin(name: str) -> bool:
    return name in ("cpu", "reference") or name.startswith("torch-")


def _installed() -> dict[str, str]:
    return {name: str(version) for name in PACKAGES if (version := installed_version(name))}
