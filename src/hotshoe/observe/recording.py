"""Takes the receipt of a call to everyone who listens, and audits the call for those who ask.

`record` and HOTSHOE_RECEIPTS hear of hotshoe's calls. A watcher hears of stock calls too.
"""

import collections
import contextlib
import functools
import logging
import os
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hotshoe.core.environment import audit_setting, receipts_folder
from hotshoe.core.request import GEOMETRY, Request
from hotshoe.observe import files, kernels, places
from hotshoe.observe.audit import Audit, audit_for, checked_limit, is_wrong
from hotshoe.observe.log import Log
from hotshoe.observe.places import Place
from hotshoe.observe.receipts import Kind, Receipt, Remark

if TYPE_CHECKING:
    from torch import Tensor

    from hotshoe.core.call import Call

# Gives a finished call in hotshoe's terms, with its output, or None if no `Call` means the same.
Translate = Callable[[], "tuple[Call, Tensor] | None"]
# Is shown each call that a watch sees, and returns the output that the model gets.
Inspect = Callable[[Receipt, Translate, "Tensor"], "Tensor"]


class Listener(NamedTuple):
    add: Callable[[Kind, int, float | None], object]  # takes the calls to count, and their error
    audit: Audit | None
    remark: Callable[[Remark], None] = lambda remark: None
    inspect: Inspect | None = None


# A call that is yet to be counted: for whom, its kind, and its error.
Entry = tuple[Sequence[Listener], Kind, float | None]


class Tally:
    """What a watch knows of one thread."""

    __slots__ = ("calls", "is_in_graph", "latest", "open", "providers")

    def __init__(self) -> None:
        self.calls = 0  # counted so far, by which a function sees that it passed its work on
        self.open: Any = None  # the innermost stock function or op that is running
        self.is_in_graph = False  # a compiled graph is running, which counts its own softmaxes
        self.latest: collections.deque[Entry] = collections.deque(maxlen=8)  # of stock calls
        self.providers: dict[str, int] = collections.defaultdict(int)  # the stock calls of each


class _Thread(threading.local):
    def __init__(self) -> None:
        self.tally = Tally()


thread = _Thread()
watchers: tuple[Listener, ...] = ()  # of the whole process
_records: ContextVar[tuple[Listener, ...]] = ContextVar("hotshoe.record", default=())
_faults: dict[str, str] = {}  # the first message from each line, so that their number is bounded


@contextlib.contextmanager
def record(audit: bool | float = False) -> Iterator[Log]:
    """Collect a receipt for each kind of call that this thread or task makes in the block.

    With `audit`, a few rows of some calls are computed again, for `Receipt.error`. If it is a
    number, a larger error raises `ConformanceError`.
    """
    log = Log()
    outer = _records.set((*_records.get(), Listener(log._add, audit_for(checked_limit(audit)))))
    try:
        yield log
    finally:
        _records.reset(outer)


def is_wanted() -> bool:
    return bool(_records.get() or watchers or receipts_folder() or audit_setting())


@functools.lru_cache(maxsize=4096)  # making a kind takes as long as a small attention call
def kind_of_own(
    provider: str,
    build: str,
    request: Request,
    module: str | None,
    captured: bool,
    note: str | None = None,
    approximate: bool = False,
) -> Kind:
    geometry = (getattr(request, name) for name in GEOMETRY)
    receipt = Receipt(provider, build, 0, module, *geometry, request.options, captured, note)  # type: ignore[call-arg]
    return Kind(replace(receipt, approximate=approximate))


def own_call(kind: Kind, call: "Call", out: "Tensor") -> tuple[list[Entry], "Tensor"]:
    """The entries for an eager call of hotshoe's, and the output that the model gets."""
    entries = entries_for(kind)
    for number, (listeners, placed, _) in enumerate(entries):
        if _is_due(listeners, placed, *call.longest()):
            entries[number] = listeners, placed, audited(lambda: (call, out))
    if len(entries) == 1:
        return entries, out
    return entries, inspected(entries[1][1].receipt, lambda: (call, out), out)


