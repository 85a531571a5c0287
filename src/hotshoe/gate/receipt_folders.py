"""Reading what other processes wrote to HOTSHOE_RECEIPTS."""

import contextlib
import functools
import json
import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from hotshoe.core.environment import receipts_folder
from hotshoe.core.errors import InputError
from hotshoe.gate.kernels import OTHER_PROCESS, RECEIPTS, Sighting, Sightings
from hotshoe.selection import receipt_files, receipts

Folder = str | os.PathLike[str]

_VARIABLE = "HOTSHOE_RECEIPTS"
_MAX_BYTES = 2**26
_PATIENCE = 5.0  # seconds for a file to settle, which that of a killed process never does


class _File(NamedTuple):
    seen: Sightings
    is_settled: bool


def read(folder: Folder) -> Sightings:
    """Every call that the folder tells of."""
    if not Path(folder).expanduser().is_dir():
        raise InputError(f"{folder} is not a folder of receipts")
    return sum(_by_file([folder]).values(), Counter())


def of_log(log: receipts.Log) -> Sightings:
    seen: Sightings = Counter()
    for it in log.receipts:
        seen[Sighting(it.provider, it.build, it.module, RECEIPTS)] += it.calls
    return seen


@contextlib.contextmanager
def collecting(seen: Sightings, folder: Folder | None) -> Iterator[None]:
    """Add the calls through hotshoe that any thread or process makes during the block.

    Only growth counts, so what an earlier run left in the folder proves nothing.
    """
    with _inherited_folder() as inherited, receipts.record() as this_thread:
        own_file = receipt_files.file_in(inherited)
        all_threads = receipts.process_log(own_file)
        folders = {Path(it).expanduser().resolve() for it in (folder or inherited, inherited)}
        own_before, before = of_log(all_threads), _by_file(folders, own_file.path.name)
        try:
            yield
        finally:
            seen.update(of_log(this_thread) | (of_log(all_threads) - own_before))
            for name, calls in _by_file(folders, own_file.path.name).items():
                seen.update(calls - before.get(name, Counter()))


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


def _by_file(folders: Iterable[Folder], own: str | None = None) -> dict[str, Sightings]:
    files = (file for it in folders for file in Path(it).expanduser().glob("receipts-*.json"))
    deadline = time.monotonic() + _PATIENCE
    return {file.name: _awaited(file, deadline) for file in sorted(files) if file.name != own}


def _awaited(file: Path, deadline: float) -> Sightings:
    """Counts that arrived late would be put down to the next run."""
    while True:
        seen, is_settled = _parsed(file)
        if is_settled or time.monotonic() > deadline or time.time() > _written(file) + _PATIENCE:
            return seen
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
