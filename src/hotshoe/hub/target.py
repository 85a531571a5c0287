"""All that a `kernels` client reads about a machine when it chooses a build."""

import importlib.metadata
import importlib.util
import platform
import re
import sys
import sysconfig
from dataclasses import dataclass

from hotshoe import _torch
from hotshoe.core.errors import InputError
from hotshoe.hub.builds import Backend, Pair, dotted

_ARCH_ALIASES = {"arm64": "aarch64", "amd64": "x86_64"}


@dataclass(frozen=True)
class Target:
    torch: Pair
    backend: Backend
    cxx11_abi: bool = True
    arch: str = "x86_64"
    os: str = "linux"
    python: Pair = (3, 11)
    free_threaded: bool = False
    macos: Pair = (26, 0)
    tvm_ffi: Pair | None = None
    mlx: bool = False

    def __str__(self) -> str:
        return f"torch {dotted(self.torch)} for {self.backend} on {self.arch} {self.os}"


def pair(what: str, version: object) -> Pair:
    """Major and minor: the clients drop whatever follows them."""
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
        tvm_ffi = pair("tvm-ffi", importlib.metadata.version("apache-tvm-ffi"))
    except importlib.metadata.PackageNotFoundError:
        tvm_ffi = None
    return Target(
        pair("torch", str(torch.__version__)),
        _torch_backend(),
        torch.compiled_with_cxx11_abi(),
        canonical_arch(platform.machine()),
        platform.system().lower(),
        sys.version_info[:2],
        bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
        pair("macOS", macos) if macos else (0, 0),
        tvm_ffi,
        importlib.util.find_spec("mlx") is not None,
    )


def _torch_backend() -> Backend:
    """What torch was built for. Neither the driver nor a visible GPU counts."""
    import torch

    if torch.version.cuda:
        return Backend("cuda", pair("CUDA", torch.version.cuda))
    if torch.version.hip:
        rocm = getattr(torch.version, "rocm", None) or torch.version.hip
        return Backend("rocm", pair("ROCm", rocm))
    if torch.backends.mps.is_available():
        return Backend("metal")
    if xpu := getattr(torch.version, "xpu", None):  # "20250300" is 2025.3
        return Backend("xpu", (int(xpu[:4]), int(xpu[4:6])))
    if _torch.custom_device_name() == "npu":
        return Backend("cann")
    return Backend("neuron" if hasattr(torch, "neuron") else "cpu")
