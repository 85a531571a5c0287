"""(Request, Host, providers) -> Plan. Support is decided from data; only `check` runs a kernel."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from hotshoe.conformance.first_use import is_crash
from hotshoe.core.errors import ConformanceError, Reason, RefusalError, UnavailableError
from hotshoe.core.host import Host, best_device, detect_host
from hotshoe.core.plan import Plan
from hotshoe.core.request import NO_HINTS, Hints, Request
from hotshoe.providers.base import Kernel, Provider
from hotshoe.selection import names

# No later provider may hide these: an instruction set asked for by name, and a wrong answer.
_FINAL_CODES = ("cpu-isa-unsupported", "wrong-")

# Run on a kernel that its capabilities admit. It returns None, or why the kernel cannot serve.
Check = Callable[[Provider, Kernel, Request], RefusalError | None]


def resolve(
    backend: str,
    request: Request,
    host: Host,
    providers: Sequence[Provider],
    check: Check = lambda *_: None,
    hints: Hints = NO_HINTS,
) -> tuple[Plan, Kernel | None]:
    """The first of `providers` that computes this exact call.

    `auto` keeps a slow kernel in reserve, ahead of `reference` alone.
    """
    rejected: dict[str, tuple[Reason, ...]] = {}
    cause: BaseException | None = None
    reserve: list[Provider] = []
    left_to_auto = names.left_to_auto(backend, host)
    for provider in _with_reserve(providers, reserve):
        automatic = provider.name in left_to_auto
        try:
            kernel = _admitted(provider, request, host, automatic, hints)
            if automatic and provider not in reserve and not kernel.is_fast(request, host, hints):
                reserve.append(provider)
                raise _Rejection(_slower(provider, kernel))
            _reject_if_it_fails(check, provider, kernel, request, automatic)
        except _Rejection as rejection:
            cause = cause or rejection.__cause__
            rejected[provider.name] = attributed_to(provider, rejection.reasons)
            if any(reason.code.startswith(_FINAL_CODES) for reason in rejection.reasons):
                break
        else:
            rejected.pop(provider.name, None)
            return Plan(backend, request, provider.name, kernel.build, rejected), kernel
    return Plan(backend, request, None, None, rejected, cause), None


def _with_reserve(providers: Sequence[Provider], reserve: list[Provider]) -> Iterator[Provider]:
    """The providers, with `reserve` put before `reference`. The caller fills it while iterating."""
    yield from (provider for provider in providers if provider.name != "reference" or not reserve)
    if reserve:
        yield from reserve
        yield from (provider for provider in providers if provider.name == "reference")


class _Rejection(Exception):  # noqa: N818
    def __init__(self, *reasons: Reason) -> None:
        self.reasons = reasons


def _admitted(
    provider: Provider, request: Request, host: Host, automatic: bool, hints: Hints
) -> Kernel:
    if automatic and not provider.embedded:  # an import can take seconds: spare a useless one
        _reject_for(provider.capabilities.unsupported_reasons(request, host))
    try:
        kernel = provider.load()
    except UnavailableError as error:
        refusals = tuple(provider.capabilities.unsupported_reasons(request, host))
        is_elsewhere = any(it.code == "unsupported-device" for it in refusals)
        machine = detect_host(best_device()) if is_elsewhere and host.device_type == "cpu" else host
        reasons = provider.capabilities.with_failed_load(error.reasons, machine)
        raise _Rejection(*dict.fromkeys([*reasons, *refusals])) from error.__cause__
    _reject_for(kernel.capabilities.unsupported_reasons(request, host))
    _reject_for(kernel.length_reasons(request, hints))
    if automatic:
        _reject_for(kernel.value_dependent_reasons(request, hints))
    return kernel


def _reject_if_it_fails(
    check: Check, provider: Provider, kernel: Kernel, request: Request, automatic: bool
) -> None:
    """Run the check. A kernel that crashed gave no wrong answer, so `auto` may try the next."""
    try:
        refusal = check(provider, kernel, request)
    except ConformanceError as error:
        if not (automatic and is_crash(error)):
            raise
        refusal = error
    if refusal is None:
        return
    reasons = refusal.reasons
    if automatic and is_crash(refusal):
        reasons = (replace(reasons[0], code="first-use-crash"),)
    raise _Rejection(*reasons) from refusal.__cause__


def _reject_for(reasons: Iterable[Reason]) -> None:
    if distinct := dict.fromkeys(reasons):
        raise _Rejection(*distinct)


def attributed_to(provider: Provider, reasons: Iterable[Reason]) -> tuple[Reason, ...]:
    return tuple(replace(reason, provider=provider.name) for reason in reasons)


def _slower(provider: Provider, kernel: Kernel) -> Reason:
    return Reason(
        "not-faster",
        f"the {kernel.build} build is not known to beat the next provider on this call",
        f"pass backend={provider.name!r} to run it anyway",
    )
