"""Which releases of kernels, transformers, diffusers and huggingface_hub work together.

pip enforces few of these ranges, and some combinations fail silently. This module finds the
conflicts, and the pip command that resolves them.
"""

import contextlib
import importlib.metadata
import itertools
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from hotshoe.core import stand_in

HUB = "huggingface-hub"
OLDEST_CLIENT = Version("0.14")  # the first release of `kernels` that reads kernel repositories
STABLE_ABI_CLIENT = Version("0.15")  # the first that selects stable-ABI builds


class _Series(NamedTuple):
    """Releases that accept the same ranges of huggingface_hub and kernels. A fix pins `last`."""

    first: str
    last: str
    hub: str
    kernels: str = ""


SERIES = {
    "kernels": (
        _Series("0.14", "0.14.1", ">=1.10"),
        _Series("0.15", "0.15.2", ">=1.10"),
        _Series("0.16", "0.16.2", ">=1.10"),
        _Series("0.17", "0.17.3", ">=1.10"),
        _Series("0.18", "0.18.3", ">=1.32"),
        _Series("0.19", "0.19.3", ">=1.32"),
    ),
    "transformers": (
        _Series("4.0", "4.51.3", "<1"),
        _Series("4.52", "4.57.6", "<1", "<0.15"),
        _Series("5.0", "5.3.0", ">=1.3,<2", "<0.15"),
        _Series("5.4", "5.12.1", ">=1.5,<2", "<0.15"),
        _Series("5.13", "5.14.1", ">=1.5,<2", ">=0.15.2,<0.16"),
        _Series("5.15", "5.17.0", ">=1.5,<2", ">=0.16,<0.17"),
        _Series("5.18", "5.19.0", ">=1.31,<3", ">=0.17,<0.18"),
        _Series("5.20", "5.22.2", ">=1.31,<3", ">=0.17.2,<0.18"),
        _Series("5.23", "5.24.1", ">=1.31,<3", ">=0.18.2,<0.19"),
        _Series("5.25", "5.27.1", ">=2.4,<3", ">=0.19.1,<0.20"),
    ),
    "diffusers": (
        _Series("0.36", "0.36.0", ">=0.34,<2", "<0.15"),
        _Series("0.37", "0.39.0", ">=0.34,<2", ">=0.12"),
        _Series("0.40", "0.40.0", ">=1.23,<2", ">=0.12"),
        _Series("0.41", "0.41.0", ">=1.32,<2", ">=0.12"),
        _Series("0.42", "0.43.0", ">=1.32,<3", ">=0.12"),
    ),
}
# From this release, transformers ignores a client outside its declared range. Earlier releases
# do not check the range, and use any client until it breaks their import.
_CHECKS_ITS_RANGE = (5, 13)
_KEEP_FIRST = ("diffusers", "transformers", "kernels")  # a fix prefers to change the later ones


@dataclass(frozen=True)
class Stack:
    """The packages of one environment. A package that is not in `versions` is absent or unknown."""

    versions: Mapping[str, Version]
    declared: Mapping[tuple[str, str], SpecifierSet] = field(default_factory=dict)
    complete: bool = False  # whether a missing package is known to be absent
    installed: bool = False  # whether this is the running environment, whose metadata is at hand

    def accepted(self, package: str, dependency: str) -> SpecifierSet:
        """Return the releases of `dependency` that `package` accepts: all, if none are known."""
        if (package, dependency) in self.declared:
            return self.declared[package, dependency]
        series = _series(package, self.versions[package]) if package in self.versions else None
        if series is None:
            return SpecifierSet()
        return SpecifierSet(series.hub if dependency == HUB else series.kernels)

    def accepts(self, package: str, dependency: str) -> bool:
        version = self.versions.get(dependency)
        if version is None:
            return True
        # A typed "0.15" means some 0.15.x, which may be above a bound such as 0.15.2.
        meant = version.base_version + (".99" if len(version.release) == 2 else "")
        return meant in self.accepted(package, dependency)

    def hub_range(self) -> SpecifierSet:
        """Return the releases of huggingface_hub that all the other packages accept."""
        return SpecifierSet(",".join(str(self.accepted(package, HUB)) for package in SERIES))

    def with_versions(self, versions: Mapping[str, Version]) -> "Stack":
        declared = {key: value for key, value in self.declared.items() if key[0] not in versions}
        return replace(self, versions={**self.versions, **versions}, declared=declared)

    def unknown_packages(self) -> Iterator[str]:
        """Yield the packages that are newer than any release whose ranges are known."""
        for package in ("transformers", "diffusers"):
            version = self.versions.get(package)
            newer = version is not None and _is_newer_than_known(package, version)
            if newer and all(owner != package for owner, _ in self.declared):
                yield package


class Demand(NamedTuple):
    """What another installed package, such as vllm, requires of one of the four."""

    owner: str
    package: str
    accepted: SpecifierSet

    def __str__(self) -> str:
        return f"{self.owner} asks for {self.package}{format_range(self.accepted)}"