def compiled_call(kind: Kind) -> None:
    """Count a call of hotshoe's in compiled code, where its kernel may have passed for stock."""
    for entry in reversed(thread.tally.latest if watchers else ()):
        listeners, stock, error = entry
        if kernels.is_same_call(kind.receipt, stock.receipt):
            thread.tally.latest.remove(entry)
            for listener in listeners:
                listener.add(stock, -1, None)
            return count(entries_for(kind, error))
    return count(entries_for(kind))


def entries_for(kind: Kind, error: float | None = None) -> list[Entry]:
    """One entry for the recorders, and one for the watchers, which also learn the call's place."""
    listeners = _records.get()
    if (folder := receipts_folder()) or audit_setting():
        listeners += (_of_environment(folder, audit_setting(), os.getpid()),)
    entries: list[Entry] = [(listeners, kind, error)]
    if watchers:
        thread.tally.calls += 1
        try:
            entries.append((watchers, _placed(kind, places.here()), error))
        except Exception as fault:
            note_fault(fault)
    return entries


def count(entries: Iterable[Entry]) -> None:
    """Count the calls, and only then raise for an error that is past an audit's limit."""
    failure = None
    for listeners, kind, error in entries:
        for add, audit, _, _ in listeners:
            add(kind, 1, None if audit is None else error)
            if error is not None and audit is not None and error > audit.limit:
                failure = audit.failure(kind.receipt, str(_place_of(kind.receipt)), error)
    if failure is not None:
        raise failure


def _is_due(listeners: Sequence[Listener], kind: Kind, queries: int, keys: int) -> bool:
    """Whether any listener's audit samples this call. Each of them has to count it."""
    return any([it.audit.is_due(kind, queries, keys) for it in listeners if it.audit])  # noqa: C419


def audited(translate: Translate) -> float | None:
    try:
        from hotshoe.observe import rows

        with rows.unobserved():
            computed = translate()
            return None if computed is None else rows.error_of(*computed)
    except Exception as fault:
        note_fault(fault)
        return None


def inspected(receipt: Receipt, translate: Translate, out: "Tensor") -> "Tensor":
    for listener in watchers:
        if listener.inspect is not None:
            out = listener.inspect(receipt, translate, out)
    return out


def remark(code: Any, subject: str, detail: str = "") -> None:
    for listener in watchers:
        listener.remark(Remark(code, subject, detail))


def note_fault(fault: Exception) -> None:
    """A fault of ours must not end the program, and must not pass in silence."""
    frame = traceback.extract_tb(fault.__traceback__)[-1]
    text = f"{type(fault).__name__} in {Path(frame.filename).name}:{frame.lineno}"
    if text not in _faults and not watchers:
        logging.getLogger("hotshoe").warning("the audit failed: %s: %s", text, fault)
    remark("fault", _faults.setdefault(text, f"{text}: {fault}"[:500]))


@contextlib.contextmanager
def faults_noted() -> Iterator[None]:
    try:
        yield
    except Exception as fault:
        note_fault(fault)


@functools.lru_cache(maxsize=4096)
def _placed(kind: Kind, place: Place) -> Kind:
    module = kind.receipt.module or place.module
    return Kind(replace(kind.receipt, module=module, component=place.component))


def _place_of(receipt: Receipt) -> Place:
    return Place(receipt.component, receipt.module) if receipt.module else places.here()


@functools.cache
def _of_environment(folder: str | None, audit: str | None, pid: int) -> Listener:
    """`audit` and `pid` only key the cache."""
    add = _warn_if_wrong if folder is None else files.writer_for(folder).add
    return Listener(add, audit_for(checked_limit(False)))


def _warn_if_wrong(kind: Kind, calls: int, error: float | None) -> None:
    """HOTSHOE_AUDIT may be set where nothing collects receipts."""
    if error is not None and is_wrong(receipt := replace(kind.receipt, calls=1, error=error)):
        logging.getLogger("hotshoe").warning("the audit found a wrong answer: %s", receipt)
