"""A model of how each release of `kernels` selects a build, and of why it may find none.

The model reads only names and versions. In a real load, the client still makes the choice.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from hotshoe.core.errors import InputError, Reason
from hotshoe.hub.builds import (
    Backend,
    Build,
    Kind,
    MajorMinor,
    Target,
    canonical_arch,
    dotted,
    major_minor,
    parse_backend,
    parse_build,
)
from hotshoe.hub.compatibility import OLDEST_CLIENT, STABLE_ABI_CLIENT, Stack, install_command
from hotshoe.hub.sources import PREFIX, Listings, Source

NEWEST_CLIENT = Version("0.19.3")
# Each of these releases can select builds that the ones before it cannot.
_WIDER_CLIENTS = tuple(map(Version, ("0.14.0", "0.15.1", "0.17.0", "0.17.3", "0.19.1")))

_ANOTHER_PROVIDER = "name a provider that needs no download, such as torch-sdpa"
# How hard each mismatch is to fix, for finding the nearest build. Any other mismatch costs 1.
_COSTS = {"build-arch": 100, "build-os": 100, "build-client": 0}
_OTHER_HARDWARE_COST = 10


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
    """Return which of the build folders `names` a release of `kernels` loads on a machine.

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
        major_minor("torch", torch),
        compiled_for,
        cxx11_abi,
        canonical_arch(arch),
        os.lower(),
        major_minor("python", python),
    )
    return choose(listed, _checked_client(client), target)


def choose(names: Iterable[str], client: Version, target: Target) -> BuildChoice:
    rejected: dict[str, tuple[Reason, ...]] = {}
    fitting: list[Build] = []
    for name in dict.fromkeys(names):
        if (build := parse_build(name)) is None:
            rejected[name] = (
                Reason("build-name", "no client reads this name", "rename the build"),
            )
        elif reasons := tuple(_mismatches(build, client, target)):
            rejected[name] = reasons
        else:
            fitting.append(build)
    fitting.sort(key=lambda build: _rank(build, client))
    for build in fitting[1:]:
        message = f"the build fits, but {fitting[0].name} ranks higher"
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
        yield _differs("build-arch", build.arch, target.arch)
    if build.os not in (None, target.os):
        yield _differs("build-os", build.os, target.os)
    yield from _framework_mismatches(build, target)
    yield from _python_mismatches(build, client, target)
    if build.backend is not None:
        yield from _backend_mismatches(build.backend, build.arch is not None, client, target)


def _framework_mismatches(build: Build, target: Target) -> Iterator[Reason]:
    version, torch = build.framework or (0, 0), f"torch {dotted(target.torch)}"
    if build.kind == Kind.EXACT and version != target.torch:
        yield _differs("build-torch", f"torch {dotted(version)}", torch)
    if build.kind == Kind.STABLE_ABI and version > target.torch:
        yield _differs("build-torch", f"torch {dotted(version)} or later", torch)
    if build.kind == Kind.TVM_FFI and version != target.tvm_ffi:
        present = f"tvm-ffi {dotted(target.tvm_ffi)}" if target.tvm_ffi else "no tvm-ffi"
        yield _differs("build-tvm-ffi", f"tvm-ffi {dotted(version)}", present)
    if build.needs_mlx and not target.mlx:
        yield _differs("build-mlx", "MLX", "no MLX")
    abis = {True: "the cxx11 ABI", False: "the cxx98 ABI", None: "no such ABI outside Linux"}
    abi = target.cxx11_abi if target.os == "linux" else None
    if build.cxx11_abi not in (None, abi):
        yield _differs("build-cxx11-abi", abis[build.cxx11_abi], abis[abi])


def _python_mismatches(build: Build, client: Version, target: Target) -> Iterator[Reason]:
    if build.python is None:
        return
    if build.python > target.python:
        needed, present = dotted(build.python), dotted(target.python)
        yield _differs("build-python", f"Python {needed} or later", f"Python {present}")
    checked = client.release >= (0, 19) or (client.release >= (0, 15) and target.python < (3, 15))
    if target.free_threaded and not build.free_threaded and checked:
        yield _differs("build-python", "Python with the GIL", "free-threaded Python")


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
        message = f"the build is for {built}, and the machine's torch is for {own}"
        yield Reason("build-backend", message, f"use a torch built for {built}")
    elif compiled and own.family == "metal" and client.release >= (0, 17) and target.macos[0] < 26:
        yield _differs("build-os", "macOS 26 or later", f"macOS {dotted(target.macos)}")


def _differs(code: str, needed: object, present: object) -> Reason:
    message = f"the build is for {needed}, and the machine has {present}"
    return Reason(code, message, f"use {needed}")


def _rank(build: Build, client: Version) -> tuple[object, ...]:
    """Sort builds as the client does. Where it leaves a tie to chance, the name decides."""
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


