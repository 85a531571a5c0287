"""Reading the folders of receipts that other processes write, even while those processes run."""

import contextlib
import functools
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

from hotshoe.core import paths
from hotshoe.core.environment import receipts_folder
from hotshoe.core.errors import InputError
from hotshoe.observe import receipts
from hotshoe.observe.receipts import FileContents, Receipt, kind_of

Folder = str | os.PathLike[str]

_VARIABLE = "HOTSHOE_RECEIPTS"
_SECONDS_TO_WAIT = 5.0  # for a file to settle, which the file of a killed process never does
_SECONDS_TO_RETRY = 0.02


def read_files(files: Iterable[Path], notes: list[str]) -> dict[Path, list[Receipt]]:
    """Read the receipts files among `files`, and add a note for each that does not settle.

    The keys are real paths, so that a file counts once however many links lead to it.
    """
    deadline = time.monotonic() + _SECONDS_TO_WAIT
    found = {}
    for real, file in {paths.real(it): it for it in files if is_receipts_file(it)}.items():
        found[real], is_settled = _read_when_settled(file, deadline)
        if not is_settled:
            notes.append(f"{file} is not settled, so it may lack the last calls of its process")
    return found


def is_receipts_file(file: Path) -> bool:
    return fnmatch(file.name.lower(), receipts.FILE_PATTERN)


def unread_note(file: Path) -> str:
    """Say why a file in a folder of receipts was not read."""
    cause = f"it is not named {receipts.FILE_PATTERN}"
    if paths.is_broken_link(file):
        cause = "it is a broken link"
    elif fnmatch(file.name, "receipts-*.part"):
        cause = "its process stopped while writing it"
    return f"{file} was not read as receipts: {cause}"


@contextlib.contextmanager
def other_processes(
    folder: Folder | None, add: Callable[[Receipt], None], notes: list[str]
) -> Iterator[None]:
    """When the block ends, `add` the calls that other processes made during it.

    Those are child processes, and any that write to `folder`. Only the growth of a count is
    reported, since what an earlier run left in the folder proves nothing.
    """
    named = [] if folder is None else [paths.user_path(folder)]
    with _folder_for_children() as inherited:
        own_name = receipts.writer_for(inherited).path.name

        def snapshot(notes: list[str]) -> dict[tuple[Path, str], Receipt]:
            files = []
            # The children's folder does not exist until the first call.
            for root in [*named, *filter(Path.exists, [paths.user_path(inherited)])]:
                listing = paths.listing(root)
                files += [it for it in listing.files if it.name != own_name]
                notes += listing.skipped
                notes += map(unread_note, filter(paths.is_broken_link, listing.files))
            by_file = read_files(files, notes)
            return {(file, kind_of(it)): it for file in by_file for it in by_file[file]}

        before = {key: receipt.calls for key, receipt in snapshot([]).items()}
        try:
            yield
        finally:
            for key, receipt in snapshot(notes).items():
                if (growth := receipt.calls - before.get(key, 0)) > 0:
                    add(replace(receipt, calls=growth))


@contextlib.contextmanager
def _folder_for_children() -> Iterator[str]:
    """Make sure that HOTSHOE_RECEIPTS names a folder during the block, and yield that folder."""
    if (folder := receipts_folder()) is not None:
        yield folder
        return
    os.environ[_VARIABLE] = _temporary_folder().name
    try:
        yield _temporary_folder().name
    finally:
        os.environ.pop(_VARIABLE, None)


@functools.cache
def _temporary_folder() -> "tempfile.TemporaryDirectory[str]":
    """The process keeps one folder, since a worker that one block starts may serve the next."""
    return tempfile.TemporaryDirectory(prefix="hotshoe-receipts-", ignore_cleanup_errors=True)


def _read_when_settled(file: Path, deadline: float) -> FileContents:
    """Wait for the final counts, because those that arrive late would count for the next block."""
    while True:
        try:
            contents = receipts.read_file(file)
        except InputError:  # the file's process may have been appending a receipt just then
            time.sleep(_SECONDS_TO_RETRY)
            contents = receipts.read_file(file)
        if contents.is_settled or time.monotonic() > deadline or _is_abandoned(file):
            return contents
        time.sleep(_SECONDS_TO_RETRY)


def _is_abandoned(file: Path) -> bool:
    with contextlib.suppress(OSError):
        return time.time() > file.stat().st_mtime + _SECONDS_TO_WAIT
    return True
