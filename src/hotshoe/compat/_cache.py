"""Attention over a KV cache, contiguous or paged. All is checked before anything is written."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from hotshoe.compat import _calls, _packs
from hotshoe.compat._arguments import check_shape, integers
from hotshoe.compat._cache_layout import Cache, Entry
from hotshoe.compat._calls import Options, refuse_tracing
from hotshoe.compat._rotation import rotated, token_positions
from hotshoe.core import layout
from hotshoe.core.call import Result
from hotshoe.core.errors import InputError
from hotshoe.core.layout import Layout
from hotshoe.core.offsets import Offsets
from hotshoe.core.options import NO_WINDOW
from hotshoe.core.validation import check_tensor, checked_window


class Queries(NamedTuple):
    q: Tensor  # (B, L, H, D), or a pack
    cu_seqlens: Tensor | None = None
    seqused: Tensor | None = None


class NewTokens(NamedTuple):
    k: Tensor | None = None  # (B, L, Hkv, D), or a pack
    v: Tensor | None = None
    cu_seqlens: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None
    interleaved: bool = True
    rotary_seqlens: Tensor | None = None  # the first one's position, if not its place in the cache


def attend(queries: Queries, cache: Cache, options: Options, new: NewTokens) -> Result:
    """Append `new` to the cache, and attend to each sequence's entry in it."""
    if torch.compiler.is_compiling():  # lengths are read on the host, and differ at every step
        eager: Callable[..., Result] = torch.compiler.disable(attend)
        return eager(queries, cache, options, new)
    refuse_tracing()
    q = queries.q
    rooms, tokens = _packs.side("q", q, queries.cu_seqlens, None)
    of_q = _packs.used("q", rooms._replace(offsets=rooms.offsets.cpu()), tokens, queries.seqused)
    lengths = of_q.lengths().tolist()
    cache.check(q, options, len(lengths))
    added = _checked_counts(new, cache, len(lengths))
    entries = cache.entries(added)
    if cache.table is not None and not options.attention_chunk:
        entries = _within_reach(entries, lengths, options)
    cache.check_pages(entries, added)
    if new.k is not None and new.v is not None:
        k = new.k
        if new.cos is not None and new.sin is not None:
            firsts = new.rotary_seqlens
            if firsts is None:
                firsts = _tensor([it.end - n for it, n in zip(entries, added, strict=True)])
            integers("rotary_seqlens", firsts, len(entries))
            positions = token_positions(q, firsts, queries.cu_seqlens, _is_banded(options))
            q = rotated(q, new.cos, new.sin, positions, new.interleaved)
            positions = token_positions(k, firsts, new.cu_seqlens)
            k = rotated(k, new.cos, new.sin, positions, new.interleaved)
        cache.append(entries, added, k.flatten(0, -3), new.v.flatten(0, -3))
    k, v, entries = cache.readable(entries)
    if q.ndim == 4 and queries.seqused is None and _is_one_block(entries):
        row, start, end = entries[0] if entries else (0, 0, 0)
        block = slice(row, row + len(entries)), slice(start, end)
        return _calls.attend(q, k[block], v[block], options)
    return _calls.shaped_like(q, *_ragged(q.flatten(0, -3), of_q, k, v, entries, options))


