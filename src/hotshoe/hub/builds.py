"""What the name of a Hub build requires, and what a machine offers in the same terms."""

import importlib.metadata
import importlib.util
import platform
import re
import sys
import sysconfig
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from hotshoe import _torch
from hotshoe.core.errors import InputError

MajorMinor = tuple[int, int]
_ARCH_ALIASES = {"arm64": "aarch64", "amd64": "x86_64"}


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


class Backend(NamedTuple):
    """The accelerator platform that a build, or torch itself, was compiled for."""

    family: str  # "cuda", "rocm", "xpu", "cpu", "metal", ...
    version: MajorMinor | None = None

    def __str__(self) -> str:
        name = {"cpu": "the CPU", "rocm": "ROCm", "metal": "Metal"}.get(self.family)
        name = name or self.family.upper()
        return f"{name} {dotted(self.version)}" if self.version else name


class Kind(IntEnum):
    """The kinds of build, in the order in which the clients prefer them."""

    STABLE_ABI = 0
    EXACT = 1
    TVM_FFI = 2
    COMPILED_SDK = 3
    NOARCH = 4
    SDK = 5


@dataclass(frozen=True)
class Build:
    """What the name of a build requires of a machine. A field that is None requires nothing."""

    name: str
    kind: Kind
    since: MajorMinor  # the first release of `kernels` that understands this form of name
    backend: Backend | None = None
    framework: MajorMinor | None = None  # the version of torch, of its stable ABI, or of tvm-ffi
    cxx11_abi: bool | None = None
    python: MajorMinor | None = None  # the oldest Python that it supports
    free_threaded: bool = False
    arch: str | None = None
    os: str | None = None
    needs_mlx: bool = False


_N = r"\d{1,6}"
_SYSTEM = r"(?P<arch>[^-]+)-(?P<os>[^-]+)"
_CXX = r"(?:-(?P<cxx>cxx11|cxx98))?"
# Clients before 0.19 join the digits of a version (torch213). Later ones also read torch-2.13.
_OLD_TAIL = rf"-(?P<backend>[^-]+)-{_SYSTEM}"
_NEW_TAIL = (
    rf"(?:-(?P<backend>[a-z]+-{_N}\.{_N}|cpu|metal|neuron|tpu)){{}}"
    rf"-cpython-(?P<python>{_N}\.{_N})-(?P<abi>abi3t?)-{_SYSTEM}"
)
_JOINED, _DOTTED = rf"(?P<major>\d)(?P<minor>{_N})", rf"-(?P<major>{_N})\.(?P<minor>{_N})"
_COMPILED = [
    (kind, since, re.compile(pattern, re.ASCII))
    for kind, since, pattern in (
        (Kind.EXACT, (0, 0), f"torch{_JOINED}{_CXX}{_OLD_TAIL}"),
        (Kind.TVM_FFI, (0, 0), f"tvm-ffi{_JOINED}{_OLD_TAIL}"),
        (Kind.STABLE_ABI, (0, 15), f"torch-stable-abi{_JOINED}{_OLD_TAIL}"),
        (Kind.EXACT, (0, 19), f"torch{_DOTTED}{_CXX}{_NEW_TAIL.replace('{}', '')}"),
        (Kind.TVM_FFI, (0, 19), f"tvm-ffi{_DOTTED}{_NEW_TAIL.replace('{}', '')}"),
        (Kind.STABLE_ABI, (0, 19), f"torch-stable-abi{_DOTTED}{_NEW_TAIL.replace('{}', '')}"),
        (Kind.COMPILED_SDK, (0, 19), f"sdk{_NEW_TAIL.replace('{}', '?')}"),
    )
]
_PLAIN_FAMILIES = ("cpu", "metal", "neuron", "tpu")
_FAMILIES = (*_PLAIN_FAMILIES, "cuda", "rocm", "xpu", "cann", "npu")
_JOINED_BACKEND = re.compile(rf"(cu|rocm|xpu|cann)({_N})(\d)", re.ASCII)
_DOTTED_BACKEND = re.compile(rf"(cuda|rocm|xpu|cann)-({_N})\.({_N})", re.ASCII)


def parse_backend(tag: str) -> Backend | None:
    """Parse a tag such as `cu130`, `cuda-13.0` or `cpu`. Return None for any other text."""
    if tag in _PLAIN_FAMILIES:
        return Backend(tag)
    if tag == "rocm714":  # the one tag whose minor version has two digits
        return Backend("rocm", (7, 14))
    if found := _JOINED_BACKEND.fullmatch(tag) or _DOTTED_BACKEND.fullmatch(tag):
        return Backend("cuda" if found[1] == "cu" else found[1], (int(found[2]), int(found[3])))
    return None


def parse_build(name: str) -> Build | None:
    """Parse the name of a build folder. Return None if no client can read it."""
    for kind, since, pattern in _COMPILED:
        if found := pattern.fullmatch(name):
            return _compiled_build(name, kind, since, found.groupdict())
    if name == "sdk":
        return Build(name, Kind.SDK, (0, 19))
    prefix, _, family = name.partition("-")
    if prefix == "sdk" and family in _FAMILIES:
        return Build(name, Kind.SDK, (0, 19), Backend(family))
    if prefix in ("torch", "mlx") and family in (*_FAMILIES, "universal"):
        backend = None if family == "universal" else Backend(family)
        mlx = prefix == "mlx"
        return Build(name, Kind.NOARCH, (0, 19) if mlx else (0, 0), backend, needs_mlx=mlx)
    return None


def _compiled_build(
    name: str, kind: Kind, since: MajorMinor, parts: dict[str, str | None]
) -> Build | None:
    tag = parts["backend"]
    backend = parse_backend(tag) if tag else None
    major, minor = map(int, (parts.get("python") or "3.9").split("."))
    free_threaded = parts.get("abi") == "abi3t"
    if (tag and backend is None) or (free_threaded and (major, minor) < (3, 15)):
        return None
    return Build(
        name,
        kind,
        max(since, (0, 17)) if tag == "tpu" else since,
        backend,
        (int(parts["major"] or 0), int(parts["minor"] or 0)) if "major" in parts else None,
        parts["cxx"] == "cxx11" if parts.get("cxx") else None,
        (major, minor),
        free_threaded,
        parts["arch"],
        parts["os"],
    )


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