class Conflict(NamedTuple):
    message: str
    fatal: bool  # whether a package fails to work at all


def installed_version(package: str) -> Version | None:
    """Return None if the package is absent, or only the empty folder of an interrupted pip."""
    try:
        return Version(str(stand_in.real_version(package)))
    except (FileNotFoundError, KeyError, InvalidVersion, importlib.metadata.PackageNotFoundError):
        return None


def installed_stack() -> Stack:
    """Read the stack from package metadata, without importing any package."""
    versions, declared = {}, {}
    for package in (*SERIES, HUB):
        if (version := installed_version(package)) is None:
            continue
        versions[package] = version
        for requirement in _requirements(importlib.metadata.distribution(package)):
            name = canonicalize_name(requirement.name)
            if name == HUB and _is_unconditional(requirement):
                declared[package, HUB] = requirement.specifier
            elif (package, name) == ("transformers", "kernels") and checks_range(version):
                declared[package, "kernels"] = requirement.specifier
    return Stack(versions, declared, complete=True, installed=True)


def _installed_demands() -> list[Demand]:
    demands = []
    for distribution in importlib.metadata.distributions():
        for requirement in filter(_is_unconditional, _requirements(distribution)):
            owner = canonicalize_name(distribution.name)
            if owner not in SERIES and requirement.specifier:
                package = canonicalize_name(requirement.name)
                demands.append(Demand(owner, package, requirement.specifier))
    return demands


def _requirements(distribution: importlib.metadata.Distribution) -> Iterator[Requirement]:
    """Yield only the requirements on the four packages, since parsing them all is slow."""
    for line in distribution.requires or ():
        if re.match(r"(?i)(kernels|transformers|diffusers|huggingface.hub)(?![\w.-])", line):
            with contextlib.suppress(InvalidRequirement):
                yield Requirement(line)


def _is_unconditional(requirement: Requirement) -> bool:
    return requirement.marker is None or requirement.marker.evaluate({"extra": ""})


def known_releases(package: str) -> list[Version]:
    return [Version(series.last) for series in SERIES.get(package, ())]


def conflicts(stack: Stack) -> Iterator[Conflict]:
    def named(package: str) -> str:
        return f"{package} {stack.versions[package]}"

    if not stack.accepts("transformers", "kernels"):
        pair = f"{named('transformers')} with {named('kernels')}"
        if checks_range(stack.versions["transformers"]):
            accepted = format_range(stack.accepted("transformers", "kernels"))
            yield Conflict(
                f"{pair}: transformers accepts only kernels{accepted}, and silently treats any "
                f"other as absent. Only its own Hub loading is off; hotshoe's is not affected",
                fatal=False,
            )
        else:
            yield Conflict(
                f"{pair}: importing any model raises a ValueError, because transformers names "
                f"Hub kernels without the version that kernels 0.15 and later demand",
                fatal=True,
            )
    if not stack.accepts("diffusers", "kernels"):
        accepted = format_range(stack.accepted("diffusers", "kernels"))
        yield Conflict(
            f"{named('diffusers')} with {named('kernels')}: diffusers' own Hub backends need "
            f"kernels{accepted}; hotshoe's are not affected",
            fatal=False,
        )
    needs = {
        package: f"{named(package)} needs {HUB}{format_range(stack.accepted(package, HUB))}"
        for package in SERIES
        if stack.accepted(package, HUB)
    }
    if not _satisfiable(stack.hub_range()):
        yield Conflict(f"{'; '.join(needs.values())}: no release suits them all", fatal=True)
    elif unmet := [need for package, need in needs.items() if not stack.accepts(package, HUB)]:
        yield Conflict(f"{'; '.join(unmet)}, but {named(HUB)} is installed", fatal=True)


def _series(package: str, version: Version) -> _Series | None:
    begun = [it for it in SERIES[package] if version.release[:2] >= Version(it.first).release]
    return begun[-1] if begun and not _is_newer_than_known(package, version) else None


def _is_newer_than_known(package: str, version: Version) -> bool:
    return version.release[:2] > known_releases(package)[-1].release[:2]


def checks_range(transformers: Version) -> bool:
    return transformers.release >= _CHECKS_ITS_RANGE


def _satisfiable(accepted: SpecifierSet) -> bool:
    floors = [clause.version.rstrip(".*") for clause in accepted]
    return any(floor in accepted for floor in ["0.0", *floors])


def format_range(accepted: SpecifierSet) -> str:
    """Write a range with only its tightest bounds, the lower one first."""
    lower = [Version(clause.version) for clause in accepted if clause.operator == ">="]
    upper = [Version(clause.version) for clause in accepted if clause.operator == "<"]
    others = [str(clause) for clause in accepted if clause.operator not in (">=", "<")]
    bounds = [f">={max(lower)}" if lower else "", f"<{min(upper)}" if upper else "", *others]
    return ",".join(filter(None, bounds))


