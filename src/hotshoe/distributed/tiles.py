"""The kernel calls between some queries and some keys of the whole: integers only.

A kernel aligns its last query with its last key and takes no negative window. Both hold for any
part of the whole once the queries that see no key, and the keys that no query sees, are cut off.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from hotshoe.core.options import NO_WINDOW
from hotshoe.distributed.layout import Runs, placed

Band = tuple[int, int]  # how far a query sees to the left and to the right; -1 is unlimited
CAUSAL = (-1, 0)


class Whole(NamedTuple):
    """What decides visibility in the undivided call. A dense one is a single sequence."""

    cu_seqlens_q: tuple[int, ...]
    cu_seqlens_k: tuple[int, ...]
    band: Band


class Tile(NamedTuple):
    """One kernel call, on these rows of the two ranks' tensors."""

    queries: range
    keys: range
    band: Band
    lengths: tuple[tuple[int, int], ...]  # queries and keys of each of its sequences


def tiles(whole: Whole, q_runs: Runs, k_runs: Runs, holder: Runs | None = None) -> list[Tile]:
    """They cover each visible pair once. `holder` is what q holds, if more than `q_runs`."""
    found: Iterable[Tile] = (
        tile
        for q_run, q_rows in placed(q_runs, holder)
        for k_run, k_rows in placed(k_runs)
        for tile in _packed(
            _pieces(whole, q_run, k_run, q_rows.start - q_run.start, k_rows.start - k_run.start)
        )
    )
    return _folded(_folded(map(_simplified, found), _side_by_side), _one_above_the_other)


def _pieces(whole: Whole, q_run: range, k_run: range, q_row: int, k_row: int) -> Iterator[Tile]:
    """A tile or two for each sequence in both runs. Position 0 would be at `q_row` and `k_row`."""
    cu_q, cu_k, (left, right) = whole
    first = max(bisect_right(cu_q, q_run.start), bisect_right(cu_k, k_run.start)) - 1
    for n in range(first, min(bisect_left(cu_q, q_run.stop), bisect_left(cu_k, k_run.stop))):
        q_start, q_stop = max(q_run.start, cu_q[n]), min(q_run.stop, cu_q[n + 1])
        k_start, k_stop = max(k_run.start, cu_k[n]), min(k_run.stop, cu_k[n + 1])
        shift = cu_k[n + 1] - cu_q[n + 1]  # query i is level with key i + shift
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
        lead = q_stop + shift - k_stop  # of the last query over the last key
        if whole.band != CAUSAL:
            band = (-1 if left < 0 else left - lead, -1 if right < 0 else right + lead)
            yield _single(queries, keys, band)
        elif lead == 0:
            yield _single(queries, keys, CAUSAL)
        elif lead >= len(queries) - 1:
            yield _single(queries, keys, NO_WINDOW)
        else:  # in two, so that causal attention needs no provider with windows
            yield _single(queries[:-lead], keys, CAUSAL)
            yield _single(queries[-lead:], keys, NO_WINDOW)


def _single(queries: range, keys: range, band: Band) -> Tile:
    return Tile(queries, keys, band, ((len(queries), len(keys)),))


def _packed(pieces: Iterable[Tile]) -> Iterator[Tile]:
    """Neighbouring sequences under one band share a call."""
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
    left, right = tile.band
    if any(0 <= left < keys - 1 or 0 <= right < queries - 1 for queries, keys in tile.lengths):
        return tile
    return tile._replace(band=NO_WINDOW)


def _folded(found: Iterable[Tile], join: Callable[[Tile, Tile], Tile | None]) -> list[Tile]:
    """Fewer calls mean fewer merges: each step of a balanced causal ring becomes one call."""
    result: list[Tile] = []
    for tile in found:
        are_single = result and len(result[-1].lengths) == len(tile.lengths) == 1
        if are_single and (both := join(result[-1], tile)):
            result[-1] = both
        else:
            result.append(tile)
    return result


def _side_by_side(a: Tile, b: Tile) -> Tile | None:
    touch = a.queries == b.queries and a.keys.stop == b.keys.start
    if touch and a.band == NO_WINDOW and b.band in (NO_WINDOW, CAUSAL):
        return _single(a.queries, _span(a.keys, b.keys), b.band)
    return None


def _one_above_the_other(a: Tile, b: Tile) -> Tile | None:
    touch = a.queries.stop == b.queries.start and a.keys.start == b.keys.start
    more_keys = {NO_WINDOW: 0, CAUSAL: len(b.queries)}.get(a.band)
    if touch and a.band == b.band and b.keys.stop - a.keys.stop == more_keys:
        return _single(_span(a.queries, b.queries), b.keys, b.band)
    return None


def _span(first: range, last: range) -> range:
    return range(first.start, last.stop)
