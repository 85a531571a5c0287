"""The one path that every call takes: choose a kernel, run it, and leave a receipt."""

from collections.abc import Callable
from dataclasses import replace
from operator import index
from typing import Any

import torch
from torch import Tensor

from hotshoe import _torch
from hotshoe.core.call import Call, Gradients, Result, checked_call
from hotshoe.core.environment import forced_isa
from hotshoe.core.errors import RefusalError
from hotshoe.core.modes import is_capturing
from hotshoe.core.offsets import RawPacking
from hotshoe.core.padding import Padding
from hotshoe.core.plan import Plan
from hotshoe.core.request import NO_HINTS, Hints, Request
from hotshoe.observe import recording
from hotshoe.observe.receipts import Kind
from hotshoe.selection import in_models, names, scope, signatures
from hotshoe.selection.choice import Choice, choose, has_a_provider, plan_for, provider_for
from hotshoe.selection.module_paths import ModulePath
from hotshoe.selection.names import Backend
from hotshoe.selection.repeats import Repeats, spans_of
from hotshoe.selection.signatures import signature

Count = Callable[[list[recording.Entry]], None]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: RawPacking | None,
    backend: Backend | None,
    module: ModulePath | None = None,
    padding: Padding | None = None,
    /,
    **options: Any,
) -> Result:
    """Check a caller's arguments and `run` them. The checks of a known signature are skipped."""
    if torch.compiler.is_compiling() or not (backend is None or type(backend) is str):
        return run(checked_call(q, k, v, offsets, **options), backend, module, padding)
    backend = backend if backend is not None else scope.current_backend()
    key = signature(q, k, v, options, backend, offsets is None)
    repeats: Repeats | None = signatures.kept.get(key)
    if repeats is not None:
        call = repeats.call(q, k, v, offsets, options)
    else:
        call = checked_call(q, k, v, offsets, **options)
        repeats = None if key is None else Repeats(call, backend)
        if repeats is None or not repeats.takes_as_given(call, q, k, v, options):
            return run(call, backend, module, padding)
        signatures.keep(key, repeats)
    return forward(_choice(repeats, call, backend, module, padding), call, module)


def run(
    call: Call,
    backend: Backend | None,
    module: ModulePath | None = None,
    padding: Padding | None = None,
) -> Result:
    """Run a checked call.

    `module` is the caller's path in an attached model, for the receipt. `padding` is what
    `key_mask` shows, if the caller has read it.
    """
    if torch.compiler.is_compiling():
        from hotshoe.selection import tracing  # it imports torch's compiler, which takes seconds

        return tracing.run(call, backend, module)
    backend = scope.current_backend(backend)
    key = signature(
        call.q, call.k, call.v, call.options(), backend, (call.packing is None, call.page_size())
    )
    repeats = None
    if key is not None:
        repeats = signatures.kept.get(key) or signatures.keep(key, Repeats(call, backend))
    return forward(_choice(repeats, call, backend, module, padding), call, module)


def _choice(
    repeats: Repeats | None,
    call: Call,
    backend: str,
    module: ModulePath | None,
    padding: Padding | None,
) -> Choice:
    try:
        if repeats is None:
            return choice_for(backend, call.request_fields(), call.hints())
        return repeats.choice(call, padding)
    except RefusalError as error:
        if module is None:
            raise
        raise in_models.reworded(error, module.text) from error.__cause__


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
    backend, request = scope.current_backend(backend), call.request()
    kernel = None
    if call.key_mask is not None:
        plan, kernel = plan_for(backend, request, hints=Hints(*call.hints(is_padded=True)))
    if kernel is None or not kernel.uses_spans(request) or spans_of(call) is None:
        plan, kernel = plan_for(backend, request, hints=Hints(*call.hints()))
    error = None if kernel is None else kernel.stated_error(request, *call.longest())
    return replace(plan, stated_error=error)


def is_served_well(call: Call, external_backward: bool = False, backend: str | None = None) -> bool:
    """Whether the backend takes the call, and not by `auto`'s last resort.

    Callers that can spell a call in two exact ways ask this of the better one.
    """
    return _is_served_well(backend or _in_force(), external_backward, *call.request_fields())


def _in_force() -> str:
    return scope.guarded_backend if torch.compiler.is_compiling() else scope.current_backend()


@_torch.constant
def _is_served_well(backend: str, external_backward: bool, *fields: Any) -> bool:
    request = Request(*fields)
    if external_backward:
        request = request._replace(gradients=True, external_backward=True)
    return has_a_provider(backend, request)


def takes_float32(q: Tensor, v: Tensor) -> bool:
    """Whether the provider that would serve these shapes in bfloat16 takes them in float32 too."""
    sizes = (index(it) for it in (q.shape[-2], v.shape[-2], q.shape[-1], v.shape[-1]))
    return _takes_float32(_in_force(), str(q.device), *sizes)


@_torch.constant
def _takes_float32(backend: str, device: str, *sizes: int) -> bool:
    provider = provider_for(backend, Request(device, "bfloat16", *sizes))
    return provider is not None and has_a_provider(provider, Request(device, "float32", *sizes))


def cost_of_mask(call: Call, backend: str | None) -> tuple[bool, bool]:
    """Whether the call is refused, and whether its `mask` rules out a provider named earlier."""
    return _cost_of_mask(backend or _in_force(), *call.request_fields())


@_torch.constant
def _cost_of_mask(backend: str, *fields: Any) -> tuple[bool, bool]:
    request = Request(*fields)
    chosen = provider_for(backend, request)
    if chosen is None or names.parse(backend)[0] == names.AUTO:
        return chosen is None, False
    return False, chosen != provider_for(backend, request.without("mask")._replace(key_mask=True))


def choice_for(
    backend: Backend | None, request: tuple[Any, ...], hints: tuple[bool, ...] = NO_HINTS
) -> Choice:
    return choose(scope.current_backend(backend), request, forced_isa(), hints)


def forward(
    choice: Choice, call: Call, module: ModulePath | None = None, count: Count = recording.count
) -> Result:
    """Run a chosen kernel. A distributed call comes here for each block, with its own `count`."""
    if not recording.is_wanted():
        return choice.forward(call)
    out, lse = choice.forward(call)
    entries, out = recording.own_call(_kind_of(choice, call, module), call, out)
    count(entries)
    return out, lse


def backward(
    choice: Choice, call: Call, results: tuple[Tensor | None, ...], count: Count = recording.count
) -> Gradients:
    """Run a chosen kernel's backward pass. `results` are `out`, `lse` and their gradients."""
    with torch.no_grad():
        gradients = choice.kernel.backward(call, *results)  # type: ignore[arg-type]
    if recording.is_wanted():
        count(recording.entries_for(_kind_of(choice, call, None)))
    return gradients


def _kind_of(choice: Choice, call: Call, module: ModulePath | None) -> Kind:
    build, path = choice.kernel.build_for(call), None if module is None else module.text
    note, is_approximate = choice.note, choice.kernel.capabilities.error is not None
    if is_approximate:
        note = choice.kernel.why_exact(choice.request, *call.longest())
        is_approximate = note is None
    return recording.kind_of_own(
        choice.provider, build, choice.request, path, is_capturing(call.q), note, is_approximate
    )
