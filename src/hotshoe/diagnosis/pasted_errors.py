"""Turn the known errors in a paste into findings, with fixes that suit the machine.

Every pattern here is matched against text from `squeeze`.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from packaging.version import Version

from hotshoe.core.causes import Cause, causes_in, squeeze
from hotshoe.core.errors import Reason
from hotshoe.diagnosis import hub_status, packages
from hotshoe.diagnosis.machine import ABSENT, Machine
from hotshoe.diagnosis.report import Finding, VersionConflict
from hotshoe.hub import compatibility
from hotshoe.hub.builds import Target
from hotshoe.hub.rules import build_in_another_version, explain_no_build
from hotshoe.hub.sources import SOURCES, Source, bundled_listings


class _Owner(NamedTuple):
    """A package that holds a compiled extension. vLLM and xformers bundle their own."""

    name: str
    path: str  # a pattern for the extension's path
    fix: str | None = None  # None for flash-attn, whose fix depends on the machine


_OWNERS = (
    _Owner(
        "a Hub kernel",
        "/snapshots/",
        "ask for another version of the kernel, or name another provider",
    ),
    _Owner(
        "vllm",
        "^vllm/|vllmflashattn",
        "install the vllm release made for this torch; `pip check` shows what this one needs",
    ),
    _Owner(
        "xformers",
        "^xformers/",
        "pip uninstall xformers, or install the xformers release made for this torch",
    ),
    _Owner(
        "flash-attn-3",
        "flashattn3",
        "rebuild flash-attn-3 against this torch, from hopper/ in its repository",
    ),
    _Owner("flash-attn", "flashattn2?cuda"),
)
_PATH_REACH = 300  # how many characters before an error to search for the extension's path
_WITHOUT_A_GPU = (
    "flash-attn needs a CUDA or ROCm torch, and this is neither: load the model with "
    "attn_implementation='sdpa', or call hotshoe.attention"
)

_NO_BUILD = re.compile(
    r"cannotfindabuildvariant(?:forthissystemin)?"
    r"|kernel(?P<early>kernelscommunity/\w{1,40}atrevision)\w{1,40}doesnothavebuild"  # before 0.14
)
_REPOSITORY = re.compile(r"[\w.]{1,96}/[\w.]{1,96}?(?=\(revision|atrevision)")
_BUILD = re.compile(
    r"(torch)(stableabi)?(?:(\d{2,3})|(\d\.\d\d?))(cxx11|cxx98)?"
    r"(?:(cu\d{3}|rocm\d{2,3}|xpu\d{5}|cpu|metal)|(cuda|rocm|xpu)(\d{1,4}\.\d\d?))"
    r"(?:(cpython)(3\.\d\d?)(abi3t?))?(x8664|aarch64)(linux|darwin|windows)",
    re.ASCII,
)
_GAP = 1000  # characters without a build, after which the client's list has ended
_MOST_ERRORS, _MOST_REPOSITORIES, _MOST_BUILDS = 200, 8, 300


@dataclass
class _NoBuild:
    """A `kernels` client's error that it found no build, which lists the published ones."""

    provider: str | None
    builds: list[str] = field(default_factory=list)
    names_only: bool = False  # kernels 0.14 lists the builds without a reason for each


def error_findings(
    readings: Sequence[str], machine: Machine, earlier: Sequence[Finding]
) -> Iterator[Finding]:
    """Yield a finding for each known error. `earlier` holds those that the versions gave."""
    texts = [squeeze(reading) for reading in readings]
    conflicts = [finding for finding in earlier if isinstance(finding, VersionConflict)]
    for cause in dict.fromkeys(cause for text in texts for cause in causes_in(text)):
        if cause.code == "hub-variant-missing":
            general = Reason(cause.code, cause.meaning, cause.fix)
            for error in _no_build_errors(texts[-1]) or [_NoBuild(None)]:
                reason = _no_build_reason(error, machine) or general
                yield Finding.of(reason, "error", error.provider)
        elif cause.remedy in ("name-kernel-version", "match-kernels"):
            if all(conflict.severity != "error" for conflict in conflicts):
                yield _conflict_finding(cause, machine.stack, conflicts)
        elif cause.code in packages.NEEDS_A_WHEEL and (owner := _owner(cause, texts)):
            fix = (
                owner.fix
                or packages.flash_attn_fix(machine)
                or f"{cause.fix}; or {packages.REBUILD}"
            )
            yield Finding(cause.code, "error", f"{owner.name}: {cause.meaning}", fix)
        elif cause.remedy == "install-flash-attn" and _has_no_gpu(machine):
            yield Finding(cause.code, "error", cause.meaning, _WITHOUT_A_GPU)
        else:
            yield Finding(cause.code, "error", cause.meaning, cause.fix)


def _conflict_finding(
    cause: Cause, stack: compatibility.Stack, conflicts: Sequence[Finding]
) -> Finding:
    """Fit the fix for a conflict with `kernels` to whichever versions are known."""
    unversioned = cause.remedy == "name-kernel-version"
    transformers = stack.versions.get("transformers")
    if unversioned and transformers and compatibility.checks_range(transformers):
        # This transformers names its kernel versions, so another package made the call.
        message = "kernels 0.15 or later is called without a kernel version, which it demands"
        fix = "pass version= to get_kernel, or upgrade the package in the traceback that calls it"
        return Finding(cause.code, "error", message, fix)
    if conflicts:
        fix = conflicts[0].fix
    elif transformers and "kernels" not in stack.versions:
        fix = compatibility.install_command(stack, compatibility.STABLE_ABI_CLIENT)
    elif unversioned:
        return Finding(cause.code, "error", cause.meaning, cause.fix)
    else:
        fix = cause.fix
    return VersionConflict(cause.code, "error", cause.meaning, fix)


