"""A pure model of how each `kernels` client picks a build. It explains; the client decides."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from hotshoe.core.errors import InputError, Reason
from hotshoe.hub.builds import Backend, Build, Kind, dotted, parse_backend, parse_build
from hotshoe.hub.target import Target, canonical_arch, pair

OLDEST_CLIENT = Version("0.14")
NEWEST_CLIENT = Version("0.19.3")
# The first release of each set of rules that admits more builds than the one before.
WIDER_CLIENTS = tuple(map(Version, ("0.14.0", "0.15.1", "0.17.0", "0.17.3", "0.19.1")))


@dataclass(frozen=True)
class BuildChoice:
    """The build that a client takes, and every reason against each of the others."""

    selected: str | None
    rejected: dict[str, tuple[Reason, ...]]
    client_known: bool  # False for a client newer than the model, which gets the newest rules


def choose_build(
    names: Iterable[str],
    *,
    client: str,
    torch: str,
    backend: str,
    cxx11_abi: bool = True,
    arch: str = "x86_64",
    os: str = "linux",
    python: str = "3.11",
) -> BuildChoice:
    """Which of the build folders `names` that release of `kernels` loads on the machine described.

    `backend` is what torch was built for: "cu130", "rocm72", "xpu20253", "cpu" or "metal".
    Nothing is read from this machine or from the network.
    """
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else None
    if listed is None or not all(isinstance(name, str) for name in listed):
        raise InputError(f"names must be a list of build folder names, got {names!r:.60}")
    compiled_for = parse_backend(backend) if isinstance(backend, str) else None
    if compiled_for is None:
        raise InputError(
            f"backend must be like 'cu130', 'rocm72', 'xpu20253', 'cpu' or 'metal', "
            f"got {backend!r:.60}"
        )
    if not (isinstance(cxx11_abi, bool) and isinstance(arch, str) and isinstance(os, str)):
        given = (cxx11_abi, arch, os)
        raise InputError(f"cxx11_abi must be a bool, and arch and os text, got {given!r:.100}")
    target = Target(
        pair("torch", torch),
        compiled_for,
        cxx11_abi,
        canonical_arch(arch),
        os.lower(),
        pair("python", python),
    )
    return choose(listed, _checked_client(client), target)


def choose(names: Iterable[str], client: Version, target: Target) -> BuildChoice:
    rejected: dict[str, tuple[Reason, ...]] = {}
    fitting: list[Build] = []
    for name in dict.fromkeys(names):
        if (build := parse_build(name)) is None:
            rejected[name] = (Reason("build-name", "no client reads this name", "rename it"),)
        elif reasons := tuple(_mismatches(build, client, target)):
            rejected[name] = reasons
        else:
            fitting.append(build)
    fitting.sort(key=lambda build: _rank(build, client))
    for build in fitting[1:]:
        message = f"it fits, but {fitting[0].name} ranks higher"
        rejected[build.name] = (Reason("build-outranked", message, "none is needed"),)
    return BuildChoice(fitting[0].name if fitting else None, rejected, is_known(client))


def is_known(client: Version) -> bool:
    return client.release[:2] <= NEWEST_CLIENT.release[:2]


def _checked_client(client: str) -> Version:
    try:
        version = Version(client)
    except (InvalidVersion, TypeError):
        raise InputError(f"client must be a version like '0.16.1', got {client!r:.60}") from None
    if version.release < OLDEST_CLIENT.release:
        raise InputError(f"the model starts at kernels {OLDEST_CLIENT}, got client {version}")
    return version


def _mismatches(build: Build, client: Version, target: Target) -> Iterator[Reason]:
    if client.release < build.since:
        kind = "stable-ABI builds" if build.since == (0, 15) else "names of this form"
        yield Reason(
            "build-client",
            f"kernels {client} cannot select {kind}",
            f"use kernels {dotted(build.since)} or later",
        )
    if build.arch not in (None, target.arch):
        yield _differs("arch", build.arch, target.arch)
    if build.os not in (None, target.os):
        yield _differs("os", build.os, target.os)
    yield from _framework_mismatches(build, target)
    yield from _python_mismatches(build, client, target)
    if build.backend is not None:
        yield from _backend_mismatches(build.backend, build.arch is not None, client, target)


def _framework_mismatches(build: Build, target: Target) -> Iterator[Reason]:
    version, torch = build.framework or (0, 0), f"torch {dotted(target.torch)}"
    if build.kind == Kind.EXACT and version != target.torch:
        yield _differs("torch", f"torch {dotted(version)}", torch)
    if build.kind == Kind.STABLE_ABI and version > target.torch:
        yield _differs("torch", f"torch {dotted(version)} or later", torch)
    if build.kind == Kind.TVM_FFI and version != target.tvm_ffi:
        present = f"tvm-ffi {dotted(target.tvm_ffi)}" if target.tvm_ffi else "no tvm-ffi"
        yield _differs("tvm-ffi", f"tvm-ffi {dotted(version)}", present)
    if build.needs_mlx and not target.mlx:
        yield _differs("mlx", "MLX", "no MLX")
    abis = {True: "the cxx11 ABI", False: "the cxx98 ABI", None: "no such ABI outside Linux"}
    abi = target.cxx11_abi if target.os == "linux" else None
    if build.cxx11_abi not in (None, abi):
        yield _differs("cxx11-abi", abis[build.cxx11_abi], abis[abi])


def _python_mismatches(build: Build, client: Version, target: Target) -> Iterator[Reason]:
    if build.python is None:
        return
    if build.python > target.python:
        needed, present = dotted(build.python), dotted(target.python)
        yield _differs("python", f"Python {needed} or later", f"Python {present}")
    checked = client.release >= (0, 19) or (client.release >= (0, 15) and target.python < (3, 15))
    if target.free_threaded and not build.free_threaded and checked:
        yield _differs("python", "Python with the GIL", "free-threaded Python")


def _backend_mismatches(
    built: Backend, compiled: bool, client: Version, target: Target
) -> Iterator[Reason]:
    own = target.backend
    if not compiled:
        family = "npu" if own.family == "cann" and client.release < (0, 19) else own.family
        fits = built.family == family
    elif built.family != own.family or built.version is None or own.version is None:
        fits = built == own
    elif built.family == "cuda" or (built.family == "rocm" and client.release >= (0, 17, 3)):
        fits = built.version[0] == own.version[0] and built.version <= own.version
    else:
        fits = built == own
    if not fits:
        message = f"it is built for {built}, and the machine's torch for {own}"
        yield Reason("build-backend", message, f"use a torch built for {built}")
    elif compiled and own.family == "metal" and client.release >= (0, 17) and target.macos[0] < 26:
        yield _differs("os", "macOS 26 or later", f"macOS {dotted(target.macos)}")


def _differs(field: str, needed: object, present: object) -> Reason:
    message = f"it is built for {needed}, and the machine has {present}"
    return Reason(f"build-{field}", message, f"use {needed}")


def _rank(build: Build, client: Version) -> tuple[object, ...]:
    """Where the clients leave a tie to chance, the name settles it."""
    abi = build.framework if build.framework and build.kind == Kind.STABLE_ABI else (0, 0)
    backend = build.backend.version if build.backend and build.backend.version else (0, 0)
    return (
        build.kind,
        [-number for number in abi],
        build.backend is None,
        build.cxx11_abi is not None and client.release >= (0, 15),
        -backend[1],
        build.free_threaded,
        [-number for number in build.python or ()],
        build.name,
    )
