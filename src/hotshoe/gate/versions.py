"""The versions that a baseline records, so that a report can say what has changed since."""

import platform
import sys
from collections.abc import Iterable
from importlib import metadata

from packaging.utils import canonicalize_name

import hotshoe
from hotshoe.core.stand_in import real_version

# These may shape an output although this process does not import them.
_KERNEL_PACKAGES = ("nvidia-", "triton", "flash", "kernels", "vllm", "xformers", "sageattention")
_ABSENT = "not installed"


def in_use() -> dict[str, str]:
    """Return the versions of the packages that are imported, and of the packages of kernels."""
    names = {
        name
        for module, owners in metadata.packages_distributions().items()
        for name in map(canonicalize_name, filter(None, owners))
        if module in sys.modules or name.startswith(_KERNEL_PACKAGES)
    }
    return {name: it for name, it in installed(sorted(names)).items() if it != _ABSENT}


def installed(names: Iterable[str]) -> dict[str, str]:
    own = {
        "platform": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "hotshoe": hotshoe.__version__,
    }
    return own | {name: _version(name) for name in names if name not in own}


def _version(name: str) -> str:
    try:
        return real_version(name) or _ABSENT
    except (metadata.PackageNotFoundError, ValueError):
        return _ABSENT
