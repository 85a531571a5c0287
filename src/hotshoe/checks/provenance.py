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
    folders = [*sorted(map(Path, hotshoe.__path__)), *more_code]
    code = (it for folder in folders for it in sorted(folder.rglob("*")) if _is_code(it))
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
        "code": digest(path.read_bytes() for path in code),
    }


def digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:12]


def _is_code(path: Path) -> bool:
    return path.suffix in (".py", ".so", ".pyd")
