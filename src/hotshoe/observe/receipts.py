"""The proof of what ran: one receipt for each kind of call."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hotshoe.core.environment import receipts_folder
from hotshoe.core.request import GEOMETRY, Request
from hotshoe.observe import receipt_files

if TYPE_CHECKING:
    from hotshoe.core.call import Call, Result

# A kind of call: the arguments of `note`.
_Kind = tuple[str, str, Request, str | None, bool]
# It gets a call, the path of its module, and a function that runs the call. It returns the result.
Watcher = Callable[["Call", str | None, Callable[[], "Result"]], "Result"]


@dataclass(frozen=True)
class Receipt:
    """`calls` calls that differed only in their lengths and values."""

    provider: str
    build: str
    calls: int
    module: str | None  # the caller's path in an attached model
    device: str
    dtype: str
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    options: dict[str, object]  # those that differ from their defaults
    captured: bool  # into a CUDA graph, whose replays are not counted

    def __str__(self) -> str:
        geometry = (self.heads, self.kv_heads, self.head_dim, self.value_dim)
        known = {name: value for name, value in self.options.items() if name in Request._fields}
        request = Request(self.device, self.dtype, *geometry, **known)
        calls = f"{self.calls} call{'' if self.calls == 1 else 's'}"
        place = f" in {self.module}" if self.module else ""
        captured = " captured in a CUDA graph" if self.captured else ""
        return f"{self.provider} ({self.build}): {calls}{place}{captured}; {request}"


class Log:
    """What `record` collects."""

    def __init__(self) -> None:
        self._calls: Counter[_Kind] = Counter()
        self._lock = threading.Lock()

    @property
    def receipts(self) -> list[Receipt]:
        """In the order of their first calls."""
        with self._lock:
            counted = list(self._calls.items())
        return [_receipt(kind, calls) for kind, calls in counted]

    def __str__(self) -> str:
        return "\n".join(map(str, self.receipts)) or "no attention calls"

    def _count(self, kind: _Kind) -> bool:
        """Whether the kind is new."""
        with self._lock:
            self._calls[kind] += 1
            return self._calls[kind] == 1


watcher: ContextVar[Watcher | None] = ContextVar("hotshoe.watcher", default=None)  # of eager calls
_logs: ContextVar[tuple[Log, ...]] = ContextVar("hotshoe.record", default=())
_process_logs: dict[receipt_files.ReceiptFile, Log] = {}


@contextlib.contextmanager
def record() -> Iterator[Log]:
    """Collect a receipt for each kind of call that this thread or task makes in the block."""
    log = Log()
    outer = _logs.set((*_logs.get(), log))
    try:
        yield log
    finally:
        _logs.reset(outer)


def are_wanted() -> bool:
    return bool(_logs.get()) or receipts_folder() is not None


def note(provider: str, build: str, request: Request, module: str | None, captured: bool) -> None:
    """Count one call in every log that is open."""
    kind = provider, build, request, module, captured
    for log in _logs.get():
        log._count(kind)
    folder = receipts_folder()
    if folder is not None:
        file = receipt_files.file_in(folder)
        own = process_log(file)
        file.update(
            lambda: vars(_receipt(kind, 1)) if own._count(kind) else None,
            lambda: [vars(receipt) for receipt in own.receipts],
        )


def process_log(file: receipt_files.ReceiptFile) -> Log:
    """The calls of all threads, which `file` shows up to a second late."""
    return _process_logs.get(file) or _process_logs.setdefault(file, Log())


def _receipt(kind: _Kind, calls: int) -> Receipt:
    provider, build, request, module, captured = kind
    geometry = {name: getattr(request, name) for name in GEOMETRY}
    return Receipt(
        provider, build, calls, module, **geometry, options=request.options, captured=captured
    )
