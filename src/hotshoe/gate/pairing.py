"""Which saved image is compared with which."""

import unicodedata
from pathlib import Path
from typing import NamedTuple

from hotshoe.core.errors import InputError
from hotshoe.gate import files, paths

_NO_FILE = "is a broken link or no plain file"


class Pairing(NamedTuple):
    pairs: dict[str, tuple[Path, Path]]  # by the first one's name
    unread: list[str]  # a sentence for each file or folder that is in no pair


def paired(a: Path, b: Path) -> Pairing:
    """Two files, or the images of two folders by their paths without the suffix."""
    for path in (a, b):
        if not (path.is_file() or path.is_dir()):
            raise InputError(f"there is no file or folder {path}")
    if a.is_dir() != b.is_dir():
        raise InputError(f"give two files or two folders, not one of each: {a} and {b}")
    if paths.real(a) == paths.real(b):
        raise InputError(f"this would compare {a} with itself")
    if a.is_file():
        return Pairing({a.name: (a, b)}, [])
    unread: list[str] = []
    first, second = _images(a, unread), _images(b, unread)
    for own, other, folder in ((first, second, b), (second, first, a)):
        alone = {key: path for key, path in own.items() if key not in other}
        # Tools leave hidden copies on one side, as Jupyter does in .ipynb_checkpoints.
        if visible := [path for key, path in alone.items() if "/." not in f"/{key}"]:
            more = f" (nor have {len(visible) - 1} more)" if len(visible) > 1 else ""
            raise InputError(f"{visible[0]} has no partner in {folder}{more}")
        unread += [f"{path} was not read: it has no partner in {folder}" for path in alone.values()]
    pairs = {
        path.relative_to(a).as_posix(): (path, second[key])
        for key, path in first.items()
        if key in second
    }
    if not pairs:
        raise InputError(f"no image in {a} has a partner in {b}")
    return Pairing(pairs, unread)


def _images(folder: Path, unread: list[str]) -> dict[str, Path]:
    listing = paths.listing(folder)
    unread += listing.skipped
    found: dict[str, Path] = {}
    for path in listing.files:
        is_plain = paths.is_plain_file(path)
        if not files.is_named_as_image(path):
            cause = "it is not named as an image" if is_plain else f"it {_NO_FILE}"
            unread.append(f"{path} was not read: {cause}")
            continue
        if not is_plain:
            raise InputError(f"{path} {_NO_FILE}")
        stem = path.relative_to(folder).as_posix().rpartition(".")[0]
        key = unicodedata.normalize("NFC", stem)  # macOS spells accents its own way
        if found.setdefault(key, path) != path:
            raise InputError(f"{found[key]} and {path} would have the same partner")
    if not found:
        cause = f" ({listing.skipped[0]})" if listing.skipped else ""
        raise InputError(f"{folder} holds no {', '.join(files.FORMATS)} file{cause}")
    return found
