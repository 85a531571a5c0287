"""Kernels that torch cannot look into, made differentiable and compilable by two ops."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler

from hotshoe.core.call import Call, Gradients, Packing
from hotshoe.providers.base import Kernel
from hotshoe.providers.gradients import no_second_order, refuse_tangents

_kernels: dict[str, "OpaqueKernel"] = {}


class OpaqueKernel(Kernel):
    """Subclasses supply `compute` and `backward` on real tensors, with contiguous results."""

    def __init__(self, key: str) -> None:
        self.key = key  # names this kernel in a compiled graph
        _kernels[key] = self

    @abstractmethod
    def compute(self, call: Call) -> tuple[Tensor, Tensor | None]:
        """`forward` without autograd."""

    def forward(self, call: Call) -> tuple[Tensor, Tensor | None]:
        if not torch.compiler.is_compiling():
            if forward_ad._current_level >= 0:
                refuse_tangents(call)
            if _is_unobserved(call):
                return self.compute(call)
        out, lse = _forward_op(*_flatten(call), self.key)
        return out, lse if call.return_lse else None


def _is_unobserved(call: Call) -> bool:
    """Whether nothing in torch needs to see the op, which costs more than a small call."""
    return (
        type(call.q) is type(call.k) is type(call.v) is Tensor
        and (call.mask is None or type(call.mask) is Tensor)
        and (call.key_mask is None or type(call.key_mask) is Tensor)
        and (call.sinks is None or type(call.sinks) is Tensor)
        and not call.needs_gradients()
        and not call.q.is_meta
        and not profiler._is_profiler_enabled
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._is_tracing()
    )


_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? mask, Tensor? key_mask, "
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, SymInt max_seqlen_q, SymInt max_seqlen_k, "
    "bool causal, float? scale, int left, int right, float softcap, bool deterministic, str kernel"
)
_DIFFERENTIABLE, _TENSORS = 5, 8  # how many of those arguments, counted from the first


def _flatten(call: Call) -> tuple[Any, ...]:
    return (
        *(call.q, call.k, call.v, call.sinks, call.mask, call.key_mask),
        *(call.packing or (None, None, 0, 0)),
        *(call.causal, call.softmax_scale, *call.window_size, call.softcap, call.deterministic),
    )


def _unflatten(arguments: tuple[Any, ...]) -> tuple[Call, str]:
    q, k, v, sinks, mask, key_mask = arguments[:6]
    packing = None if arguments[6] is None else Packing(*arguments[6:10])
    causal, scale, left, right, softcap, deterministic, kernel = arguments[10:]
    options = (causal, scale, (left, right), softcap, True, deterministic)
    return Call(q, k, v, packing, key_mask, mask, sinks, *options), kernel


def _forward(*arguments: Any) -> tuple[Tensor, Tensor | None]:
    call, kernel = _unflatten(arguments)
    return _kernels[kernel].compute(call)


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call, _ = _unflatten(arguments)
    return call.empty_out(), call.empty_lse()


def _backward(
    out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor, for_mask: bool, *arguments: Any
) -> tuple[Tensor, ...]:
    call, kernel = _unflatten(arguments)
    if call.mask is not None:
        call = call._replace(mask=call.mask.detach().requires_grad_(for_mask))
    gradients = _kernels[kernel].backward(call, out, lse, d_out, d_lse)
    return tuple(out.new_empty(0) if found is None else found for found in gradients)


def _fake_backward(
    out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor, for_mask: bool, *arguments: Any
) -> tuple[Tensor, ...]:
    call, _ = _unflatten(arguments)
    inputs = (call.q, call.k, call.v, call.sinks, call.mask if for_mask else None)
    return tuple(out.new_empty(0) if t is None else t.new_empty(t.shape) for t in inputs)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.scalars = inputs[_TENSORS:]


def _differentiate(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    needed = ctx.needs_input_grad
    for_mask = Gradients(*needed[:_DIFFERENTIABLE]).mask
    found = _backward_op(out, lse, d_out, d_lse, for_mask, *tensors, *ctx.scalars)
    return tuple(found[n] if wanted else None for n, wanted in enumerate(needed))


def _refuse_second_order(ctx: Any, *gradients: Tensor) -> None:
    raise no_second_order()


def _define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    op = torch.library.custom_op(f"hotshoe::{name}", real, mutates_args=(), schema=schema)
    op.register_fake(fake)
    return op


_forward_op = _define("attention", f"({_CALL}) -> (Tensor, Tensor)", _forward, _fake_forward)
_backward_op = _define(
    "attention_backward",
    f"(Tensor out, Tensor lse, Tensor d_out, Tensor d_lse, bool for_mask, {_CALL})"
    f" -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
)
_forward_op.register_autograd(_differentiate, setup_context=_save)
_backward_op.register_autograd(_refuse_second_order)