def _ragged(
    q: Tensor, of_q: Layout, k: Tensor, v: Tensor, entries: list[Entry], options: Options
) -> Result:
    """One call over the whole cache as a pack, where that is a view. Else one a sequence."""
    if _is_flat(k) and _is_flat(v) and not options.needs_mask() and not options.has_qv:
        room = k.shape[1]
        places = [(row * room + start, row * room + end) for row, start, end in entries]
        order = sorted(range(len(places)), key=places.__getitem__)
        if all(places[a][1] <= places[b][0] for a, b in pairwise(order)):
            keys = _tensor([places[n] for n in order]).view(-1, 2)
            return _as_a_pack(q, of_q, order, k.flatten(0, 1), v.flatten(0, 1), keys, options)
    results = []
    starts, ends = of_q.starts().tolist(), of_q.ends().tolist()
    unused = zip([0, *ends], [*starts, len(q)], strict=True)
    for number, (first, last) in enumerate(unused):
        if first < last or not entries:
            no_k, no_v = (it.new_empty(1, 0, *it.shape[2:]) for it in (k, v))
            plain = options._replace(alibi_slopes=None)
            results.append(_calls.attend(q[None, first:last], no_k, no_v, plain))
        if number < len(entries):
            row, start, end = entries[number]
            own = q[None, starts[number] : ends[number]]
            block = slice(row, row + 1), slice(start, end)
            results.append(_calls.attend(own, k[block], v[block], options.for_sequence(number)))
    return _calls.joined(results)


def _as_a_pack(
    q: Tensor,
    of_q: Layout,
    order: list[int],
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    options: Options,
) -> Result:
    """`keys` holds the sequences' spans in `order`. The queries move, since they are few."""
    of_k = layout.of_spans(keys[:, 0], keys[:, 1], len(k))
    if order == sorted(order):
        return _calls.attend(q, k, v, options, _packs.around(of_q, of_k))
    rank = _tensor(order).argsort()
    sort_keys = torch.full((len(q),), len(order), device="cpu")  # unused queries go last
    for number, (start, end) in enumerate(torch.stack([of_q.starts(), of_q.ends()], 1).tolist()):
        sort_keys[start:end] = rank[number]
    moved = sort_keys.argsort(stable=True).to(q.device)
    ends = _tensor([0, *accumulate(of_q.lengths()[order].tolist())])
    pack = _packs.around(layout.of_spans(ends[:-1], ends[1:], len(q)), of_k)
    out, lse = _calls.attend(q[moved], k, v, options, pack)
    back = moved.argsort()
    return out[back], None if lse is None else lse[:, back]


def _checked_counts(new: NewTokens, cache: Cache, sequences: int) -> list[int]:
    """How many tokens each sequence gains."""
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
        offsets = Offsets(integers("cu_seqlens_k_new", new.cu_seqlens))
        if len(offsets) != sequences:
            raise InputError(f"q has {sequences} sequences, and cu_seqlens_k_new {len(offsets)}")
        tokens = (max(offsets.tokens, len(new.k)),)
        counts = offsets.cu_seqlens.diff().tolist()
    for name, given, stored in (("k", new.k, cache.k), ("v", new.v, cache.v)):
        check_shape(name, given, (*tokens, *stored.shape[2:]), stored.device)
        if given.dtype != stored.dtype:
            raise InputError(f"{name} is {given.dtype}, and {name}_cache is {stored.dtype}")
    return counts


def _within_reach(entries: list[Entry], lengths: list[int], options: Options) -> list[Entry]:
    """Without the keys before every query's window: servers free their pages."""
    left, _ = checked_window("window_size", options.window_size)
    if left < 0:
        return entries
    return [
        entry._replace(start=max(entry.start, entry.end - queries - left))
        for entry, queries in zip(entries, lengths, strict=True)
    ]


def _is_banded(options: Options) -> bool:
    windowed = checked_window("window_size", options.window_size) != NO_WINDOW
    return bool(options.causal) or windowed or options.attention_chunk > 0


def _is_one_block(entries: list[Entry]) -> bool:
    return all(b == a._replace(row=a.row + 1) for a, b in pairwise(entries))


def _is_flat(cache: Tensor) -> bool:
    """Whether its rows can be laid end to end without a copy, and counted in int32."""
    rows, room = cache.shape[:2]
    is_view = rows == 1 or room == 1 or cache.stride(0) == room * cache.stride(1)
    return is_view and rows * room < 2**31


def _tensor(numbers: Sequence[object]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device="cpu")
