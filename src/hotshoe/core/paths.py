"""Checking the paths that users give, and listing every file under them."""

import os
import stat
from pathlib import Path
from typing import NamedTuple

from hotshoe.core.environment import expanded
from hotshoe.core.errors import InputError

_APPLE_DOUBLE = b"\x00\x05\x16\x07"


class Listing(NamedTuple):
    files: list[Path]  # everything but folders, including broken links
    skipped: list[str]  # a sentence for each folder that was not entered


def user_path(given: str | os.PathLike[str]) -> Path:
    """Expand a leading `~`, and refuse a path that cannot be looked up. It need not exist."""
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str) or not text:
        raise InputError(f"expected the path of a file or folder, got {given!r:.80}")
    try:
        path = expanded(text)
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (OSError, ValueError) as error:
        raise InputError(f"{text!r:.200} cannot be used as a path: {_cause_of(error)}") from error
    return path


def real(path: Path) -> Path:
    """Resolve links. Unlike `Path.resolve`, this does not raise on a loop of them."""
    return Path(os.path.realpath(path))


def listing(root: Path) -> Listing:
    """List all files under `root`, with hidden and linked ones, but without macOS's metadata."""
    found = Listing([], [])
    # Each folder to enter, and the real paths of those that lead to it.
    waiting = [(root, [real(root)])]
    while waiting:
        folder, ancestors = waiting.pop()
        try:
            entries = [(path, _mode(path)) for path in folder.iterdir()]
        except OSError as error:
            found.skipped.append(f"{folder} was not read: {_cause_of(error)}")
            continue
        for path, mode in entries:
            if not stat.S_ISDIR(mode):
                if not (stat.S_ISREG(mode) and _is_macos_metadata(path)):
                    found.files.append(path)
            elif any(above.is_relative_to(real(path)) for above in ancestors):
                found.skipped.append(f"{path} was not read: it links to a folder that holds it")
            else:
                waiting.append((path, [*ancestors, real(path)]))
    return Listing(sorted(found.files), sorted(found.skipped))


def is_regular_file(path: Path) -> bool:
    return stat.S_ISREG(_mode(path))


def is_broken_link(path: Path) -> bool:
    return not _mode(path) and os.path.islink(path)  # noqa: PTH114  Path.is_symlink can raise


def _cause_of(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def _mode(path: Path) -> int:
    """Return the file's mode, following links, or zero if there is no such file."""
    try:
        return path.stat().st_mode
    except OSError:
        return 0


def _is_macos_metadata(path: Path) -> bool:
    """On foreign disks macOS keeps the attributes of x.png in ._x.png, which is not an image."""
    if not path.name.startswith("._"):
        return path.name == ".DS_Store"
    try:
        with path.open("rb") as file:
            return file.read(len(_APPLE_DOUBLE)) in (_APPLE_DOUBLE, b"")
    except OSError:
        return False
