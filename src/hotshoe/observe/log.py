"""The log that collects receipts, and how it folds them into a few lines."""

import re
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import asdict, replace
from functools import reduce
from itertools import takewhile
from typing import Any

from hotshoe.observe.receipts import FORMAT_VERSION, Kind, Receipt, Remark, worse

NO_KNOWN_KERNEL = "no known attention kernel ran"


class Log:
    """The receipts that `record` or `watch` collects."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, list[Any]] = {}  # the kind, its calls and its error
        self._remarks: dict[Remark, None] = {}  # an ordered set
        self._when_empty = "no attention calls"
        self._lock = threading.Lock()

    @property
    def receipts(self) -> list[Receipt]:
        """One receipt for each kind of call, in the order of their first calls."""
        return [receipt for _, receipt in self._counted()]

    def to_dict(self) -> dict[str, Any]:
        """The receipts as plain values, with the version of their format."""
        return {"version": FORMAT_VERSION, "receipts": list(map(asdict, self.receipts))}

    def __str__(self) -> str:
        lines = []
        for receipts in grouped(self.receipts, _all_but_the_layer):
            lines.append(str(folded(receipts)))
            lines += [f"    {receipts[0].note}"] if receipts[0].note else []
        return "\n".join([*(lines or [self._when_empty]), *gaps(list(self._remarks))])

    def _add(
        self, kind: Kind, calls: int, error: float | None = None, key: Hashable = None
    ) -> bool:
        """Count calls, and return whether their kind is new."""
        with self._lock:
            count = self._counts.get(key or kind.key)
            if count is None:
                self._counts[key or kind.key] = [kind, calls, error]
                return True
            count[1] += calls
            if error is not None:
                count[2] = worse(count[2], error)
            return False

    def _remark(self, remark: Remark) -> None:
        self._remarks[remark] = None

    def _counted(self) -> list[tuple[Kind, Receipt]]:
        with self._lock:
            counts = [tuple(it) for it in self._counts.values() if it[1] > 0]
        return [
            (it, replace(it.receipt, calls=calls, error=error, options=dict(it.receipt.options)))
            for it, calls, error in counts
        ]


def merged(receipts: Iterable[Receipt]) -> list[Receipt]:
    """Add up the receipts that are of one kind."""
    log = Log()
    for receipt in receipts:
        log._add(Kind(receipt), receipt.calls, receipt.error)
    return log.receipts


def grouped(receipts: Iterable[Receipt], key: Callable[[Receipt], Hashable]) -> list[list[Receipt]]:
    groups: dict[Hashable, list[Receipt]] = {}
    for receipt in receipts:
        groups.setdefault(key(receipt), []).append(receipt)
    return list(groups.values())


def folded(receipts: list[Receipt]) -> Receipt:
    """One receipt to show for several. Its module is a pattern, such as `layers.*.attn`."""
    options = {
        name: value if all(it.options.get(name) == value for it in receipts) else "various"
        for name, value in receipts[0].options.items()
    }
    return replace(
        receipts[0],
        calls=sum(it.calls for it in receipts),
        module=pattern_of(it.module for it in receipts if it.module),
        options=options,
        error=reduce(worse, (it.error for it in receipts)),
    )


def pattern_of(modules: Iterable[str]) -> str | None:
    """The start and the end that the paths share, and how many paths there are."""
    paths = [it.split(".") for it in dict.fromkeys(modules)]
    if len(paths) < 2:
        return ".".join(paths[0]) if paths else None
    start = _shared_start(paths)
    end = _shared_start([it[len(start) :][::-1] for it in paths])[::-1]
    return f"{'.'.join([*start, '*', *end])} ({len(paths)} modules)"


def _shared_start(paths: list[list[str]]) -> list[str]:
    return [it[0] for it in takewhile(lambda it: len(set(it)) == 1, zip(*paths, strict=False))]


def gaps(remarks: list[Remark]) -> Iterator[str]:
    """A sentence for each place where the receipts may fall short of what ran."""
    for remark in remarks:
        if remark.code == "fault":
            yield f"the observer failed, so calls may be missing: {remark.subject}"
        elif remark.code == "unseen":
            yield f"not seen: {remark.subject}"
    if modules := pattern_of(it.subject for it in remarks if it.code == "softmax"):
        yield f"not counted: a softmax in {modules}, which may be attention written by hand"


def _all_but_the_layer(receipt: Receipt) -> Hashable:
    """Some models give each layer a scale of its own."""
    options = {name: name == "softmax_scale" or it for name, it in receipt.options.items()}
    outermost = receipt.module and re.sub(r"\d+", "", receipt.module.partition(".")[0])
    return Kind(replace(receipt, module=outermost, options=options)).key
