"""Carries the known cause of a failure from a program's processes to `hotshoe run`.

Each process that fails leaves a remark with the watch that it runs under. This must not import
torch, since every process of the program imports it.
"""

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from hotshoe.compat._importing import add_finders
from hotshoe.core import stand_in
from hotshoe.observe import recording
from hotshoe.observe.receipts import Remark

# These say only that another process failed, which leaves its own remark.
_OF_A_CHILD = (
    "CalledProcessError",
    "ChildFailedError",
    "ProcessExitedException",
    "ProcessRaisedException",
)


def report_failures() -> None:
    """Arrange that this process, if it has the stand-in, remarks on the error that ends it."""
    if not stand_in.generations():
        return
    from multiprocessing.process import BaseProcess

    add_finders()
    # Python keeps an uncaught error here, whatever the program has made of `sys.excepthook`.
    atexit.register(lambda: _remark_on(getattr(sys, "last_value", None)))
    sys.exit = _reporting_exit(sys.exit)
    BaseProcess.run = _reporting_run(BaseProcess.run)  # type: ignore[method-assign]


def explanations(remarks: list[Remark]) -> list[str]:
    """The known causes of a failed run. If the first process failed itself, its error decides."""
    failures = [it for it in remarks if it.code == "failed"]
    of_the_first = [it for it in failures if it.detail == str(os.getpid())]
    return list(dict.fromkeys(it.subject for it in of_the_first[-1:] or failures if it.subject))


def _remark_on(error: BaseException | None) -> None:
    if not isinstance(error, Exception) or type(error).__name__ in _OF_A_CHILD:
        return
    with contextlib.suppress(Exception):  # A missing hint must not hide the program's own error.
        from hotshoe.compat._causes import cause_of

        recording.remark("failed", str(cause_of(error) or ""), str(os.getppid()))


def _reporting_exit(leave: Callable[..., Any]) -> Callable[..., Any]:
    """Hydra, torch's `spawn` and many programs catch an error, print it, and call `sys.exit`."""

    @functools.wraps(leave)
    def exit(status: object = None, /) -> Any:
        if status is not None and status != 0:
            _remark_on(sys.exc_info()[1])
        return leave(status)

    return exit


def _reporting_run(run: Callable[..., None]) -> Callable[..., None]:
    """A process of multiprocessing prints its own error, and runs no `atexit` function."""

    @functools.wraps(run)
    def reporting(process: object) -> None:
        try:
            run(process)
        except Exception as error:
            _remark_on(error)
            raise

    return reporting
