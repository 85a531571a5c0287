"""Receipts, the logs that collect them, and the file that holds them. See docs/receipts.md.

`import hotshoe` imports this module, so it must not import torch.
"""

import contextlib
import functools
import json
import multiprocessing.util
import os
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hotshoe.core.environment import expanded, receipts_folder
from hotshoe.core.errors import InputError
from hotshoe.core.request import GEOMETRY, Request

if TYPE_CHECKING:
    from hotshoe.core.call import Call, Result

FILE_PATTERN = "receipts-*.json"
_FORMAT_VERSION = 1
_FILE_END = b"\n]}\n"
_MAX_FILE_BYTES = 2**26
_SECONDS_TO_SETTLE = 1.0
_UNKNOWN_GEOMETRY: dict[str, Any] = dict(zip(GEOMETRY, ("", "", 0, 0, 0, 0), strict=True))

# A watcher is given a call, its module's path and a function that runs it, and returns the result.
Watcher = Callable[["Call", str | None, Callable[[], "Result"]], "Result"]


@dataclass(frozen=True)
class Receipt:
    """A count of the calls that ran one kernel, and differed only in their lengths and values."""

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


# The kinds of evidence for a receipt, which say how its calls were seen. Reports hold them.
THIS_PROCESS = "receipts"
OTHER_PROCESS = "receipts of another process"
PROFILER = "the profiler"
PYTHON_CALL = "its Python function"

Seen = list[tuple[str, Receipt]]  # each receipt, after the kind of evidence for it


def without_geometry(provider: str, build: str, calls: int, module: str | None) -> Receipt:
    """A receipt for calls whose arguments are unknown, such as those that a profiler saw."""
    return Receipt(provider, build, calls, module, **_UNKNOWN_GEOMETRY, options={}, captured=False)


def kind_of(receipt: Receipt) -> str:
    """A key that is equal for receipts that differ only in their counts."""
    return repr(vars(receipt) | {"calls": 0})


class Log:
    """The receipts that `record` collects."""

    def __init__(self) -> None:
        self._first: dict[str, Receipt] = {}  # by kind, as are the counts
        self._calls: Counter[str] = Counter()
        self._lock = threading.Lock()

    @property
    def receipts(self) -> list[Receipt]:
        """One receipt for each kind of call, in the order of their first calls."""
        with self._lock:
            counted = [(self._first[kind], calls) for kind, calls in self._calls.items()]
        return [replace(it, calls=calls, options=dict(it.options)) for it, calls in counted]

    def __str__(self) -> str:
        return "\n".join(map(str, self.receipts)) or "no attention calls"

    def _add(self, receipt: Receipt, kind: str | None = None) -> bool:
        """Count the receipt's calls, and return whether their kind is new."""
        kind = kind or kind_of(receipt)
        with self._lock:
            self._first.setdefault(kind, receipt)
            self._calls[kind] += receipt.calls
            return self._calls[kind] == receipt.calls


def merged(receipts: Iterable[Receipt]) -> list[Receipt]:
    """Add up the receipts that are of one kind."""
    log = Log()
    for receipt in receipts:
        log._add(receipt)
    return log.receipts


# The watcher, if there is one, runs each eager call of this thread or task.
watcher: ContextVar[Watcher | None] = ContextVar("hotshoe.watcher", default=None)
# Each listener is given the receipt of every call in the process, on the thread that made it.
listeners: list[Callable[[Receipt], None]] = []
_logs: ContextVar[tuple[Log, ...]] = ContextVar("hotshoe.record", default=())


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
    return bool(_logs.get() or listeners) or receipts_folder() is not None


def note(provider: str, build: str, request: Request, module: str | None, captured: bool) -> None:
    """Give the receipt of one call to every open log, every listener and the process's file."""
    receipt, kind = _one_call(provider, build, request, module, captured)
    for log in _logs.get():
        log._add(receipt, kind)
    for listener in tuple(listeners):  # another thread may change the list
        listener(receipt)
    folder = receipts_folder()
    if folder is not None:
        writer_for(folder).add(receipt, kind)


@functools.lru_cache(maxsize=4096)  # making a receipt takes as long as a small attention call
def _one_call(
    provider: str, build: str, request: Request, module: str | None, captured: bool
) -> tuple[Receipt, str]:
    geometry = {name: getattr(request, name) for name in GEOMETRY}
    receipt = Receipt(
        provider, build, 1, module, **geometry, options=request.options, captured=captured
    )
    return receipt, kind_of(receipt)


