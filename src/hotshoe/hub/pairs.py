"""Which releases of kernels, transformers, diffusers and huggingface_hub work together.

pip enforces few of these ranges, and some pairs fail without a word.
"""

import importlib.metadata
import itertools
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from hotshoe.hub.rules import OLDEST_CLIENT

HUB = "huggingface-hub"


class _Series(NamedTuple):
    """Releases from `first` to `last` that accept the same neighbours. A fix names `last`."""

    first: str
    last: str
    hub: str
    kernels: str = ""


_SERIES = {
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
        return version is None or version.base_version in self.accepted(package, neighbour)

    def hub_range(self) -> SpecifierSet:
        """The releases of huggingface_hub that suit all the others."""
        return SpecifierSet(",".join(str(self.accepted(package, HUB)) for package in _SERIES))

    def with_versions(self, versions: Mapping[str, Version]) -> "Stack":
        declared = {key: value for key, value in self.declared.items() if key[0] not in versions}
        return Stack({**self.versions, **versions}, declared, self.complete)

    def beyond_the_table(self) -> Iterator[str]:
        """The packages that are newer than any release whose ranges are known."""
        for package in ("transformers", "diffusers"):
            version = self.versions.get(package)
            newer = version is not None and _is_newer_than_known(package, version)
            if newer and (package, HUB) not in self.declared:
                yield package


class Conflict(NamedTuple):
    message: str
    fatal: bool  # a package does not work at all


def installed_version(package: str) -> Version | None:
    """None also for the empty folder that an interrupted pip can leave."""
    try:
        return Version(str(importlib.metadata.version(package)))
    except (FileNotFoundError, KeyError, InvalidVersion, importlib.metadata.PackageNotFoundError):
        return None


def installed_stack() -> Stack:
    """Read from package metadata: nothing is imported."""
    versions, declared = {}, {}
    for package in (*_SERIES, HUB):
        if (version := installed_version(package)) is None:
            continue
        versions[package] = version
        for requirement in map(Requirement, importlib.metadata.requires(package) or ()):
            name, marker = canonicalize_name(requirement.name), requirement.marker
            if name == HUB and (marker is None or marker.evaluate({"extra": ""})):
                declared[package, HUB] = requirement.specifier
            elif (package, name) == ("transformers", "kernels") and _checks_range(version):
                declared[package, "kernels"] = requirement.specifier
    return Stack(versions, declared, complete=True)


def known_releases(package: str) -> list[Version]:
    return [Version(series.last) for series in _SERIES.get(package, ())]


def conflicts(stack: Stack) -> Iterator[Conflict]:
    def named(package: str) -> str:
        return f"{package} {stack.versions[package]}"

    if not stack.accepts("transformers", "kernels"):
        pair = f"{named('transformers')} with {named('kernels')}"
        if _checks_range(stack.versions["transformers"]):
            accepted = _spelled(stack.accepted("transformers", "kernels"))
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
        accepted = _spelled(stack.accepted("diffusers", "kernels"))
        yield Conflict(
            f"{named('diffusers')} with {named('kernels')}: diffusers' own Hub backends need "
            f"kernels{accepted}; hotshoe's are not affected",
            fatal=False,
        )
    needs = {
        package: f"{named(package)} needs {HUB}{_spelled(stack.accepted(package, HUB))}"
        for package in _SERIES
        if stack.accepted(package, HUB)
    }
    if not _satisfiable(stack.hub_range()):
        yield Conflict(f"{'; '.join(needs.values())}: no release suits them all", fatal=True)
    elif unmet := [need for package, need in needs.items() if not stack.accepts(package, HUB)]:
        yield Conflict(f"{'; '.join(unmet)}, and it is {stack.versions[HUB]}", fatal=True)


def repair(stack: Stack, lowest_client: Version | None = None) -> str:
    """The command that changes least and leaves no conflict. It never touches torch.

    With `lowest_client`, it also brings kernels to that release or a later one.
    """
    mended = _mended(stack, lowest_client)
    if mended is None:
        return f"pip install --upgrade {' '.join(p for p in _SERIES if p in stack.versions)}"
    command = _command(stack, mended)
    if lowest_client and not stack.complete and "transformers" not in stack.versions:
        old = stack.with_versions({"transformers": known_releases("transformers")[0]})
        if paired := _mended(old, lowest_client):
            return (
                f"{_command(old, paired)}  # transformers only if it is in use; "
                f"each release of it accepts a narrow range of kernels"
            )
    return command


def _mended(stack: Stack, lowest_client: Version | None) -> Stack | None:
    def options(package: str) -> list[Version | None]:
        """None keeps what is there. Only kernels is ever downgraded."""
        current = stack.versions.get(package)
        if package != "kernels":
            return [None, *(new for new in known_releases(package) if current and new > current)]
        if current is None and lowest_client is None:
            return [None]
        # Going back to a client that cannot see stable-ABI builds would bring back silent misses.
        floor = lowest_client or max(
            min(current or OLDEST_CLIENT, STABLE_ABI_CLIENT), OLDEST_CLIENT
        )
        releases = [new for new in known_releases(package) if new >= floor]
        if current is None:
            return [*reversed(releases)]
        keeps = lowest_client is None or current >= floor
        return [*([None] if keeps else []), *releases]

    def cost(candidate: Stack) -> list[bool]:
        changed = [candidate.versions.get(p) != stack.versions.get(p) for p in order]
        return [*changed[:2], not _hub_fits(candidate), changed[2]]

    order = ("diffusers", "transformers", "kernels")
    candidates = (
        stack.with_versions({p: new for p, new in zip(order, choice, strict=True) if new})
        for choice in itertools.product(*map(options, order))
    )
    return min(filter(_is_sound, candidates), key=cost, default=None)


def _is_sound(stack: Stack) -> bool:
    return all(stack.accepts(p, "kernels") for p in _SERIES) and _satisfiable(stack.hub_range())


def _hub_fits(stack: Stack) -> bool:
    return all(stack.accepts(package, HUB) for package in _SERIES)


def _command(stack: Stack, mended: Stack) -> str:
    pins = [
        f"{package}=={mended.versions[package]}"
        for package in _SERIES
        if mended.versions.get(package) != stack.versions.get(package)
    ]
    # pip looks only at the packages that it is given, so the others' needs must be spelled out.
    if not _hub_fits(mended) or (HUB not in stack.versions and "diffusers" in stack.versions):
        pins.append(f"{HUB}{_spelled(mended.hub_range())}")
    return shlex.join(["pip", "install", *pins])


def _series(package: str, version: Version) -> _Series | None:
    begun = [it for it in _SERIES[package] if version.release[:2] >= Version(it.first).release]
    return begun[-1] if begun and not _is_newer_than_known(package, version) else None


def _is_newer_than_known(package: str, version: Version) -> bool:
    return version.release[:2] > known_releases(package)[-1].release[:2]


def _checks_range(transformers: Version) -> bool:
    return transformers.release >= _CHECKS_ITS_RANGE


def _satisfiable(accepted: SpecifierSet) -> bool:
    floors = [clause.version.rstrip(".*") for clause in accepted]
    return any(floor in accepted for floor in ["0.0", *floors])


def _spelled(accepted: SpecifierSet) -> str:
    """The tightest bounds, the lower one first."""
    lower = [Version(clause.version) for clause in accepted if clause.operator == ">="]
    upper = [Version(clause.version) for clause in accepted if clause.operator == "<"]
    others = [str(clause) for clause in accepted if clause.operator not in (">=", "<")]
    bounds = [f">={max(lower)}" if lower else "", f"<{min(upper)}" if upper else "", *others]
    return ",".join(filter(None, bounds))
