"""Results as they arrive: a file with one JSON object a line, which a killed run leaves readable.

Each run adds a line that describes its setup, and then a line for each result.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Literal, NamedTuple

from hotshoe.core.errors import InputError

Status = Literal["passed", "refused", "skipped", "wrong", "crashed"]

_VERSION = 1
_FOLDERS = re.compile(r"(?<![\w./:])(?:/[\w.+@-]+)+/")


@dataclass(frozen=True)
class Finding:
    """What one case showed."""

    status: Status
    detail: str = ""
    data: dict[str, Any] = field(default_factory=dict)
    required: bool = True  # if not, the provider never promised a right answer to this case

    @property
    def holds(self) -> bool:
        return self.status != "crashed" and not (self.status == "wrong" and self.required)


@dataclass(frozen=True)
class Result:
    stage: str
    provider: str
    case: str | None  # None stands for every case of a provider that is unavailable
    finding: Finding
    build: str | None = None

    def __str__(self) -> str:
        subject = ", ".join(filter(None, (self.stage, self.provider, self.case)))
        return ": ".join(filter(None, (subject, self.finding.status, self.finding.detail)))

    def as_json(self) -> dict[str, Any]:
        names = {"stage": self.stage, "provider": self.provider, "case": self.case}
        return {**names, "build": self.build, **asdict(self.finding)}

    @classmethod
    def from_json(cls, line: Mapping[str, Any]) -> "Result":
        finding = Finding(line["status"], line["detail"], line["data"], line["required"])
        return cls(line["stage"], line["provider"], line["case"], finding, line["build"])


class Run(NamedTuple):
    started: str  # in ISO 8601
    setup: dict[str, Any]
    results: list[Result]


class ResultFile:
    """It is only ever appended to."""

    def __init__(self, path: Path, setup: Mapping[str, Any]) -> None:
        self.path = path
        started = datetime.now(timezone.utc).isoformat(timespec="seconds")
        try:
            earlier = path.read_bytes() if path.is_file() else b""
            if earlier and not read_runs(path):
                raise InputError(f"{path} holds something other than results: name another file")
            if earlier and not earlier.endswith(b"\n"):
                self._append("")  # ends the line at which an earlier run was cut off
            self._append(json.dumps({"version": _VERSION, "started": started, "setup": setup}))
        except OSError as error:
            raise InputError(f"results cannot be written to {path}: {error.strerror}") from error

    def add(self, result: Result) -> None:
        self._append(json.dumps(_publishable(result.as_json()), separators=(",", ":")))

    def _append(self, line: str) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(line + "\n")


def read_runs(path: Path) -> list[Run]:
    runs: list[Run] = []
    for line in _objects(path):
        if line.get("version") == _VERSION and "setup" in line:
            runs.append(Run(line["started"], line["setup"], []))
        elif runs:
            runs[-1].results.append(Result.from_json(line))
    return runs


def _objects(path: Path) -> Iterator[dict[str, Any]]:
    for line in path.read_bytes().splitlines():
        try:
            value = json.loads(line)
        except ValueError:
            continue  # a run was cut off as it wrote this line
        if isinstance(value, dict):
            yield value


def _publishable(value: Any) -> Any:
    """Numbers keep four digits, and paths lose their folders."""
    if isinstance(value, dict):
        return {key: _publishable(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_publishable(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.4g}") if abs(value) < float("inf") else None
    return _FOLDERS.sub(".../", value) if isinstance(value, str) else value
