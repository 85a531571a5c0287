"""Saved images: reading them as people save them, and pairing two folders."""

import unicodedata
import warnings
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageSequence, UnidentifiedImageError

from hotshoe.core.errors import InputError
from hotshoe.gate.images import MAX_PIXELS, Frame, check_size, frames_of

MAX_PIXELS_IN_FILE = 16 * MAX_PIXELS  # over all the frames of an animation
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "TIFF", "BMP")
_SUFFIXES = (
    ".png", ".apng", ".jpg", ".jpeg", ".jfif", ".webp", ".gif", ".tif", ".tiff", ".bmp",
    # These cannot be read. They are listed so that a folder cannot pass with them unscored.
    ".avif", ".exr", ".heic", ".heif", ".jp2", ".jxl", ".pgm", ".ppm", ".tga",
)  # fmt: skip


class Pairing(NamedTuple):
    pairs: dict[str, tuple[Path, Path]]  # by the first one's name
    ignored: list[Path]


def read(path: Path) -> list[Frame]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our limit is lower
            with Image.open(path, formats=_FORMATS) as image:
                return _frames(image, str(path))
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} is over the limit of {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise InputError(f"{path} {_what_it_is(path)}") from error
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InputError(f"{path} cannot be read: {error}") from error


def paired(a: Path, b: Path) -> Pairing:
    """Two files, or the images of two folders by their paths without the suffix."""
    for path in (a, b):
        if not (path.is_file() or path.is_dir()):
            raise InputError(f"there is no file or folder {path}")
    if a.is_dir() != b.is_dir():
        raise InputError(f"give two files or two folders, not one of each: {a} and {b}")
    if a.resolve() == b.resolve():
        raise InputError(f"this would compare {a} with itself")
    if a.is_file():
        return Pairing({a.name: (a, b)}, [])
    ignored: list[Path] = []
    first, second = _listed(a, ignored), _listed(b, ignored)
    for own, other, folder in ((first, second, b), (second, first, a)):
        if alone := [path for key, path in own.items() if key not in other]:
            more = f" (nor have {len(alone) - 1} more)" if len(alone) > 1 else ""
            raise InputError(f"{alone[0]} has no partner in {folder}{more}")
    pairs = {path.relative_to(a).as_posix(): (path, second[key]) for key, path in first.items()}
    return Pairing(pairs, ignored)


def _frames(image: Image.Image, name: str) -> list[Frame]:
    check_size(*image.size, name)  # from the header, before anything is decoded
    # A camera's JPEG may carry previews as further frames.
    count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    if count * image.width * image.height > MAX_PIXELS_IN_FILE:
        raise InputError(f"{name} has {count} frames, over {MAX_PIXELS_IN_FILE:,} pixels in all")
    pages = ImageSequence.Iterator(image) if count > 1 else [image]
    return [frame for page in pages for frame in frames_of(page, name)]


def _listed(folder: Path, ignored: list[Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in sorted(folder.rglob("*")):
        relative = path.relative_to(folder)
        if any(part.startswith(".") for part in relative.parts):
            continue
        if path.suffix.lower() in _SUFFIXES and not path.is_dir():
            if not path.is_file():
                raise InputError(f"{path} is a broken link or no plain file")
            # macOS spells accents its own way.
            key = unicodedata.normalize("NFC", relative.with_suffix("").as_posix())
            if found.setdefault(key, path) != path:
                raise InputError(f"{found[key]} and {path} would have the same partner")
        elif path.is_symlink() or not path.is_dir():
            ignored.append(path)
    if not found:
        raise InputError(f"{folder} holds no {', '.join(_FORMATS)} file")
    return found


def _what_it_is(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        return "is empty"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer: run `git lfs pull`"
    return f"is damaged, or is none of {', '.join(_FORMATS)}"
