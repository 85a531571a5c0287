"""The `kernels` check: the kernels that each side ran, against those that it should have run."""

from collections.abc import Iterator, Mapping, Sequence

from hotshoe.core.errors import InputError
from hotshoe.core.validation import shown
from hotshoe.gate.report import SIDES, Check, Kernel, judged
from hotshoe.hub.sources import SOURCES
from hotshoe.observe.expectation import single_name
from hotshoe.observe.kernels import EAGER, FUSED_SDPA, MATH, SDPA, build_identity, matches
from hotshoe.observe.receipts import OTHER_PROCESS, Receipt, Seen, counted

_Names = str | Sequence[str | None]
Expect = _Names | Mapping[str, _Names]

# A kernel is reached under several names: `torch-sdpa` runs `torch-flash`, and `fa3-hub` is
# `hub:kernels-community/flash-attn3`. A report uses the first of these that stands for it.
_OWN_NAMES = (MATH, *FUSED_SDPA, *SOURCES)


def name_of(receipt: Receipt) -> str:
    return next((name for name in _OWN_NAMES if _is(receipt, name)), receipt.provider)


def _is(receipt: Receipt, name: str) -> bool:
    """An approximate provider may run an exact one's build, and answers to its own name only."""
    return receipt.provider == name if receipt.approximate else matches(receipt, name)


def builds(seen: Seen) -> dict[str, str]:
    """Return the builds that ran, by the name of their kernel."""
    found: dict[str, set[str]] = {}
    for _, it in seen:
        found.setdefault(name_of(it), set()).add(build_identity(it))
    return {name: " and ".join(sorted(all_builds)) for name, all_builds in found.items()}


def expect_of(reference: str | None, candidate: str, skip: Sequence[str]) -> Expect:
    """Return a command's `expect`. The components in `skip` run torch's SDPA on both sides."""
    if reference is None:
        return {"": (None, candidate), **dict.fromkeys(skip, (None, SDPA))}
    names = candidate if reference == candidate else (reference, candidate)
    return {"": names, **dict.fromkeys(skip, SDPA)}


def has_other_process(seen: Seen) -> bool:
    return any(evidence == OTHER_PROCESS for evidence, _ in seen)