def install_command(stack: Stack, lowest_client: Version | None = None) -> str:
    """Return the pip command that changes least and leaves no conflict. It never touches torch.

    With `lowest_client`, the command also brings kernels to that release or a later one.
    """
    demands = _installed_demands() if stack.installed else []
    fixed = _best_stack(stack, lowest_client, demands)
    if fixed is None or "transformers" in stack.unknown_packages():
        return _open_ended_command(stack, lowest_client)
    if lowest_client and not stack.complete and "transformers" not in stack.versions:
        old = stack.with_versions({"transformers": known_releases("transformers")[0]})
        if paired := _best_stack(old, lowest_client, demands):
            return (
                f"{_pinned_command(old, paired, demands)}  # omit transformers if unused; "
                f"each of its releases accepts a narrow range of kernels"
            )
    command = _pinned_command(stack, fixed, demands)
    if unmet := _unmet_demands(stack, fixed, demands):
        return f"{command}  # only with a newer {unmet[0].owner}: this {unmet[0]}"
    return command


def _open_ended_command(stack: Stack, lowest_client: Version | None) -> str:
    """Let pip choose, where no known release fits. transformers' extra pins a suitable client."""
    wanted = [f"kernels>={lowest_client}"] if lowest_client else []
    for package, extra in (("transformers", "[kernels]"), ("diffusers", "")):
        if version := stack.versions.get(package):
            wanted.append(f"{package}{extra}>={version.public}")
    return shlex.join(["pip", "install", *wanted])


def _best_stack(
    stack: Stack, lowest_client: Version | None, demands: Sequence[Demand]
) -> Stack | None:
    """Return the consistent stack that is closest to `stack`, or None if there is none."""

    def cost(candidate: Stack) -> tuple[int, ...]:
        changed = [candidate.versions.get(p) != stack.versions.get(p) for p in _KEEP_FIRST]
        unmet = len(_unmet_demands(stack, candidate, demands))
        return (unmet, *changed[:2], not _hub_fits(candidate), changed[2])

    options = [_candidates(package, stack, lowest_client) for package in _KEEP_FIRST]
    candidates = (
        stack.with_versions({p: new for p, new in zip(_KEEP_FIRST, choice, strict=True) if new})
        for choice in itertools.product(*options)
    )
    return min(filter(_is_consistent, candidates), key=cost, default=None)


def _candidates(
    package: str, stack: Stack, lowest_client: Version | None
) -> Iterator[Version | None]:
    """Yield releases to try, best first. None keeps the current one. Only kernels may go down."""
    current, releases = stack.versions.get(package), known_releases(package)
    if package != "kernels":
        yield from (None, *(new for new in releases if current and new > current))
    elif current is None and lowest_client is None:
        yield None
    elif current is None:
        yield from (new for new in reversed(releases) if lowest_client and new >= lowest_client)
    else:
        # Never go back to a client that silently overlooks stable-ABI builds.
        floor = lowest_client or max(min(current, STABLE_ABI_CLIENT), OLDEST_CLIENT)
        if lowest_client is None or current >= floor:
            yield None
        yield from (new for new in releases if new >= floor)


def _is_consistent(stack: Stack) -> bool:
    return all(stack.accepts(p, "kernels") for p in SERIES) and _satisfiable(stack.hub_range())


def _hub_fits(stack: Stack) -> bool:
    return all(stack.accepts(package, HUB) for package in SERIES)


def _unmet_demands(stack: Stack, fixed: Stack, demands: Sequence[Demand]) -> list[Demand]:
    """Return the other packages' requirements that the change from `stack` would break."""

    def breaks(demand: Demand) -> bool:
        if demand.package == HUB:
            both = fixed.hub_range() & demand.accepted
            return not _hub_fits(fixed) and not _satisfiable(both)
        new = fixed.versions.get(demand.package)
        return new != stack.versions.get(demand.package) and str(new) not in demand.accepted

    return list(filter(breaks, demands))


def _pinned_command(stack: Stack, fixed: Stack, demands: Sequence[Demand]) -> str:
    pins = [
        f"{package}=={fixed.versions[package]}"
        for package in SERIES
        if fixed.versions.get(package) != stack.versions.get(package)
    ]
    # pip looks only at the packages that it is given, so the others' needs must be spelled out.
    if not _hub_fits(fixed) or (HUB not in stack.versions and "diffusers" in stack.versions):
        pins.append(f"{HUB}{format_range(_demanded_hub_range(fixed, demands))}")
    return shlex.join(["pip", "install", *pins])


def _demanded_hub_range(stack: Stack, demands: Sequence[Demand]) -> SpecifierSet:
    accepted = stack.hub_range()
    for demand in demands:
        if demand.package == HUB and _satisfiable(accepted & demand.accepted):
            accepted &= demand.accepted
    return accepted
