"""The backend in force where a call names none: `use`, then HOTSHOE_BACKEND, then `auto`."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from hotshoe import _torch
from hotshoe.core.environment import default_backend, forced_isa
from hotshoe.core.errors import Reason, UnavailableError
from hotshoe.core.host import best_device, detect_host
from hotshoe.selection import names, recomputation
from hotshoe.selection.names import Backend
from hotshoe.selection.resolver import attributed_to

_NO_BACKWARD = -1

# The innermost `use`: its backend, and the backward pass in which it was entered.
_scope: ContextVar[tuple[str | None, int]] = ContextVar("hotshoe.use", default=(None, _NO_BACKWARD))


def use(backend: Backend) -> contextlib._GeneratorContextManager[None]:
    """Within the block, calls of this thread or task that name no backend run on `backend`."""
    backend = names.spelled(backend)
    if all(provider.remote for provider in names.candidates(backend, detect_host("cpu"))):
        require(backend)
    return _using(backend)


def require(backend: Backend | None = None) -> str:
    """Load `backend` now, and return the name of its first provider that can run here.

    Raises `UnavailableError` if none can. The default is the backend in force.
    """
    backend = current_backend(backend)
    reasons: list[Reason] = []
    cause = None
    host = detect_host(best_device())
    for provider in names.candidates(backend, host):
        try:
            against = provider.load().capabilities.unavailable_reasons(host)
        except UnavailableError as error:
            against = tuple(provider.capabilities.with_failed_load(error.reasons, host))
            cause = cause or error.__cause__
        if not against:
            return provider.name
        reasons += attributed_to(provider, against)
    raise UnavailableError(f"backend {backend!r} cannot run here", reasons) from cause


def current_backend(named: Backend | None = None) -> str:
    """The backend that a call names, or else the one in force."""
    if named is not None:
        return names.spelled(named)
    backend, entered_in = _scope.get()
    if recomputation.has_marks() and _torch.current_backward_pass() not in (
        _NO_BACKWARD,
        entered_in,
    ):
        backend = recomputation.backend_of_forward()
    return backend or default_backend() or names.AUTO


@contextlib.contextmanager
def _using(backend: str) -> Iterator[None]:
    outer = _scope.set((backend, _torch.current_backward_pass()))
    _mark_scope()
    try:
        yield
    finally:
        _scope.reset(outer)
        _mark_scope()


def _mark_scope() -> None:
    backend, entered_in = _scope.get()
    recomputation.mark(recomputation.Block(backend, entered_in != _NO_BACKWARD))


def __getattr__(name: str) -> Any:
    """The settings as compiled code reads them.

    torch.compile cannot trace a ContextVar, but it guards a module's attribute by reading it
    again on every call. So a change of `use` or of the environment compiles anew.
    """
    if name == "guarded_backend":
        return current_backend()
    if name == "guarded_isa":
        return forced_isa()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
