"""`dispatch.run` as torch.compile traces it.

The provider is chosen while tracing, from constants that the compiled code guards. Receipts and
refusals are ops with effects, so they happen each time the compiled code runs.
"""

import contextlib
import copy
import functools
import json
import sys
import uuid
from typing import Any

import torch
from torch import Tensor

from hotshoe.core import modes
from hotshoe.core.call import Call
from hotshoe.core.environment import forced_isa
from hotshoe.core.errors import HotshoeError, Reason, UnavailableError, UnsupportedError
from hotshoe.core.request import Hints, Request
from hotshoe.providers import ops
from hotshoe.selection import receipts, scope
from hotshoe.selection.choice import choose
from hotshoe.selection.module_paths import ModulePath, text_of
from hotshoe.selection.names import Backend, provider_named, spelled

# A constant function can return only plain values, so it parks objects as attributes here.
_parked = sys.modules[__name__]


def run(
    call: Call, backend: Backend | None, module: ModulePath | None
) -> tuple[Tensor, Tensor | None]:
    backend = scope.guarded_backend if backend is None else spelled(backend)
    request = tuple(call.request())
    provider, ticket = _choose(backend, scope.guarded_isa, *call.hints(), *request)
    if provider is None:
        _refuse(call.q.detach(), ticket)
        return call.empty_out(), call.empty_lse()
    kernel = getattr(_parked, ticket)
    out, lse = ops.attention(call, provider) if kernel.needs_op(call) else kernel.forward(call)
    kind = _written(provider, kernel.build_for(call), *request)
    _note(out.detach(), kind, None if module is None else module.encoded)
    return out, lse


@modes.constant
def _choose(backend: str, isa: str | None, *fields: Any) -> tuple[str | None, str]:
    """The provider and the ticket of its kernel, or None and the ticket of the refusal.

    `fields` are those of the hints, and then those of the request.
    """
    hints, request = fields[: len(Hints._fields)], fields[len(Hints._fields) :]
    try:
        provider, kernel = choose(backend, Request(*request), isa, Hints(*hints))
    except HotshoeError as error:
        if modes.is_exporting():  # the program could never run
            raise
        ticket = f"_refusal_{uuid.uuid4().hex}"
        setattr(_parked, ticket, error)
        return None, ticket
    ticket = f"_kernel_{id(kernel)}"
    setattr(_parked, ticket, kernel)
    return provider, ticket


@modes.constant
def _written(*kind: Any) -> str:
    return json.dumps(kind)


@functools.lru_cache(maxsize=4096)
def _read(written: str, isa: str | None) -> tuple[str, str, Request]:
    """The provider, its build in this process, and the request. `isa` only keys the cache."""
    provider, build, *fields = json.loads(written)
    request = Request(*fields)
    left, right = request.window_size
    # If it does not load, an older program ran: that holds a copy of the provider's traced code.
    with contextlib.suppress(UnavailableError):
        build = provider_named(provider).load().build_now(build)
    return provider, build, request._replace(window_size=(left, right))


@torch.library.custom_op("hotshoe::note", mutates_args=())
def _note(out: Tensor, kind: str, module: Tensor | None) -> None:
    if receipts.are_wanted():
        provider, build, request = _read(kind, forced_isa())
        request = request._replace(device=str(out.device))  # a saved program can be moved
        path = None if module is None else text_of(module)
        receipts.note(receipts.Kind(provider, build, request, path, modes.is_capturing(out)))


@torch.library.custom_op("hotshoe::refuse", mutates_args=())
def _refuse(q: Tensor, ticket: str) -> None:
    """Raised while tracing, the error would lose its type."""
    error = getattr(_parked, ticket, None)
    if error is None:
        message = "its attention call had been refused when it was exported"
        reason = Reason("unsupported-saved-refusal", message, "export it again to see why")
        raise UnsupportedError("this saved program cannot run", [reason])
    raise copy.copy(error) from error.__cause__


def keep_in_graph(op: Any) -> None:
    """For an op that returns nothing. Under `vmap` it runs once, on all items together."""
    op.register_fake(lambda *arguments: None)
    op.register_vmap(lambda info, dims, *arguments: (op(*arguments), None))
    if hasattr(op, "register_effect"):
        op.register_effect(torch.library.EffectType.ORDERED)
    else:  # torch 2.9
        from torch._higher_order_ops import effects

        effects._register_effectful_op(op._opoverload, effects._EffectType.ORDERED)


# Inductor in torch 2.9 takes the end of a chain of effects for dead code, and so the whole chain.
torch.fx.node.has_side_effect(torch.ops.prims._sink_tokens.default)
keep_in_graph(_note)
keep_in_graph(_refuse)
