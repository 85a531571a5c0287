"""Turns a cause's ways into the one fix for this owner, program and machine."""

import operator
import re
from collections.abc import Iterable, Iterator, Mapping

from packaging.version import Version

from hotshoe.core.causes.cause import Cause, Ways, compiled
from hotshoe.diagnosis.knowledge.owners import BY_NAME, Owner
from hotshoe.diagnosis.knowledge.programs import MERE_NAMES, PROGRAMS, TRAITS
from hotshoe.diagnosis.knowledge.releases import DERIVED, PHRASES, TOO_NEW
from hotshoe.diagnosis.machine import ABSENT, PACKAGES, Machine

_COMPARISON = re.compile(r"([\w-]+)(<|>=|>|==)([\d.]+)")
_OPERATORS = {"<": operator.lt, ">=": operator.ge, ">": operator.gt, "==": operator.eq}
_KNOWN_BY_NAME = ("sglang", "vllm", "diffusers", "transformers")
_KEEPING = {"of:installable": "{install}; {or_without}", "": "{without}"}
_ANY_DTYPE = {"": "load the model in {dtype_name}: in transformers, torch_dtype=torch.{dtype_name}"}


def traits_in(near: str, whole: str) -> set[str]:
    """What a squeezed log shows. A program counts by its marks near the error, or else anywhere."""
    traits = {name for name, mark in TRAITS.items() if compiled(mark).search(near + whole)}
    near, whole = (compiled("|".join(MERE_NAMES)).sub(";", it) for it in (near, whole))
    programs = (
        *(it for it in PROGRAMS if compiled(it.marks).search(near)),
        *(it for it in PROGRAMS if compiled(it.marks).search(whole)),
        *(
            it
            for it in PROGRAMS
            if it.name in _KNOWN_BY_NAME and re.search(f"{it.name}(?!/)", near)
        ),
    )
    return traits | {f"in:{it.name}" for it in programs[:1]}


class Advice:
    """Maps the name of each phrase to its text. One that cannot be said here is a KeyError."""

    def __init__(
        self, machine: Machine, shown: Iterable[str], owner: Owner | None, cause: Cause | None
    ) -> None:
        self._owner, self._cause, shown = owner, cause, set(shown)
        callers = {f"in:{owner.program}"} if owner and owner.program else set()
        callers = {"in:hotshoe"} & shown or callers or shown
        self._program = next((it for it in PROGRAMS if f"in:{it.name}" in callers), None)
        self._values = dict(_values_of(machine))
        self._traits = {it for it in shown if not it.startswith("in:")}
        self._traits |= set(_platform(machine, shown)) | set(self._roles())

    def fix(self, ways: Ways) -> str:
        """Where no build of the owner can run, the only fix is to do without it."""
        if self._owner and (self._cause is None or self.holds("needs-a-build")):
            for why in self._texts(self._owner.unfit):
                return f"{why}, so {self['without']}{self['with_a_gpu']}"
        for text in self._texts(ways):
            return text
        too_old = self.holds("python<3.10") and "==" in "".join(ways.values())
        way_round = self["without" if self._owner else "any_off"]
        return (
            f"use Python 3.10 or later, which the fix needs; or {way_round}"
            if too_old
            else way_round
        )

    def __getitem__(self, name: str) -> str:
        if name in self._values:
            return self._values[name]
        owner, program = self._owner, self._program
        if name == "distribution" and owner:
            return owner.distribution
        tables = [PHRASES.get(name), getattr(program, name, None), getattr(owner, name, None)]
        for ways in [*tables, _ANY_DTYPE if name == "dtype" else None]:
            for text in self._texts(ways) if isinstance(ways, Mapping) else ():
                return text
        raise KeyError(name)

    def _texts(self, ways: Ways) -> Iterator[str]:
        for conditions, text in ways.items():
            if self.holds(conditions):
                try:
                    said = text.format_map(self)
                except KeyError:  # it needs something that is not known here
                    continue
                if not any(re.search(it, said) and self.holds(on) for on, it in TOO_NEW.items()):
                    yield said

    def holds(self, conditions: str) -> bool:
        return all(self._holds(it.lstrip("!")) != it.startswith("!") for it in conditions.split())

    def _holds(self, condition: str) -> bool:
        """A comparison with a version that is not known does not hold."""
        if found := _COMPARISON.fullmatch(condition):
            known = self._values.get(f"{found[1]}_version", self._values.get(found[1]))
            return bool(known and _OPERATORS[found[2]](Version(known), Version(found[3])))
        return condition in self._traits or any(map(self.holds, DERIVED.get(condition, ())))

    def _roles(self) -> Iterator[str]:
        if self._owner:
            yield from ("of:any", f"of:{self._owner.name.replace(' ', '-')}")
            yield from ["of:removable"] if self._owner.distribution else []
            yield from ["of:installable"] if self._owner.install else []
        if self._program:
            yield from ("in:any", f"in:{self._program.name}")
        if self._cause:
            yield from (f"kind:{self._cause.kind}", f"code:{self._cause.code}")


def reinstalling(owner: str, machine: Machine, shown: Iterable[str] = ()) -> str:
    """The fix for a package that is absent, or was built for something else."""
    return Advice(machine, shown, BY_NAME[owner], None).fix(_KEEPING)


def _platform(machine: Machine, shown: set[str]) -> Iterator[str]:
    facts = machine.facts
    is_nvidia = "capability" in facts and "rocm" not in facts
    has_cuda = is_nvidia or machine.version("cuda") is not None
    for trait, holds in {
        "windows": facts.get("os") == "windows" or "dll" in shown,
        "linux": facts.get("os") == "linux",
        "mac": facts.get("os") == "darwin" or ("apple" in shown and not has_cuda),
        "arm": facts.get("arch") == "aarch64",
        "rocm": "rocm" in facts or ("amd" in shown and not is_nvidia),
        "nvidia": is_nvidia,
        "no-gpu-torch": facts.get("cuda") == ABSENT and "rocm" not in facts,
        "no-gpu": facts.get("cuda") == ABSENT and not {"gpu", "rocm"} & facts.keys(),
        "custom-torch": bool((torch := machine.version("torch")) and torch.is_prerelease),
    }.items():
        if holds:
            yield trait


def _values_of(machine: Machine) -> Iterator[tuple[str, str]]:
    for name in (*PACKAGES, "cuda", "python", "glibc", "capability"):
        if version := machine.version(name):
            exact = version.base_version if name == "torch" else version.public
            yield f"{name}_version", exact
    if torch := machine.version("torch"):
        yield "torch_series", f"{torch.major}.{torch.minor}"
        yield "torch_abi", str(machine.cxx11_abi).upper()
    if cuda := machine.version("cuda"):
        yield from {"cu": f"cu{cuda.major}{cuda.minor}", "cuda_major": str(cuda.major)}.items()
    if python := machine.version("python"):
        yield "python_series", f"{python.major}.{python.minor}"
        yield "cp", f"cp{python.major}{python.minor}"
