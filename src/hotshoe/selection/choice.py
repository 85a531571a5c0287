"""The cached step from a backend name and a request to the kernel that serves them."""

import functools
import itertools
import logging
import sys
import traceback
import warnings
from typing import Any, NamedTuple

from hotshoe.conformance import first_use
from hotshoe.core.call import Call, Forward, Result
from hotshoe.core.environment import forced_isa
from hotshoe.core.errors import FallbackWarning
from hotshoe.core.host import detect_host
from hotshoe.core.padding import Spans
from hotshoe.core.plan import Plan
from hotshoe.core.request import NO_HINTS, Hints, Request
from hotshoe.providers import loading, ops
from hotshoe.providers.base import Kernel
from hotshoe.selection import names, signatures
from hotshoe.selection.resolver import Check, resolve

_logger = logging.getLogger("hotshoe")
_warned: set[str] = set()

# An installed provider that has one of these is absent or out of place, not broken.
_UNREMARKABLE = frozenset({"not-installed", "not-faster", "gpu-arch-unsupported"})


class Choice(NamedTuple):
    """The kernel that serves a request."""

    provider: str
    kernel: Kernel
    request: Request
    forward: Forward
    note: str | None = None  # why `auto` had only a slow provider left

    def prepared(self, call: Call, spans: Spans | None) -> "Choice":
        """The choice for calls with this one's signature. See `Kernel.prepare`."""
        if self.kernel.needs_op(call):
            return self
        return Choice(*self[:3], self.kernel.prepare(call, spans), self.note)

    def uses_spans(self) -> bool:
        return self.kernel.uses_spans(self.request)


def _forward(provider: str, kernel: Kernel, call: Call) -> Result:
    return ops.attention(call, provider) if kernel.needs_op(call) else kernel.forward(call)


def plan_for(
    backend: str, request: Request, check: Check = first_use.recall, hints: Hints = NO_HINTS
) -> tuple[Plan, Kernel | None]:
    """Resolve a backend name. By default nothing runs: only past first-use checks count."""
    host = detect_host(request.device)
    return resolve(backend, request, host, names.candidates(backend, host), check, hints)


@functools.lru_cache(maxsize=4096)
def choose(
    backend: str, fields: tuple[Any, ...], isa: str | None, hints: tuple[bool, ...] = NO_HINTS
) -> Choice:
    """Choose the kernel for a request's `fields`, or raise the refusal.

    `isa`, the forced instruction set, only keys the cache: `cpu` reads it as it loads.
    """
    request = Request(*fields)
    plan, kernel = plan_for(backend, request, first_use.check, Hints(*hints))
    if plan.provider is None or kernel is None:
        raise plan.error()
    _logger.info("%s -> %s (%s) for %s", backend, plan.provider, plan.build, request)
    if names.AUTO in names.parse(backend):
        _warn_of_fallbacks(plan)
    forward = functools.partial(_forward, plan.provider, kernel)
    return Choice(plan.provider, kernel, request, forward, _why_slow(plan))


def _why_slow(plan: Plan) -> str | None:
    """The first thing about the call that a faster provider refused."""
    reasons = (it for all in plan.rejected.values() for it in all if it.is_about_the_call)
    reason = next(reasons, None) if plan.provider in ("torch-sdpa", "reference") else None
    return None if reason is None else f"{reason.provider}: {reason.message}"


@functools.lru_cache(maxsize=4096)
def provider_for(backend: str, request: Request) -> str | None:
    return plan_for(backend, request)[0].provider


def has_a_provider(backend: str, request: Request) -> bool:
    """`reference` counts only if it is named."""
    provider = provider_for(backend, request)
    return provider is not None and (provider != "reference" or provider in names.parse(backend))


def kernel_for(provider: str, request: Request) -> Kernel:
    """The kernel for an op, which may run in another process than the one that chose it."""
    return _admitted(provider, request, forced_isa())


@functools.lru_cache(maxsize=4096)
def _admitted(provider: str, request: Request, isa: str | None) -> Kernel:
    plan, kernel = plan_for(provider, request, first_use.check)
    if kernel is None:
        raise plan.error()
    return kernel


def forget() -> None:
    """Drop every cached choice, after the set of installed providers has changed."""
    signatures.kept.clear()
    choose.cache_clear()
    provider_for.cache_clear()
    _admitted.cache_clear()
    first_use.forget()
    loading.forget()
    _warned.clear()


def _warn_of_fallbacks(plan: Plan) -> None:
    for provider, reasons in plan.rejected.items():
        for reason in reasons:
            if not reason.is_about_the_call and reason.code not in _UNREMARKABLE:
                _warn_once(provider, f"auto passed over a broken install. {reason}")
    if plan.provider == "reference" and "reference" not in names.parse(plan.backend):
        _warn_once("reference", f"auto has only the slow reference provider left. {plan}")


def _warn_once(subject: str, message: str) -> None:
    if subject not in _warned:
        warnings.warn(f"hotshoe: {message}", FallbackWarning, stacklevel=_level_of_caller())
        _warned.add(subject)


def _level_of_caller() -> int:
    """The `stacklevel` of the nearest frame outside hotshoe."""
    packages = (
        it.f_globals.get("__package__") or "" for it, _ in traceback.walk_stack(sys._getframe(1))
    )
    return 1 + len(list(itertools.takewhile(lambda it: it.split(".")[0] == "hotshoe", packages)))
