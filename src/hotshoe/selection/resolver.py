"""(Request, Host, providers) -> Plan. Support is decided from data; only `check` runs a kernel."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from hotshoe.core.errors import Reason, UnavailableError, UnsupportedError
from hotshoe.core.host import Host
from hotshoe.core.plan import Plan
from hotshoe.core.request import Request
from hotshoe.providers.base import Kernel, Provider

# The caller asked for something by name here, so no later provider may hide the refusal.
_FINAL_CODES = frozenset({"cpu-isa-unsupported"})

# The last word on a kernel that its data admits. It returns a refusal, and the search goes on;
# or it raises, and the search ends.
Check = Callable[[Provider, Kernel, Request], UnsupportedError | UnavailableError | None]


def resolve(
    backend: str,
    request: Request,
    host: Host,
    providers: Sequence[Provider],
    automatic: bool,
    check: Check = lambda *_: None,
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
            kernel = _admitted(provider, request, host, automatic, check)
        except _Rejection as rejection:
            cause = cause or rejection.__cause__
            reasons = rejection.reasons
        else:
            if not automatic or kernel.is_fast(request, host):
                chosen = provider.name, kernel
                break
            chosen = chosen or (provider.name, kernel)
            reasons = (_slower(provider, kernel),)
        rejected[provider.name] = signed(provider, reasons)
        if any(reason.code in _FINAL_CODES for reason in reasons):
            break
    if chosen is None:
        return Plan(backend, request, None, None, rejected, cause), None
    name, kernel = chosen
    rejected.pop(name, None)
    return Plan(backend, request, name, kernel.build, rejected), kernel


class _Rejection(Exception):  # noqa: N818
    def __init__(self, *reasons: Reason) -> None:
        self.reasons = reasons


def _admitted(
    provider: Provider, request: Request, host: Host, automatic: bool, check: Check
) -> Kernel:
    if automatic and not provider.embedded:  # an import can take seconds: spare a useless one
        _reject_for(provider.capabilities.refusals(request, host))
    try:
        kernel = provider.load()
    except UnavailableError as error:
        refusals = provider.capabilities.refusals(request, host)
        raise _Rejection(*error.reasons, *refusals) from error.__cause__
    _reject_for(kernel.capabilities.refusals(request, host))
    if automatic:
        _reject_for(kernel.reservations(request))
    refusal = check(provider, kernel, request)
    if refusal is not None:
        raise _Rejection(*refusal.reasons) from refusal.__cause__
    return kernel


def _reject_for(reasons: Iterable[Reason]) -> None:
    if distinct := dict.fromkeys(reasons):
        raise _Rejection(*distinct)


def signed(provider: Provider, reasons: Iterable[Reason]) -> tuple[Reason, ...]:
    return tuple(replace(reason, provider=provider.name) for reason in reasons)


def _slower(provider: Provider, kernel: Kernel) -> Reason:
    return Reason(
        "not-faster",
        f"its {kernel.build} build is not known to beat the next provider on this call",
        f"pass backend={provider.name!r} to run it anyway",
    )
