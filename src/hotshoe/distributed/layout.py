"""Which tokens of the whole sequence each rank holds."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Literal, get_args

from hotshoe.core.errors import InputError
from hotshoe.core.validation import shown

Layout = Literal["contiguous", "balanced"]

# Positions in the whole sequence, rising. The rank's tensor holds them end to end.
Runs = tuple[range, ...]


def check_layout(layout: object) -> None:
    if not isinstance(layout, str) or layout not in get_args(Layout):
        raise InputError(f"layout must be 'contiguous' or 'balanced', got {shown(layout)}")


def runs_of(
    lengths: Sequence[int], layout: Layout, replicated: tuple[int, int] = (0, 0)
) -> list[Runs]:
    """Each rank's runs. `lengths` leave out the replicated tokens, which join the outermost runs.

    Balanced: the first halves lie in rank order, and the second halves follow in reverse order.
    """
    sizes = list(lengths)
    if layout == "balanced":
        sizes = [(n + 1) // 2 for n in lengths] + [n // 2 for n in reversed(lengths)]
    sizes[0] += replicated[0]
    sizes[-1] += replicated[1]
    chunks = end_to_end(sizes)
    if layout == "balanced":
        return [joined([chunks[rank], chunks[-1 - rank]]) for rank in range(len(lengths))]
    return [joined([chunk]) for chunk in chunks]


def even_sizes(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


def end_to_end(sizes: Iterable[int]) -> list[range]:
    return [range(*ends) for ends in pairwise([0, *accumulate(sizes)])]


def joined(runs: Iterable[range]) -> Runs:
    """In order, without empty ones, and with neighbours made one."""
    result: list[range] = []
    for run in sorted(filter(None, runs), key=lambda run: run.start):
        if result and result[-1].stop == run.start:
            result[-1] = range(result[-1].start, run.stop)
        else:
            result.append(run)
    return tuple(result)


def united(parts: Iterable[Runs]) -> Runs:
    return joined(run for runs in parts for run in runs)


def count(runs: Runs, before: float = float("inf")) -> int:
    """How many tokens they hold, or how many of them lie before a position."""
    return sum(int(max(0, min(run.stop, before) - run.start)) for run in runs)


def placed(runs: Runs, holder: Runs | None = None) -> Iterator[tuple[range, slice]]:
    """Each run with its rows in the tensor that holds `holder`, by default just these runs."""
    for run in runs:
        row = count(runs if holder is None else holder, run.start)
        yield run, slice(row, row + len(run))


def as_slice(run: range) -> slice:
    return slice(run.start, run.stop)
