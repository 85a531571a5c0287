"""Where each sequence lies among the tokens of a tensor.

Kernels take only packs with no gaps. Tokens that belong to no sequence, such as padding, are made
into filler sequences, which have queries or keys but never both. So nothing is copied or read back
from the device, unused queries give zeros, and unused tokens get zero gradients.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Layout(NamedTuple):
    """The start and the length of each sequence. Sequences are in order, and never overlap.

    With `pages`, the tokens are those of the table's pages, laid end to end and row by row.
    """

    offsets: Tensor  # each sequence's start, and then the number of tokens
    longest: int  # an upper bound on the length of a sequence, and of a gap between two
    used: Tensor | None = None  # each sequence's length; None if each runs to the next one's start
    pages: Tensor | None = None  # a block table

    def starts(self) -> Tensor:
        return self.offsets[:-1]

    def ends(self) -> Tensor:
        return self.offsets[1:] if self.used is None else self.offsets[:-1] + self.used

    def lengths(self) -> Tensor:
        return self.offsets.diff() if self.used is None else self.used

    def narrowed(self, skipped: Tensor | None, lengths: Tensor) -> "Layout":
        """The layout in which each sequence starts `skipped` tokens later, with these lengths."""
        offsets = self.offsets if skipped is None else self.offsets + pad(skipped, (0, 1))
        return Layout(offsets, self.longest, lengths)

    def to(self, device: torch.device | str) -> "Layout":
        used, pages = (None if it is None else sent(it, device) for it in self[2:])
        return Layout(sent(self.offsets, device), self.longest, used, pages)


class Packing(NamedTuple):
    """The layouts of a packed call, on q's device. Only a cache's has gaps, or int64 offsets."""

    q: Layout
    k: Layout
    # No sequence has more queries than keys by more than this, and each with queries has a key.
    # It is None where the host does not know that.
    surplus: int | None = None

    def arguments(self) -> dict[str, Tensor | int]:
        """The keyword arguments with which FlashAttention's packed functions take a pack."""
        values = (
            self.q.offsets.contiguous(),
            self.k.offsets.contiguous(),
            self.q.longest,
            self.k.longest,
        )
        return dict(zip(PACK_ARGUMENTS, values, strict=True))

    def to(self, device: torch.device | str) -> "Packing":
        return Packing(self.q.to(device), self.k.to(device), self.surplus)


PACK_ARGUMENTS = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")


def sent(tensor: Tensor, device: torch.device | str) -> Tensor:
    """The tensor on `device`. CUDA takes the host's bytes at once, so nothing waits for it."""
    return tensor.to(device, non_blocking=torch.device(device).type == "cuda")


def dense(batch: int, length: int, device: torch.device) -> Layout:
    """The layout of a (batch, length, ...) tensor, once those two dimensions are flattened."""
    return Layout(torch.arange(batch + 1, dtype=torch.int32, device=device) * length, length)


def of_lengths(lengths: Sequence[int], device: torch.device | str) -> Layout:
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu")
    return Layout(offsets, max(lengths, default=0)).to(device)


def of_spans(starts: Tensor, ends: Tensor, tokens: int) -> Layout:
    return Layout(pad(starts, (0, 1), value=tokens), tokens, ends - starts)


def as_batch(out: Tensor, lse: Tensor | None, rows: Sequence[int]) -> tuple[Tensor, Tensor | None]:
    """A pack's results in the shapes of a dense call's, whose `rows` are its batch and length."""
    if lse is not None:
        lse = lse.reshape(lse.shape[0], *rows).transpose(0, 1).contiguous()
    return out.reshape(*rows, *out.shape[1:]), lse


def surplus(queries: Iterable[int], keys: Iterable[int]) -> int | None:
    """`Packing.surplus` for sequences of these lengths."""
    pairs = [(rows, columns) for rows, columns in zip(queries, keys, strict=True) if rows]
    if not all(columns for _, columns in pairs):
        return None
    return max([0, *(rows - columns for rows, columns in pairs)])


def locate(layout: Layout, tokens: int) -> tuple[Tensor, Tensor]:
    """For each token of a layout with no gaps: its sequence, and its position in that."""
    token = torch.arange(tokens, dtype=torch.int32, device=layout.offsets.device)
    sequence = torch.searchsorted(layout.offsets, token, right=True) - 1
    return sequence, token - layout.offsets[sequence]


def with_fillers(q: Layout, k: Layout) -> Packing:
    """Before each sequence, and after the last, goes one filler for each layout that has gaps."""
    q_gaps, k_gaps = (it.offsets if it.used is None else pad(it.ends(), (1, 0)) for it in (q, k))
    # Where the filler of queries, the filler of keys and the sequence itself start.
    starts = [(q_gaps, k_gaps)] if q.used is not None else []
    starts += [(q.offsets, k_gaps)] if k.used is not None else []
    starts += [(q.offsets, k.offsets)]
    q_offsets, k_offsets = (torch.stack([it[n] for it in starts], 1).flatten() for n in (0, 1))
    return Packing(Layout(q_offsets.int(), q.longest), Layout(k_offsets.int(), k.longest))


def with_tail_fillers(own: Layout, other: Layout, tokens: int) -> tuple[Layout, Layout]:
    """Fill `own` up to `tokens`. No filler exceeds `longest`, since that sizes a GPU launch."""
    longest = max(own.longest, 1)
    count = (tokens + longest - 1) // longest
    steps = torch.arange(1, count + 1, device=own.offsets.device) * longest
    ends = (own.offsets[-1] + steps).clamp(max=tokens).to(own.offsets.dtype)
    empty = other.offsets[-1:].expand(count)
    return (
        Layout(torch.cat([own.offsets, ends]), longest),
        Layout(torch.cat([other.offsets, empty]), other.longest),
    )