class Expectation:
    """The `expect` argument, which gives each component's path one name or a pair of names.

    One name asks for one build on both sides, or with a baseline for one provider.
    """

    def __init__(self, expect: Expect, has_baseline: bool = False) -> None:
        given = expect if isinstance(expect, Mapping) else {"": expect}
        if not given or not all(isinstance(path, str) for path in given):
            raise InputError(f"expect must map components' paths to names, got {shown(expect)}")
        self._names = {path: _names_in(value) for path, value in given.items()}
        self._has_baseline = has_baseline

    @property
    def names(self) -> list[str]:
        return [name for named in self._names.values() for name in named if name is not None]

    @property
    def is_one_sided(self) -> bool:
        return any(None in named for named in self._names.values())

    def proves(self, side: str) -> bool:
        """Whether every call of `side` has a kernel to match."""
        return side != SIDES[0] or not self.is_one_sided

    def check(self, seen: Mapping[str, Seen], faults: Sequence[str] = ()) -> Check:
        """Judge what each side ran. `faults` are reported only if no kernel was wrong."""
        by_side = {side: list(self._faults(side, seen[side])) for side in seen}
        found = [fault for faults in by_side.values() for fault in faults]
        if self._has_baseline and by_side[SIDES[0]] and not by_side[SIDES[1]]:
            found.append("if that is meant, name the baseline's kernel in a pair or with --against")
        summary = [self._summary(path, seen) for path in self._names]
        if self.is_one_sided:
            summary.append("the reference's kernel is not proved")
        if any(map(has_other_process, seen.values())):
            summary.append("in a server that was running, only calls through hotshoe are seen")
        return judged("kernels", found or [*faults, *self._differences(seen)], "; ".join(summary))

    def silent_components(self, side: str, seen: Seen) -> list[str]:
        """Return the components in which `side` should have made a call, and made none.

        One that is declared as torch-sdpa is exempt, since it may use plain matrix products.
        """
        if not seen and self.proves(side):
            return [""]
        names = {path: self._name(path, side) for path in self._names}
        required = [path for path, name in names.items() if name and (not path or name != SDPA)]
        return [path for path in required if not self._within(path, seen)]

    def is_under_test(self, module: str | None) -> bool:
        """A module that both sides leave on torch-sdpa is not under test, unless all are."""
        others = [path for path, named in self._names.items() if set(named) - {SDPA, None}]
        return not others or self._component_of(module) in others

    def _component_of(self, module: str | None) -> str | None:
        """Return the longest path in `expect` that covers the module."""
        covering = (it for it in self._names if not it or f"{module or ''}.".startswith(f"{it}."))
        return max(covering, key=len, default=None)

    def kernels(self, seen: Seen) -> tuple[Kernel, ...]:
        groups: dict[tuple[str, str, str | None, str], list[Receipt]] = {}
        for evidence, it in seen:
            key = (name_of(it), it.build, self._component_of(it.module), evidence)
            groups.setdefault(key, []).append(it)
        return tuple(
            Kernel(provider, build, sum(it.calls for it in group), path, _modules(group), evidence)
            for (provider, build, path, evidence), group in groups.items()
        )

    def _faults(self, side: str, seen: Seen) -> Iterator[str]:
        if not seen and self.proves(side):
            yield f"the {side} made no attention call that could be seen"
            return
        for silent in self.silent_components(side, seen):
            yield f"the {side} made no attention call in {silent or 'the rest of the model'}"
        for path in (*self._names, None):
            name = None if path is None else self._name(path, side)
            if name is None and not self.proves(side):
                continue
            unexpected: dict[tuple[str, str], list[Receipt]] = {}
            for it in self._within(path, seen):
                if name is None or not (_is(it, name) or (it.provider, name) == (EAGER, SDPA)):
                    unexpected.setdefault((name_of(it), it.build), []).append(it)
            for (provider, build), group in unexpected.items():
                calls = counted(sum(it.calls for it in group), "call")
                wanted = f"{name} was expected" if name else "expect names no kernel"
                ran = f"{provider} ({build}) for {calls}{_place(group)}"
                yield f"the {side} ran {ran}, where {wanted}"

    def _differences(self, seen: Mapping[str, Seen]) -> Iterator[str]:
        """Where one name is expected, the sides must have run the same thing."""
        kind, identity = (
            ("providers", name_of) if self._has_baseline else ("builds", build_identity)
        )
        for path, named in self._names.items():
            a, b = (sorted({*map(identity, self._within(path, seen.get(it, [])))}) for it in SIDES)
            if len(named) == 1 and a and b and a != b:
                yield (
                    f"the {kind} of {named[0]} differ{f' in {path}' if path else ''}: "
                    f"the reference ran {' and '.join(a)}, and the candidate {' and '.join(b)}"
                )

    def _summary(self, path: str, seen: Mapping[str, Seen]) -> str:
        place = f" in {path}" if path else ""
        ran = {side: self._within(path, seen[side]) for side in seen if self._name(path, side)}
        if unseen := [side for side in ran if not ran[side]]:
            return f"no call{place} was seen on the {' or the '.join(unseen)}"
        names = {side: " and ".join(sorted({*map(name_of, ran[side])})) for side in ran}
        a, b = (names.get(side) for side in SIDES)
        if a is None or b is None:
            return f"the {next(iter(names))} ran {a or b}{place}"
        if a != b:
            return f"the reference ran {a} and the candidate {b}{place}"
        first, second = ({*map(build_identity, it)} for it in ran.values())
        return (
            f"both sides ran {'one build' if first == second else 'different builds'} of {a}{place}"
        )

    def _name(self, path: str, side: str) -> str | None:
        return self._names[path][0 if side == SIDES[0] else -1]

    def _within(self, path: str | None, seen: Seen) -> list[Receipt]:
        return [it for _, it in seen if self._component_of(it.module) == path]


def _names_in(value: object) -> tuple[str | None, ...]:
    if isinstance(value, str):
        return (single_name(value),)
    if isinstance(value, (tuple, list)) and len(value) == 2:
        if value[1] is None:
            raise InputError(
                "in expect, only the reference may be None: name the candidate's kernel"
            )
        return None if value[0] is None else single_name(value[0]), single_name(value[1])
    raise InputError(f"expect takes a name or a pair (reference, candidate), got {shown(value)}")


def _modules(group: list[Receipt]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(it.module for it in group if it.module))


def _place(group: list[Receipt]) -> str:
    modules = _modules(group)
    more = f" and {len(modules) - 1} more" if len(modules) > 1 else ""
    return f" in {modules[0]}{more}" if modules else ""
