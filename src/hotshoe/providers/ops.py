"""`hotshoe::attention` and its backward: any provider as a pair of torch ops.

Through them a kernel that torch cannot look into works under autograd, `torch.func`,
`torch.compile`, `torch.export` and `torch.jit.trace`. An op names its provider, which is loaded
and checked when the op runs, so a saved program runs in another process and on another machine.
Saved programs hold these schemas: a new argument goes last, with a default.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import is_fake
from torch.autograd.forward_ad import _set_fwd_grad_enabled
from torch.autograd.function import _SingleLevelFunction

from hotshoe.core import modes
from hotshoe.core.call import Call, Gradients, Packing
from hotshoe.core.offsets import checked_packing
from hotshoe.core.request import Request
from hotshoe.providers.base import Kernel
from hotshoe.providers.gradients import refused_derivative

_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? mask, Tensor? key_mask, "
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, SymInt max_seqlen_q, SymInt max_seqlen_k, "
    "bool causal, float? scale, int left, int right, float softcap, bool deterministic, "
    "str kernel, bool return_lse=True"
)
_TENSORS, _ARGUMENTS = 8, 18  # how many of those are tensors, and how many there are
_RESULTS = "Tensor out, Tensor lse, Tensor d_out, Tensor d_lse, bool for_mask"
_BEFORE_CALL = 5  # those, in the backward op
_UNCHECKED = -1  # as `max_seqlen`: the op has to check the offsets itself

_library = torch.library.Library("hotshoe", "FRAGMENT")


def attention(call: Call, provider: str) -> tuple[Tensor, Tensor | None]:
    if call.packing is not None and torch.jit.is_tracing():  # which would keep these for every call
        call = call._replace(packing=Packing(*call.packing[:2], _UNCHECKED, _UNCHECKED))
    out, lse = torch.ops.hotshoe.attention.default(
        *(call.q, call.k, call.v, call.sinks, call.mask, call.key_mask),
        *(call.packing or (None, None, 0, 0)),
        *(call.causal, call.softmax_scale, *call.window_size, call.softcap, call.deterministic),
        *(provider, call.return_lse),
    )
    return out, lse if call.return_lse else None


def _unflatten(arguments: Sequence[Any]) -> tuple[Call, str]:
    """The call and its provider. torch leaves out the last arguments if they are defaults."""
    q, k, v, sinks, mask, key_mask = arguments[:6]
    packing = None if arguments[6] is None else Packing(*arguments[6:10])
    causal, scale, left, right, softcap, deterministic, provider = arguments[10:17]
    # Older programs leave `return_lse` out, even for the one provider that has no LSE.
    return_lse = arguments[17] if len(arguments) == _ARGUMENTS else provider != "torch-sdpa"
    options = (causal, scale, (left, right), softcap, return_lse, deterministic)
    is_cpu = provider.startswith("cpu-")  # older programs name the instruction set too
    return Call(q, k, v, packing, key_mask, mask, sinks, *options), "cpu" if is_cpu else provider


def _checked(arguments: Sequence[Any]) -> tuple[Call, str]:
    """`_unflatten` for real tensors."""
    call, provider = _unflatten(arguments)
    if call.packing is not None and call.packing.max_seqlen_q == _UNCHECKED:
        tokens = len(call.q), len(call.k)
        packing = checked_packing(*call.packing[:2], None, None, *tokens, call.q.device)
        call = call._replace(packing=packing)
    return call, provider


def _kernel(provider: str, request: Request) -> Kernel:
    from hotshoe.selection.choice import kernel_for  # an op is a way into hotshoe, like the API

    return kernel_for(provider, request)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call, provider = _checked(arguments)
    with torch.no_grad():
        return _kernel(provider, call.request()).forward_for_op(call)


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call, _ = _unflatten(arguments)
    return call.empty_out(), call.empty_lse()


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    with torch.no_grad():
        return _gradients(*arguments)


def _gradients(
    out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor, for_mask: bool, *arguments: Any
) -> tuple[Tensor, ...]:
    call, provider = _checked(arguments)
    request = call.request()._replace(gradients=True, sink_gradients=False, mask_gradients=for_mask)
    found = _kernel(provider, request).backward_for_op(call, out, lse, d_out, d_lse, for_mask)
    return tuple(out.new_empty(0) if gradient is None else gradient for gradient in found)


def _fake_backward(
    out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor, for_mask: bool, *arguments: Any
) -> tuple[Tensor, ...]:
    call, _ = _unflatten(arguments)
    inputs = (call.q, call.k, call.v, call.sinks, call.mask if for_mask else None)
    return tuple(out.new_empty(0) if t is None else t.new_empty(t.shape) for t in inputs)


# Note [Levels]. torch runs an op's Autograd kernel once for each nested transform, on tensors of
# that level alone. So only there can every tangent be seen. `torch.library.register_autograd`
# would drop tangents without a word, and fails under `torch.func.grad`.
class _Level(_SingleLevelFunction):
    """`below()` runs the op for the levels further out, and then the kernel."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        *arguments, below = arguments  # type: ignore[assignment]
        results = below()
        ctx.places = [n for n, value in enumerate(arguments) if isinstance(value, Tensor)]
        ctx.arguments = [None if isinstance(value, Tensor) else value for value in arguments]
        ctx.save_for_backward(*results, *(arguments[n] for n in ctx.places))
        ctx.save_for_forward(*results)
        return results

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        return tuple(refused_derivative(it, tangents, "forward") for it in ctx.saved_tensors)