def _owner(cause: Cause, texts: Sequence[str]) -> _Owner | None:
    """Return the package whose extension failed to load, by the path before the error."""
    for text in texts:
        for found in filter(None, (re.search(pattern, text) for pattern in cause.patterns)):
            before = text[max(0, found.start() - _PATH_REACH) : found.start()]
            place = before.rpartition("packages/")[2] + text[found.start() : found.end() + 8]
            if owner := next((it for it in _OWNERS if re.search(it.path, place)), None):
                return owner
    return None


def _has_no_gpu(machine: Machine) -> bool:
    """Whether there is no GPU at all. A CPU build of torch beside a GPU needs another fix."""
    return machine.facts.get("cuda") == ABSENT and not {"gpu", "rocm"} & set(machine.facts)


def _no_build_errors(text: str) -> list[_NoBuild]:
    """Return one error for each repository, though ranks repeat it and tracebacks quote it."""
    found = list(itertools.islice(_NO_BUILD.finditer(text), _MOST_ERRORS + 1))
    ends = [*(it.start() for it in found[1:]), len(text)]
    errors: dict[str, _NoBuild] = {}
    for it, end in zip(found[:_MOST_ERRORS], ends, strict=False):
        place = it["early"] or text[it.end() : it.end() + 200]
        provider, repository = _repository(place)
        error = errors.setdefault(repository, _NoBuild(provider))
        if not it["early"]:  # an early client names the build that it needs, not those published
            error.builds += itertools.islice(_builds(text, it.end(), end), _MOST_BUILDS)
            error.names_only |= "availablevariants:" in place
    informative = [error for error in errors.values() if error.provider or error.builds]
    return informative[:_MOST_REPOSITORIES]


def _repository(place: str) -> tuple[str | None, str]:
    """Return the provider, if hotshoe has one, and the repository at the start of `place`."""
    whole = _REPOSITORY.match(place)
    for name, source in SOURCES.items():
        known = squeeze(source.repository)
        if whole[0] == known if whole else place.startswith(known):
            return name, known
    return None, whole[0] if whole else ""


def _builds(text: str, start: int, end: int) -> Iterator[str]:
    """Yield the build names in the client's list, with the hyphens that squeezing removed."""
    while found := _BUILD.search(text, start, min(end, start + _GAP)):
        name = "-".join(filter(None, found.groups())).replace("x8664", "x86_64")
        name = name.replace("stableabi", "stable-abi")
        yield name.replace(f"-{found[3]}", found[3], 1) if found[3] else name
        start = found.end()


def _no_build_reason(error: _NoBuild, machine: Machine) -> Reason | None:
    stack, target = machine.stack, machine.target
    if "kernels" not in stack.versions and error.builds:
        stack = stack.with_versions({"kernels": _likely_client(error, stack)})
    client = stack.versions.get("kernels")
    if client and target and error.builds:
        return _reason_from_pasted_list(error, target, stack)
    if client and target and error.provider:
        return _reason_from_bundled_list(error.provider, target, stack)
    if (
        client
        and client < compatibility.STABLE_ABI_CLIENT
        and any("stable" in it for it in error.builds)
    ):
        message = (
            "stable-ABI builds are published, which kernels cannot select before 0.15; "
            "whether one fits depends on torch and its CUDA version"
        )
        return Reason(
            "hub-client-too-old",
            message,
            compatibility.install_command(stack, compatibility.STABLE_ABI_CLIENT),
        )
    return None


def _likely_client(error: _NoBuild, stack: compatibility.Stack) -> Version:
    """Guess the client's release from the form of its error."""
    if error.names_only:
        return compatibility.OLDEST_CLIENT
    later = (
        it
        for it in compatibility.known_releases("kernels")
        if it >= compatibility.STABLE_ABI_CLIENT
    )
    return next(
        stack.accepted("transformers", "kernels").filter(later), compatibility.STABLE_ABI_CLIENT
    )


def _reason_from_pasted_list(error: _NoBuild, target: Target, stack: compatibility.Stack) -> Reason:
    """Judge by the pasted list. The bundled listings can only suggest another version."""
    repository = SOURCES[error.provider].repository if error.provider else "the repository"
    source, listed = Source(repository, ("",)), {"": error.builds}
    bundled = bundled_listings(repository)
    listings = listed | bundled.listings
    reason = explain_no_build(source, listings, target, stack)[0]
    suggested = build_in_another_version(source, listings, target, stack)
    if suggested and reason.code == suggested.code:
        return replace(reason, message=reason.message + bundled.date_note())
    return reason


def _reason_from_bundled_list(
    provider: str, target: Target, stack: compatibility.Stack
) -> Reason | None:
    source = SOURCES[provider]
    status = hub_status.predict_from_names(
        provider, source, bundled_listings(source.repository), target, stack
    )
    if status.state == "ready":
        return Reason(
            "hub-variant-missing",
            f"kernels found no build, yet hotshoe {status.detail}; so the error came from "
            f"another version of the kernel, or from another environment than the one described",
            f"use backend {provider!r}; `hotshoe doctor --require {provider}` there tries it",
        )
    if status.code and status.fix and status.state != "not-checked":
        return Reason(status.code, status.detail, status.fix)
    return None
