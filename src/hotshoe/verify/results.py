"""The results of `hotshoe verify`, `hotshoe bench` and `make gpu`, and the files that hold them.

A file has one JSON object a line, so a killed run leaves it readable. Each run adds a line that
describes its setup, and then a line for each result. Importing this module does not import torch.
"""

import hashlib
import importlib.metadata
import json
import platform
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, NamedTuple

import hotshoe
from hotshoe.core.environment import forced_isa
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
    """A finding, with the names of what ran."""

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


def selected(cases: Iterable[str], patterns: Sequence[str] | None) -> list[str]:
    """Applies `--case`: keeps the names that contain a pattern, ignoring case. `*` is any text."""
    cases, kept = list(cases), set()
    for pattern in patterns or ():
        matches = {name for name in cases if fnmatchcase(name.lower(), f"*{pattern.lower()}*")}
        if not matches:
            listed = "; ".join(dict.fromkeys(cases))
            raise InputError(f"--case {pattern[:80]!r} matches none of the cases: {listed}")
        kept |= matches
    return [name for name in cases if name in kept or not patterns]


class Run(NamedTuple):
    started: str  # in ISO 8601
    setup: dict[str, Any]
    results: list[Result]


class ResultFile:
    """Appends one run to a file of results."""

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
    """Rounds numbers to four digits and drops the folders of paths, so a file can be committed."""
    if isinstance(value, dict):
        return {key: _publishable(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_publishable(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.4g}") if abs(value) < float("inf") else None
    return _FOLDERS.sub(".../", value) if isinstance(value, str) else value


def describe_setup(device: str, *more_code: Path) -> dict[str, Any]:
    """Everything that must be equal for results to be comparable. `more_code` are folders."""
    from hotshoe.core.devices import device_name
    from hotshoe.core.host import detect_host

    host = detect_host(device)
    packages = {f"{it.name} {it.version}" for it in importlib.metadata.distributions()}
    return {
        "device": host.device_type,
        "name": device_name(device),
        "capability": host.capability and list(host.capability),
        "rocm": host.rocm,
        "forced_isa": forced_isa(),
        "python": platform.python_version(),
        "torch": host.torch,
        "packages": digest(package.encode() for package in sorted(packages)),
        "hotshoe": hotshoe.__version__,
        "code": digest(path.read_bytes() for path in code_files(*more_code)),
    }


def digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:12]


def code_files(*more_code: Path) -> list[Path]:
    folders = [*sorted(map(Path, hotshoe.__path__)), *more_code]
    files = (path for folder in folders for path in sorted(folder.rglob("*")))
    return [path for path in files if path.suffix in (".py", ".so", ".pyd")]
