"""Says which positions of the full sequence each rank holds."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Literal, get_args

from hotshoe.core.errors import InputError
from hotshoe.core.validation import shown

ShardLayout = Literal["contiguous", "balanced"]

# A rank's chunks of the full sequence, in increasing order. Its tensors hold them end to end.
Shard = tuple[range, ...]


def check_layout(layout: object) -> None:
    if not isinstance(layout, str) or layout not in get_args(ShardLayout):
        raise InputError(f"layout must be 'contiguous' or 'balanced', got {shown(layout)}")


def shards_of(
    lengths: Sequence[int], layout: ShardLayout, replicated: tuple[int, int] = (0, 0)
) -> list[Shard]:
    """Return each rank's shard. `lengths` exclude replicated tokens, which join the end chunks.

    In the balanced (zigzag) layout, the first halves of the shards lie in rank order, and the
    second halves follow in reverse order.
    """
    sizes = list(lengths)
    if layout == "balanced":
        sizes = [(n + 1) // 2 for n in lengths] + [n // 2 for n in reversed(lengths)]
    sizes[0] += replicated[0]
    sizes[-1] += replicated[1]
    chunks = consecutive_ranges(sizes)
    if layout == "balanced":
        return [as_shard([chunks[rank], chunks[-1 - rank]]) for rank in range(len(lengths))]
    return [as_shard([chunk]) for chunk in chunks]


def even_sizes(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


def consecutive_ranges(sizes: Iterable[int]) -> list[range]:
    return [range(*ends) for ends in pairwise([0, *accumulate(sizes)])]


def as_shard(chunks: Iterable[range]) -> Shard:
    """Sort the chunks, drop the empty ones, and join those that are adjacent."""
    result: list[range] = []
    for chunk in sorted(filter(None, chunks), key=lambda chunk: chunk.start):
        if result and result[-1].stop == chunk.start:
            result[-1] = range(result[-1].start, chunk.stop)
        else:
            result.append(chunk)
    return tuple(result)


def union(parts: Iterable[Shard]) -> Shard:
    return as_shard(chunk for shard in parts for chunk in shard)


def token_count(shard: Shard, before: float = float("inf")) -> int:
    """Count the shard's tokens, or only those before a position."""
    return sum(int(max(0, min(chunk.stop, before) - chunk.start)) for chunk in shard)


def chunk_rows(shard: Shard, within: Shard | None = None) -> Iterator[tuple[range, slice]]:
    """Yield each chunk with its rows in a tensor that holds `within`, by default this shard."""
    for chunk in shard:
        row = token_count(shard if within is None else within, chunk.start)
        yield chunk, slice(row, row + len(chunk))


def as_slice(chunk: range) -> slice:
    return slice(chunk.start, chunk.stop)
