"""A paged call's table and lengths as callers give them, checked and turned into layouts."""

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hotshoe import _torch
from hotshoe.core import modes
from hotshoe.core.errors import InputError
from hotshoe.core.layout import Layout, Packing
from hotshoe.core.offsets import MOST_TOKENS, Boundaries, checked_packing
from hotshoe.core.validation import check_tensor, checked_integer, shown


class RawPages(NamedTuple):
    """The arguments that say where a paged call's sequences lie, not yet checked."""

    block_table: Tensor | None
    seqlens_k: Tensor | Sequence[int]
    cu_seqlens_q: Boundaries | None = None  # None where q is a dense batch
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None


def checked_paging(raw: RawPages, q: Tensor, k_cache: Tensor) -> Packing:
    """The layouts of q's tokens, a dense batch's too, and of the keys."""
    of_q = _queries(raw, q)
    sequences, (pages, page_size) = of_q.offsets.shape[0] - 1, k_cache.shape[:2]
    lengths, table = _integers("seqlens_k", raw.seqlens_k, q.device), raw.block_table
    if lengths.shape != (sequences,):
        raise InputError(f"seqlens_k must have shape ({sequences},), got {tuple(lengths.shape)}")
    if table is None:
        if pages < sequences or sequences * page_size > MOST_TOKENS:
            raise InputError(
                f"without a block_table each of the {sequences} sequences needs a page, with at "
                f"most {MOST_TOKENS} slots in all, and k_cache has {pages} of {page_size}"
            )
    else:
        table = _integers("block_table", table, q.device)
        if table.ndim != 2 or table.shape[0] != sequences:
            raise InputError(
                f"block_table must have shape ({sequences}, pages per sequence), "
                f"got {tuple(table.shape)}"
            )
    room = page_size if table is None else page_size * table.shape[1]
    limit = None if raw.max_seqlen_k is None else checked_integer("max_seqlen_k", raw.max_seqlen_k)
    if limit is not None and limit < 0:
        raise InputError(f"max_seqlen_k must be at least 0, got {limit}")
    longest = min(room, MOST_TOKENS) if limit is None else min(room, MOST_TOKENS, limit)
    if not modes.is_plain(lengths):
        lengths = _check_when_run(lengths, table, pages, page_size, longest)
    elif lengths.is_cpu or limit is None:
        longest = _read(lengths, table, pages, page_size, longest)
    else:
        _check_on_device(lengths, table, pages, page_size, longest)
    starts = _multiples(sequences, room, torch.int32 if table is None else torch.int64, lengths)
    table = None if table is None else table.int()
    return Packing(of_q, Layout(starts, max(longest, 1), lengths.int(), table))


def _queries(raw: RawPages, q: Tensor) -> Layout:
    if raw.cu_seqlens_q is not None:
        tokens = q.shape[0]
        given = raw.cu_seqlens_q, None, raw.max_seqlen_q, None
        return checked_packing(*given, tokens, tokens, q.device).q
    if raw.max_seqlen_q is not None:
        raise InputError("max_seqlen_q belongs to packed queries: give cu_seqlens_q")
    return Layout(_multiples(q.shape[0], q.shape[1], torch.int32, q), q.shape[1])


def _integers(name: str, given: object, device: torch.device) -> Tensor:
    if isinstance(given, (list, tuple)):
        try:
            listed = torch.tensor(given, device=device)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{name} must hold integers, got {shown(given)}: {error}") from None
        given = listed if listed.numel() else listed.long()
    check_tensor(name, given, device)
    assert isinstance(given, Tensor)
    if given.dtype not in (torch.int32, torch.int64):
        raise InputError(f"{name} must be int32 or int64, got {given.dtype}")
    return given


def _multiples(count: int, step: int, dtype: torch.dtype, like: Tensor) -> Tensor:
    """0 and the next `count` multiples of `step`. They are kept, so a step launches nothing."""
    stream = modes.stream_of(like) if modes.is_plain(like) else None
    if stream is None:
        return torch.arange(count + 1, dtype=dtype, device=like.device) * step
    return _kept_multiples(stream, count, step, dtype, like.device)


@functools.lru_cache(maxsize=64)
def _kept_multiples(
    stream: Hashable, count: int, step: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    with modes.without_dispatch_modes():
        return torch.arange(count + 1, dtype=dtype, device=device) * step


def _stray_pages(lengths: Tensor, table: Tensor, pages: int, page_size: int) -> Tensor:
    """True at each entry that is in use and names no page."""
    first_keys = torch.arange(table.shape[1], device=table.device) * page_size
    return (first_keys < lengths[:, None]) & ((table < 0) | (table >= pages))


def _read(lengths: Tensor, table: Tensor | None, pages: int, page_size: int, bound: int) -> int:
    """Check the values on the host, and return the greatest length."""
    numbers: list[int] = lengths.tolist()
    for n, length in enumerate(numbers):
        if not 0 <= length <= bound:
            raise InputError(
                f"seqlens_k[{n}] is {length}, and must lie between 0 and {bound}: "
                f"what a sequence's pages hold, or max_seqlen_k if that is less"
            )
    if table is not None and table.numel():
        lowest, highest = map(int, table.aminmax())  # quicker than a look at which are in use
        may_stray = lowest < 0 or highest >= pages
        if may_stray and (stray := _stray_pages(lengths, table, pages, page_size)).any():
            n, entry = stray.nonzero()[0].tolist()
            raise InputError(
                f"block_table[{n}, {entry}] is {int(table[n, entry])}, and k_cache has {pages} "
                f"pages; the entry is in use, since seqlens_k[{n}] is {numbers[n]}"
            )
    return max(numbers, default=0)


def _check_on_device(
    lengths: Tensor, table: Tensor | None, pages: int, page_size: int, bound: int
) -> None:
    holds = (lengths.clamp(0, bound) == lengths).all()
    if table is not None:
        holds = holds & ~_stray_pages(lengths, table, pages, page_size).any()
    rule = f"seqlens_k must lie between 0 and {bound}, and each used page below {pages}"
    _torch.assert_async(holds, rule)


@torch.library.custom_op("hotshoe::checked_pages", mutates_args=())
def _check_when_run(
    lengths: Tensor, table: Tensor | None, pages: int, page_size: int, bound: int
) -> Tensor:
    """The check for compiled code."""
    (_read if lengths.is_cpu else _check_on_device)(lengths, table, pages, page_size, bound)
    return lengths.to(torch.int32, memory_format=torch.contiguous_format, copy=True)


@_check_when_run.register_fake
def _(lengths: Tensor, *others: object) -> Tensor:
    return lengths.new_empty(lengths.shape, dtype=torch.int32)
