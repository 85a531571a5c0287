"""The file that each process keeps in HOTSHOE_RECEIPTS. docs/receipts.md gives its form."""

import contextlib
import json
import multiprocessing.util
import os
import threading
import uuid
from collections.abc import Callable

from hotshoe.core.environment import expanded
from hotshoe.core.errors import InputError

FORMAT_VERSION = 1
_SECONDS_TO_SETTLE = 1.0

_END = b"\n]}\n"

Entry = dict[str, object]
Contents = Callable[[], list[Entry]]


class ReceiptFile:
    """A call is written at once if it is of a new kind or the file is settled.

    The file is then unsettled, until the calls that follow are written a second later or at exit.
    A new kind is appended to an unsettled file, so that the cost stays linear in the kinds.
    """

    def __init__(self, folder: str) -> None:
        # Containers that share a folder can share process ids too.
        name = f"receipts-{os.getpid()}-{uuid.uuid4().hex[:8]}.json"
        self.path = expanded(folder).absolute() / name
        self._lock = threading.Lock()
        self._unsettled: Contents | None = None
        # Unlike atexit, this also runs when a multiprocessing worker ends.
        multiprocessing.util.Finalize(None, self._settle, exitpriority=0)

    def update(self, count: Callable[[], Entry | None], contents: Contents) -> None:
        """`count` adds a call to the `contents`, and returns its receipt if the kind is new."""
        with self._lock:
            new = count()
            before, self._unsettled = self._unsettled, None  # after a failure, every call retries
            if before is None or (new is not None and not self._append(new)):
                self._write(contents, settled=False)
            self._unsettled = contents
            if before is None:
                timer = threading.Timer(_SECONDS_TO_SETTLE, self._settle)
                timer.daemon = True
                with contextlib.suppress(RuntimeError):  # Python is exiting
                    timer.start()

    def _settle(self) -> None:
        with self._lock, contextlib.suppress(InputError):  # the next call reports it
            contents, self._unsettled = self._unsettled, None
            if contents is not None and self.path.parent.is_dir():
                self._write(contents, settled=True)

    def _append(self, entry: Entry) -> bool:
        """One write puts it in place of the closing brackets. Returns whether that worked."""
        text = f",\n{json.dumps(entry)}".encode() + _END
        try:
            with self.path.open("r+b", buffering=0) as file:
                file.seek(-len(_END), os.SEEK_END)
                return file.write(text) == len(text)
        except OSError:  # the file was removed, or the disk is full: `_write` mends or reports it
            return False

    def _write(self, contents: Contents, settled: bool) -> None:
        header = json.dumps({"version": FORMAT_VERSION, "pid": os.getpid(), "settled": settled})
        entries = ",\n".join(map(json.dumps, contents()))
        text = f'{header[:-1]}, "receipts": [\n{entries}'.encode() + _END
        draft = self.path.with_suffix(".part")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(text)
            draft.replace(self.path)  # a reader never sees half a file
        except (OSError, ValueError) as error:
            raise InputError(
                f"HOTSHOE_RECEIPTS names {self.path.parent}, which cannot be written: {error}"
            ) from error


_files: dict[tuple[str, int], ReceiptFile] = {}


def file_in(folder: str) -> ReceiptFile:
    """This process's file. A forked child gets its own."""
    key = (folder, os.getpid())
    return _files.get(key) or _files.setdefault(key, ReceiptFile(folder))
