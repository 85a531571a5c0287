"""The `kernels` check: the kernels that each side ran, against those that it should have run."""

import re
from collections.abc import Iterator, Mapping, Sequence

from hotshoe.core.errors import InputError
from hotshoe.core.validation import shown
from hotshoe.gate.report import SIDES, Check, Kernel, counted, judged
from hotshoe.hub.sources import PREFIX, source_named
from hotshoe.observe.receipts import OTHER_PROCESS, Receipt, Seen
from hotshoe.providers.registry import FAMILIES
from hotshoe.selection import names

Expect = str | Sequence[str] | Mapping[str, str | Sequence[str]]

SDPA = "torch-sdpa"
# Receipts from other processes and releases describe their kernel only in `Receipt.build`, whose
# forms are fixed. These are its spellings of the kernels behind SDPA, and of a Hub build.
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


def matches(receipt: Receipt, name: str) -> bool:
    """Whether the receipt's kernel is one that `name`, a provider or a family, stands for."""
    if receipt.provider in FAMILIES.get(name, (name,)):
        return True
    if kernel := _kernel_behind_sdpa(receipt):
        return name in (SDPA, kernel)
    hub, named = _HUB_BUILD.match(receipt.build), source_named(name)
    if hub is None or named is None or hub["repository"] != named[1].repository:
        return False
    revision = named[1].revisions[0]
    is_pinned = name.startswith(PREFIX)
    return not is_pinned or revision == hub["version"] or (hub["commit"] or "").startswith(revision)


def _build_identity(receipt: Receipt) -> str:
    """Return a text that is equal for one build, by whatever name and route it was reached."""
    if (hub := _HUB_BUILD.match(receipt.build)) and hub["commit"]:
        return f"{hub['repository']}, {hub['folder']}, commit {hub['commit']}"
    if kernel := _kernel_behind_sdpa(receipt):
        return f"{receipt.build.rpartition(', ')[0]}, {kernel}"
    return receipt.build


def _kernel_behind_sdpa(receipt: Receipt) -> str | None:
    if receipt.provider != SDPA and receipt.provider not in _BEHIND_SDPA.values():
        return None
    return _BEHIND_SDPA.get(receipt.build.rpartition(", ")[2].lower())


def has_other_process(seen: Seen) -> bool:
    return any(evidence == OTHER_PROCESS for evidence, _ in seen)


def single_provider(name: object) -> str:
    """Return the name's canonical form. Refuse `auto` and lists, which allow a fallback."""
    if not isinstance(name, str):
        raise InputError(f"the expected kernel must be a name, got {shown(name)}")
    first, *others = names.parse(name)
    if others or first == names.AUTO:
        raise InputError(f"{shown(name)} allows a fallback: name the one kernel that must run")
    return first


class Expectation:
    """The `expect` argument, which gives each component's path one name or a pair of names."""

    def __init__(self, expect: Expect) -> None:
        given = expect if isinstance(expect, Mapping) else {"": expect}
        if not given or not all(isinstance(path, str) for path in given):
            raise InputError(f"expect must map components' paths to names, got {shown(expect)}")
        self._names = {path: _names_in(value) for path, value in given.items()}

    def check(self, seen: Mapping[str, Seen], faults: Sequence[str] = ()) -> Check:
        """Judge what each side ran. `faults` are reported only if no kernel was wrong."""
        found = [fault for side in SIDES for fault in self._faults(side, seen[side])]
        summary = [self._summary(path, seen) for path in self._names]
        if any(map(has_other_process, seen.values())):
            summary.append("in another process, only calls through hotshoe are seen")
        return judged(
            "kernels", found or [*faults, *self._differing_builds(seen)], "; ".join(summary)
        )

    def silent_components(self, side: str, seen: Seen) -> list[str]:
        """Return the components in which `side` should have made a call, and made none.

        One that is declared as torch-sdpa is exempt, since it may use plain matrix products.
        """
        required = [path for path in self._names if not path or self._name(path, side) != SDPA]
        return [path for path in required if not self._within(path, seen)] if seen else [""]

    def is_under_test(self, module: str | None) -> bool:
        """A module that both sides leave on torch-sdpa is not under test, unless all are."""
        others = [path for path, named in self._names.items() if set(named) != {SDPA}]
        return not others or self._component_of(module) in others

    def _component_of(self, module: str | None) -> str | None:
        """Return the longest path in `expect` that covers the module."""
        covering = (it for it in self._names if not it or f"{module or ''}.".startswith(f"{it}."))
        return max(covering, key=len, default=None)

    def kernels(self, seen: Seen) -> tuple[Kernel, ...]:
        groups: dict[tuple[str, str, str | None, str], list[Receipt]] = {}
        for evidence, it in seen:
            key = (it.provider, it.build, self._component_of(it.module), evidence)
            groups.setdefault(key, []).append(it)
        return tuple(
            Kernel(provider, build, sum(it.calls for it in group), path, _modules(group), evidence)
            for (provider, build, path, evidence), group in groups.items()
        )

    def _faults(self, side: str, seen: Seen) -> Iterator[str]:
        if not seen:
            yield f"the {side} made no attention call that could be seen"
            return
        for silent in self.silent_components(side, seen):
            yield f"the {side} made no attention call in {silent or 'the rest of the model'}"
        for path in (*self._names, None):
            name = None if path is None else self._name(path, side)
            unexpected: dict[tuple[str, str], list[Receipt]] = {}
            for it in self._within(path, seen):
                if name is None or not matches(it, name):
                    unexpected.setdefault((it.provider, it.build), []).append(it)
            for (provider, build), group in unexpected.items():
                calls = counted(sum(it.calls for it in group), "call")
                wanted = f"{name} was expected" if name else "expect names no kernel"
                ran = f"{provider} ({build}) for {calls}{_place(group)}"
                yield f"the {side} ran {ran}, where {wanted}"

    def _differing_builds(self, seen: Mapping[str, Seen]) -> Iterator[str]:
        for path, named in self._names.items():
            a, b = (sorted({*map(_build_identity, self._within(path, seen[it]))}) for it in SIDES)
            if len(named) == 1 and a and b and a != b:
                yield (
                    f"the builds of {named[0]} differ{f' in {path}' if path else ''}: "
                    f"the reference ran {' and '.join(a)}, and the candidate {' and '.join(b)}"
                )

    def _summary(self, path: str, seen: Mapping[str, Seen]) -> str:
        named, place = self._names[path], f" in {path}" if path else ""
        if unseen := [side for side in SIDES if not self._within(path, seen[side])]:
            return f"no call{place} was seen on the {' or the '.join(unseen)}"
        if len(named) == 1:
            return f"both sides ran one build of {named[0]}{place}"
        return f"the reference ran {named[0]} and the candidate {named[1]}{place}"

    def _name(self, path: str, side: str) -> str:
        return self._names[path][0 if side == SIDES[0] else -1]

    def _within(self, path: str | None, seen: Seen) -> list[Receipt]:
        return [it for _, it in seen if self._component_of(it.module) == path]


def _names_in(value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        return (single_provider(value),)
    if isinstance(value, (tuple, list)) and len(value) == 2:
        return tuple(map(single_provider, value))
    raise InputError(f"expect takes a name or a pair (reference, candidate), got {shown(value)}")


def _modules(group: list[Receipt]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(it.module for it in group if it.module))


def _place(group: list[Receipt]) -> str:
    modules = _modules(group)
    more = f" and {len(modules) - 1} more" if len(modules) > 1 else ""
    return f" in {modules[0]}{more}" if modules else ""
