"""FlashAttention's packs, which may hold tokens of no sequence, as hotshoe's, which may not."""

from typing import NamedTuple

from torch import Tensor

from hotshoe.compat._arguments import integers, is_readable
from hotshoe.core import layout
from hotshoe.core.errors import InputError
from hotshoe.core.layout import Layout
from hotshoe.core.offsets import RawPacking
from hotshoe.core.validation import check_tensor, checked_integer


class Pack(NamedTuple):
    """The offsets of a call to `varlen_attention`, filler sequences included."""

    offsets: RawPacking
    sequences: int  # the caller's
    stride: int = 1  # each of them is the last of this many; any that remain are fillers


def pack(
    q: Tensor,
    k: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
) -> Pack:
    """A side without offsets is (B, L, H, D), and counts as flattened."""
    of_q, q_tokens = side("q", q, cu_seqlens_q, max_seqlen_q)
    of_k, k_tokens = side("k", k, cu_seqlens_k, max_seqlen_k)
    sequences = of_q.offsets.shape[0] - 1
    if of_k.offsets.shape != of_q.offsets.shape:
        raise InputError(f"q has {sequences} sequences, and k has {of_k.offsets.shape[0] - 1}")
    if seqused_q is not None or seqused_k is not None or leftpad_k is not None:
        of_q = used("q", of_q, q_tokens, seqused_q)
        of_k = used("k", of_k, k_tokens, seqused_k, leftpad_k)
        filled = layout.with_fillers(of_q, of_k)
        return Pack(_raw(*filled), sequences, stride=3)
    q_end, k_end = of_q.offsets[-1], of_k.offsets[-1]
    readable = is_readable(of_q.offsets) and is_readable(of_k.offsets)
    if readable and (q_end > q_tokens or k_end > k_tokens):
        return Pack(_raw(of_q, of_k), sequences)  # the call refuses it, with the reason
    if not readable or q_end < q_tokens:
        of_q, of_k = layout.with_tail_fillers(of_q, of_k, q_tokens)
    if not readable or k_end < k_tokens:
        of_k, of_q = layout.with_tail_fillers(of_k, of_q, k_tokens)
    return Pack(_raw(of_q, of_k), sequences)


def around(q: Layout, k: Layout) -> Pack:
    """The pack for two layouts that both have gaps, and whose offsets the host can read."""
    filled = layout.with_fillers(q, k)
    return Pack((filled.q.offsets, filled.k.offsets, None, None), len(q.starts()), stride=3)


def _raw(q: Layout, k: Layout) -> RawPacking:
    return q.offsets, k.offsets, q.longest, k.longest


def side(
    name: str, tensor: Tensor, cu_seqlens: Tensor | None, max_seqlen: int | None
) -> tuple[Layout, int]:
    """The layout of q or of k, and its number of tokens."""
    check_tensor(name, tensor)
    if tensor.ndim != (4 if cu_seqlens is None else 3):
        raise InputError(
            f"{name} must be (tokens, heads, head size) with cu_seqlens_{name}, and "
            f"(batch, length, heads, head size) without, got {tuple(tensor.shape)}"
        )
    if cu_seqlens is None:
        batch, length = tensor.shape[:2]
        return layout.dense(batch, length, tensor.device), batch * length
    if integers(f"cu_seqlens_{name}", cu_seqlens).shape[0] == 0:
        raise InputError(f"cu_seqlens_{name} must start at 0, and it is empty")
    tokens = tensor.shape[0]
    bound = tokens if max_seqlen is None else checked_integer(f"max_seqlen_{name}", max_seqlen)
    return Layout(cu_seqlens, bound), tokens


def used(
    name: str,
    rooms: Layout,
    tokens: int,
    seqused: Tensor | None,
    leftpad: Tensor | None = None,
) -> Layout:
    """Both `seqused` and `leftpad` count from the start of a sequence's room."""
    starts, ends = firsts, lasts = rooms.starts().long(), rooms.ends().long()
    if seqused is not None:
        ends = firsts + integers(f"seqused_{name}", seqused, len(firsts)).to(firsts.device)
    if leftpad is not None:
        starts = firsts + integers(f"leftpad_{name}", leftpad, len(firsts)).to(firsts.device)
    fits = (firsts >= 0) & (firsts <= starts) & (starts <= ends) & (ends <= lasts)
    fits &= lasts <= tokens
    if is_readable(fits) and not fits.all():  # elsewhere, the check of the offsets finds it
        n = int(fits.int().argmin())
        raise InputError(
            f"sequence {n} of {name} would use tokens {starts[n]} to {ends[n]}; cu_seqlens_{name} "
            f"gives it {firsts[n]} to {lasts[n]} of {tokens}. Check seqused_{name} and any leftpad"
        )
    return layout.of_spans(starts, ends, tokens)
