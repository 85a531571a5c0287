"""(Request, Host, providers) -> Plan. Support is decided from data; no kernel runs here."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from hotshoe.core.errors import Reason, UnavailableError
from hotshoe.core.host import Host
from hotshoe.core.plan import Plan
from hotshoe.core.request import Request
from hotshoe.providers.base import Kernel, Provider

# The caller asked for something by name here, so no later provider may hide the refusal.
_FINAL_CODES = frozenset({"cpu-isa-unsupported"})


def resolve(
    backend: str, request: Request, host: Host, providers: Sequence[Provider], automatic: bool
) -> tuple[Plan, Kernel | None]:
    """The first of `providers` that computes this exact call.

    An `automatic` choice keeps a slow kernel in reserve, ahead of `reference` alone.
    """
    rejected: dict[str, tuple[Reason, ...]] = {}
    cause: BaseException | None = None
    chosen: tuple[str, Kernel] | None = None
    for provider in providers:
        if chosen is not None and provider.name == "reference":
            break
        try:
            kernel = provider.load()
        except UnavailableError as error:
            cause = cause or error.__cause__
            reasons = [*error.reasons, *provider.capabilities.refusals(request, host)]
        else:
            reasons = list(kernel.capabilities.refusals(request, host))
            if not reasons and (not automatic or kernel.is_fast(request, host)):
                chosen = provider.name, kernel
                break
            if not reasons:
                chosen = chosen or (provider.name, kernel)
                reasons = [_slower(provider, kernel)]
        rejected[provider.name] = signed(provider, reasons)
        if any(reason.code in _FINAL_CODES for reason in reasons):
            break
    if chosen is None:
        return Plan(backend, request, None, None, rejected, cause), None
    name, kernel = chosen
    rejected.pop(name, None)
    return Plan(backend, request, name, kernel.build, rejected), kernel


def signed(provider: Provider, reasons: Iterable[Reason]) -> tuple[Reason, ...]:
    return tuple(replace(reason, provider=provider.name) for reason in reasons)


def _slower(provider: Provider, kernel: Kernel) -> Reason:
    return Reason(
        "not-faster",
        f"its {kernel.build} build is not known to beat the next provider on this call",
        f"pass backend={provider.name!r} to run it anyway",
    )
