"""The functions that the live doctor calls in a child process. They import torch and providers."""

import platform
from collections.abc import Iterator

from hotshoe.conformance import first_use
from hotshoe.conformance.cases import plain_request
from hotshoe.core.capabilities import Capabilities
from hotshoe.core.errors import Reason, RefusalError, UnsupportedError
from hotshoe.core.host import Host, best_device, detect_host
from hotshoe.core.request import Request
from hotshoe.diagnosis.report import Status, state_for
from hotshoe.hub.builds import detect_target, dotted
from hotshoe.providers.base import Kernel, Provider
from hotshoe.providers.registry import PROVIDERS
from hotshoe.selection import choice, names


def machine() -> tuple[dict[str, str], list[str]]:
    """Returns the facts about this machine, and the providers that need no download."""
    host, target = detect_host(best_device()), detect_target()
    backend = target.backend
    facts = {
        "torch": host.torch,
        **({backend.family: dotted(backend.version)} if backend.version else {"cuda": "none"}),
        "cxx11-abi": str(target.cxx11_abi).lower(),
        "device": host.device_type,
        "gpu": host.device_name,
        "capability": dotted(host.capability or ()),
        "arch": target.arch,
        "os": target.os,
        "glibc": platform.libc_ver()[1],
    }
    local = [name for name, provider in PROVIDERS.items() if not provider.remote]
    return {name: value for name, value in facts.items() if value}, local


def candidates(backend: str) -> list[str]:
    """Returns the providers that a backend name stands for here, in order."""
    return [provider.name for provider in names.candidates(backend, detect_host(best_device()))]


def auto() -> dict[str, str | None]:
    """Returns the provider that `auto` takes for each of three common kinds of call."""
    plain = plain_request(best_device(), kv_heads=2, causal=True)
    kinds = {
        "bfloat16": plain,
        "bfloat16 with gradients": plain._replace(gradients=True),
        "float32": plain._replace(dtype="float32"),
    }
    return {kind: _automatic(request) for kind, request in kinds.items()}


def _automatic(request: Request) -> str | None:
    try:
        return choice.plan_for(names.AUTO, request, first_use.check)[0].provider
    except RefusalError:  # a wrong answer stops `auto`, and that provider's status says so
        return None


def status(name: str) -> tuple[Status, bool]:
    """Loads and checks a provider. The flag says whether installing it would be of no use here."""
    provider, host = names.provider_named(name), detect_host(best_device())
    try:
        kernel = provider.load()
    except RefusalError as error:
        reason, unavailable = error.reasons[0], provider.capabilities.unavailable_reasons(host)
        is_futile = bool(unavailable) and reason.code == "not-installed" and not provider.remote
        if is_futile:
            reason = Reason(reason.code, reason.message, f"none here: {unavailable[0].message}")
        return Status.of(provider.name, state_for(reason), reason), is_futile
    return _status_of_loaded(provider, kernel, host), False


def _status_of_loaded(provider: Provider, kernel: Kernel, host: Host) -> Status:
    """A provider is ready if it passes the first request that it does not refuse."""
    limits = kernel.capabilities
    if reasons := limits.unavailable_reasons(host):
        return Status.of(provider.name, "wrong-device", reasons[0])
    for request in _requests(limits, host):
        if reasons := tuple(limits.unsupported_reasons(request, detect_host(request.device))):
            continue
        try:
            _check(provider, kernel, request)
        except UnsupportedError as error:
            reasons = error.reasons
        except RefusalError as error:
            return Status.of(provider.name, state_for(error.reasons[0]), error.reasons[0])
        else:
            stated = "" if limits.error is None else f"; approximate, within {limits.error:.1%}"
            return Status(provider.name, "ready", kernel.build + stated)
    return Status.of(provider.name, "wrong-device", reasons[0])


def _requests(capabilities: Capabilities, host: Host) -> Iterator[Request]:
    """Yields the most demanding request first: grouped heads with a backward pass."""
    on_best = capabilities.devices is None or host.device_type in capabilities.devices
    device = best_device() if on_best else "cpu"
    for kv_heads, gradients in ((2, True), (2, False), (4, True), (4, False)):
        for dtype in capabilities.dtypes:
            yield plain_request(device, dtype, kv_heads=kv_heads, gradients=gradients)


def _check(provider: Provider, kernel: Kernel, request: Request) -> None:
    if refusal := first_use.check(provider, kernel, request):
        raise refusal
    if provider.embedded:  # the first-use check skips hotshoe's own kernels
        for measure in first_use.measure(kernel, request):
            if not measure.holds:
                reason = Reason("wrong-output", str(measure), "report this to hotshoe")
                raise RefusalError(f"{provider.name} computed a wrong answer", [reason])
