"""Diagnoses this machine. Only child processes import torch and the providers."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from hotshoe.child import Child, ChildDiedError, ChildTimeoutError
from hotshoe.core import stand_in
from hotshoe.core.causes import known_cause
from hotshoe.core.environment import default_backend
from hotshoe.core.errors import InputError, Reason
from hotshoe.diagnosis import hub_status
from hotshoe.diagnosis.advice import reinstalling
from hotshoe.diagnosis.machine import ABSENT, PACKAGES, Machine
from hotshoe.diagnosis.packages import version_findings
from hotshoe.diagnosis.report import Finding, Report, Status, state_for
from hotshoe.hub.builds import dotted
from hotshoe.hub.compatibility import installed_stack, installed_version

_TORCH_TIMEOUT = 300.0  # the first import from a network drive is slow, and no provider's fault
_OWNERS = {
    "fa2-standalone": "flash-attn",
    "fa3-standalone": "flash-attn-3",
    "fa3-fp8": "flash-attn-3",
    "fa4-standalone": "flash-attn-4",
    "sage": "SageAttention",
    **{f"fa{n}-vllm": "vllm" for n in "234"},
}
_NO_ANSWER = (ChildDiedError, ChildTimeoutError)


def diagnose(required: Sequence[str], timeout: float, progress: Callable[[str], None]) -> Report:
    """Probes every provider, or only the `required` backends if there are any."""
    examination = _Examination(timeout, progress)
    try:
        examination.run(required)
    finally:
        examination.stop_child()
    return examination.report.settled()


class _Examination:
    def __init__(self, timeout: float, progress: Callable[[str], None]) -> None:
        self.child: Child | None = None
        self.timeout = timeout
        self.progress = progress
        self.report = Report(host={"python": dotted(sys.version_info[:3]), **_installed()})
        self.machine = Machine({"kernels": ABSENT} | self.report.host)
        self.statuses: dict[str, Status] = {}
        self.fatal: set[str] = set()  # providers at which a call would fail, rather than go on

    def run(self, required: Sequence[str]) -> None:
        report, stack = self.report, installed_stack()
        report.required = dict.fromkeys(required)
        report.findings += version_findings(self.machine, stack)
        report.findings += map(_stand_in_notice, stand_in.generations())
        try:
            facts, providers = self._call(_TORCH_TIMEOUT, "machine")
        except _NO_ANSWER as error:
            absent = "torch" not in report.host
            report.findings.append(
                Finding(
                    "not-installed" if absent else "torch-broken",
                    "error",
                    f"torch does not import, so no provider can run: {error}",
                    "pip install torch" if absent else "reinstall the same version of torch",
                )
            )
            return
        report.host |= facts
        self.machine = Machine({"kernels": ABSENT} | report.host)
        for backend in required:
            report.required[backend] = self._provider_for(backend)
        if not required:
            self._survey(providers)
            self._forecast_hub()
        report.providers = list(self.statuses.values())

    def _survey(self, providers: Sequence[str]) -> None:
        for name in providers:
            if (status := self._status(name)).state == "broken":
                self.report.findings.append(status.finding("error"))
        if backend := default_backend():
            self.report.host["HOTSHOE_BACKEND"] = backend
            try:
                self._provider_for(backend)
            except InputError as error:
                fix = "correct or unset HOTSHOE_BACKEND"
                self.report.findings.append(Finding("unknown-backend", "error", str(error), fix))
        self.progress("auto")
        try:
            self.report.auto = self._probe("auto")
        except _NO_ANSWER as error:
            self.report.findings.append(Finding.of(_reason_for(error), "error", "auto"))

    def _forecast_hub(self) -> None:
        """Predicts the state of the Hub providers that nobody named, without the network."""
        stack = installed_stack()
        forecasts = hub_status.predict_all(self.machine, stack)
        unnamed = [status for status in forecasts if status.name not in self.statuses]
        self.report.findings += hub_status.faults(unnamed, stack)
        for status in unnamed:
            if status.state == "ready":
                status = replace(
                    status, state="not-checked", fix=hub_status.how_to_try(status.name)
                )
            self.statuses[status.name] = status
        if "kernels" in stack.versions:
            self.report.findings.append(hub_status.dated_notice())

    def _provider_for(self, backend: str) -> str | None:
        """Returns the provider that a call would reach. A crash or a wrong answer stops a call."""
        tried = []
        try:
            members: list[str] = self._call(_TORCH_TIMEOUT, "candidates", backend)
        except _NO_ANSWER as error:
            self.report.findings.append(Finding.of(_reason_for(error), "error", backend))
            return None
        for name in members:
            tried.append(self._status(name))
            if tried[-1].state == "ready":
                passed = (status for status in tried if status.state == "broken")
                self.report.findings += [status.finding("warning") for status in passed]
                return name
            if name in self.fatal:
                break
        self.report.findings += [status.finding("error") for status in tried]
        return None

    def _status(self, name: str) -> Status:
        if name not in self.statuses:
            self.progress(name)
            try:
                status, is_futile = self._probe("status", name)
            except _NO_ANSWER as error:
                reason = _reason_for(error)
                status, is_futile = Status.of(name, state_for(reason), reason), False
                self.fatal.add(name)
            if (status.code or "").startswith("wrong-"):
                self.fatal.add(name)
            # Another package's code may have left the device, or an op's name, unusable.
            if status.state == "broken" or (status.state != "absent" and not _is_builtin(name)):
                self.stop_child()
            self.statuses[name] = status if is_futile else self._with_command(status)
        return self.statuses[name]

    def _with_command(self, status: Status) -> Status:
        """A provider's own error sends the user to doctor for the command, so doctor gives it."""
        owner = _OWNERS.get(status.name)
        is_absent = status.code == "not-installed" and owner in ("flash-attn", "flash-attn-4")
        if owner is None or not (is_absent or "hotshoe doctor" in (status.fix or "")):
            return status
        shown = ["in:hotshoe", f"code:{status.code}", "kind:loader" * (not is_absent)]
        return replace(status, fix=reinstalling(owner, self.machine, shown))

    def _probe(self, function: str, *arguments: str) -> Any:
        """Calls under the user's time limit, which does not count a new child's start-up."""
        if self.child is None:
            self._call(_TORCH_TIMEOUT, "machine")
        return self._call(self.timeout, function, *arguments)

    def _call(self, seconds: float, function: str, *arguments: str) -> Any:
        """Calls a function of `probe.py` in the child, and starts one if none is running."""
        self.child = self.child or Child(reraises=(InputError,))
        try:
            return self.child.call(seconds, f"hotshoe.diagnosis.probe:{function}", *arguments)
        except _NO_ANSWER:
            self.stop_child()
            raise

    def stop_child(self) -> None:
        if self.child is not None:
            self.child.stop()
            self.child = None


def _reason_for(error: ChildDiedError | ChildTimeoutError) -> Reason:
    if isinstance(error, ChildTimeoutError):
        fix = "raise --timeout if the provider compiles or downloads at first use, or uninstall it"
        return Reason("probe-timed-out", str(error), fix)
    if cause := known_cause(" ".join(error.output.splitlines())):
        return replace(cause, message=str(error))
    fix = "reinstall the provider for this torch and device, or uninstall it"
    return Reason("probe-crashed", str(error), fix)


def _stand_in_notice(generation: str) -> Finding:
    module = next(iter(stand_in.MODULES[generation]))
    return Finding(
        "stand-in",
        "info",
        f"`import {module}` gives hotshoe's stand-in here. This report is about what is behind it",
        "to import the real one, start without `hotshoe run` or `hotshoe.compat.install()`",
    )


def _is_builtin(name: str) -> bool:
    return name in ("cpu", "cpu-int8", "reference") or name.startswith("torch-")


def _installed() -> dict[str, str]:
    return {name: str(version) for name in PACKAGES if (version := installed_version(name))}
