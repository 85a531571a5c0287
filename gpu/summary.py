"""The report that ends a run, in plain text."""

from collections import Counter
from collections.abc import Iterator, Sequence

from gpu.plan import TIMINGS
from hotshoe.verify.results import Result

_GOAL = 1.02  # times what stock takes, for `auto`, and what the bare kernel takes, for all


def summary(results: Sequence[Result]) -> Iterator[str]:
    timed = [it for it in results if it.stage == TIMINGS and it.finding.status == "passed"]
    for block in (_tallies(results), _times(timed), _slower(timed), _remarks(results)):
        if lines := list(block):
            yield from (*lines, "")


def _tallies(results: Sequence[Result]) -> Iterator[str]:
    counts: dict[tuple[str, str], Counter[str]] = {}
    for it in results:
        if it.case is not None:
            counts.setdefault((it.provider, it.stage), Counter())[it.finding.status] += 1
    yield from _table(
        ["backend", "stage", "results"],
        [
            [*key, ", ".join(f"{count} {status}" for status, count in counts[key].items())]
            for key in sorted(counts, key=lambda key: key[0])
        ],
    )


def _times(timed: Sequence[Result]) -> Iterator[str]:
    shapes, rows = list(dict.fromkeys(it.case for it in timed)), []
    for result in sorted(timed, key=lambda it: shapes.index(it.case)):
        data = result.finding.data
        seconds, stock = data["seconds"], data["stock_seconds"]
        name = ": ".join(dict.fromkeys((result.provider, data["provider"])))
        times = (f"{it * 1e3:.3f}" if it else "" for it in (seconds, data["bare_seconds"], stock))
        rates = (
            f"{stock / seconds:.2f}" if stock else "",
            f"{data['operations'] / seconds / 1e12:.3g}" if data["operations"] else "",
        )
        rows.append([str(result.case), name, *times, *rates])
    yield from _table(["shape", "backend", "ms", "bare", "stock SDPA", "x stock", "TFLOP/s"], rows)


def _slower(timed: Sequence[Result]) -> Iterator[str]:
    for result in timed:
        data = result.finding.data
        stock = data["stock_seconds"] if result.provider == "auto" else None
        for rival, seconds in {"stock": stock, "its bare kernel": data["bare_seconds"]}.items():
            if seconds and data["seconds"] > _GOAL * seconds:
                excess = f"{data['seconds'] / seconds - 1:.0%}"
                yield f"{result.provider} is slower than {rival} on {result.case}, by {excess}"


def _remarks(results: Sequence[Result]) -> Iterator[str]:
    """Lists what was skipped, and then what failed. Results with the same cause share a line."""
    alike: dict[tuple[bool, str, str], list[Result]] = {}
    for it in results:
        if it.finding.status == "skipped" or not it.finding.holds:
            key = not it.finding.holds, it.finding.status, it.finding.detail
            alike.setdefault(key, []).append(it)
    for (_, status, detail), group in sorted(alike.items(), key=lambda item: item[0][0]):
        first = group[0]
        place = f" ({first.stage}: {first.case})" if first.case else ""
        providers = ", ".join(dict.fromkeys(it.provider for it in group))
        more = f" and {len(group) - 1} more cases" if first.case and group[1:] else ""
        yield f"{status}: {providers}{place}{more}: {detail}"


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(columns, *rows, strict=True)]
    for row in [columns, *rows] if rows else []:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
