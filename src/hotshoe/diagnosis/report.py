"""The outcome of a diagnosis."""

from dataclasses import dataclass, field, replace
from typing import Literal

from hotshoe.core.errors import Reason

Severity = Literal["error", "warning", "info"]
State = Literal["ready", "absent", "broken", "wrong-device", "not-checked"]

_SEVERITIES = ("error", "warning", "info")


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    message: str
    fix: str
    provider: str | None = None

    @classmethod
    def of(cls, reason: Reason, severity: Severity, provider: str | None = None) -> "Finding":
        return cls(reason.code, severity, reason.message, reason.fix, provider or reason.provider)


@dataclass(frozen=True)
class Status:
    """`detail` is the build of a ready provider, or else the cause."""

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
    auto: dict[str, str | None] = field(default_factory=dict)  # a kind of call -> its provider
    required: dict[str, str | None] = field(default_factory=dict)  # a backend -> what serves it
    findings: list[Finding] = field(default_factory=list)

    @property
    def holds(self) -> bool:
        """With requirements, they alone decide."""
        if self.required:
            return all(self.required.values())
        return all(finding.severity != "error" for finding in self.findings)

    def settled(self) -> "Report":
        """With each finding once, the gravest first."""
        unique = dict.fromkeys(_with_one_command(self.findings))
        self.findings = sorted(unique, key=lambda finding: _SEVERITIES.index(finding.severity))
        return self


def _with_one_command(findings: list[Finding]) -> list[Finding]:
    """The command for a newer client leaves no conflict, so a conflict's own would be a detour."""
    upgrades = (it.fix for it in findings if it.code == "hub-client-too-old")
    command = next(upgrades, None)
    return [
        replace(it, fix=command)
        if command and it.code == "client-pin-conflict" and it.fix.startswith("pip install")
        else it
        for it in findings
    ]


def state_for(reason: Reason) -> State:
    if reason.code in ("gpu-arch-unsupported", "no-cuda-device", "no-device"):
        return "wrong-device"
    absent = ("not-installed", "hub-variant-missing", "hub-not-found")
    return "absent" if reason.code in absent else "broken"
