"""FlashAttention's packs may hold tokens of no sequence, and hotshoe's may not.

Such tokens become fillers: sequences that have queries or keys, never both. So nothing is copied
or read back from the device, unused queries give zeros, and unused tokens get zero gradients.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from hotshoe.compat._arguments import integers, is_readable
from hotshoe.core.errors import InputError
from hotshoe.core.options import checked_integer
from hotshoe.core.validation import check_tensor

Spans = tuple[Tensor, Tensor]  # where each sequence starts and ends; in order, and disjoint


class Pack(NamedTuple):
    """The offsets of a call to `varlen_attention`, fillers included."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int | None
    max_seqlen_k: int | None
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
    cu_q, q_tokens, max_q = side("q", q, cu_seqlens_q, max_seqlen_q)
    cu_k, k_tokens, max_k = side("k", k, cu_seqlens_k, max_seqlen_k)
    sequences = cu_q.shape[0] - 1
    if cu_k.shape != cu_q.shape:
        raise InputError(f"q has {sequences} sequences, and k has {cu_k.shape[0] - 1}")
    if seqused_q is not None or seqused_k is not None or leftpad_k is not None:
        spans = (
            used("q", cu_q, q_tokens, seqused_q),
            used("k", cu_k, k_tokens, seqused_k, leftpad_k),
        )
        # A filler may be longer than max_seqlen, and no sequence is longer than the pack.
        filled = around(*spans, q_tokens, k_tokens)
        return filled._replace(max_seqlen_q=q_tokens, max_seqlen_k=k_tokens)
    readable = is_readable(cu_q) and is_readable(cu_k)
    if readable and (cu_q[-1] > q_tokens or cu_k[-1] > k_tokens):
        return Pack(cu_q, cu_k, max_q, max_k, sequences)  # which is refused, with the reason
    if not readable or cu_q[-1] < q_tokens:
        cu_q, cu_k, max_q = _with_tail(cu_q, cu_k, q_tokens, max_q)
    if not readable or cu_k[-1] < k_tokens:
        cu_k, cu_q, max_k = _with_tail(cu_k, cu_q, k_tokens, max_k)
    return Pack(cu_q, cu_k, max_q, max_k, sequences)


def side(
    name: str, tensor: Tensor, cu_seqlens: Tensor | None, max_seqlen: int | None
) -> tuple[Tensor, int, int]:
    """The offsets of q or of k, its number of tokens, and a bound on its lengths."""
    check_tensor(name, tensor)
    if tensor.ndim != (4 if cu_seqlens is None else 3):
        raise InputError(
            f"{name} must be (tokens, heads, head size) with cu_seqlens_{name}, and "
            f"(batch, length, heads, head size) without, got {tuple(tensor.shape)}"
        )
    if cu_seqlens is None:
        batch, length = tensor.shape[:2]
        return torch.arange(batch + 1, device=tensor.device) * length, batch * length, length
    if integers(f"cu_seqlens_{name}", cu_seqlens).shape[0] == 0:
        raise InputError(f"cu_seqlens_{name} must start at 0, and it is empty")
    tokens = tensor.shape[0]
    bound = tokens if max_seqlen is None else checked_integer(f"max_seqlen_{name}", max_seqlen)
    return cu_seqlens, tokens, bound


def used(
    name: str,
    cu_seqlens: Tensor,
    tokens: int,
    seqused: Tensor | None,
    leftpad: Tensor | None = None,
) -> Spans:
    """Both `seqused` and `leftpad` count from the start of a sequence's room."""
    starts, ends = firsts, lasts = cu_seqlens[:-1].long(), cu_seqlens[1:].long()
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
    return starts, ends


def around(q: Spans, k: Spans, q_tokens: int, k_tokens: int) -> Pack:
    """Before each sequence, and at the end, go a filler of queries and a filler of keys."""
    q_starts, q_ends = (pad(it, (0, 1), value=q_tokens) for it in q)
    k_starts, k_ends = (pad(it, (0, 1), value=k_tokens) for it in k)
    cu_q = torch.stack([q_starts, q_starts, q_ends], 1)
    cu_k = torch.stack([pad(k_ends[:-1], (1, 0)), k_starts, k_ends], 1)
    cu_q, cu_k = (pad(it.flatten()[:-1], (1, 0)) for it in (cu_q, cu_k))
    return Pack(cu_q, cu_k, None, None, q[0].shape[0], stride=3)


def _with_tail(own: Tensor, other: Tensor, tokens: int, bound: int) -> tuple[Tensor, Tensor, int]:
    """Trailing padding goes into as many fillers as keep `bound` true: it sizes a GPU's launch."""
    bound = max(bound, 1)
    count = (tokens + bound - 1) // bound
    steps = torch.arange(1, count + 1, device=own.device) * bound
    ends = (own[-1] + steps).clamp(max=tokens).to(own.dtype)
    return torch.cat([own, ends]), torch.cat([other, other[-1:].expand(count)]), bound
