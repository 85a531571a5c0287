"""Runs a Python program in a child process that has the stand-in, and collects its receipts."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from hotshoe.compat._importing import python_path
from hotshoe.core.environment import expanded, receipts_folder
from hotshoe.core.errors import InputError
from hotshoe.observe.receipts import FILE_PATTERN, Receipt, merged, read_file

_TERMINAL_SIGNALS = ("SIGINT", "SIGQUIT")
_FORWARDED_SIGNALS = (*_TERMINAL_SIGNALS, "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


class Outcome(NamedTuple):
    status: int  # As in a shell, this is 128 + n after signal n.
    receipts: list[Receipt]  # summed over the program's processes
    unreadable: list[Path]  # the receipts files that could not be read


def run(arguments: Sequence[str], backend: str | None, only: str | None) -> Outcome:
    """Run the interpreter with these command-line `arguments`, and wait for it to exit."""
    environment = os.environ | {"PYTHONPATH": python_path(os.environ, only)}
    if backend is not None:
        environment["HOTSHOE_BACKEND"] = backend
    with tempfile.TemporaryDirectory(prefix="hotshoe-run-", ignore_cleanup_errors=True) as scratch:
        # The caller's HOTSHOE_RECEIPTS is kept, because another program may be reading it.
        folder = expanded(receipts_folder() or scratch).absolute()
        environment["HOTSHOE_RECEIPTS"] = str(folder)
        earlier = set(folder.glob(FILE_PATTERN))
        # Inherited descriptors stay open, for an argument such as the shell's <(...).
        child = subprocess.Popen([sys.executable, *arguments], env=environment, close_fds=False)
        with _forwarding_signals(child):
            status = child.wait()
        files = sorted(set(folder.glob(FILE_PATTERN)) - earlier)
        return Outcome(128 - status if status < 0 else status, *_read(files))


@contextlib.contextmanager
def _forwarding_signals(child: "subprocess.Popen[bytes]") -> Iterator[None]:
    """Forward signals to the child, so that this process survives to report its receipts."""

    def forward(number: int, frame: object) -> None:
        if signal.Signals(number).name not in _TERMINAL_SIGNALS or not _is_foreground():
            child.send_signal(number)

    numbers = [getattr(signal, name) for name in _FORWARDED_SIGNALS if hasattr(signal, name)]
    handlers = {number: signal.signal(number, forward) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _is_foreground() -> bool:
    """In the foreground the child gets Ctrl-C itself, and a second would interrupt its cleanup."""
    if sys.platform == "win32":
        return True
    try:
        with Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _read(files: Iterable[Path]) -> tuple[list[Receipt], list[Path]]:
    """Return the sum of the files' receipts, and the files that cannot be read."""
    found, unreadable = [], []
    for file in files:
        try:
            found += read_file(file).receipts
        except InputError:
            unreadable.append(file)
    return merged(found), unreadable
