"""From FlashAttention's options to hotshoe's calls, forward and backward."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hotshoe.compat._arguments import check_shape
from hotshoe.compat._packs import Pack
from hotshoe.core import stand_in, visibility
from hotshoe.core.call import Call, Result, checked_call
from hotshoe.core.errors import InputError, Reason, UnsupportedError
from hotshoe.core.modes import without_autocast
from hotshoe.core.validation import Window, accumulation_dtype, check_tensor, checked_integer, shown
from hotshoe.selection import dispatch


class Options(NamedTuple):
    softmax_scale: float | None
    causal: bool
    window_size: Window | None
    softcap: float
    return_lse: bool = False
    deterministic: bool = False
    alibi_slopes: Tensor | None = None  # FlashAttention 2's
    attention_chunk: int = 0  # FlashAttention 3's
    has_qv: bool = False  # FlashAttention 3's: q ends with `qv`, which is scored against v

    def needs_mask(self) -> bool:
        """A pack takes none, so its sequences then run one at a time."""
        return self.alibi_slopes is not None or self.attention_chunk != 0

    def for_sequence(self, number: int) -> "Options":
        slopes = self.alibi_slopes
        if slopes is None or slopes.ndim == 1:
            return self
        return self._replace(alibi_slopes=slopes[number])

    def check_slopes(self, q: Tensor, sequences: int) -> None:
        slopes, heads = self.alibi_slopes, q.shape[-2]
        if slopes is not None:
            check_tensor("alibi_slopes", slopes, q.device)
            if not slopes.is_floating_point() or slopes.shape not in ((heads,), (sequences, heads)):
                raise InputError(
                    f"alibi_slopes must be a float tensor of shape ({heads},) or "
                    f"({sequences}, {heads}), got {shown(slopes)}"
                )


def attend(q: Tensor, k: Tensor, v: Tensor, options: Options, pack: Pack | None = None) -> Result:
    """Without a `pack` the call is dense. The result is laid out like q."""
    if not torch.compiler.is_compiling():
        stand_in.refuse_if_barred()
    call = checked(q, k, v, options, pack)
    if pack is None or not options.needs_mask() or pack.sequences == 0:
        out, lse = dispatch.run(_masked(call, options), None)
    else:
        out, lse = joined([dispatch.run(it, None) for it in _singles(call, options, pack)])
    return (out, lse) if pack is None else shaped_like(q, out, lse)


def differentiate(
    d_out: Tensor,
    inputs: tuple[Tensor, Tensor, Tensor],
    out: Tensor,
    lse: Tensor,
    targets: tuple[Tensor | None, Tensor | None, Tensor | None],
    options: Options,
    pack: Pack | None = None,
) -> Tensor:
    """Write the gradients into `targets`, and return each row's `sum(out * d_out)`.

    `out` and `lse` may cover more keys than these, as in ring attention.
    """
    q, k, v = inputs
    call = checked(q, k, v, options, pack)
    *batch, length, heads, _ = q.shape
    check_shape("out", out, (*batch, length, heads, v.shape[-1]), q.device)
    check_shape("dout", d_out, out.shape, q.device)
    check_shape("softmax_lse", lse, (*batch, heads, length), q.device)
    for name, target, like in zip(("dq", "dk", "dv"), targets, inputs, strict=True):
        if target is not None:
            check_shape(name, target, like.shape, q.device)
    wide = accumulation_dtype(q.dtype)
    with torch.no_grad():
        row_sums = (out.to(wide) * d_out.to(wide)).sum(-1).mT
        lse = lse.to(wide).masked_fill(lse == torch.inf, -torch.inf)
        out, d_out = out.to(call.q.dtype), d_out.to(call.q.dtype)
        if pack is not None and q.ndim == 4:
            out, d_out, lse = out.flatten(0, 1), d_out.flatten(0, 1), lse.transpose(0, 1).flatten(1)
        found: Sequence[Tensor]
        if pack is None or not options.needs_mask() or pack.sequences == 0:
            found = dispatch.run_backward(_masked(call, options), None, out, lse, d_out)[:3]
        else:
            found = _differentiate_singly(list(_singles(call, options, pack)), out, lse, d_out)
        for target, gradient in zip(targets, found, strict=True):
            if target is not None:
                target.copy_(gradient.reshape(target.shape))
    return row_sums


def checked(q: Tensor, k: Tensor, v: Tensor, options: Options, pack: Pack | None = None) -> Call:
    """The call without its mask."""
    if options.has_qv or pack is not None:
        check_tensor("k", k)
        check_tensor("v", v)
    if options.has_qv and k.shape[:-1] == v.shape[:-1]:
        k = torch.cat([k, v], -1)
    if pack is not None:
        q, k, v = (it.flatten(0, 1) if it.ndim == 4 else it for it in (q, k, v))
    check_tensor("q", q)
    with without_autocast(q):  # FlashAttention casts nothing
        call = _as_call(q, k, v, options, pack)
    options.check_slopes(q, q.shape[0] if pack is None else pack.sequences)
    if checked_integer("attention_chunk", options.attention_chunk) < 0:
        raise InputError(f"attention_chunk must be at least 0, got {options.attention_chunk}")
    return call


def joined(results: Sequence[Result]) -> Result:
    """The results of dense calls with one sequence each, as that of a pack."""
    lses = [lse[0] for _, lse in results if lse is not None]
    return torch.cat([out[0] for out, _ in results]), torch.cat(lses, 1) if lses else None


def shaped_like(q: Tensor, out: Tensor, lse: Tensor | None) -> Result:
    """The result of a pack, for a q that may have been flattened into it."""
    if q.ndim == 3:
        return out, lse
    if lse is not None:
        lse = lse.unflatten(1, q.shape[:2]).transpose(0, 1).contiguous()
    return out.unflatten(0, q.shape[:2]), lse


def _as_call(q: Tensor, k: Tensor, v: Tensor, options: Options, pack: Pack | None) -> Call:
    return checked_call(
        q, k, v, None if pack is None else pack.offsets,
        causal=bool(options.causal), softmax_scale=options.softmax_scale,
        window_size=options.window_size, softcap=options.softcap,
        return_lse=bool(options.return_lse), deterministic=bool(options.deterministic),
    )  # fmt: skip


def _masked(call: Call, options: Options) -> Call:
    if not options.needs_mask() or call.packing is not None:
        return call
    position = visibility.positions(call)[:, None]
    key = torch.arange(call.k.shape[1], device=call.q.device)
    if options.alibi_slopes is None:
        chunk = options.attention_chunk
        return call._replace(mask=(position // chunk == key // chunk)[None, None])
    slopes = torch.atleast_2d(options.alibi_slopes.detach()).to(accumulation_dtype(call.q.dtype))
    return call._replace(mask=-slopes[:, :, None, None] * (position - key).abs())


def _singles(call: Call, options: Options, pack: Pack) -> Iterator[Call]:
    """A dense call for each sequence that has any token."""
    refuse_tracing()
    for place, single in enumerate(call.sequences()):
        if any(single.longest()) or place == 0:
            number = min(place // pack.stride, pack.sequences - 1)
            yield _masked(single, options.for_sequence(number))


def _differentiate_singly(
    calls: list[Call], out: Tensor, lse: Tensor, d_out: Tensor
) -> list[Tensor]:
    lengths = [call.q.shape[1] for call in calls]
    given = zip(out.split(lengths), lse.split(lengths, 1), d_out.split(lengths), strict=True)
    found = [
        dispatch.run_backward(call, None, *(it[None] for it in rows))[:3]
        for call, rows in zip(calls, given, strict=True)
    ]
    return [torch.cat(parts, 1) for parts in zip(*found, strict=True)]


def refuse_tracing() -> None:
    """For code that reads lengths on the host."""
    if torch.jit.is_tracing():
        message = "this call reads lengths on the host, and a trace would keep these for every call"
        reason = Reason("unsupported-trace", message, "use torch.compile, or call it eagerly")
        raise UnsupportedError("hotshoe's stand-in cannot be traced here", [reason])
