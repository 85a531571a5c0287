"""doctor's report. The fields of these classes are the fields of its JSON."""

from dataclasses import dataclass, field, replace
from typing import Literal

from hotshoe.core.errors import Reason

Severity = Literal["error", "warning", "info"]
State = Literal["ready", "absent", "broken", "wrong-device", "not-checked"]

_SEVERITIES = ("error", "warning", "info")


@dataclass(frozen=True)
class Finding:
    """One fault or notice, with its fix."""

    code: str
    severity: Severity
    message: str
    fix: str
    provider: str | None = None

    @classmethod
    def of(cls, reason: Reason, severity: Severity, provider: str | None = None) -> "Finding":
        return cls(reason.code, severity, reason.message, reason.fix, provider or reason.provider)


class VersionConflict(Finding):
    """A conflict between packages, whose fix is a pip command."""


@dataclass(frozen=True)
class Status:
    """Whether a provider runs. `detail` is the build of a ready provider, or else the cause."""

    name: str
    state: State
    detail: str
    code: str | None = None
    fix: str | None = None

    @classmethod
    def of(cls, name: str, state: State, reason: Reason) -> "Status":
        return cls(name, state, reason.message, reason.code, reason.fix)

    def finding(self, severity: Severity) -> Finding:
        assert self.code is not None
        return Finding(self.code, severity, self.detail, self.fix or "", self.name)


@dataclass
class Report:
    host: dict[str, str] = field(default_factory=dict)
    providers: list[Status] = field(default_factory=list)
    auto: dict[str, str | None] = field(default_factory=dict)  # the provider for each kind of call
    required: dict[str, str | None] = field(default_factory=dict)  # the provider for each backend
    findings: list[Finding] = field(default_factory=list)

    @property
    def holds(self) -> bool:
        """Whether every requirement is met, or, if there are none, whether there is no error."""
        if self.required:
            return all(self.required.values())
        return all(finding.severity != "error" for finding in self.findings)

    def settled(self) -> "Report":
        """Drop repeated findings, put the most severe first, and return the report."""
        unique = dict.fromkeys(_with_one_pip_command(self.findings))
        self.findings = sorted(unique, key=lambda finding: _SEVERITIES.index(finding.severity))
        return self


def _with_one_pip_command(findings: list[Finding]) -> list[Finding]:
    """Give conflicts the command that upgrades the client, if any, since it resolves them too."""
    upgrades = (it.fix for it in findings if it.code == "hub-client-too-old")
    command = next(upgrades, None)
    superseded = {it.fix for it in findings if isinstance(it, VersionConflict)}
    return [
        replace(it, fix=command)
        if command and it.code == "client-pin-conflict" and it.fix in superseded
        else it
        for it in findings
    ]


def state_for(reason: Reason) -> State:
    if reason.code in ("gpu-arch-unsupported", "no-cuda-device", "no-device"):
        return "wrong-device"
    absent = ("not-installed", "hub-variant-missing", "hub-not-found")
    return "absent" if reason.code in absent else "broken"
