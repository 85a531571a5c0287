"""What results were measured with. Results are comparable only where all of this is the same."""

import hashlib
import importlib.metadata
import platform
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import hotshoe
from hotshoe.checks.devices import device_name
from hotshoe.core.environment import forced_isa
from hotshoe.core.host import detect_host


def describe_setup(device: str, *more_code: Path) -> dict[str, Any]:
    """`more_code` are folders whose source counts as the code too."""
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
