"""The one path that every call takes: choose, run, leave a receipt."""

import torch
from torch import Tensor

from hotshoe.core.call import Call
from hotshoe.core.environment import forced_isa
from hotshoe.core.plan import Plan
from hotshoe.core.request import Request
from hotshoe.selection import receipts, scope
from hotshoe.selection.choice import choose, plan_for
from hotshoe.selection.module_paths import ModulePath
from hotshoe.selection.names import Backend, spelled


def run(
    call: Call, backend: Backend | None, module: ModulePath | None = None
) -> tuple[Tensor, Tensor | None]:
    """`module` is the caller's path in an attached model, for the receipt."""
    if torch.compiler.is_compiling():
        from hotshoe.selection import tracing  # it imports torch's compiler, which takes seconds

        return tracing.run(call, backend, module)
    request = call.request()
    backend = scope.current_backend() if backend is None else spelled(backend)
    provider, kernel = choose(backend, request, forced_isa())
    result = kernel.forward(call)
    if receipts.are_wanted():
        captured = is_capturing(call.q)
        path = None if module is None else module.text
        receipts.note(receipts.Kind(provider, kernel.build_for(call), request, path, captured))
    return result


def explain(request: Request, backend: Backend | None) -> Plan:
    return plan_for(scope.current_backend() if backend is None else spelled(backend), request)[0]


def is_capturing(tensor: Tensor) -> bool:
    """Whether the work goes into a CUDA graph, whose replays no Python code sees."""
    return (
        tensor.is_cuda and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    )
