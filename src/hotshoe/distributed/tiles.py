"""Splits the attention of a query shard to a key shard into tiles, each of them one kernel call.

A kernel aligns its last query with its last key and takes no negative window. Any block of the
score matrix meets both rules once its fully masked rows and columns are cut off.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from hotshoe.core.options import NO_WINDOW
from hotshoe.distributed.shards import Shard, chunk_rows

Band = tuple[int, int]  # how far a query sees to the left and to the right; -1 is unlimited
CAUSAL = (-1, 0)


class Pattern(NamedTuple):
    """The sequence offsets and the band of the unsharded call. A dense call has one sequence."""

    cu_seqlens_q: tuple[int, ...]
    cu_seqlens_k: tuple[int, ...]
    band: Band


class Tile(NamedTuple):
    """One kernel call, on these rows of a query shard and of a key shard."""

    queries: range
    keys: range
    band: Band
    lengths: tuple[tuple[int, int], ...]  # the numbers of queries and keys in each sequence


def tiles(
    pattern: Pattern, q_shard: Shard, k_shard: Shard, within: Shard | None = None
) -> list[Tile]:
    """Cover each visible query-key pair once. `within` is q's shard, if `q_shard` is a part."""
    found: list[Tile] = []
    for q_chunk, q_rows in chunk_rows(q_shard, within):
        for k_chunk, k_rows in chunk_rows(k_shard):
            q_row, k_row = q_rows.start - q_chunk.start, k_rows.start - k_chunk.start
            found += _packed(_sequence_tiles(pattern, q_chunk, k_chunk, q_row, k_row))
    return _coalesced(_coalesced(map(_simplified, found), _join_keys), _join_queries)


def _sequence_tiles(
    pattern: Pattern, q_chunk: range, k_chunk: range, q_row: int, k_row: int
) -> Iterator[Tile]:
    """Tile each sequence that is in both chunks. `q_row` and `k_row` turn positions into rows."""
    cu_q, cu_k, (left, right) = pattern
    first = max(bisect_right(cu_q, q_chunk.start), bisect_right(cu_k, k_chunk.start)) - 1
    for n in range(first, min(bisect_left(cu_q, q_chunk.stop), bisect_left(cu_k, k_chunk.stop))):
        q_start, q_stop = max(q_chunk.start, cu_q[n]), min(q_chunk.stop, cu_q[n + 1])
        k_start, k_stop = max(k_chunk.start, cu_k[n]), min(k_chunk.stop, cu_k[n + 1])
        shift = cu_k[n + 1] - cu_q[n + 1]  # Query i is aligned with key i + shift.
        if right >= 0:
            q_start = max(q_start, k_start - right - shift)
            k_stop = min(k_stop, q_stop + shift + right)
        if left >= 0:
            k_start = max(k_start, q_start + shift - left)
            q_stop = min(q_stop, k_stop + left - shift)
        queries = range(q_start + q_row, q_stop + q_row)
        keys = range(k_start + k_row, k_stop + k_row)
        if not queries or not keys:
            continue
        lead = q_stop + shift - k_stop  # how far the last query is past the last key
        if pattern.band != CAUSAL:
            band = (-1 if left < 0 else left - lead, -1 if right < 0 else right + lead)
            yield _single(queries, keys, band)
        elif lead == 0:
            yield _single(queries, keys, CAUSAL)
        elif lead >= len(queries) - 1:
            yield _single(queries, keys, NO_WINDOW)
        else:  # Split it, so that causal attention works on a provider that has no windows.
            yield _single(queries[:-lead], keys, CAUSAL)
            yield _single(queries[-lead:], keys, NO_WINDOW)


def _single(queries: range, keys: range, band: Band) -> Tile:
    return Tile(queries, keys, band, ((len(queries), len(keys)),))


def _packed(pieces: Iterable[Tile]) -> Iterator[Tile]:
    """Pack adjacent sequences that have the same band into one tile."""
    packs: list[list[Tile]] = []
    for piece in pieces:
        last = packs[-1][-1] if packs else None
        starts = (piece.queries.start, piece.keys.start, piece.band)
        if last is None or (last.queries.stop, last.keys.stop, last.band) != starts:
            packs.append([])
        packs[-1].append(piece)
    for pack in packs:
        queries, keys = _span(pack[0].queries, pack[-1].queries), _span(pack[0].keys, pack[-1].keys)
        yield Tile(queries, keys, pack[0].band, tuple(piece.lengths[0] for piece in pack))


def _simplified(tile: Tile) -> Tile:
    """Drop a band that masks nothing."""
    left, right = tile.band
    if any(0 <= left < keys - 1 or 0 <= right < queries - 1 for queries, keys in tile.lengths):
        return tile
    return tile._replace(band=NO_WINDOW)


def _coalesced(found: Iterable[Tile], join: Callable[[Tile, Tile], Tile | None]) -> list[Tile]:
    """Join adjacent tiles. Each step of a balanced causal ring then takes one kernel call."""
    result: list[Tile] = []
    for tile in found:
        are_single = result and len(result[-1].lengths) == len(tile.lengths) == 1
        if are_single and (both := join(result[-1], tile)):
            result[-1] = both
        else:
            result.append(tile)
    return result


def _join_keys(a: Tile, b: Tile) -> Tile | None:
    touch = a.queries == b.queries and a.keys.stop == b.keys.start
    if touch and a.band == NO_WINDOW and b.band in (NO_WINDOW, CAUSAL):
        return _single(a.queries, _span(a.keys, b.keys), b.band)
    return None


def _join_queries(a: Tile, b: Tile) -> Tile | None:
    touch = a.queries.stop == b.queries.start and a.keys.start == b.keys.start
    more_keys = {NO_WINDOW: 0, CAUSAL: len(b.queries)}.get(a.band)
    if touch and a.band == b.band and b.keys.stop - a.keys.stop == more_keys:
        return _single(_span(a.queries, b.queries), b.keys, b.band)
    return None


def _span(first: range, last: range) -> range:
    return range(first.start, last.stop)
