"""Describe a machine as a `kernels` client sees it when it chooses a build."""

import importlib.metadata
import importlib.util
import platform
import re
import sys
import sysconfig
from dataclasses import dataclass

from hotshoe import _torch
from hotshoe.core.errors import InputError
from hotshoe.hub.builds import Backend, MajorMinor, dotted

_ARCH_ALIASES = {"arm64": "aarch64", "amd64": "x86_64"}


@dataclass(frozen=True)
class Target:
    """What a client reads about a machine. Load records store the repr, so keep these names."""

    torch: MajorMinor
    backend: Backend
    cxx11_abi: bool = True
    arch: str = "x86_64"
    os: str = "linux"
    python: MajorMinor = (3, 11)
    free_threaded: bool = False
    macos: MajorMinor = (26, 0)
    tvm_ffi: MajorMinor | None = None
    mlx: bool = False

    def __str__(self) -> str:
        return f"torch {dotted(self.torch)} for {self.backend} on {self.arch} {self.os}"


def major_minor(what: str, version: object) -> MajorMinor:
    """Parse the start of a version. The clients ignore whatever follows the minor number."""
    found = re.match(r"\s*v?(\d{1,6})\.(\d{1,6})", version) if isinstance(version, str) else None
    if found is None:
        raise InputError(f"{what} must be a version as text, like '2.13.0', got {version!r:.60}")
    return int(found[1]), int(found[2])


def canonical_arch(arch: str) -> str:
    return _ARCH_ALIASES.get(arch.lower(), arch.lower())


def detect_target() -> Target:
    import torch

    macos = platform.mac_ver()[0]
    try:
        tvm_ffi = major_minor("tvm-ffi", importlib.metadata.version("apache-tvm-ffi"))
    except importlib.metadata.PackageNotFoundError:
        tvm_ffi = None
    return Target(
        major_minor("torch", str(torch.__version__)),
        _torch_backend(),
        torch.compiled_with_cxx11_abi(),
        canonical_arch(platform.machine()),
        platform.system().lower(),
        sys.version_info[:2],
        bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
        major_minor("macOS", macos) if macos else (0, 0),
        tvm_ffi,
        importlib.util.find_spec("mlx") is not None,
    )


def _torch_backend() -> Backend:
    """Return what torch was built for. The clients look at neither the driver nor the GPU."""
    import torch

    if torch.version.cuda:
        return Backend("cuda", major_minor("CUDA", torch.version.cuda))
    if torch.version.hip:
        rocm = getattr(torch.version, "rocm", None) or torch.version.hip
        return Backend("rocm", major_minor("ROCm", rocm))
    if torch.backends.mps.is_available():
        return Backend("metal")
    if xpu := getattr(torch.version, "xpu", None):  # "20250300" is 2025.3
        return Backend("xpu", (int(xpu[:4]), int(xpu[4:6])))
    if _torch.custom_device_name() == "npu":
        return Backend("cann")
    return Backend("neuron" if hasattr(torch, "neuron") else "cpu")