def _saved(ctx: Any) -> tuple[Sequence[Tensor], list[Any]]:
    """The op's results and its arguments."""
    saved, arguments = ctx.saved_tensors, list(ctx.arguments)
    results = len(saved) - len(ctx.places)
    for place, tensor in zip(ctx.places, saved[results:], strict=True):
        arguments[place] = tensor
    return saved[:results], arguments


class _Attention(_Level):
    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> Any:
        (out, lse), arguments = _saved(ctx)
        needed = ctx.needs_input_grad
        for_mask = Gradients(*needed[: len(Gradients._fields)]).mask
        backward = torch.ops.hotshoe.attention_backward.default
        found = backward(out, lse, d_out, d_lse, for_mask, *arguments)
        return tuple(found[n] if wanted else None for n, wanted in enumerate(needed))


class _AttentionBackward(_Level):
    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Any:
        _, arguments = _saved(ctx)
        return tuple(
            refused_derivative(arguments[n], incoming, "second") if wanted else None
            for n, wanted in enumerate(ctx.needs_input_grad)
        )


def _is_plain_torch(arguments: Sequence[Any]) -> bool:
    """Whether autograd can follow the kernel's own ops. Those of a pack need its offsets."""
    call, provider = _unflatten(arguments)
    return provider == "reference" and (call.packing is None or not is_fake(call.q))


def _has_tangents(arguments: Sequence[Any]) -> bool:
    return any(map(modes.has_tangent, arguments))


def _needs_gradients(arguments: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)


def _at_this_level(function: Any, op: Any, keys: Any, arguments: Sequence[Any], joins: bool) -> Any:
    was_enabled = torch.is_grad_enabled()

    def below() -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    def below_function() -> Any:  # which has switched differentiation off for every level
        with torch.set_grad_enabled(was_enabled), _set_fwd_grad_enabled(True):
            return below()

    if not joins:
        return below()
    with enable_single_level_autograd_function():
        return function.apply(*arguments, below_function)


def _forward_with_autograd(keys: Any, *arguments: Any) -> Any:
    has_tangents = _has_tangents(arguments[:_TENSORS])
    if has_tangents and _is_plain_torch(arguments):
        call, provider = _unflatten(arguments)
        return _kernel(provider, call.request()).forward_for_op(call)
    op, joins = torch.ops.hotshoe.attention.default, has_tangents or _needs_gradients(arguments)
    return _at_this_level(_Attention, op, keys, arguments, joins)


def _backward_with_autograd(keys: Any, *arguments: Any) -> Any:
    joins = _needs_gradients(arguments) or _has_tangents(arguments)
    if joins and _is_plain_torch(arguments[_BEFORE_CALL:]):
        return _gradients(*arguments)
    op = torch.ops.hotshoe.attention_backward.default
    return _at_this_level(_AttentionBackward, op, keys, arguments, joins)


def _mapped(op: Any, fake: Any, first: int) -> Callable[..., Any]:
    """The `vmap` rule of an op whose call begins at argument `first`."""

    def rule(info: Any, dims: Sequence[int | None], *arguments: Any) -> Any:
        def stacked(value: Any, dim: int | None) -> Any:
            if not isinstance(value, Tensor):
                return value
            return value.expand(size, *value.shape) if dim is None else value.movedim(dim, 0)

        def each(change: Callable[[Tensor], Tensor]) -> list[Any]:
            return [change(value) if isinstance(value, Tensor) else value for value in stacks]

        size = info.batch_size
        stacks = list(map(stacked, arguments, dims))
        call, _ = _unflatten(stacks[first:])
        if call.packing is None and call.sinks is None and call.mask is None:  # one larger batch
            batch = call.q.shape[1]
            found = op(*each(lambda stack: stack.flatten(0, 1)))
            results = [it.unflatten(0, (size, batch if it.ndim > 1 else 0)) for it in found]
        elif size == 0:
            found = fake(*each(lambda stack: stack.new_empty(stack.shape[1:])))
            results = [it.new_empty((0, *it.shape)) for it in found]
        else:
            calls = [op(*each(lambda stack, n=n: stack[n])) for n in range(size)]  # type: ignore[misc]
            results = [torch.stack(found) for found in zip(*calls, strict=True)]
        return tuple(results), (0,) * len(results)

    return rule


def _define(name: str, schema: str, first: int, real: Any, fake: Any, autograd: Any) -> None:
    _library.define(name + schema, tags=torch.Tag.pt2_compliant_tag)
    op = getattr(torch.ops.hotshoe, name).default
    _library.impl(name, torch._disable_dynamo(real), "CompositeExplicitAutograd")
    _library.impl(name, torch._disable_dynamo(autograd), "Autograd", with_keyset=True)
    torch.library.register_fake(op, fake, lib=_library)
    torch.library.register_vmap(op, _mapped(op, fake, first), lib=_library)


_define(
    "attention", f"({_CALL}) -> (Tensor, Tensor)",
    0, _forward, _fake_forward, _forward_with_autograd,
)  # fmt: skip
_define(
    "attention_backward", f"({_RESULTS}, {_CALL}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _BEFORE_CALL, _backward, _fake_backward, _backward_with_autograd,
)  # fmt: skip
