"""Attention over a contiguous or paged KV cache.

Lengths and page tables are read on the host, and all checks come before the first write.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from hotshoe.compat import _arguments, _calls
from hotshoe.compat._arguments import Pack, check_shape, checked_integers
from hotshoe.compat._calls import Options
from hotshoe.compat._rotary import rotated, token_positions
from hotshoe.core import layout, stand_in
from hotshoe.core.call import Call, Result, checked_call
from hotshoe.core.errors import InputError
from hotshoe.core.layout import Layout
from hotshoe.core.modes import without_autocast
from hotshoe.core.offsets import Offsets
from hotshoe.core.options import NO_WINDOW
from hotshoe.core.pages import RawPages
from hotshoe.core.validation import check_tensor, checked_integer, checked_slopes
from hotshoe.selection import dispatch


class Entry(NamedTuple):
    """The slots of one sequence's keys, in a row of the cache or of its page table."""

    row: int
    start: int
    end: int


class Cache(NamedTuple):
    """A caller's cache. k and v are (rows, capacity, Hkv, D), or (pages, page size, Hkv, D)."""

    k: Tensor
    v: Tensor
    lengths: int | Tensor | None
    rows: Tensor | None = None
    leftpad: Tensor | None = None
    table: Tensor | None = None

    def check(self, q: Tensor, options: Options, sequences: int) -> Call:
        """Check the tensors and the options, and return them as a call with no tokens."""
        check_tensor("k_cache", self.k, q.device)
        check_tensor("v_cache", self.v, q.device)
        if self.k.ndim != 4 or self.v.ndim != 4 or self.k.shape[:3] != self.v.shape[:3]:
            raise InputError(
                f"k_cache and v_cache must both be (batch or pages, length, heads, head size), "
                f"got {tuple(self.k.shape)} and {tuple(self.v.shape)}"
            )
        empty_q, k, v = (it.new_empty(sequences, 0, *it.shape[-2:]) for it in (q, self.k, self.v))
        return _calls.unmasked_call(empty_q, k, v, options)

    def entries(self, added: list[int]) -> list[Entry]:
        """Locate each sequence, as it will lie once its `added` tokens are appended."""
        count = len(added)
        (available, capacity), subject = self.k.shape[:2], "the cache"
        if self.table is not None:
            available, pages = checked_integers("the page table", self.table, ndim=2).shape
            capacity, subject = pages * capacity, "the page table"
        rows = _per_sequence("cache_batch_idx", self.rows, count) or list(range(count))
        starts = _per_sequence("cache_leftpad", self.leftpad, count) or [0] * count
        lengths = _per_sequence("cache_seqlens", self.lengths, count) or [capacity] * count
        entries = []
        for n, (row, start, length, more) in enumerate(
            zip(rows, starts, lengths, added, strict=True)
        ):
            if not 0 <= row < available:
                raise InputError(
                    f"sequence {n} is in row {row}, and {subject} has {available} rows"
                )
            if not 0 <= start <= length:
                raise InputError(
                    f"sequence {n} would run from its cache_leftpad, {start}, "
                    f"to its cache_seqlens, {length}"
                )
            if length + more > capacity:
                raise InputError(
                    f"sequence {n} has {length} cached tokens and {more} new ones, "
                    f"and {subject} has room for {capacity}"
                )
            entries.append(Entry(row, start, length + more))
        return entries

    def check_pages(self, entries: list[Entry], added: list[int]) -> None:
        """Check the pages that are read or written. The rest of the table may hold anything."""
        if self.table is None:
            return
        table = self.table.cpu()
        for n, (entry, more) in enumerate(zip(entries, added, strict=True)):
            touched = entry._replace(start=min(entry.start, entry.end - more))
            for page in table[entry.row, self._pages_of(touched)].tolist():
                if not 0 <= page < len(self.k):
                    raise InputError(
                        f"the page table gives sequence {n} page {page}, "
                        f"and the cache has {len(self.k)} pages"
                    )

    def append(self, entries: list[Entry], added: list[int], k: Tensor, v: Tensor) -> None:
        """Write the new tokens, which k and v hold end to end, into each entry's last slots."""
        tokens = [
            (row, slot)
            for (row, _, end), more in zip(entries, added, strict=True)
            for slot in range(end - more, end)
        ]
        rows, slots = torch.tensor(tokens, dtype=torch.int64, device=k.device).view(-1, 2).T
        if self.table is not None:
            size = self.k.shape[1]
            rows, slots = self.table.to(k.device)[rows, slots // size].long(), slots % size
        with torch.inference_mode():  # This mode can write to inference tensors and normal ones.
            self.k[rows, slots] = k[: len(tokens)]
            self.v[rows, slots] = v[: len(tokens)]

    def unpaged(self, entries: list[Entry]) -> tuple[Tensor, Tensor, list[Entry]]:
        """Return k, v and the entries without pages, by copying the pages in use into one row."""
        if self.table is None:
            return self.k, self.v, entries
        size, copied = self.k.shape[1], 0
        pages, gathered = [self.table.new_empty(0)], []
        for entry in entries:
            own = self._pages_of(entry)
            pages.append(self.table[entry.row, own])
            start = copied + (entry.start % size if entry.end > entry.start else 0)
            gathered.append(Entry(0, start, start + entry.end - entry.start))
            copied += (own.stop - own.start) * size
        chosen = torch.cat(pages).to(self.k.device)
        k, v = (it.index_select(0, chosen).flatten(0, 1)[None] for it in (self.k, self.v))
        return k, v, gathered

    def _pages_of(self, entry: Entry) -> slice:
        """Return the entry's columns in the page table."""
        size = self.k.shape[1]
        if entry.start == entry.end:
            return slice(0, 0)
        return slice(entry.start // size, (entry.end + size - 1) // size)


class NewTokens(NamedTuple):
    """The keys and values to append, and the rotary embedding for those keys and for q."""

    k: Tensor | None = None  # (B, L, Hkv, D), or a pack
    v: Tensor | None = None
    cu_seqlens: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None
    interleaved: bool = True
    rotary_seqlens: Tensor | None = None  # the first new token's position; by default, its slot


def attend(
    q: Tensor,
    cache: Cache,
    options: Options,
    new: NewTokens,
    cu_seqlens_q: Tensor | None = None,
    seqused_q: Tensor | None = None,
) -> Result:
    """Append `new` to the cache, and attend to it. q is (B, L, H, D), or packed."""
    if torch.compiler.is_compiling():  # Lengths are read on the host, and differ at every step.
        eager: Callable[..., Result] = torch.compiler.disable(attend)
        return eager(q, cache, options, new, cu_seqlens_q, seqused_q)
    _arguments.refuse_tracing()
    padded, tokens = _arguments.checked_layout("q", q, cu_seqlens_q, None)
    padded = padded._replace(offsets=padded.offsets.cpu())
    q_layout = _arguments.used_layout("q", padded, tokens, seqused_q)
    lengths = q_layout.lengths().tolist()
    band = cache.check(q, options, len(lengths)).band()
    if options.alibi_slopes is not None:  # before anything is written
        checked_slopes("alibi_slopes", options.alibi_slopes.detach(), q)
    added = _checked_counts(new, cache, len(lengths))
    entries = cache.entries(added)
    if cache.table is not None and not options.attention_chunk and band[0] >= 0:
        # Skip the keys before every query's window, because servers free their pages.
        entries = [
            entry._replace(start=max(entry.start, entry.end - queries - band[0]))
            for entry, queries in zip(entries, lengths, strict=True)
        ]
    cache.check_pages(entries, added)
    if new.k is not None and new.v is not None:
        k = new.k
        if new.cos is not None and new.sin is not None:
            firsts = new.rotary_seqlens
            if firsts is None:
                firsts = _tensor([it.end - n for it, n in zip(entries, added, strict=True)])
            checked_integers("rotary_seqlens", firsts, len(entries))
            # As in FlashAttention, unmasked queries all take the first new token's position.
            is_masked = band != NO_WINDOW or options.attention_chunk > 0
            positions = token_positions(q, firsts, cu_seqlens_q, advance=is_masked)
            q = rotated(q, new.cos, new.sin, positions, new.interleaved)
            positions = token_positions(k, firsts, new.cu_seqlens)
            k = rotated(k, new.cos, new.sin, positions, new.interleaved)
        cache.append(entries, added, k.flatten(0, -3), new.v.flatten(0, -3))
    is_whole = seqused_q is None and int(padded.offsets[-1]) == tokens
    if is_whole and (call := _paged_call(q, cu_seqlens_q, cache, entries, options)) is not None:
        return _calls.shaped_like(q, *dispatch.run(call, None))
    k, v, entries = cache.unpaged(entries)
    is_one_block = all(b == a._replace(row=a.row + 1) for a, b in pairwise(entries))
    if q.ndim == 4 and seqused_q is None and is_one_block:
        row, start, end = entries[0] if entries else (0, 0, 0)
        block = slice(row, row + len(entries)), slice(start, end)
        return _calls.attend(q, k[block], v[block], options)
    return _calls.shaped_like(q, *_ragged(q.flatten(0, -3), q_layout, k, v, entries, options))


def _paged_call(
    q: Tensor, cu_seqlens_q: Tensor | None, cache: Cache, entries: list[Entry], options: Options
) -> Call | None:
    """The call on the pages where they lie. None if it needs more, or the provider takes none."""
    size = cache.k.shape[1]
    if cache.table is None or options.has_qv or options.attention_chunk or not entries or not size:
        return None
    if options.is_fp8:  # only the pages in use are widened
        return None
    leftpad = _per_sequence("cache_leftpad", cache.leftpad, len(entries))
    firsts = [it.start // size for it in entries]  # a window hides the keys before `start`
    if any(pad > first * size for pad, first in zip(leftpad, firsts, strict=False)):
        return None
    stand_in.refuse_if_forbidden()
    table, device = cache.table.to(q.device), q.device
    columns = _tensor(firsts)[:, None] + torch.arange(table.shape[1], device="cpu")
    rows = _tensor([it.row for it in entries])[:, None]
    table = table[rows.to(device), columns.clamp(max=table.shape[1] - 1).to(device)]
    lengths = [
        0 if it.start == it.end else it.end - first * size
        for it, first in zip(entries, firsts, strict=True)
    ]
    offsets = None if cu_seqlens_q is None else Offsets(cu_seqlens_q)
    pages = RawPages(table, lengths, offsets, max_seqlen_k=max(lengths))
    with without_autocast(q):
        call = checked_call(q, cache.k, cache.v, pages, **options.native)
    call, left = _calls.with_slopes(call, options)
    return call if not left.needs_mask() and dispatch.is_served_well(call) else None


def _ragged(
    q: Tensor, q_layout: Layout, k: Tensor, v: Tensor, entries: list[Entry], options: Options
) -> Result:
    """Make one packed call if the cache can be viewed as a pack, or else one call a sequence."""
    if _is_flat(k) and _is_flat(v) and not options.needs_mask() and not options.has_qv:
        capacity = k.shape[1]
        spans = [(row * capacity + start, row * capacity + end) for row, start, end in entries]
        order = sorted(range(len(spans)), key=spans.__getitem__)
        if all(spans[a][1] <= spans[b][0] for a, b in pairwise(order)):
            k, v = k.flatten(0, 1), v.flatten(0, 1)
            k_starts, k_ends = _tensor([spans[n] for n in order]).view(-1, 2).T
            k_layout = layout.of_spans(k_starts, k_ends, len(k))
            return _in_cache_order(q, k, v, q_layout, k_layout, order, options)
    results = []
    starts, ends = q_layout.starts().tolist(), q_layout.ends().tolist()
    gaps = zip([0, *ends], [*starts, len(q)], strict=True)
    for number, (first, last) in enumerate(gaps):
        if first < last or not entries:  # Unused queries attend to no keys, which gives zeros.
            no_k, no_v = (it.new_empty(1, 0, *it.shape[2:]) for it in (k, v))
            unused = q[None, first:last]
            results.append(_calls.attend(unused, no_k, no_v, options.for_sequence(None)))
        if number < len(entries):
            row, start, end = entries[number]
            own = q[None, starts[number] : ends[number]]
            block = slice(row, row + 1), slice(start, end)
            results.append(_calls.attend(own, k[block], v[block], options.for_sequence(number)))
    return _calls.concatenated(results)


def _in_cache_order(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_layout: Layout,
    k_layout: Layout,
    order: list[int],
    options: Options,
) -> Result:
    """Make one packed call. k's sequences lie in `order`, so q, being smaller, is sorted."""
    if order == sorted(order):
        return _calls.attend(q, k, v, options, _pack(q_layout, k_layout))
    sort_keys = torch.full((len(q),), len(order), device="cpu")  # Unused queries go last.
    starts, ends = q_layout.starts().tolist(), q_layout.ends().tolist()
    for place, number in enumerate(order):
        sort_keys[starts[number] : ends[number]] = place
    permutation = sort_keys.argsort(stable=True).to(q.device)
    in_order = layout.of_lengths(q_layout.lengths()[order].tolist(), "cpu")
    q_layout = layout.of_spans(in_order.starts(), in_order.ends(), len(q))
    out, lse = _calls.attend(q[permutation], k, v, options, _pack(q_layout, k_layout))
    inverse = permutation.argsort()
    return out[inverse], None if lse is None else lse[:, inverse]


def _pack(q: Layout, k: Layout) -> Pack:
    """The offsets are on the host, so `checked_call` finds the longest sequences itself."""
    filled = layout.with_fillers(q, k)
    return Pack((filled.q.offsets, filled.k.offsets, None, None), len(q.starts()), stride=3)


def _checked_counts(new: NewTokens, cache: Cache, sequences: int) -> list[int]:
    """Check the new tokens, and return how many each sequence gains."""
    if (new.k is None) != (new.v is None) or (new.cos is None) != (new.sin is None):
        raise InputError("k and v go together, and so do rotary_cos and rotary_sin")
    if new.k is None or new.v is None:
        if new.cos is not None:
            raise InputError("rotary_cos and rotary_sin apply only to a call that appends k and v")
        return [0] * sequences
    if cache.lengths is None:
        raise InputError("appending k and v needs cache_seqlens, which says where they go")
    check_tensor("k", new.k)
    tokens: tuple[int, ...]
    if new.cu_seqlens is None:
        tokens = (sequences, new.k.shape[1] if new.k.ndim > 1 else 0)
        counts = [tokens[1]] * sequences
    else:
        offsets = Offsets(checked_integers("cu_seqlens_k_new", new.cu_seqlens))
        if len(offsets) != sequences:
            raise InputError(f"q has {sequences} sequences, and cu_seqlens_k_new {len(offsets)}")
        tokens = (max(offsets.tokens, len(new.k)),)
        counts = offsets.cu_seqlens.diff().tolist()
    for name, given, stored in (("k", new.k, cache.k), ("v", new.v, cache.v)):
        check_shape(name, given, (*tokens, *stored.shape[2:]), stored.device)
        if given.dtype != stored.dtype:
            raise InputError(f"{name} is {given.dtype}, and {name}_cache is {stored.dtype}")
    return counts


def _is_flat(cache: Tensor) -> bool:
    """Say whether its rows can be flattened without a copy, and indexed in int32."""
    rows, capacity = cache.shape[:2]
    is_view = rows == 1 or capacity == 1 or cache.stride(0) == capacity * cache.stride(1)
    return is_view and rows * capacity < 2**31


def _tensor(numbers: Sequence[object]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device="cpu")


def _per_sequence(name: str, given: int | Tensor | None, count: int) -> list[int]:
    if given is None:
        return []
    if isinstance(given, Tensor) and given.ndim:
        return checked_integers(name, given, count).tolist()
    return [checked_integer(name, given)] * count
