"""Runs a program under a watch, for `hotshoe watch` and `hotshoe run`."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from hotshoe.core.errors import InputError
from hotshoe.observe import folders, processes
from hotshoe.observe.log import NO_KNOWN_KERNEL, Log
from hotshoe.observe.processes import Setting
from hotshoe.observe.watch import modules_among

_TERMINAL_SIGNALS = ("SIGINT", "SIGQUIT")
_FORWARDED_SIGNALS = (*_TERMINAL_SIGNALS, "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


class Outcome(NamedTuple):
    status: int  # As in a shell, this is 128 + n after signal n.
    log: Log  # of all the program's processes


def run(
    command: Sequence[str],
    environment: Mapping[str, str],
    names: Sequence[str] = (),
    limit: float | None = None,
) -> Outcome:
    """Run the command, and wait for it to exit. `names` are expected; `limit` is the audit's."""
    log = Log()
    log._when_empty = NO_KNOWN_KERNEL
    with (
        tempfile.TemporaryDirectory(prefix="hotshoe-watch-", ignore_cleanup_errors=True) as folder,
        folders.growth(folder, (), log),
    ):
        settings = [*processes.current_settings(), Setting(folder, limit, modules_among(names))]
        watched = {**environment, **processes.with_settings(environment, settings)}
        try:
            # Inherited descriptors stay open, for an argument such as the shell's <(...).
            child = subprocess.Popen(command, env=watched, close_fds=False)
        except OSError as error:
            raise InputError(f"{command[0]!r} cannot be started: {error.strerror}") from error
        with _forwarding_signals(child):
            status = child.wait()
    return Outcome(128 - status if status < 0 else status, log)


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
