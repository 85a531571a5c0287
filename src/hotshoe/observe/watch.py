"""`hotshoe.watch`: which attention kernels a block of code runs, whoever calls them."""

import atexit
import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence

from hotshoe.core.errors import UnexpectedKernelError
from hotshoe.observe import expectation, folders, processes
from hotshoe.observe.audit import audit_for, checked_limit
from hotshoe.observe.log import NO_KNOWN_KERNEL, Log
from hotshoe.observe.processes import Setting
from hotshoe.observe.recording import Inspect, Listener


@contextlib.contextmanager
def watch(expect: str | Sequence[str] | None = None, audit: bool | float = False) -> Iterator[Log]:
    """Collect a receipt for each kind of attention call in the block, and change none of them.

    It sees every thread, and the Python processes that the block starts. If a kernel runs that
    `expect` does not name, or none does, leaving the block raises `UnexpectedKernelError`.
    `audit` is as in `record`.
    """
    names, log = () if expect is None else expectation.names_of(expect), Log()
    with watching(log, names, checked_limit(audit)):
        yield log
    remarks = list(log._remarks)
    if names and (fault := expectation.unmet(log.receipts, remarks, names)):
        asked = expectation.asked_in_vain(log.receipts, remarks)
        errors = [f"asking for {name} gave {it.detail}" for name, it in asked if it.detail]
        raise UnexpectedKernelError("\n".join([fault, str(log), *errors]))


@contextlib.contextmanager
def watching(
    log: Log,
    names: Sequence[str] = (),
    limit: float | None = None,
    inspect: Inspect | None = None,
    servers: Sequence[folders.Folder] = (),
) -> Iterator[None]:
    """Fill `log`. `servers` are HOTSHOE_RECEIPTS folders, whose growth in the block counts too."""
    log._when_empty = NO_KNOWN_KERNEL
    named = modules_among(names)
    setting = Setting(_folder_for_children(limit, *named), limit, named)
    listener = Listener(log._add, audit_for(limit), log._remark, inspect)
    with folders.growth(setting.folder, servers, log), processes.listening(listener, setting):
        yield


def modules_among(names: Sequence[str]) -> list[str]:
    return [it.removeprefix("import:") for it in names if it.startswith("import:")]


@functools.cache
def _folder_for_children(*setting: object) -> str:
    """The folder outlasts the block, since a worker that one block starts may serve the next."""
    folder, owner = tempfile.mkdtemp(prefix="hotshoe-watch-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # and not in a forked child
            shutil.rmtree(folder, ignore_errors=True)

    return folder
