"""Predict a Hub provider's status on a machine from build names, without downloading anything."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from hotshoe.core.capabilities import Capabilities
from hotshoe.core.errors import Reason, UnavailableError
from hotshoe.core.host import Host
from hotshoe.diagnosis.machine import ABSENT, Machine
from hotshoe.diagnosis.report import Finding, Status, state_for
from hotshoe.hub import network
from hotshoe.hub.builds import Target
from hotshoe.hub.compatibility import OLDEST_CLIENT, Stack
from hotshoe.hub.rules import NEWEST_CLIENT, explain_no_build, first_fit, unusable_client
from hotshoe.hub.sources import GPUS, SOURCES, Published, Source, bundled_listings

CANNOT_TELL = "cannot-tell"


def published_builds(source: Source, findings: list[Finding]) -> Published | Reason:
    """Ask the Hub. In an outage, use the bundled listings and add a notice to `findings`."""
    try:
        return Published(network.current_listings(source))
    except UnavailableError as error:
        (reason,) = error.reasons
    if reason.code not in network.OUTAGE_CODES:
        return reason
    findings.append(Finding.of(reason, "info"))
    return bundled_listings(source.repository)


def predict(
    name: str, source: Source, published: Published, machine: Machine, stack: Stack
) -> Status:
    client, target = stack.versions.get("kernels"), machine.target
    if reason := wrong_gpu(_provider_of(source), machine):
        return Status.of(name, "wrong-device", reason)
    if machine.facts.get("kernels") == ABSENT or (client and client < OLDEST_CLIENT):
        reason = unusable_client(stack)
        return Status.of(name, state_for(reason), reason)
    if client is None or target is None:
        needed = {"torch": machine.major_minor("torch"), "cuda": machine.backend, "kernels": client}
        keys = [key for key, known in needed.items() if not known]
        return _unknown(
            name, f"the build depends on {' and '.join(keys)}", f"add {settings_for(keys)}"
        )
    return predict_from_names(name, source, published, target, stack)


def predict_from_names(
    name: str, source: Source, published: Published, target: Target, stack: Stack
) -> Status:
    """Predict a status. Only a complete listing of a version can prove that no build fits."""
    if fit := first_fit(source.revisions, published.listings, stack.versions["kernels"], target):
        return Status(
            name, "ready", f"would load {fit[1]} of {fit[0]}{published.date_note(fit[0])}"
        )
    complete = tuple(filter(published.is_complete, source.revisions))
    reason = explain_no_build(source, published.listings, target, stack)[0]
    if complete == source.revisions or (complete and reason.code == "hub-client-too-old"):
        return Status.of(name, state_for(reason), _with_suffix(reason, published.date_note()))
    others = (revision for revision in source.revisions if revision not in complete)
    unlisted = f"hotshoe has no complete listing of {', '.join(others)}"
    if source.revisions[0] not in complete:
        return _unknown(name, unlisted, how_to_try(name))
    reason = explain_no_build(
        source._replace(revisions=complete), published.listings, target, stack
    )[0]
    return Status.of(
        name, state_for(reason), _with_suffix(reason, f"{published.date_note()}; {unlisted}")
    )


def has_a_build(name: str, machine: Machine) -> bool:
    """Whether the bundled listings have a build for the machine, given the newest client."""
    source, equipped = SOURCES[name], machine.amended({"kernels": str(NEWEST_CLIENT)})
    status = predict(name, source, bundled_listings(source.repository), equipped, equipped.stack)
    return status.state == "ready"


def predict_all(machine: Machine, stack: Stack) -> Iterator[Status]:
    """Predict the status of every Hub provider from the bundled listings."""
    for name, source in SOURCES.items():
        yield predict(name, source, bundled_listings(source.repository), machine, stack)


def faults(statuses: Iterable[Status], stack: Stack) -> Iterator[Finding]:
    """Yield the faults of providers that nobody named: only a client that is too old counts."""
    for status in statuses:
        if status.code != "hub-client-too-old":
            continue
        if stack.versions["kernels"] >= OLDEST_CLIENT:
            yield status.finding("error")
        else:  # a client that is too old for hotshoe may still serve the libraries that need it
            yield replace(status.finding("warning"), provider=None)


def how_to_try(name: str) -> str:
    return f"to ask the Hub, run online with --require {name}"


def settings_for(keys: Iterable[str]) -> str:
    return " ".join(f"--set {key}=..." for key in keys)


def dated_notice() -> Finding:
    copies = [bundled_listings(source.repository) for source in SOURCES.values()]
    days = sorted({day for copy in copies for day in (copy.dates or {}).values()})
    return Finding(
        "hub-listing-dated",
        "info",
        f"Hub builds were judged from hotshoe's copy of the listings, dated {' and '.join(days)}",
        "name a Hub provider with --require, online, to ask the Hub itself",
    )


def wrong_gpu(provider: str | None, machine: Machine) -> Reason | None:
    capability = machine.major_minor("capability")
    if provider is None or capability is None:
        return None
    host = Host("cuda", machine.facts.get("gpu", ""), capability)
    limits = Capabilities(("cuda",), (), frozenset(), nvidia=GPUS[provider], rocm=False)
    return next(iter(limits.unavailable_reasons(host)), None)


def _provider_of(source: Source) -> str | None:
    return next((n for n, known in SOURCES.items() if known.repository == source.repository), None)


def _with_suffix(reason: Reason, words: str) -> Reason:
    return replace(reason, message=reason.message + words)


def _unknown(name: str, message: str, fix: str) -> Status:
    return Status(name, "not-checked", message, CANNOT_TELL, fix)
