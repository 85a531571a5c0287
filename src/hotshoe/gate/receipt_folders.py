"""Reading what other processes wrote to HOTSHOE_RECEIPTS."""

import contextlib
import functools
import json
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from hotshoe.core.environment import receipts_folder
from hotshoe.core.errors import InputError
from hotshoe.gate import paths
from hotshoe.gate.kernels import OTHER_PROCESS, RECEIPTS, Sighting, Sightings
from hotshoe.observe import receipt_files, receipts

Folder = str | os.PathLike[str]

_VARIABLE = "HOTSHOE_RECEIPTS"
_MAX_BYTES = 2**26
_PATIENCE = 5.0  # seconds for a file to settle, which that of a killed process never does


class _File(NamedTuple):
    seen: Sightings
    is_settled: bool


def read_pair(
    a: Folder, b: Folder, is_image: Callable[[Path], bool]
) -> tuple[list[Sightings], list[str]]:
    """Every call that each folder tells of, and a sentence for all else but images in them."""
    folders = [paths.user_path(it) for it in (a, b)]
    for folder in folders:
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder of receipts")
    if folders[0].samefile(folders[1]):
        raise InputError(f"both sides' receipts are {a}, which cannot tell them apart")
    unread: list[str] = []
    sides = []
    for own, other in (folders, folders[::-1]):
        files, skipped = paths.listing(own)
        if paths.real(other).is_relative_to(paths.real(own)):  # what lies in it is the other side's
            inner = own / paths.real(other).relative_to(paths.real(own))
            files = [it for it in files if not it.is_relative_to(inner)]
        others = [it for it in files if not _is_receipts(it) and not is_image(it)]
        unread += [*skipped, *(f"{it} was not read as receipts: {_why_not(it)}" for it in others)]
        sides.append(_by_file(files, unread))
    if shared := sides[0].keys() & sides[1].keys():
        raise InputError(
            f"both sides' receipts include {min(shared)}, which cannot tell them apart"
        )
    return [_total(side.values()) for side in sides], unread


def of_log(log: receipts.Log) -> Sightings:
    seen: Sightings = Counter()
    for it in log.receipts:
        seen[Sighting(it.provider, it.build, it.module, RECEIPTS)] += it.calls
    return seen


@contextlib.contextmanager
def collecting(seen: Sightings, folder: Folder | None, unread: list[str]) -> Iterator[None]:
    """Add the calls through hotshoe that any thread or process makes during the block.

    Only growth counts, so what an earlier run left in the folder proves nothing.
    """
    named = [] if folder is None else [paths.user_path(folder)]
    with _inherited_folder() as inherited, receipts.record() as this_thread:
        own_file = receipt_files.file_in(inherited)
        all_threads = receipts.process_log(own_file)

        def of_other_processes(notes: list[str]) -> dict[Path, Sightings]:
            files = []
            # The inherited folder does not exist until the first call.
            for root in [*named, *filter(Path.exists, [paths.user_path(inherited)])]:
                listing = paths.listing(root)
                files += [it for it in listing.files if it.name != own_file.path.name]
                broken = [it for it in listing.files if paths.is_broken_link(it)]
                notes += listing.skipped
                notes += [f"{it} was not read as receipts: {_why_not(it)}" for it in broken]
            return _by_file(files, notes)

        own_before, before = of_log(all_threads), of_other_processes([])
        try:
            yield
        finally:
            seen.update(of_log(this_thread) | (of_log(all_threads) - own_before))
            for file, calls in of_other_processes(unread).items():
                seen.update(calls - before.get(file, Counter()))


@contextlib.contextmanager
def _inherited_folder() -> Iterator[str]:
    """The one that a child process would write to."""
    if (folder := receipts_folder()) is not None:
        yield folder
        return
    os.environ[_VARIABLE] = _scratch().name
    try:
        yield _scratch().name
    finally:
        os.environ.pop(_VARIABLE, None)


@functools.cache
def _scratch() -> "tempfile.TemporaryDirectory[str]":
    """One for the whole process, since a worker that one run starts may serve the next."""
    return tempfile.TemporaryDirectory(prefix="hotshoe-receipts-", ignore_cleanup_errors=True)


def _is_receipts(file: Path) -> bool:
    return fnmatch(file.name.lower(), "receipts-*.json")


def _why_not(file: Path) -> str:
    if paths.is_broken_link(file):
        return "it is a broken link"
    if fnmatch(file.name, "receipts-*.part"):
        return "its process stopped while writing it"
    return "it is not named receipts-*.json"


def _by_file(files: Iterable[Path], unread: list[str]) -> dict[Path, Sightings]:
    """By real path, so that a file counts once however many links lead to it."""
    deadline = time.monotonic() + _PATIENCE
    found = {}
    for real, file in {paths.real(it): it for it in files if _is_receipts(it)}.items():
        found[real], is_settled = _awaited(file, deadline)
        if not is_settled:
            unread.append(f"{file} is not settled, so it may lack the last calls of its process")
    return found


def _total(parts: Iterable[Sightings]) -> Sightings:
    total: Sightings = Counter()
    for part in parts:
        total.update(part)  # `sum` would copy the total for each part
    return total


def _awaited(file: Path, deadline: float) -> _File:
    """Counts that arrived late would be put down to the next run."""
    while True:
        try:
            parsed = _parsed(file)
        except InputError:  # its process may have been appending a receipt just then
            time.sleep(0.02)
            parsed = _parsed(file)
        is_late = time.monotonic() > deadline or time.time() > _written(file) + _PATIENCE
        if parsed.is_settled or is_late:
            return parsed
        time.sleep(0.02)


def _written(file: Path) -> float:
    with contextlib.suppress(OSError):
        return file.stat().st_mtime
    return 0.0


def _parsed(file: Path) -> _File:
    seen: Sightings = Counter()
    try:
        if not file.is_file() or file.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is no plain file of up to {_MAX_BYTES >> 20} MiB")
        document = json.loads(file.read_bytes())
        if document["version"] != receipt_files.FORMAT_VERSION:
            raise ValueError(f"its version is not {receipt_files.FORMAT_VERSION}")
        if not isinstance(document["receipts"], list):
            raise ValueError("its receipts are no list")
        for entry in document["receipts"]:
            provider, build, module, calls = (
                entry[key] for key in ("provider", "build", "module", "calls")
            )
            texts = (provider, build, "" if module is None else module)
            if not all(isinstance(it, str) for it in texts) or type(calls) is not int or calls < 1:
                raise ValueError("a receipt's provider, build, module or calls is malformed")
            seen[Sighting(provider, build, module, OTHER_PROCESS)] += calls
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{file} cannot be read as receipts: {cause}") from error
    return _File(seen, document.get("settled") is not False)
