"""Which releases of kernels, transformers, diffusers and huggingface_hub work together.

pip enforces few of these ranges, and some pairs fail without a word.
"""

import contextlib
import importlib.metadata
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from hotshoe.core import stand_in

HUB = "huggingface-hub"


class _Series(NamedTuple):
    """Releases from `first` to `last` that accept the same neighbours. A fix names `last`."""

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
# From here transformers ignores a client outside its declared range. Earlier releases declare
# a range that they do not check, and use any client until it breaks their import.
_CHECKS_ITS_RANGE = (5, 13)
STABLE_ABI_CLIENT = Version("0.15")


@dataclass(frozen=True)
class Stack:
    """The packages of one environment. A package that is not in `versions` is absent or unknown."""

    versions: Mapping[str, Version]
    declared: Mapping[tuple[str, str], SpecifierSet] = field(default_factory=dict)
    complete: bool = False  # whether a missing package is known to be absent
    installed: bool = False  # whether it is this environment, whose other packages can be read

    def accepted(self, package: str, neighbour: str) -> SpecifierSet:
        """The releases of `neighbour` that `package` works with; all, where nothing is known."""
        if (package, neighbour) in self.declared:
            return self.declared[package, neighbour]
        series = _series(package, self.versions[package]) if package in self.versions else None
        if series is None:
            return SpecifierSet()
        return SpecifierSet(series.hub if neighbour == HUB else series.kernels)

    def accepts(self, package: str, neighbour: str) -> bool:
        version = self.versions.get(neighbour)
        if version is None:
            return True
        # A typed "0.15" means some 0.15.x, which may be above a bound such as 0.15.2.
        meant = version.base_version + (".99" if len(version.release) == 2 else "")
        return meant in self.accepted(package, neighbour)

    def hub_range(self) -> SpecifierSet:
        """The releases of huggingface_hub that suit all the others."""
        return SpecifierSet(",".join(str(self.accepted(package, HUB)) for package in SERIES))

    def with_versions(self, versions: Mapping[str, Version]) -> "Stack":
        declared = {key: value for key, value in self.declared.items() if key[0] not in versions}
        return replace(self, versions={**self.versions, **versions}, declared=declared)

    def beyond_the_table(self) -> Iterator[str]:
        """The packages that are newer than any release whose ranges are known."""
        for package in ("transformers", "diffusers"):
            version = self.versions.get(package)
            newer = version is not None and _is_newer_than_known(package, version)
            if newer and all(owner != package for owner, _ in self.declared):
                yield package


class Demand(NamedTuple):
    owner: str
    package: str
    accepted: SpecifierSet

    def __str__(self) -> str:
        return f"{self.owner} asks for {self.package}{spelled(self.accepted)}"


class Conflict(NamedTuple):
    message: str
    fatal: bool  # a package does not work at all


def installed_version(package: str) -> Version | None:
    """None also for the empty folder that an interrupted pip can leave."""
    try:
        return Version(str(stand_in.real_version(package)))
    except (FileNotFoundError, KeyError, InvalidVersion, importlib.metadata.PackageNotFoundError):
        return None


def installed_stack() -> Stack:
    """Read from package metadata: nothing is imported."""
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


def installed_demands() -> list[Demand]:
    """What the other packages here, such as vllm, require of the four."""
    demands = []
    for distribution in importlib.metadata.distributions():
        for requirement in filter(_is_unconditional, _requirements(distribution)):
            owner = canonicalize_name(distribution.name)
            if owner not in SERIES and requirement.specifier:
                package = canonicalize_name(requirement.name)
                demands.append(Demand(owner, package, requirement.specifier))
    return demands


def _requirements(distribution: importlib.metadata.Distribution) -> Iterator[Requirement]:
    """Those on the four packages alone: parsing all of transformers' would take longer."""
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
            accepted = spelled(stack.accepted("transformers", "kernels"))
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
        accepted = spelled(stack.accepted("diffusers", "kernels"))
        yield Conflict(
            f"{named('diffusers')} with {named('kernels')}: diffusers' own Hub backends need "
            f"kernels{accepted}; hotshoe's are not affected",
            fatal=False,
        )
    needs = {
        package: f"{named(package)} needs {HUB}{spelled(stack.accepted(package, HUB))}"
        for package in SERIES
        if stack.accepted(package, HUB)
    }
    if not satisfiable(stack.hub_range()):
        yield Conflict(f"{'; '.join(needs.values())}: no release suits them all", fatal=True)
    elif unmet := [need for package, need in needs.items() if not stack.accepts(package, HUB)]:
        yield Conflict(f"{'; '.join(unmet)}, and it is {stack.versions[HUB]}", fatal=True)


def _series(package: str, version: Version) -> _Series | None:
    begun = [it for it in SERIES[package] if version.release[:2] >= Version(it.first).release]
    return begun[-1] if begun and not _is_newer_than_known(package, version) else None


def _is_newer_than_known(package: str, version: Version) -> bool:
    return version.release[:2] > known_releases(package)[-1].release[:2]


def checks_range(transformers: Version) -> bool:
    return transformers.release >= _CHECKS_ITS_RANGE


def satisfiable(accepted: SpecifierSet) -> bool:
    floors = [clause.version.rstrip(".*") for clause in accepted]
    return any(floor in accepted for floor in ["0.0", *floors])


def spelled(accepted: SpecifierSet) -> str:
    """The tightest bounds, the lower one first."""
    lower = [Version(clause.version) for clause in accepted if clause.operator == ">="]
    upper = [Version(clause.version) for clause in accepted if clause.operator == "<"]
    others = [str(clause) for clause in accepted if clause.operator not in (">=", "<")]
    bounds = [f">={max(lower)}" if lower else "", f"<{min(upper)}" if upper else "", *others]
    return ",".join(filter(None, bounds))
