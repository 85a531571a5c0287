"""The one path that every call takes: choose a kernel, run it, and leave a receipt."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hotshoe.core.call import Call, Gradients, Result
from hotshoe.core.environment import forced_isa
from hotshoe.core.modes import is_capturing
from hotshoe.core.plan import Plan
from hotshoe.core.request import NO_HINTS, Hints
from hotshoe.observe import receipts
from hotshoe.selection import scope
from hotshoe.selection.choice import Choice, choose, plan_for
from hotshoe.selection.module_paths import ModulePath
from hotshoe.selection.names import Backend

Note = Callable[..., None]  # takes the arguments of `receipts.note`


def run(call: Call, backend: Backend | None, module: ModulePath | None = None) -> Result:
    """Run a call. `module` is the caller's path in an attached model, for the receipt."""
    if torch.compiler.is_compiling():
        from hotshoe.selection import tracing  # it imports torch's compiler, which takes seconds

        return tracing.run(call, backend, module)
    return forward(choice_for(backend, call.request_fields(), call.hints()), call, module)


def run_backward(
    call: Call,
    backend: Backend | None,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None = None,
) -> Gradients:
    """The call's share of the gradients, where `out` and `lse` may cover more keys than it has.

    Their shapes are not checked. A row that sees no key must have -inf as its `lse`.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(run_backward)(call, backend, out, lse, d_out, d_lse)  # type: ignore[no-any-return]
    request = call.request()._replace(
        gradients=True,
        sink_gradients=False,  # they follow from `out` and `lse` alone
        mask_gradients=call.mask is not None and call.mask.requires_grad,
        external_backward=True,
    )
    return backward(choice_for(backend, request), call, (out, lse, d_out, d_lse))


def explain(call: Call, backend: Backend | None) -> Plan:
    return plan_for(scope.current_backend(backend), call.request(), hints=Hints(*call.hints()))[0]


def choice_for(
    backend: Backend | None, request: tuple[Any, ...], hints: tuple[bool, ...] = NO_HINTS
) -> Choice:
    return choose(scope.current_backend(backend), request, forced_isa(), hints)


def forward(
    choice: Choice, call: Call, module: ModulePath | None = None, note: Note = receipts.note
) -> Result:
    """Run a chosen kernel. A distributed call comes here for each block, with its own `note`."""
    watcher = receipts.watcher.get()
    if watcher is None:
        return _forward(choice, call, module, note)
    path = None if module is None else module.text
    return watcher(call, path, lambda: _forward(choice, call, module, note))


def backward(
    choice: Choice, call: Call, results: tuple[Tensor | None, ...], note: Note = receipts.note
) -> Gradients:
    """Run a chosen kernel's backward pass. `results` are `out`, `lse` and their gradients."""
    with torch.no_grad():
        gradients = choice.kernel.backward(call, *results)  # type: ignore[arg-type]
    if receipts.are_wanted():
        _leave_receipt(choice, call, None, note)
    return gradients


def _forward(choice: Choice, call: Call, module: ModulePath | None, note: Note) -> Result:
    result = choice.forward(call)
    if receipts.are_wanted():
        _leave_receipt(choice, call, module, note)
    return result


def _leave_receipt(choice: Choice, call: Call, module: ModulePath | None, note: Note) -> None:
    build, path = choice.kernel.build_for(call), None if module is None else module.text
    note(choice.provider, build, choice.request, path, is_capturing(call.q))
