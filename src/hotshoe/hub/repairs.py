"""The pip command that mends a stack of kernels, transformers, diffusers and huggingface_hub."""

import itertools
import shlex
from collections.abc import Iterator, Sequence

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from hotshoe.hub import pairs
from hotshoe.hub.pairs import HUB, SERIES, Demand, Stack, known_releases
from hotshoe.hub.rules import OLDEST_CLIENT

_RELUCTANCE = ("diffusers", "transformers", "kernels")  # the first is the last to be changed


def repair(stack: Stack, lowest_client: Version | None = None) -> str:
    """The command that changes least and leaves no conflict. It never touches torch.

    With `lowest_client`, it also brings kernels to that release or a later one.
    """
    demands = pairs.installed_demands() if stack.installed else []
    mended = _mended(stack, lowest_client, demands)
    if mended is None or "transformers" in stack.beyond_the_table():
        return _by_pips_choice(stack, lowest_client)
    if lowest_client and not stack.complete and "transformers" not in stack.versions:
        old = stack.with_versions({"transformers": known_releases("transformers")[0]})
        if paired := _mended(old, lowest_client, demands):
            return (
                f"{_command(old, paired, demands)}  # transformers only if it is in use; "
                f"each release of it accepts a narrow range of kernels"
            )
    command = _command(stack, mended, demands)
    if broken := _broken(stack, mended, demands):
        return f"{command}  # only with a newer {broken[0].owner}: this {broken[0]}"
    return command


def _by_pips_choice(stack: Stack, lowest_client: Version | None) -> str:
    """Past the known releases. The extra of transformers states the client that suits it."""
    wanted = [f"kernels>={lowest_client}"] if lowest_client else []
    for package, extra in (("transformers", "[kernels]"), ("diffusers", "")):
        if version := stack.versions.get(package):
            wanted.append(f"{package}{extra}>={version.public}")
    return shlex.join(["pip", "install", *wanted])


def _mended(stack: Stack, lowest_client: Version | None, demands: Sequence[Demand]) -> Stack | None:
    def cost(candidate: Stack) -> tuple[int, ...]:
        changed = [candidate.versions.get(p) != stack.versions.get(p) for p in _RELUCTANCE]
        broken = len(_broken(stack, candidate, demands))
        return (broken, *changed[:2], not _hub_fits(candidate), changed[2])

    options = [_options(package, stack, lowest_client) for package in _RELUCTANCE]
    candidates = (
        stack.with_versions({p: new for p, new in zip(_RELUCTANCE, choice, strict=True) if new})
        for choice in itertools.product(*options)
    )
    return min(filter(_is_sound, candidates), key=cost, default=None)


def _options(package: str, stack: Stack, lowest_client: Version | None) -> Iterator[Version | None]:
    """The preferred one first. None keeps what is there. Only kernels is ever downgraded."""
    current, releases = stack.versions.get(package), known_releases(package)
    if package != "kernels":
        yield from (None, *(new for new in releases if current and new > current))
    elif current is None and lowest_client is None:
        yield None
    elif current is None:
        yield from (new for new in reversed(releases) if lowest_client and new >= lowest_client)
    else:
        # Going back to a client that cannot see stable-ABI builds would bring back silent misses.
        floor = lowest_client or max(min(current, pairs.STABLE_ABI_CLIENT), OLDEST_CLIENT)
        if lowest_client is None or current >= floor:
            yield None
        yield from (new for new in releases if new >= floor)


def _is_sound(stack: Stack) -> bool:
    return all(stack.accepts(p, "kernels") for p in SERIES) and pairs.satisfiable(stack.hub_range())


def _hub_fits(stack: Stack) -> bool:
    return all(stack.accepts(package, HUB) for package in SERIES)


def _broken(stack: Stack, mended: Stack, demands: Sequence[Demand]) -> list[Demand]:
    """The demands that the change goes against."""

    def breaks(demand: Demand) -> bool:
        if demand.package == HUB:
            both = mended.hub_range() & demand.accepted
            return not _hub_fits(mended) and not pairs.satisfiable(both)
        new = mended.versions.get(demand.package)
        return new != stack.versions.get(demand.package) and str(new) not in demand.accepted

    return list(filter(breaks, demands))


def _command(stack: Stack, mended: Stack, demands: Sequence[Demand]) -> str:
    pins = [
        f"{package}=={mended.versions[package]}"
        for package in SERIES
        if mended.versions.get(package) != stack.versions.get(package)
    ]
    # pip looks only at the packages that it is given, so the others' needs must be spelled out.
    if not _hub_fits(mended) or (HUB not in stack.versions and "diffusers" in stack.versions):
        pins.append(f"{HUB}{pairs.spelled(_hub_range(mended, demands))}")
    return shlex.join(["pip", "install", *pins])


def _hub_range(stack: Stack, demands: Sequence[Demand]) -> SpecifierSet:
    accepted = stack.hub_range()
    for demand in demands:
        if demand.package == HUB and pairs.satisfiable(accepted & demand.accepted):
            accepted &= demand.accepted
    return accepted
