"""Where a KV cache keeps each sequence. The lengths and tables are read on the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from hotshoe.compat import _calls
from hotshoe.compat._arguments import integers
from hotshoe.core.errors import InputError
from hotshoe.core.validation import check_tensor, checked_integer


class Entry(NamedTuple):
    """One sequence's keys, new ones included. `row` is of the cache, or of its table of pages."""

    row: int
    start: int
    end: int


class Cache(NamedTuple):
    """A caller's arguments. k and v are (rows, room, Hkv, D), or (pages, page size, Hkv, D)."""

    k: Tensor
    v: Tensor
    lengths: int | Tensor | None
    rows: Tensor | None = None
    leftpad: Tensor | None = None
    table: Tensor | None = None

    def check(self, q: Tensor, options: _calls.Options, sequences: int) -> None:
        """That attention will accept the tensors and the options."""
        check_tensor("k_cache", self.k, q.device)
        check_tensor("v_cache", self.v, q.device)
        if self.k.ndim != 4 or self.v.ndim != 4 or self.k.shape[:3] != self.v.shape[:3]:
            raise InputError(
                f"k_cache and v_cache must both be (batch or pages, length, heads, head size), "
                f"got {tuple(self.k.shape)} and {tuple(self.v.shape)}"
            )
        empty_q, k, v = (it.new_empty(sequences, 0, *it.shape[-2:]) for it in (q, self.k, self.v))
        _calls.checked(empty_q, k, v, options)

    def entries(self, added: list[int]) -> list[Entry]:
        """As they will be once each sequence has gained that many tokens."""
        count = len(added)
        (available, room), holder = self.k.shape[:2], "the cache"
        if self.table is not None:
            available, pages = integers("the page table", self.table, ndim=2).shape
            room, holder = pages * room, "the page table"
        rows = _listed("cache_batch_idx", self.rows, count) or list(range(count))
        starts = _listed("cache_leftpad", self.leftpad, count) or [0] * count
        lengths = _listed("cache_seqlens", self.lengths, count) or [room] * count
        entries = []
        for n, (row, start, length, more) in enumerate(
            zip(rows, starts, lengths, added, strict=True)
        ):
            if not 0 <= row < available:
                raise InputError(f"sequence {n} is in row {row}, and {holder} has {available} rows")
            if not 0 <= start <= length:
                raise InputError(
                    f"sequence {n} would run from its cache_leftpad, {start}, "
                    f"to its cache_seqlens, {length}"
                )
            if length + more > room:
                raise InputError(
                    f"sequence {n} has {length} cached tokens and {more} new ones, "
                    f"and {holder} has room for {room}"
                )
            entries.append(Entry(row, start, length + more))
        return entries

    def check_pages(self, entries: list[Entry], added: list[int]) -> None:
        """Those that are read or written. The rest of the table may hold anything."""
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
        """k and v hold the new tokens end to end."""
        tokens = [
            (row, slot)
            for (row, _, end), more in zip(entries, added, strict=True)
            for slot in range(end - more, end)
        ]
        rows, slots = torch.tensor(tokens, dtype=torch.int64, device=k.device).view(-1, 2).T
        if self.table is not None:
            size = self.k.shape[1]
            rows, slots = self.table.to(k.device)[rows, slots // size].long(), slots % size
        with torch.inference_mode():  # like a kernel, it may then write to any kind of tensor
            self.k[rows, slots] = k[: len(tokens)]
            self.v[rows, slots] = v[: len(tokens)]

    def readable(self, entries: list[Entry]) -> tuple[Tensor, Tensor, list[Entry]]:
        """A contiguous cache as it is. Of a paged one, the pages in use, gathered into one row."""
        if self.table is None:
            return self.k, self.v, entries
        size, held = self.k.shape[1], 0
        pages, gathered = [self.table.new_empty(0)], []
        for entry in entries:
            own = self._pages_of(entry)
            pages.append(self.table[entry.row, own])
            start = held + (entry.start % size if entry.end > entry.start else 0)
            gathered.append(Entry(0, start, start + entry.end - entry.start))
            held += (own.stop - own.start) * size
        chosen = torch.cat(pages).to(self.k.device)
        k, v = (it.index_select(0, chosen).flatten(0, 1)[None] for it in (self.k, self.v))
        return k, v, gathered

    def _pages_of(self, entry: Entry) -> slice:
        """Its columns in the table."""
        size = self.k.shape[1]
        if entry.start == entry.end:
            return slice(0, 0)
        return slice(entry.start // size, (entry.end + size - 1) // size)


def _listed(name: str, given: int | Tensor | None, count: int) -> list[int]:
    if given is None:
        return []
    if isinstance(given, Tensor) and given.ndim:
        return integers(name, given, count).tolist()
    return [checked_integer(name, given)] * count
