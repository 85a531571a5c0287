"""`dispatch.run` as torch.compile traces it.

The provider is chosen while tracing, from constants that the compiled code guards. Receipts and
refusals are ops with effects, so they happen each time the compiled code runs.
"""

import copy
import functools
import itertools
import json
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from hotshoe.core.call import Call
from hotshoe.core.errors import HotshoeError
from hotshoe.core.request import Request
from hotshoe.selection import receipts, scope
from hotshoe.selection.choice import choose
from hotshoe.selection.dispatch import is_capturing
from hotshoe.selection.module_paths import ModulePath, text_of
from hotshoe.selection.names import Backend, spelled

# A constant function can return only plain values, so it parks objects as attributes here.
_parked = sys.modules[__name__]
_refusals = itertools.count()

_Function = TypeVar("_Function")
_constant: Callable[[_Function], _Function] = torch.compiler.assume_constant_result


def run(
    call: Call, backend: Backend | None, module: ModulePath | None
) -> tuple[Tensor, Tensor | None]:
    backend = scope.guarded_backend if backend is None else spelled(backend)
    request = tuple(call.request())
    provider, ticket = _choose(backend, scope.guarded_isa, *request)
    if provider is None:
        _refuse(call.q.detach(), ticket)
        return call.empty_out(), call.empty_lse()
    kernel = getattr(_parked, ticket)
    out, lse = kernel.forward(call)
    kind = _written(provider, kernel.build_for(call), *request)
    _note(out.detach(), kind, None if module is None else module.number)
    return out, lse


@_constant
def _choose(backend: str, forced_isa: str | None, *request: Any) -> tuple[str | None, str]:
    """The provider and the ticket of its kernel, or None and the ticket of the refusal."""
    try:
        provider, kernel = choose(backend, Request(*request), forced_isa)
    except HotshoeError as error:
        ticket = f"_refusal_{next(_refusals)}"
        setattr(_parked, ticket, error)
        return None, ticket
    ticket = f"_kernel_{id(kernel)}"
    setattr(_parked, ticket, kernel)
    return provider, ticket


@_constant
def _written(*kind: Any) -> str:
    return json.dumps(kind)


@functools.lru_cache(maxsize=4096)
def _read(written: str, module: str | None, captured: bool) -> receipts.Kind:
    provider, build, *fields = json.loads(written)
    request = Request(*fields)
    left, right = request.window_size
    request = request._replace(window_size=(left, right))
    return receipts.Kind(provider, build, request, module, captured)


@torch.library.custom_op("hotshoe::note", mutates_args=())
def _note(out: Tensor, kind: str, module: Tensor | None) -> None:
    if receipts.are_wanted():
        path = None if module is None else text_of(module)
        receipts.note(_read(kind, path, is_capturing(out)))


@torch.library.custom_op("hotshoe::refuse", mutates_args=())
def _refuse(q: Tensor, ticket: str) -> None:
    """Raised while tracing, the error would lose its type."""
    error = getattr(_parked, ticket)
    raise copy.copy(error) from error.__cause__


def keep_in_graph(op: Any) -> None:
    op.register_fake(lambda *arguments: None)
    if hasattr(op, "register_effect"):
        op.register_effect(torch.library.EffectType.ORDERED)
    else:  # torch 2.9
        from torch._higher_order_ops import effects

        effects._register_effectful_op(op._opoverload, effects._EffectType.ORDERED)


# Inductor in torch 2.9 takes the end of a chain of effects for dead code, and so the whole chain.
torch.fx.node.has_side_effect(torch.ops.prims._sink_tokens.default)
keep_in_graph(_note)
keep_in_graph(_refuse)
