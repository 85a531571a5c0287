"""The `kernels` check: the kernels that each side ran, against those that it should have run."""

from collections.abc import Iterator, Mapping, Sequence

from hotshoe.core.errors import InputError
from hotshoe.core.validation import shown
from hotshoe.gate.report import SIDES, Check, Kernel, judged
from hotshoe.observe.expectation import single_name
from hotshoe.observe.kernels import EAGER, SDPA, build_identity, matches
from hotshoe.observe.receipts import OTHER_PROCESS, Receipt, Seen, counted

Expect = str | Sequence[str] | Mapping[str, str | Sequence[str]]


def has_other_process(seen: Seen) -> bool:
    return any(evidence == OTHER_PROCESS for evidence, _ in seen)


class Expectation:
    """The `expect` argument, which gives each component's path one name or a pair of names."""

    def __init__(self, expect: Expect) -> None:
        given = expect if isinstance(expect, Mapping) else {"": expect}
        if not given or not all(isinstance(path, str) for path in given):
            raise InputError(f"expect must map components' paths to names, got {shown(expect)}")
        self._names = {path: _names_in(value) for path, value in given.items()}

    @property
    def names(self) -> list[str]:
        return [name for named in self._names.values() for name in named]

    def check(self, seen: Mapping[str, Seen], faults: Sequence[str] = ()) -> Check:
        """Judge what each side ran. `faults` are reported only if no kernel was wrong."""
        found = [fault for side in SIDES for fault in self._faults(side, seen[side])]
        summary = [self._summary(path, seen) for path in self._names]
        if any(map(has_other_process, seen.values())):
            summary.append("in a server that was running, only calls through hotshoe are seen")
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
                if name is None or not (matches(it, name) or (it.provider, name) == (EAGER, SDPA)):
                    unexpected.setdefault((it.provider, it.build), []).append(it)
            for (provider, build), group in unexpected.items():
                calls = counted(sum(it.calls for it in group), "call")
                wanted = f"{name} was expected" if name else "expect names no kernel"
                ran = f"{provider} ({build}) for {calls}{_place(group)}"
                yield f"the {side} ran {ran}, where {wanted}"

    def _differing_builds(self, seen: Mapping[str, Seen]) -> Iterator[str]:
        for path, named in self._names.items():
            a, b = (sorted({*map(build_identity, self._within(path, seen[it]))}) for it in SIDES)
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
        return (single_name(value),)
    if isinstance(value, (tuple, list)) and len(value) == 2:
        return tuple(map(single_name, value))
    raise InputError(f"expect takes a name or a pair (reference, candidate), got {shown(value)}")


def _modules(group: list[Receipt]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(it.module for it in group if it.module))


def _place(group: list[Receipt]) -> str:
    modules = _modules(group)
    more = f" and {len(modules) - 1} more" if len(modules) > 1 else ""
    return f" in {modules[0]}{more}" if modules else ""
