"""Reading the folders of receipts that other processes write, even while those processes run."""

import contextlib
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path

from hotshoe.core import paths
from hotshoe.core.errors import InputError
from hotshoe.observe.files import (
    FILE_PATTERN,
    REMARK_PATTERN,
    FileContents,
    own_stem,
    read_file,
    read_remark,
)
from hotshoe.observe.log import Log
from hotshoe.observe.receipts import OTHER_PROCESS, Kind, Receipt, Remark

Folder = str | os.PathLike[str]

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
    return fnmatch(file.name.lower(), FILE_PATTERN)


def unread_note(file: Path) -> str:
    """Say why a file in a folder of receipts was not read."""
    cause = f"it is not named {FILE_PATTERN}"
    if paths.is_broken_link(file):
        cause = "it is a broken link"
    elif fnmatch(file.name, "receipts-*.part"):
        cause = "its process stopped while writing it"
    return f"{file} was not read as receipts: {cause}"


@contextlib.contextmanager
def growth(watched: str, servers: Sequence[Folder], log: Log) -> Iterator[None]:
    """When the block ends, give `log` the calls that other processes made during it.

    Those are the children that write to `watched`, and any process that writes to one of
    `servers`. Only the growth of a count is reported, since an earlier run proves nothing.
    """
    roots = [paths.user_path(it) for it in servers]
    before = {key: it.calls for key, it in _snapshot(Path(watched), roots, Log()).items()}
    earlier_remarks = set(Path(watched).glob(REMARK_PATTERN))
    try:
        yield
    finally:
        for key, receipt in _snapshot(Path(watched), roots, log).items():
            if (calls := receipt.calls - before.get(key, 0)) > 0:
                log._add(Kind(receipt, OTHER_PROCESS), calls, receipt.error)
        for file in sorted(set(Path(watched).glob(REMARK_PATTERN)) - earlier_remarks):
            log._remark(read_remark(file))


def _snapshot(watched: Path, servers: list[Path], log: Log) -> dict[tuple[Path, str], Receipt]:
    """The receipts in each file, by kind. What cannot be read is remarked on in `log`."""
    by_file, notes, others = {}, [], []
    if not watched.is_dir():
        log._remark(Remark("fault", f"the program removed {watched}, which held its receipts"))
    for file in sorted(watched.glob(FILE_PATTERN)):
        try:
            by_file[file] = _read_when_settled(file, 0).receipts
        except InputError as error:
            log._remark(Remark("fault", str(error)))
    # A process that is watched may write hotshoe's own calls to a server's folder as well.
    counted = {own_stem(), *(it.stem.rpartition("-")[0] for it in by_file)}
    for root in servers:
        listing = paths.listing(root)
        others += [it for it in listing.files if it.stem not in counted]
        notes += [*listing.skipped, *map(unread_note, filter(paths.is_broken_link, listing.files))]
    by_file |= read_files(others, notes)
    for note in notes:
        log._remark(Remark("unread", note))
    return {(file, Kind(it).key): it for file in by_file for it in by_file[file]}


def _read_when_settled(file: Path, deadline: float) -> FileContents:
    """Wait for the final counts, because those that arrive late would count for the next block."""
    while True:
        try:
            contents = read_file(file)
        except InputError:  # the file's process may have been appending a receipt just then
            time.sleep(_SECONDS_TO_RETRY)
            contents = read_file(file)
        if contents.is_settled or time.monotonic() > deadline or _is_abandoned(file):
            return contents
        time.sleep(_SECONDS_TO_RETRY)


def _is_abandoned(file: Path) -> bool:
    with contextlib.suppress(OSError):
        return time.time() > file.stat().st_mtime + _SECONDS_TO_WAIT
    return True
