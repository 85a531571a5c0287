"""Works out the fix for a pasted error of the `kernels` client, from the client's own rules.

Every pattern here is matched against text from `squeeze`.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from packaging.version import Version

from hotshoe.core.causes import Cause, squeeze
from hotshoe.core.errors import Reason
from hotshoe.diagnosis import hub_status, packages
from hotshoe.diagnosis.advice import Advice
from hotshoe.diagnosis.machine import Machine
from hotshoe.diagnosis.report import Finding, VersionConflict
from hotshoe.hub import compatibility
from hotshoe.hub.builds import Target
from hotshoe.hub.rules import build_in_another_version, explain_no_build
from hotshoe.hub.sources import SOURCES, Source, bundled_listings

_NO_BUILD = re.compile(
    r"cannotfindabuildvariant(?:forthissystemin)?"
    r"|(?=kernelscommunity/\w{1,40}?torch(?:stable|\d))"  # the list, without its heading
    r"|kernel(?P<early>kernelscommunity/\w{1,40}atrevision)\w{1,40}doesnothavebuild"  # before 0.14
)
_REPOSITORY = re.compile(r"[\w.]{1,96}/[\w.]{1,96}?(?=\(revision|atrevision|torch(?:stable|\d))")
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


def refined(
    general: Finding,
    cause: Cause,
    text: str,
    machine: Machine,
    earlier: Sequence[Finding],
    advice: Advice,
) -> Iterator[Finding]:
    """`general` is what the table says, and `earlier` what the versions gave."""
    conflicts = [finding for finding in earlier if isinstance(finding, VersionConflict)]
    if cause.remedy != "find-a-build":
        if all(conflict.severity != "error" for conflict in conflicts):
            yield _conflict_finding(general, cause, machine.stack, conflicts)
    elif advice.holds("npu"):
        yield replace(general, fix=f"the Hub has no such build for an NPU, so {advice['off']}")
    else:
        for error in _no_build_errors(text) or [_NoBuild(None)]:
            reason = _no_build_reason(error, machine)
            stale = (replace(it, severity="error") for it in packages.old_client_findings(machine))
            found = next(stale, general) if reason is None else Finding.of(reason, "error")
            yield replace(found, fix=_in_its_terms(found.fix, advice), provider=error.provider)


def _in_its_terms(fix: str, advice: Advice) -> str:
    """The Hub's rules advise hotshoe's own callers."""
    if fix.startswith("pip install"):
        return advice["pip"] + fix.removeprefix("pip")
    if advice.holds("in:hotshoe") or "attn_implementation" in fix or advice["off"] in fix:
        return fix
    if (kernel := re.search(r"hub:([\w./-]+@v\d+)", fix)) and not advice.holds("in:diffusers"):
        return f"load {kernel[1]}: in transformers, attn_implementation='{kernel[1]}'"
    return f"{advice['off']}; to keep the kernel, {fix}"


def _conflict_finding(
    general: Finding, cause: Cause, stack: compatibility.Stack, conflicts: Sequence[Finding]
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
        return general
    else:
        fix = general.fix
    return VersionConflict(cause.code, "error", cause.meaning, fix)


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
