"""A `kernels` client's own report of a miss, in a paste. It lists the published builds."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from packaging.version import Version

from hotshoe.core.causes import Signature, squeezed
from hotshoe.core.errors import Reason
from hotshoe.diagnosis import forecast
from hotshoe.diagnosis.machine import Machine
from hotshoe.diagnosis.report import Finding
from hotshoe.hub import pairs
from hotshoe.hub.misses import explain_miss
from hotshoe.hub.repairs import repair
from hotshoe.hub.rules import OLDEST_CLIENT
from hotshoe.hub.sources import SOURCES, Source, dated_listings
from hotshoe.hub.target import Target

# The patterns are for squeezed text.
_MISS = re.compile(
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
_MOST_MISSES, _MOST_REPOSITORIES, _MOST_BUILDS = 200, 8, 300


@dataclass
class _Miss:
    provider: str | None
    builds: list[str] = field(default_factory=list)
    names_only: bool = False  # as kernels 0.14 lists them


def findings(signature: Signature, text: str, machine: Machine) -> Iterator[Finding]:
    """One for each repository that missed."""
    for miss in _misses(text) or [_Miss(None)]:
        reason = _reason(miss, machine) or Reason(signature.code, signature.meaning, signature.fix)
        yield Finding.of(reason, "error", miss.provider)


def _misses(text: str) -> list[_Miss]:
    """Every rank repeats a miss, and a traceback may quote the line that words it."""
    found = list(itertools.islice(_MISS.finditer(text), _MOST_MISSES + 1))
    ends = [*(it.start() for it in found[1:]), len(text)]
    misses: dict[str, _Miss] = {}
    for it, end in zip(found[:_MOST_MISSES], ends, strict=False):
        place = it["early"] or text[it.end() : it.end() + 200]
        provider, repository = _repository(place)
        miss = misses.setdefault(repository, _Miss(provider))
        if not it["early"]:  # which names the build that the machine needs
            miss.builds += itertools.islice(_builds(text, it.end(), end), _MOST_BUILDS)
            miss.names_only |= "availablevariants:" in place
    telling = [miss for miss in misses.values() if miss.provider or miss.builds]
    return telling[:_MOST_REPOSITORIES]


def _repository(place: str) -> tuple[str | None, str]:
    """The provider, if it is one of hotshoe's, and the repository at the start of `place`."""
    whole = _REPOSITORY.match(place)
    for name, source in SOURCES.items():
        known = squeezed(source.repository)
        if whole[0] == known if whole else place.startswith(known):
            return name, known
    return None, whole[0] if whole else ""


def _builds(text: str, start: int, end: int) -> Iterator[str]:
    while found := _BUILD.search(text, start, min(end, start + _GAP)):
        name = "-".join(filter(None, found.groups())).replace("x8664", "x86_64")
        name = name.replace("stableabi", "stable-abi")
        yield name.replace(f"-{found[3]}", found[3], 1) if found[3] else name
        start = found.end()


def _reason(miss: _Miss, machine: Machine) -> Reason | None:
    stack, target = machine.stack, machine.target
    if "kernels" not in stack.versions and miss.builds:
        stack = stack.with_versions({"kernels": _likely_client(miss, stack)})
    client = stack.versions.get("kernels")
    if client and target and miss.builds:
        return _by_its_list(miss, target, stack)
    if client and target and miss.provider:
        return _by_the_dated_copy(miss.provider, target, stack)
    if client and client < pairs.STABLE_ABI_CLIENT and any("stable" in it for it in miss.builds):
        message = (
            "stable-ABI builds are published, which kernels cannot select before 0.15; "
            "whether one fits depends on torch and its CUDA version"
        )
        return Reason("hub-client-too-old", message, repair(stack, pairs.STABLE_ABI_CLIENT))
    return None


def _likely_client(miss: _Miss, stack: pairs.Stack) -> Version:
    """The form of its message dates it."""
    if miss.names_only:
        return OLDEST_CLIENT
    later = (it for it in pairs.known_releases("kernels") if it >= pairs.STABLE_ABI_CLIENT)
    return next(stack.accepted("transformers", "kernels").filter(later), pairs.STABLE_ABI_CLIENT)


def _by_its_list(miss: _Miss, target: Target, stack: pairs.Stack) -> Reason:
    """The dated copy adds only the other versions, since the message names no version."""
    repository = SOURCES[miss.provider].repository if miss.provider else "the repository"
    source, listed = Source(repository, ("",)), {"": miss.builds}
    dated = dated_listings(repository)
    reason = explain_miss(source, listed | dated.listings, target, stack)[0]
    if reason != explain_miss(source, listed, target, stack)[0]:
        return replace(reason, message=reason.message + dated.basis())
    return reason


def _by_the_dated_copy(provider: str, target: Target, stack: pairs.Stack) -> Reason | None:
    source = SOURCES[provider]
    status = forecast.by_names(provider, source, dated_listings(source.repository), target, stack)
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
