"""The one path that every call takes: choose, run, leave a receipt."""

from collections.abc import Callable
from contextvars import ContextVar

import torch
from torch import Tensor

from hotshoe.core.call import Call, Gradients
from hotshoe.core.environment import forced_isa
from hotshoe.core.modes import is_capturing
from hotshoe.core.plan import Plan
from hotshoe.providers import ops
from hotshoe.selection import receipts, scope
from hotshoe.selection.choice import choose, plan_for
from hotshoe.selection.module_paths import ModulePath
from hotshoe.selection.names import Backend

# While the gate watches, eager calls go to it. It clears this and calls `run` again.
watcher: ContextVar[Callable[..., tuple[Tensor, Tensor | None]] | None] = ContextVar(
    "hotshoe.watcher", default=None
)


def run(
    call: Call, backend: Backend | None, module: ModulePath | None = None
) -> tuple[Tensor, Tensor | None]:
    """`module` is the caller's path in an attached model, for the receipt."""
    if torch.compiler.is_compiling():
        from hotshoe.selection import tracing  # it imports torch's compiler, which takes seconds

        return tracing.run(call, backend, module)
    if (watch := watcher.get()) is not None:
        return watch(call, backend, module)
    request = call.request()
    provider, kernel = choose(scope.current_backend(backend), request, forced_isa(), call.hints())
    result = ops.attention(call, provider) if kernel.needs_op(call) else kernel.forward(call)
    if receipts.are_wanted():
        captured = is_capturing(call.q)
        path = None if module is None else module.text
        receipts.note(receipts.Kind(provider, kernel.build_for(call), request, path, captured))
    return result


def run_backward(
    call: Call,
    backend: Backend | None,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None = None,
) -> Gradients:
    """The call's share of the gradients, where `out` and `lse` may cover more keys than it has.

    The caller vouches for their shapes, and for -inf as the `lse` of a row that sees no key.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(run_backward)(call, backend, out, lse, d_out, d_lse)  # type: ignore[no-any-return]
    request = call.request()._replace(
        gradients=True,
        sink_gradients=False,  # they follow from `out` and `lse` alone
        mask_gradients=call.mask is not None and call.mask.requires_grad,
        external_backward=True,
    )
    provider, kernel = choose(scope.current_backend(backend), request, forced_isa())
    with torch.no_grad():
        gradients = kernel.backward(call, out, lse, d_out, d_lse)
    if receipts.are_wanted():
        captured = is_capturing(call.q)
        receipts.note(receipts.Kind(provider, kernel.build_for(call), request, None, captured))
    return gradients


def explain(call: Call, backend: Backend | None) -> Plan:
    return plan_for(scope.current_backend(backend), call.request(), hints=call.hints())[0]
