"""What a Hub provider would do on a machine, from build names alone. Nothing is downloaded."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from hotshoe.core.capabilities import Capabilities
from hotshoe.core.errors import Reason, UnavailableError
from hotshoe.core.host import Host
from hotshoe.diagnosis.machine import ABSENT, Machine
from hotshoe.diagnosis.report import Finding, Status, state_for
from hotshoe.hub import network
from hotshoe.hub.misses import client_reason, explain_miss, first_fit
from hotshoe.hub.pairs import Stack
from hotshoe.hub.rules import NEWEST_CLIENT, OLDEST_CLIENT
from hotshoe.hub.sources import GPUS, SOURCES, Published, Source, dated_listings
from hotshoe.hub.target import Target

NOT_KNOWN = "cannot-tell"


def ask_the_hub(source: Source, findings: list[Finding]) -> Published | Reason:
    """The dated copy stands in for a Hub that is away, and `findings` learns of it."""
    try:
        return Published(network.listings_now(source))
    except UnavailableError as error:
        (reason,) = error.reasons
    if reason.code not in network.HUB_IS_AWAY:
        return reason
    findings.append(Finding.of(reason, "info"))
    return dated_listings(source.repository)


def forecast(
    name: str, source: Source, published: Published, machine: Machine, stack: Stack
) -> Status:
    client, target = stack.versions.get("kernels"), machine.target
    if reason := wrong_gpu(_generation(source), machine):
        return Status.of(name, "wrong-device", reason)
    if machine.facts.get("kernels") == ABSENT or (client and client < OLDEST_CLIENT):
        reason = client_reason(stack)
        return Status.of(name, state_for(reason), reason)
    if client is None or target is None:
        needed = {"torch": machine.pair("torch"), "cuda": machine.backend, "kernels": client}
        keys = [key for key, known in needed.items() if not known]
        return _unknown(name, f"it depends on {' and '.join(keys)}", f"add {settings_for(keys)}")
    return by_names(name, source, published, target, stack)


def by_names(
    name: str, source: Source, published: Published, target: Target, stack: Stack
) -> Status:
    """A dated copy proves that nothing fits only for the versions that it lists in full."""
    if fit := first_fit(source.revisions, published.listings, stack.versions["kernels"], target):
        return Status(name, "ready", f"would load {fit[1]} of {fit[0]}{published.basis(fit[0])}")
    whole = tuple(filter(published.is_whole, source.revisions))
    reason = explain_miss(source, published.listings, target, stack)[0]
    if whole == source.revisions or (whole and reason.code == "hub-client-too-old"):
        return Status.of(name, state_for(reason), _ending(reason, published.basis()))
    others = (revision for revision in source.revisions if revision not in whole)
    unlisted = f"hotshoe has no complete listing of {', '.join(others)}"
    if source.revisions[0] not in whole:
        return _unknown(name, unlisted, how_to_try(name))
    reason = explain_miss(source._replace(revisions=whole), published.listings, target, stack)[0]
    return Status.of(name, state_for(reason), _ending(reason, f"{published.basis()}; {unlisted}"))


def has_a_build(name: str, machine: Machine) -> bool:
    """Whether the dated copy lists one that runs on the machine, given a client that sees it."""
    source, equipped = SOURCES[name], machine.amended({"kernels": str(NEWEST_CLIENT)})
    status = forecast(name, source, dated_listings(source.repository), equipped, equipped.stack)
    return status.state == "ready"


def unasked_forecasts(machine: Machine, stack: Stack) -> Iterator[Status]:
    for name, source in SOURCES.items():
        yield forecast(name, source, dated_listings(source.repository), machine, stack)


def faults(statuses: Iterable[Status], stack: Stack) -> Iterator[Finding]:
    """Of providers that nobody named, only a client that hides a published build is a fault."""
    blinded = {it.detail: it for it in statuses if it.code == "hub-client-too-old"}
    for status in blinded.values():
        if stack.versions["kernels"] >= OLDEST_CLIENT:
            yield status.finding("error")
        else:  # too old for every Hub provider, it may still serve the libraries that came with it
            yield replace(status.finding("warning"), provider=None)


def how_to_try(name: str) -> str:
    return f"to ask the Hub, run online with --require {name}"


def settings_for(keys: Iterable[str]) -> str:
    return " ".join(f"--set {key}=..." for key in keys)


def dated_notice() -> Finding:
    copies = [dated_listings(source.repository) for source in SOURCES.values()]
    days = sorted({day for copy in copies for day in (copy.dates or {}).values()})
    return Finding(
        "hub-listing-dated",
        "info",
        f"Hub builds were judged from hotshoe's copy of the listings, dated {' and '.join(days)}",
        "name a Hub provider with --require, online, to ask the Hub itself",
    )


def wrong_gpu(provider: str | None, machine: Machine) -> Reason | None:
    capability = machine.pair("capability")
    if provider is None or capability is None:
        return None
    host = Host("cuda", machine.facts.get("gpu", ""), capability)
    limits = Capabilities(("cuda",), (), frozenset(), nvidia=GPUS[provider], rocm=False)
    return next(iter(limits.unavailable_reasons(host)), None)


def _generation(source: Source) -> str | None:
    return next((n for n, known in SOURCES.items() if known.repository == source.repository), None)


def _ending(reason: Reason, words: str) -> Reason:
    return replace(reason, message=reason.message + words)


def _unknown(name: str, message: str, fix: str) -> Status:
    return Status(name, "not-checked", message, NOT_KNOWN, fix)
