"""A Python program in a child process that has the stand-in, and the receipts that it leaves."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hotshoe.compat._importing import python_path
from hotshoe.core.environment import expanded, receipts_folder
from hotshoe.observe.receipts import Receipt

_FILES = "receipts-*.json"
_FROM_THE_KEYBOARD = ("SIGINT", "SIGQUIT")
_PASSED_ON = (*_FROM_THE_KEYBOARD, "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


class Outcome(NamedTuple):
    status: int  # as a shell gives it: 128 + n after signal n
    receipts: list[Receipt]  # of all its processes
    unreadable: list[Path]  # files of receipts


def run(arguments: Sequence[str], backend: str | None, only: str | None) -> Outcome:
    """`arguments` are Python's own."""
    environment = os.environ | {"PYTHONPATH": python_path(os.environ, only)}
    if backend is not None:
        environment["HOTSHOE_BACKEND"] = backend
    with tempfile.TemporaryDirectory(prefix="hotshoe-run-", ignore_cleanup_errors=True) as scratch:
        # The caller's folder stays in force: something may be watching it.
        folder = expanded(receipts_folder() or scratch).absolute()
        environment["HOTSHOE_RECEIPTS"] = str(folder)
        earlier = set(folder.glob(_FILES))
        # Inherited descriptors stay open, for an argument such as the shell's <(...).
        child = subprocess.Popen([sys.executable, *arguments], env=environment, close_fds=False)
        with _signals_passed_to(child):
            status = child.wait()
        files = sorted(set(folder.glob(_FILES)) - earlier)
        return Outcome(128 - status if status < 0 else status, *_summed(files))


@contextlib.contextmanager
def _signals_passed_to(child: "subprocess.Popen[bytes]") -> Iterator[None]:
    """The program decides what a signal means, and this process lives to report on it."""

    def pass_on(number: int, frame: object) -> None:
        if signal.Signals(number).name not in _FROM_THE_KEYBOARD or not _has_the_keyboard():
            child.send_signal(number)

    numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
    handlers = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _has_the_keyboard() -> bool:
    """Then Ctrl-C reaches the child by itself, and a second one would cut its cleanup short."""
    if sys.platform == "win32":
        return True
    try:
        with Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _summed(files: Iterable[Path]) -> tuple[list[Receipt], list[Path]]:
    kinds: dict[str, Receipt] = {}
    unreadable = []
    for file in files:
        try:
            found = [_receipt(**entry) for entry in json.loads(file.read_bytes())["receipts"]]
        except (OSError, ValueError, KeyError, TypeError):
            unreadable.append(file)
            continue
        for receipt in found:
            kind = repr(replace(receipt, calls=0))
            before = kinds[kind].calls if kind in kinds else 0
            kinds[kind] = replace(receipt, calls=before + receipt.calls)
    return list(kinds.values()), unreadable


def _receipt(options: dict[str, object], **fields: object) -> Receipt:
    restored = {name: tuple(it) if isinstance(it, list) else it for name, it in options.items()}
    return Receipt(options=restored, **fields)  # type: ignore[arg-type]
