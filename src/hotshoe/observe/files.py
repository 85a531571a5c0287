"""The files in which a process keeps its receipts for others to read. See docs/receipts.md."""

import contextlib
import functools
import json
import mmap
import os
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from hotshoe.core.environment import expanded
from hotshoe.core.errors import InputError
from hotshoe.core.request import GEOMETRY
from hotshoe.observe.log import Log, merged
from hotshoe.observe.receipts import (
    FORMAT_VERSION,
    Kind,
    Receipt,
    Remark,
    to_json,
    without_geometry,
    worse,
)

FILE_PATTERN = "receipts-*.json"
REMARK_PATTERN = "remark-*.json"
_FILE_END = b"\n]}\n"
_MAX_FILE_BYTES = 2**26
_SECONDS_TO_SETTLE = 1.0
_MAPPED_BYTES = 2**16
_CALLS = b"%-20d"  # JSON allows spaces after a number, so a count can grow in place
_ERROR_WIDTH = 24


def own_stem() -> str:
    """How the names of this process's files begin."""
    return _stem(os.getpid())


@functools.cache
def _stem(pid: int) -> str:
    return f"receipts-{pid}-{os.urandom(4).hex()}"  # containers can share process ids


def _header(settled: bool) -> bytes:
    fields = json.dumps({"version": FORMAT_VERSION, "pid": os.getpid(), "settled": settled})
    return f'{fields[:-1]}, "receipts": [\n'.encode()


def _write_whole(path: Path, text: bytes) -> None:
    draft = path.with_suffix(".part")
    draft.write_bytes(text)
    draft.replace(path)  # a reader never sees half a file


class FileWriter:
    """Keeps the receipts of all this process's threads in one file, which may be on a network.

    The first call rewrites the file as unsettled. A second later, or at exit, it is rewritten as
    settled, with the counts so far. In between, only new kinds are written, and they are appended,
    so that the cost stays linear in the number of kinds.
    """

    def __init__(self, folder: str) -> None:
        import multiprocessing.util

        self.path = expanded(folder).absolute() / f"{own_stem()}.json"
        self._log = Log()
        self._lock = threading.Lock()
        self._is_unsettled = False
        # Unlike atexit, this also runs when a multiprocessing worker ends.
        multiprocessing.util.Finalize(None, self._settle, exitpriority=0)

    def add(self, kind: Kind, calls: int, error: float | None) -> None:
        with self._lock:
            is_new = self._log._add(kind, calls, error)
            # If the write fails, the flag stays cleared, so that every later call tries again.
            was_unsettled, self._is_unsettled = self._is_unsettled, False
            if not was_unsettled or (
                is_new and not self._append(replace(kind.receipt, calls=calls, error=error))
            ):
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
        text = f",\n{to_json(vars(receipt))}".encode() + _FILE_END
        try:
            with self.path.open("r+b", buffering=0) as file:
                file.seek(-len(_FILE_END), os.SEEK_END)
                return file.write(text) == len(text)
        except OSError:  # the file was removed, or the disk is full: `_write` mends or reports it
            return False

    def _write(self, settled: bool) -> None:
        entries = ",\n".join(to_json(vars(receipt)) for receipt in self._log.receipts)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            _write_whole(self.path, _header(settled) + entries.encode() + _FILE_END)
        except (OSError, ValueError) as error:
            raise InputError(
                f"HOTSHOE_RECEIPTS names {self.path.parent}, which cannot be written: {error}"
            ) from error


_writers: dict[tuple[str, int], FileWriter] = {}


def writer_for(folder: str) -> FileWriter:
    """The writer of this process's file in `folder`. A forked child gets its own."""
    key = (folder, os.getpid())
    return _writers.get(key) or _writers.setdefault(key, FileWriter(folder))


