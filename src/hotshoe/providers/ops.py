"""`hotshoe::attention` and its backward: any provider as a pair of torch ops.

Through them a kernel that torch cannot look into works under autograd, `torch.func`,
`torch.compile`, `torch.export` and `torch.jit.trace`. An op names its provider, which is loaded
and checked when the op runs, so a saved program runs in another process and on another machine.
Saved programs hold these schemas: a new argument goes last, with a default.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hotshoe import _torch
from hotshoe.core import modes
from hotshoe.core.blocks import BlockMap
from hotshoe.core.call import Call, Gradients, Result
from hotshoe.core.layout import Layout, Packing
from hotshoe.core.offsets import checked_packing
from hotshoe.core.options import OPTIONS
from hotshoe.core.pages import RawPages, checked_paging
from hotshoe.core.request import Request
from hotshoe.providers.base import Kernel
from hotshoe.providers.gradients import refused_derivative

# Each thing that the op carries, with its place and its arguments in the schema.
_PARTS = sorted(
    [
        (0, "inputs", "Tensor q, Tensor k, Tensor v"),
        (6, "offsets", "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k"),
        (8, "longest", "SymInt max_seqlen_q, SymInt max_seqlen_k"),
        (16, "provider", "str kernel"),
        (20, "seed", "Tensor? seed=None"),
        (21, "pages", "Tensor? block_table=None, Tensor? seqlens_k=None"),
        *((option.place, option.name, option.schema) for option in OPTIONS.values()),
    ]
)
_WIDTHS = {name: schema.count(",") + 1 for _, name, schema in _PARTS}
_SLOTS = [
    (name, place, slice(place, place + _WIDTHS[name]) if _WIDTHS[name] > 1 else place)
    for place, name, _ in _PARTS
]
_CALL = ", ".join(schema for _, _, schema in _PARTS)
_RESULTS = "Tensor out, Tensor lse, Tensor d_out, Tensor d_lse, bool for_mask"
_BEFORE_CALL = 5  # the number of those, which come first in the backward op
_UNCHECKED = -1  # as `max_seqlen`: the op has to check the offsets itself

_library = torch.library.Library("hotshoe", "FRAGMENT")


def attention(call: Call, provider: str) -> Result:
    parts: dict[str, Any]
    parts = {"inputs": call[:3], "offsets": (None, None), "longest": (0, 0), "provider": provider}
    # An op that drew the seed itself would be merged with its twin, or draw again in a checkpoint.
    parts["seed"], parts["pages"] = call.with_seed().seed, (None, None)
    if call.packing is not None:
        parts["pages"] = call.packing.k.pages, call.packing.k.used
        parts["offsets"] = call.packing.q.offsets, call.packing.k.offsets
        # A trace would keep this call's bounds for every later one.
        parts["longest"] = (_UNCHECKED, _UNCHECKED) if torch.jit.is_tracing() else call.longest()
    parts.update(call.options())
    blocks = call.block_mask
    parts["block_mask"] = (None, 0, 0) if blocks is None else (blocks.visible, *blocks.size)
    arguments: list[Any] = []
    for name, width in _WIDTHS.items():
        arguments += parts[name] if width > 1 else [parts[name]]
    out, lse = torch.ops.hotshoe.attention.default(*arguments)
    return out, lse if call.return_lse else None


def _unflatten(arguments: Sequence[Any]) -> tuple[Call, str]:
    """The call and its provider. torch leaves out the last arguments if they are defaults."""
    given: Any = tuple(arguments)
    parts = {name: given[slot] for name, place, slot in _SLOTS if place < len(given)}
    inputs, offsets, longest = parts.pop("inputs"), parts.pop("offsets"), parts.pop("longest")
    provider = parts.pop("provider")
    # Programs of release 0.1.0 have no `return_lse`, and their `cpu` names an instruction set too.
    parts.setdefault("return_lse", provider != "torch-sdpa")
    if (blocks := parts.pop("block_mask", None)) is not None and blocks[0] is not None:
        parts["block_mask"] = BlockMap(blocks[0], blocks[1:])
    table, lengths = parts.pop("pages", (None, None))
    q, k = Layout(offsets[0], longest[0]), Layout(offsets[1], longest[1], lengths, table)
    packing = None if offsets[0] is None else Packing(q, k)
    if provider.startswith("cpu-") and provider != "cpu-int8":
        provider = "cpu"
    return Call(*inputs, packing, **parts), provider


def _checked(arguments: Sequence[Any]) -> tuple[Call, str]:
    """`_unflatten`, with a check of any offsets that a trace left unchecked."""
    call, provider = _unflatten(arguments)
    if (blocks := call.block_mask) is not None:
        # Nothing is kept for an alias. What an op makes could lie in a CUDA graph's pool.
        call = call._replace(block_mask=BlockMap(blocks.visible.detach(), blocks.size))
    if call.packing is None or call.packing.q.longest != _UNCHECKED:
        return call, provider
    q, k, _ = call.packing
    if call.is_paged():
        packing = checked_paging(RawPages(k.pages, k.lengths(), q.offsets), call.q, call.k)
    else:
        tokens = len(call.q), len(call.k)
        packing = checked_packing(q.offsets, k.offsets, None, None, *tokens, call.q.device)
    return call._replace(packing=packing), provider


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
class _Level:
    """An autograd function for one level. `below()` runs the outer levels, and then the kernel."""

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
    if call.seed is not None and modes.varies(call.seed):  # `vmap` has drawn several
        return False
    return provider == "reference" and (call.packing is None or not _torch.is_fake(call.q))


def _has_tangents(arguments: Sequence[Any]) -> bool:
    return any(modes.has_tangent(it) for it in arguments if isinstance(it, Tensor))


def _needs_gradients(arguments: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and _torch.any_requires_grad(*arguments)


@functools.cache
def _as_function(steps: type) -> Any:
    """Make the autograd function when first needed, since its base class is private to torch."""
    return type(steps.__name__, (steps, _torch.SingleLevelFunction), {})


def _at_this_level(steps: type, op: Any, keys: Any, arguments: Sequence[Any], joins: bool) -> Any:
    was_enabled = torch.is_grad_enabled()

    def below() -> Any:
        with _torch.below_autograd():
            return op.redispatch(keys & _torch.keys_after_autograd, *arguments)

    def below_function() -> Any:
        # An autograd function switches differentiation off for every level.
        with torch.set_grad_enabled(was_enabled), _torch.set_forward_grad_enabled(True):
            return below()

    if not joins:
        return below()
    with _torch.enable_single_level():
        return _as_function(steps).apply(*arguments, below_function)


def _forward_with_autograd(keys: Any, *arguments: Any) -> Any:
    has_tangents = _has_tangents(arguments)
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
        others = (
            it for name, it in call._asdict().items() if name not in ("q", "k", "v", "key_mask")
        )
        if call.packing is None and not any(isinstance(it, (Tensor, BlockMap)) for it in others):
            # Every tensor has the batch as its first dimension, so this is one larger batch.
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
    _library.impl(name, _torch.without_dynamo(real), "CompositeExplicitAutograd")
    _library.impl(name, _torch.without_dynamo(autograd), "Autograd", with_keyset=True)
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
