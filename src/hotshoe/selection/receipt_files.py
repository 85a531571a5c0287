"""The file that each process keeps in HOTSHOE_RECEIPTS. docs/receipts.md gives its form."""

import json
import multiprocessing.util
import os
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from hotshoe.core.errors import InputError

FORMAT_VERSION = 1
_SECONDS_BETWEEN_WRITES = 1.0

Contents = Callable[[], list[dict[str, object]]]


class ReceiptFile:
    """New kinds are written at once; counts follow about once a second, and at exit."""

    def __init__(self, folder: str) -> None:
        # Containers that share a folder can share process ids too.
        name = f"receipts-{os.getpid()}-{uuid.uuid4().hex[:8]}.json"
        self.path = Path(folder).expanduser().absolute() / name
        self._lock = threading.Lock()
        self._unwritten: Contents | None = None
        self._due = 0.0
        # Unlike atexit, this also runs when a multiprocessing worker ends.
        multiprocessing.util.Finalize(None, self._write_at_exit, exitpriority=0)

    def update(self, contents: Contents, urgent: bool) -> None:
        with self._lock:
            self._unwritten = contents
            if urgent or time.monotonic() >= self._due:
                self._write(contents)

    def _write(self, contents: Contents) -> None:
        document = {"version": FORMAT_VERSION, "pid": os.getpid(), "receipts": contents()}
        draft = self.path.with_suffix(".part")
        self._due = 0.0  # if this write fails, every later call tries again
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(document, indent=1), encoding="utf-8")
            draft.replace(self.path)  # a reader never sees half a file
        except OSError as error:
            raise InputError(
                f"HOTSHOE_RECEIPTS names {self.path.parent}, which cannot be written: {error}"
            ) from error
        self._unwritten = None
        self._due = time.monotonic() + _SECONDS_BETWEEN_WRITES

    def _write_at_exit(self) -> None:
        with self._lock:
            if self._unwritten is not None and self.path.parent.is_dir():
                self._write(self._unwritten)


_files: dict[tuple[str, int], ReceiptFile] = {}


def file_in(folder: str) -> ReceiptFile:
    """This process's file. A forked child gets its own."""
    key = (folder, os.getpid())
    return _files.get(key) or _files.setdefault(key, ReceiptFile(folder))