class MappedWriter:
    """Keeps a watched process's receipts in files of the same format, mapped into memory.

    Each call changes its count in place, so the counts are exact even after a SIGKILL, and no
    thread is added to the program. Only this machine sees such changes at once.
    """

    # Closing a map closes a descriptor, which a program that closed all of its own may have reused.
    _maps: list[mmap.mmap] = []  # noqa: RUF012

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._counts: dict[str, list[Any]] = {}  # the map, the count's offset, calls and error
        self._remarks: set[Remark] = set()
        self._map: mmap.mmap | None = None
        self._end = 0  # where the closing brackets are in the newest map
        self._lock = threading.Lock()

    def add(self, kind: Kind, calls: int, error: float | None) -> None:
        with self._lock:
            count = self._counts.get(kind.key) or self._new_count(kind)
            count[2] += calls
            count[0][count[1] : count[1] + 20] = _CALLS % count[2]
            if error is not None:
                count[3], end = worse(count[3], error), count[1] - len(b', "calls": ')
                text = repr(count[3]).replace("inf", "1e999").ljust(_ERROR_WIDTH)
                count[0][end - _ERROR_WIDTH : end] = text.encode()

    def remark(self, remark: Remark) -> None:
        with self._lock:
            if remark not in self._remarks:
                self._remarks.add(remark)
                name = f"remark-{own_stem()}-{len(self._remarks):04}.json"
                _write_whole(self._folder / name, json.dumps(remark).encode())

    def give_up(self) -> None:
        """Leave an empty remark, which even a full disk takes. It reads as a fault."""
        with contextlib.suppress(OSError):  # the watch has ended, and its folder is gone
            (self._folder / f"remark-{own_stem()}-lost.json").touch()

    def _new_count(self, kind: Kind) -> list[Any]:
        fields = {n: it for n, it in vars(kind.receipt).items() if n not in ("error", "calls")}
        start = f'{json.dumps(fields)[:-1]}, "error": {"null":{_ERROR_WIDTH}}, "calls": '.encode()
        entry = start + _CALLS % 0 + b"}"
        if self._map is None or self._end + len(b",\n" + entry + _FILE_END) > len(self._map):
            self._map, self._end = self._new_file(_header(settled=True) + entry)
        else:
            text = b",\n" + entry + _FILE_END
            self._map[self._end : self._end + len(text)] = text
            self._end += len(text) - len(_FILE_END)
        self._counts[kind.key] = [self._map, self._end - len(entry) + len(start), 0, None]
        return self._counts[kind.key]

    def _new_file(self, text: bytes) -> tuple[mmap.mmap, int]:
        path = self._folder / f"{own_stem()}-{len(self._maps):04}.json"
        _write_whole(path, (text + _FILE_END).ljust(_MAPPED_BYTES))
        with path.open("r+b") as file:
            self._maps.append(mmap.mmap(file.fileno(), 0))
        return self._maps[-1], len(text)


class FileContents(NamedTuple):
    receipts: list[Receipt]
    is_settled: bool  # the counts include every call that the process had made


def read_file(path: Path) -> FileContents:
    """Read what either writer wrote, or raise `InputError`."""
    try:
        if not path.is_file() or path.stat().st_size > _MAX_FILE_BYTES:
            raise ValueError(f"it is not a regular file of up to {_MAX_FILE_BYTES >> 20} MiB")
        document = json.loads(path.read_bytes())
        if document["version"] != FORMAT_VERSION:
            raise ValueError(f"the file's version is not {FORMAT_VERSION}")
        if not isinstance(document["receipts"], list):
            raise ValueError("the field 'receipts' is not a list")
        receipts = merged(map(_from_json, document["receipts"]))
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"the field {error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{path} cannot be read as receipts: {cause}") from error
    return FileContents(receipts, document.get("settled") is not False)


def read_remark(path: Path) -> Remark:
    try:
        return Remark(*json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return Remark("fault", f"a process could not write to {path.parent}")


def _from_json(entry: Any) -> Receipt:
    """Only the fields that prove which kernel ran are required. Unknown fields are ignored."""
    provider, build, module, calls = (entry[it] for it in ("provider", "build", "module", "calls"))
    texts = (provider, build, "" if module is None else module)
    if not all(isinstance(it, str) for it in texts) or type(calls) is not int or calls < 0:
        raise ValueError("a receipt's provider, build, module or calls is malformed")
    given = entry["options"] if isinstance(entry.get("options"), dict) else {}
    options = {name: tuple(it) if isinstance(it, list) else it for name, it in given.items()}
    optional = (*GEOMETRY, "captured", "note", "component", "compiled", "approximate")
    others = {name: entry[name] for name in optional if name in entry}
    error = None if entry.get("error") is None else float(entry["error"])
    known = without_geometry(provider, build, calls, module)
    return replace(known, options=options, error=error, **others)