class FileWriter:
    """Keeps the receipts of all this process's threads in one file.

    The first call rewrites the file as unsettled. A second later, or at exit, it is rewritten as
    settled, with the counts so far. In between, only new kinds are written, and they are appended,
    so that the cost stays linear in the number of kinds.
    """

    def __init__(self, folder: str) -> None:
        # Containers that share a folder can share process ids too.
        name = f"receipts-{os.getpid()}-{uuid.uuid4().hex[:8]}.json"
        self.path = expanded(folder).absolute() / name
        self._log = Log()
        self._lock = threading.Lock()
        self._is_unsettled = False
        # Unlike atexit, this also runs when a multiprocessing worker ends.
        multiprocessing.util.Finalize(None, self._settle, exitpriority=0)

    def add(self, receipt: Receipt, kind: str) -> None:
        with self._lock:
            is_new = self._log._add(receipt, kind)
            # If the write fails, the flag stays cleared, so that every later call tries again.
            was_unsettled, self._is_unsettled = self._is_unsettled, False
            if not was_unsettled or (is_new and not self._append(receipt)):
                self._write(settled=False)
            self._is_unsettled = True
            if not was_unsettled:
                timer = threading.Timer(_SECONDS_TO_SETTLE, self._settle)
                timer.daemon = True
                with contextlib.suppress(RuntimeError):  # Python is exiting
                    timer.start()

    def _settle(self) -> None:
        with self._lock, contextlib.suppress(InputError):  # the next call reports the error
            was_unsettled, self._is_unsettled = self._is_unsettled, False
            if was_unsettled and self.path.parent.is_dir():
                self._write(settled=True)

    def _append(self, receipt: Receipt) -> bool:
        """Write the receipt over the closing brackets, and return whether that worked."""
        text = f",\n{json.dumps(vars(receipt))}".encode() + _FILE_END
        try:
            with self.path.open("r+b", buffering=0) as file:
                file.seek(-len(_FILE_END), os.SEEK_END)
                return file.write(text) == len(text)
        except OSError:  # the file was removed, or the disk is full: `_write` mends or reports it
            return False

    def _write(self, settled: bool) -> None:
        header = json.dumps({"version": _FORMAT_VERSION, "pid": os.getpid(), "settled": settled})
        entries = ",\n".join(json.dumps(vars(receipt)) for receipt in self._log.receipts)
        text = f'{header[:-1]}, "receipts": [\n{entries}'.encode() + _FILE_END
        draft = self.path.with_suffix(".part")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(text)
            draft.replace(self.path)  # a reader never sees half a file
        except (OSError, ValueError) as error:
            raise InputError(
                f"HOTSHOE_RECEIPTS names {self.path.parent}, which cannot be written: {error}"
            ) from error


_writers: dict[tuple[str, int], FileWriter] = {}


def writer_for(folder: str) -> FileWriter:
    """The writer of this process's file in `folder`. A forked child gets its own."""
    key = (folder, os.getpid())
    return _writers.get(key) or _writers.setdefault(key, FileWriter(folder))


class FileContents(NamedTuple):
    receipts: list[Receipt]
    is_settled: bool  # the counts include every call that the process had made


def read_file(path: Path) -> FileContents:
    """Read what a `FileWriter` wrote, or raise `InputError`."""
    try:
        if not path.is_file() or path.stat().st_size > _MAX_FILE_BYTES:
            raise ValueError(f"it is not a regular file of up to {_MAX_FILE_BYTES >> 20} MiB")
        document = json.loads(path.read_bytes())
        if document["version"] != _FORMAT_VERSION:
            raise ValueError(f"the file's version is not {_FORMAT_VERSION}")
        if not isinstance(document["receipts"], list):
            raise ValueError("the field 'receipts' is not a list")
        receipts = merged(map(_from_json, document["receipts"]))
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"the field {error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{path} cannot be read as receipts: {cause}") from error
    return FileContents(receipts, document.get("settled") is not False)


def _from_json(entry: Any) -> Receipt:
    """Only the fields that prove which kernel ran are required. Unknown fields are ignored."""
    provider, build, module, calls = (entry[it] for it in ("provider", "build", "module", "calls"))
    texts = (provider, build, "" if module is None else module)
    if not all(isinstance(it, str) for it in texts) or type(calls) is not int or calls < 1:
        raise ValueError("a receipt's provider, build, module or calls is malformed")
    given = entry["options"] if isinstance(entry.get("options"), dict) else {}
    options = {name: tuple(it) if isinstance(it, list) else it for name, it in given.items()}
    others = {name: entry[name] for name in (*GEOMETRY, "captured") if name in entry}
    return replace(without_geometry(provider, build, calls, module), options=options, **others)
