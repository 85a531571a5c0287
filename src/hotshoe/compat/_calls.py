"""Turns the arguments of FlashAttention's functions into hotshoe's calls, forward and backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotshoe.compat._arguments import Pack, as_pair, check_shape, refuse_tracing
from hotshoe.core import layout, stand_in, visibility
from hotshoe.core.call import Call, Result, checked_call
from hotshoe.core.errors import InputError
from hotshoe.core.modes import without_autocast
from hotshoe.core.validation import (
    accumulation_dtype,
    check_tensor,
    checked_integer,
    checked_slopes,
    shown,
)
from hotshoe.selection import dispatch

_FLAGS = ("causal", "return_lse", "deterministic")  # FlashAttention takes any truthy value.


class Options:
    """A call's options, by name. Those that the stand-in does not handle go to `checked_call`."""

    def __init__(
        self,
        *,
        alibi_slopes: Tensor | None = None,
        attention_chunk: int = 0,
        has_qv: bool = False,  # If so, each head of q ends with `qv`, which is scored against v.
        is_fp8: bool = False,  # If so, k and v are widened to q's dtype where they are read.
        **native: Any,
    ) -> None:
        self.alibi_slopes, self.attention_chunk, self.has_qv = alibi_slopes, attention_chunk, has_qv
        self.is_fp8 = is_fp8
        self.native = {name: bool(it) if name in _FLAGS else it for name, it in native.items()}
        self.native["window_size"] = as_pair(native.get("window_size"))

    def needs_mask(self) -> bool:
        """Say whether an option may have to be built as a mask, which packed calls do not take."""
        return self.alibi_slopes is not None or self.attention_chunk != 0

    def for_sequence(self, number: int | None) -> "Options":
        """Keep only one sequence's ALiBi slopes, or none for the tokens of no sequence."""
        slopes = None if number is None else self.alibi_slopes
        if slopes is not None and slopes.ndim == 2:
            slopes = slopes[number]
        return Options(
            alibi_slopes=slopes, attention_chunk=self.attention_chunk, has_qv=self.has_qv,
            is_fp8=self.is_fp8, **self.native,
        )  # fmt: skip


def attend(q: Tensor, k: Tensor, v: Tensor, options: Options, pack: Pack | None = None) -> Result:
    """Run a call, which is dense if there is no `pack`. The result is laid out like q."""
    if not torch.compiler.is_compiling():
        stand_in.refuse_if_forbidden()
    call, options = with_slopes(unmasked_call(q, k, v, options, pack), options, pack)
    if pack is None or not options.needs_mask() or pack.sequences == 0:
        out, lse = dispatch.run(_with_mask(call, options), None)
    else:
        out, lse = concatenated([dispatch.run(it, None) for it in _unpacked(call, options, pack)])
    return (out, lse) if pack is None else shaped_like(q, out, lse)


def backward(
    d_out: Tensor,
    inputs: tuple[Tensor, Tensor, Tensor],
    out: Tensor,
    lse: Tensor,
    targets: tuple[Tensor | None, Tensor | None, Tensor | None],
    options: Options,
    pack: Pack | None = None,
) -> Tensor:
    """Write the gradients into `targets`, and return each row's `sum(out * d_out)`.

    `out` and `lse` may cover more keys than this call has, as in ring attention.
    """
    q, k, v = inputs
    call, options = with_slopes(unmasked_call(q, k, v, options, pack), options, pack, True)
    *batch, length, heads, _ = q.shape
    check_shape("out", out, (*batch, length, heads, v.shape[-1]), q.device)
    check_shape("dout", d_out, out.shape, q.device)
    check_shape("softmax_lse", lse, (*batch, heads, length), q.device)
    for name, target, like in zip(("dq", "dk", "dv"), targets, inputs, strict=True):
        if target is not None:
            check_shape(name, target, like.shape, q.device)
    wide = accumulation_dtype(q.dtype)
    with torch.no_grad():
        delta = (out.to(wide) * d_out.to(wide)).sum(-1).mT
        lse = lse.to(wide).masked_fill(lse == torch.inf, -torch.inf)
        out, d_out = out.to(call.q.dtype), d_out.to(call.q.dtype)
        if pack is not None and q.ndim == 4:
            out, d_out, lse = out.flatten(0, 1), d_out.flatten(0, 1), lse.transpose(0, 1).flatten(1)
        gradients: Sequence[Tensor]
        if pack is None or not options.needs_mask() or pack.sequences == 0:
            gradients = dispatch.run_backward(_with_mask(call, options), None, out, lse, d_out)[:3]
        else:
            gradients = _backward_of_each(_unpacked(call, options, pack), out, lse, d_out)
        for target, gradient in zip(targets, gradients, strict=True):
            if target is not None:
                target.copy_(gradient.reshape(target.shape))
    return delta


