"""The kernels that a side was seen to run, held against those that it should have run."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from hotshoe.core.errors import InputError
from hotshoe.core.validation import shown
from hotshoe.gate.report import SIDES, Check, Kernel, counted, judged
from hotshoe.hub.sources import PREFIX, source_named
from hotshoe.providers.registry import FAMILIES
from hotshoe.selection import names

Expect = str | Sequence[str] | Mapping[str, str | Sequence[str]]

# Kinds of evidence.
RECEIPTS = "receipts"
OTHER_PROCESS = "receipts of another process"
PROFILER = "the profiler"
PYTHON_CALL = "its Python function"

SDPA = "torch-sdpa"
# How builds spell the kernels behind SDPA.
_BEHIND_SDPA = {
    "flash": "torch-flash",
    "efficient": "torch-efficient",
    "memory-efficient": "torch-efficient",
    "cudnn": "torch-cudnn",
}
_HUB_BUILD = re.compile(
    r"(?P<repository>[\w.-]+/[\w.-]+)"
    r"(?: from LOCAL_KERNELS|(?: (?P<version>v\d+))?, (?P<folder>\S+), commit (?P<commit>\w+))"
)


class Sighting(NamedTuple):
    provider: str
    build: str
    module: str | None
    evidence: str

    @property
    def identity(self) -> str:
        """Equal for one build, by whatever name and route it was reached."""
        if (hub := _HUB_BUILD.match(self.build)) and hub["commit"]:
            return f"{hub['repository']}, {hub['folder']}, commit {hub['commit']}"
        if kernel := self._behind_sdpa:
            return f"{self.build.rpartition(', ')[0]}, {kernel}"
        return self.build

    def answers_to(self, name: str) -> bool:
        if self.provider in FAMILIES.get(name, (name,)):
            return True
        if kernel := self._behind_sdpa:
            return name in (SDPA, kernel)
        hub, named = _HUB_BUILD.match(self.build), source_named(name)
        if hub is None or named is None or hub["repository"] != named[1].repository:
            return False
        revision = named[1].revisions[0]
        is_pinned = name.startswith(PREFIX)
        return (
            not is_pinned
            or revision == hub["version"]
            or (hub["commit"] or "").startswith(revision)
        )

    @property
    def _behind_sdpa(self) -> str | None:
        if self.provider != SDPA and self.provider not in _BEHIND_SDPA.values():
            return None
        return _BEHIND_SDPA.get(self.build.rpartition(", ")[2].lower())


Sightings = Counter[Sighting]


def one_name(name: object) -> str:
    """Its canonical form. A name that leaves a choice of kernels would let a fallback pass."""
    if not isinstance(name, str):
        raise InputError(f"the expected kernel must be a name, got {shown(name)}")
    first, *others = names.parse(name)
    if others or first == names.AUTO:
        raise InputError(f"{shown(name)} allows a fallback: name the one kernel that must run")
    return first


class Expectation:
    """The `expect` argument: for each component, one name or a pair. The longest path decides."""

    def __init__(self, expect: Expect) -> None:
        given = expect if isinstance(expect, Mapping) else {"": expect}
        if not given or not all(isinstance(path, str) for path in given):
            raise InputError(f"expect must map components' paths to names, got {shown(expect)}")
        self._names = {path: _names_in(value) for path, value in given.items()}

    def check(self, seen: Mapping[str, Sightings], faults: Sequence[str] = ()) -> Check:
        found = [fault for side in SIDES for fault in self._faults(side, seen[side])]
        summary = [self._described(path, seen) for path in self._names]
        if any(it.evidence == OTHER_PROCESS for side in SIDES for it in seen[side]):
            summary.append("in another process, only calls through hotshoe are seen")
        return judged("kernels", found or [*faults, *self._mismatches(seen)], "; ".join(summary))

    def silent(self, side: str, seen: Sightings) -> list[str]:
        """The components that owe a call. One that is left to torch may compute out of sight."""
        owing = [path for path in self._names if not path or self._name(path, side) != SDPA]
        return [path for path in owing if not self._within(path, seen)] if seen else [""]

    def is_under_test(self, module: str | None) -> bool:
        """What both sides leave to torch is not, unless that is everything."""
        others = [path for path, named in self._names.items() if set(named) != {SDPA}]
        return not others or self._component_of(module) in others

    def _component_of(self, module: str | None) -> str | None:
        covering = (it for it in self._names if not it or f"{module or ''}.".startswith(f"{it}."))
        return max(covering, key=len, default=None)

    def kernels(self, seen: Sightings) -> tuple[Kernel, ...]:
        groups: dict[tuple[str, str, str | None, str], list[Sighting]] = {}
        for it in seen:
            key = (it.provider, it.build, self._component_of(it.module), it.evidence)
            groups.setdefault(key, []).append(it)
        return tuple(
            Kernel(provider, build, sum(seen[it] for it in group), path, _modules(group), evidence)
            for (provider, build, path, evidence), group in groups.items()
        )

    def _faults(self, side: str, seen: Sightings) -> Iterator[str]:
        if not seen:
            yield f"the {side} made no attention call that could be seen"
            return
        for owing in self.silent(side, seen):
            yield f"the {side} made no attention call in {owing or 'the rest of the model'}"
        for path in (*self._names, None):
            name = None if path is None else self._name(path, side)
            strays: dict[tuple[str, str], list[Sighting]] = {}
            for it in self._within(path, seen):
                if name is None or not it.answers_to(name):
                    strays.setdefault((it.provider, it.build), []).append(it)
            for (provider, build), group in strays.items():
                calls = counted(sum(seen[it] for it in group), "call")
                wanted = f"{name} was expected" if name else "expect names no kernel"
                ran = f"{provider} ({build}) for {calls}{_place(group)}"
                yield f"the {side} ran {ran}, where {wanted}"

    def _mismatches(self, seen: Mapping[str, Sightings]) -> Iterator[str]:
        for path, named in self._names.items():
            a, b = (sorted({it.identity for it in self._within(path, seen[s])}) for s in SIDES)
            if len(named) == 1 and a and b and a != b:
                yield (
                    f"the builds of {named[0]} differ{f' in {path}' if path else ''}: "
                    f"the reference ran {' and '.join(a)}, and the candidate {' and '.join(b)}"
                )

    def _described(self, path: str, seen: Mapping[str, Sightings]) -> str:
        named, place = self._names[path], f" in {path}" if path else ""
        if unseen := [side for side in SIDES if not self._within(path, seen[side])]:
            return f"no call{place} was seen on the {' or the '.join(unseen)}"
        if len(named) == 1:
            return f"both sides ran one build of {named[0]}{place}"
        return f"the reference ran {named[0]} and the candidate {named[1]}{place}"

    def _name(self, path: str, side: str) -> str:
        return self._names[path][0 if side == SIDES[0] else -1]

    def _within(self, path: str | None, seen: Sightings) -> list[Sighting]:
        return [it for it in seen if self._component_of(it.module) == path]


def _names_in(value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        return (one_name(value),)
    if isinstance(value, (tuple, list)) and len(value) == 2:
        return tuple(map(one_name, value))
    raise InputError(f"expect takes a name or a pair (reference, candidate), got {shown(value)}")


def _modules(group: list[Sighting]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(it.module for it in group if it.module))


def _place(group: list[Sighting]) -> str:
    modules = _modules(group)
    more = f" and {len(modules) - 1} more" if len(modules) > 1 else ""
    return f" in {modules[0]}{more}" if modules else ""
