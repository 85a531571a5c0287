"""Why a client found no build, from the published names alone."""

from collections.abc import Iterator

from packaging.version import Version

from hotshoe.core.errors import Reason
from hotshoe.hub import pairs
from hotshoe.hub.builds import Build, parse_build
from hotshoe.hub.repairs import repair
from hotshoe.hub.rules import NEWEST_CLIENT, OLDEST_CLIENT, WIDER_CLIENTS, choose, is_known
from hotshoe.hub.sources import PREFIX, Listings, Source
from hotshoe.hub.target import Target

_ANOTHER_PROVIDER = "name a provider that needs no download, such as torch-sdpa"
# What it takes to mend a mismatch. Each of the others costs 1.
_OTHER_HARDWARE = 10
_COSTS = {"build-arch": 100, "build-os": 100, "build-client": 0}


def first_fit(
    revisions: tuple[str, ...], listings: Listings, client: Version, target: Target
) -> tuple[str, str] | None:
    """The first of `revisions` that has a build for the machine, and that build."""
    for revision in revisions:
        if selected := choose(listings.get(revision, ()), client, target).selected:
            return revision, selected
    return None


def explain_miss(
    source: Source, listings: Listings, target: Target, stack: pairs.Stack
) -> list[Reason]:
    """`listings` may hold versions that `source` does not ask for."""
    client = stack.versions["kernels"]
    reasons = list(_ways_out(source, listings, client, target, stack))
    reasons = reasons or [_nothing_fits(source, listings, client, target)]
    if not is_known(client):
        reasons.append(unknown_client(client))
    return reasons


def client_reason(stack: pairs.Stack) -> Reason:
    """For a client that is absent, or older than any that reads kernel repositories."""
    client = stack.versions.get("kernels")
    fix = repair(stack, pairs.STABLE_ABI_CLIENT)
    if client is None:
        return Reason("not-installed", "Hub kernels need the `kernels` package", fix)
    message = f"Hub providers need kernels {OLDEST_CLIENT} or later, and it is {client}"
    return Reason("hub-client-too-old", message, fix)


def unknown_client(client: Version) -> Reason:
    return Reason(
        "hub-client-unknown",
        f"kernels {client} is newer than hotshoe's model of it, which ends at {NEWEST_CLIENT}, "
        f"so this account of its choice may be wrong",
        "pip install --upgrade hotshoe",
    )


def client_too_old(
    source: Source, listings: Listings, target: Target, stack: pairs.Stack
) -> Reason | None:
    """For a miss, if a newer client would select one of the listed builds."""
    client = stack.versions["kernels"]
    for later in _newer_than(client):
        if fit := first_fit(source.revisions, listings, later, target):
            return Reason(
                "hub-client-too-old",
                f"{Source(source.repository, fit[:1])} publishes {fit[1]}, which fits {target}, "
                f"but kernels {client} cannot select it; the lowest client that can is {later}",
                repair(stack, later),
            )
    return None


def _newer_than(client: Version) -> list[Version]:
    return [later for later in WIDER_CLIENTS if later > client]


def _ways_out(
    source: Source, listings: Listings, client: Version, target: Target, stack: pairs.Stack
) -> Iterator[Reason]:
    if too_old := client_too_old(source, listings, target, stack):
        yield too_old
        return
    others = tuple(revision for revision in listings if revision not in source.revisions)
    for able in (client, *_newer_than(client)):
        if fit := first_fit(others, listings, able, target):
            upgrade = f", with kernels {able} or later: {repair(stack, able)}"
            yield Reason(
                "hub-variant-missing",
                f"{source} has no build for {target}, but {fit[0]} has {fit[1]}",
                f"ask for {fit[0]}: name the backend {PREFIX}{source.repository}@{fit[0]}"
                f"{upgrade if able != client else ''}",
            )
            return


def _nothing_fits(source: Source, listings: Listings, client: Version, target: Target) -> Reason:
    if fit := first_fit(source.revisions, listings, client, target):
        message = f"kernels {client} passed over {fit[1]}, although its name fits {target}"
        return Reason("hub-variant-missing", message, _ANOTHER_PROVIDER)
    candidates = [
        (_distance(build, reasons, target), revision, name, reasons)
        for revision in source.revisions
        for name, reasons in choose(listings.get(revision, ()), client, target).rejected.items()
        if (build := parse_build(name))
    ]
    if not candidates:
        message = f"{source} publishes no build that kernels {client} can read"
        return Reason("hub-variant-missing", message, _ANOTHER_PROVIDER)
    distance, revision, name, reasons = min(candidates, key=lambda candidate: candidate[0])
    place, fix = f" in {revision}" if revision else "", _ANOTHER_PROVIDER
    if distance[0] < _OTHER_HARDWARE:
        fix += f"; or, for that build, {' and '.join(reason.fix for reason in reasons)}"
    return Reason(
        "hub-variant-missing",
        f"{source} has no build for {target}. The nearest is {name}{place}: "
        f"{'; '.join(reason.message for reason in reasons)}",
        fix,
    )


def _distance(build: Build, reasons: tuple[Reason, ...], target: Target) -> tuple[int, ...]:
    """What would have to change, then by how much."""

    def gap(a: tuple[int, int] | None, b: tuple[int, int] | None) -> int:
        return abs(100 * (a[0] - b[0]) + a[1] - b[1]) if a and b else 0

    codes = [reason.code for reason in reasons]
    other_hardware = build.backend is not None and build.backend.family != target.backend.family
    return (
        sum(_COSTS.get(code, 1) for code in codes) + _OTHER_HARDWARE * other_hardware,
        len(codes),
        gap(build.framework, target.torch) if "build-torch" in codes else 0,
        gap(build.backend.version if build.backend else None, target.backend.version),
    )