def unmasked_call(
    q: Tensor, k: Tensor, v: Tensor, options: Options, pack: Pack | None = None
) -> Call:
    """Check all arguments, and return the call without the mask for ALiBi or chunks."""
    if options.has_qv or pack is not None:
        check_tensor("k", k)
        check_tensor("v", v)
    if options.is_fp8:
        k, v = k.to(q.dtype), v.to(q.dtype)
    if options.has_qv and k.shape[:-1] == v.shape[:-1]:
        k = torch.cat([k, v], -1)
    if pack is not None:
        q, k, v = (it.flatten(0, 1) if it.ndim == 4 else it for it in (q, k, v))
    check_tensor("q", q)
    with without_autocast(q):  # FlashAttention ignores autocast.
        call = checked_call(q, k, v, None if pack is None else pack.offsets, **options.native)
    slopes, heads = options.alibi_slopes, q.shape[-2]
    if slopes is not None:
        check_tensor("alibi_slopes", slopes, q.device)
        sequences = q.shape[0] if pack is None else pack.sequences
        if not slopes.is_floating_point() or slopes.shape not in ((heads,), (sequences, heads)):
            raise InputError(
                f"alibi_slopes must be a float tensor of shape ({heads},) or "
                f"({sequences}, {heads}), got {shown(slopes)}"
            )
    if checked_integer("attention_chunk", options.attention_chunk) < 0:
        raise InputError(f"attention_chunk must be at least 0, got {options.attention_chunk}")
    return call


def with_slopes(
    call: Call, options: Options, pack: Pack | None = None, is_backward: bool = False
) -> tuple[Call, Options]:
    """Move ALiBi into the call, if the provider takes it. Otherwise it stays to become a mask."""
    if (slopes := options.alibi_slopes) is None or slopes.numel() == 0:
        return call, options
    slopes = checked_slopes("alibi_slopes", slopes.detach(), call.q)
    if pack is not None and call.packing is not None and len(slopes) > 1:  # fillers need some too
        filled = torch.arange(len(call.packing.q.offsets) - 1, device=slopes.device)
        slopes = slopes[(filled // pack.stride).clamp(max=pack.sequences - 1)]
    native = call._replace(alibi_slopes=slopes)
    if not dispatch.is_served_well(native, is_backward):
        return call, options
    return native, options.for_sequence(None)


def concatenated(results: Sequence[Result]) -> Result:
    """Join the results of dense calls on one sequence each into a packed result."""
    lses = [lse[0] for _, lse in results if lse is not None]
    return torch.cat([out[0] for out, _ in results]), torch.cat(lses, 1) if lses else None


def shaped_like(q: Tensor, out: Tensor, lse: Tensor | None) -> Result:
    """Give a packed result its batch dimension back, if q has one."""
    if q.ndim == 3:
        return out, lse
    return layout.as_batch(out, lse, q.shape[:2])


def _with_mask(call: Call, options: Options) -> Call:
    """Add ALiBi or chunked attention to a dense call. No FlashAttention function takes both."""
    if not options.needs_mask() or call.packing is not None:
        return call
    if options.alibi_slopes is None:
        position, chunk = visibility.positions(call)[:, None], options.attention_chunk
        key = torch.arange(call.k.shape[1], device=call.q.device)
        return call._replace(mask=(position // chunk == key // chunk)[None, None])
    slopes = torch.atleast_2d(options.alibi_slopes.detach()).to(accumulation_dtype(call.q.dtype))
    return call._replace(mask=visibility.alibi_bias(call._replace(alibi_slopes=slopes)))


def _unpacked(call: Call, options: Options, pack: Pack) -> list[Call]:
    """Make a masked dense call for the first sequence, and for each other one that has tokens."""
    refuse_tracing()
    return [
        _with_mask(sequence, options.for_sequence(min(n // pack.stride, pack.sequences - 1)))
        for n, sequence in enumerate(call.sequences())
        if any(sequence.longest()) or n == 0
    ]


def _backward_of_each(calls: list[Call], out: Tensor, lse: Tensor, d_out: Tensor) -> list[Tensor]:
    lengths = [call.q.shape[1] for call in calls]
    results = zip(out.split(lengths), lse.split(lengths, 1), d_out.split(lengths), strict=True)
    gradients = [
        dispatch.run_backward(call, None, *(it[None] for it in rows))[:3]
        for call, rows in zip(calls, results, strict=True)
    ]
    return [torch.cat(parts, 1) for parts in zip(*gradients, strict=True)]