def first_fit(
    revisions: tuple[str, ...], listings: Listings, client: Version, target: Target
) -> tuple[str, str] | None:
    """Return the first of `revisions` that has a build for the machine, and that build."""
    for revision in revisions:
        if selected := choose(listings.get(revision, ()), client, target).selected:
            return revision, selected
    return None


def explain_no_build(
    source: Source, listings: Listings, target: Target, stack: Stack
) -> list[Reason]:
    """Explain why the client found no build. `listings` may hold other versions to suggest."""
    client = stack.versions["kernels"]
    reason = (
        client_too_old(source, listings, target, stack)
        or build_in_another_version(source, listings, target, stack)
        or _nearest_build(source, listings, client, target)
    )
    return [reason] if is_known(client) else [reason, unknown_client(client)]


def unusable_client(stack: Stack) -> Reason:
    """Return the reason for a client that is absent, or too old to read kernel repositories."""
    client = stack.versions.get("kernels")
    fix = install_command(stack, STABLE_ABI_CLIENT)
    if client is None:
        return Reason("not-installed", "Hub kernels need the `kernels` package", fix)
    message = f"Hub providers need kernels {OLDEST_CLIENT} or later, but {client} is installed"
    return Reason("hub-client-too-old", message, fix)


def unknown_client(client: Version) -> Reason:
    return Reason(
        "hub-client-unknown",
        f"kernels {client} is newer than {NEWEST_CLIENT}, the last release that hotshoe knows, "
        f"so this explanation may be wrong",
        "pip install --upgrade hotshoe",
    )


def client_too_old(
    source: Source, listings: Listings, target: Target, stack: Stack
) -> Reason | None:
    """Return a reason if a newer client would select one of the listed builds, or else None."""
    client = stack.versions["kernels"]
    for later in _newer_than(client):
        if fit := first_fit(source.revisions, listings, later, target):
            return Reason(
                "hub-client-too-old",
                f"{Source(source.repository, fit[:1])} publishes {fit[1]}, which fits {target}, "
                f"but kernels {client} cannot select it; the lowest client that can is {later}",
                install_command(stack, later),
            )
    return None


def _newer_than(client: Version) -> list[Version]:
    return [later for later in _WIDER_CLIENTS if later > client]


def build_in_another_version(
    source: Source, listings: Listings, target: Target, stack: Stack
) -> Reason | None:
    """Return a reason if a version that `source` does not name has a build, or else None."""
    client = stack.versions["kernels"]
    others = tuple(revision for revision in listings if revision not in source.revisions)
    for needed in (client, *_newer_than(client)):
        if fit := first_fit(others, listings, needed, target):
            version, build = fit
            fix = f"ask for {version}: name the backend {PREFIX}{source.repository}@{version}"
            if needed != client:
                fix += f", with kernels {needed} or later: {install_command(stack, needed)}"
            message = f"{source} has no build for {target}, but {version} has {build}"
            return Reason("hub-variant-missing", message, fix)
    return None


def _nearest_build(source: Source, listings: Listings, client: Version, target: Target) -> Reason:
    if fit := first_fit(source.revisions, listings, client, target):
        message = f"kernels {client} did not select {fit[1]}, although its name fits {target}"
        return Reason("hub-variant-missing", message, _ANOTHER_PROVIDER)
    candidates = [
        (_distance(build, reasons, target), revision, name, reasons)
        for revision in source.revisions
        for name, reasons in choose(listings.get(revision, ()), client, target).rejected.items()
        if (build := parse_build(name))
    ]
    if not candidates:
        message = f"{source} publishes no build that kernels {client} can read"
        return Reason("hub-variant-missing", message, _ANOTHER_PROVIDER)
    distance, revision, name, reasons = min(candidates, key=lambda candidate: candidate[0])
    place, fix = f" in {revision}" if revision else "", _ANOTHER_PROVIDER
    if distance[0] < _OTHER_HARDWARE_COST:
        fix += f"; or, for that build, {' and '.join(reason.fix for reason in reasons)}"
    return Reason(
        "hub-variant-missing",
        f"{source} has no build for {target}. The nearest is {name}{place}: "
        f"{'; '.join(reason.message for reason in reasons)}",
        fix,
    )


def _distance(build: Build, reasons: tuple[Reason, ...], target: Target) -> tuple[int, ...]:
    """Rank a rejected build by what would have to change, and then by how much."""

    def gap(a: MajorMinor | None, b: MajorMinor | None) -> int:
        return abs(100 * (a[0] - b[0]) + a[1] - b[1]) if a and b else 0

    codes = [reason.code for reason in reasons]
    other_hardware = build.backend is not None and build.backend.family != target.backend.family
    return (
        sum(_COSTS.get(code, 1) for code in codes) + _OTHER_HARDWARE_COST * other_hardware,
        len(codes),
        gap(build.framework, target.torch) if "build-torch" in codes else 0,
        gap(build.backend.version if build.backend else None, target.backend.version),
    )
