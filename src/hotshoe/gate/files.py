"""Reading a saved image, with what its 8-bit pixels do not show."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageFile, UnidentifiedImageError

from hotshoe.core.errors import InputError
from hotshoe.gate.images import MAX_PIXELS, Frame, frame_of, pages_of

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "TIFF", "BMP")
_SUFFIXES = (
    ".png", ".apng", ".jpg", ".jpeg", ".jfif", ".webp", ".gif", ".tif", ".tiff", ".bmp",
    # These cannot be read. They are listed so that a folder cannot pass with them unscored.
    ".avif", ".exr", ".heic", ".heif", ".jp2", ".jxl", ".pgm", ".ppm", ".tga",
)  # fmt: skip
# The formats that can be animated, and the milliseconds to which each rounds a frame's duration.
_TICKS = {"GIF": 10.0, "WEBP": 1.0, "PNG": 1.0}
_COLOUR_KEYS = ("icc_profile", "gamma", "chromaticity")
_BITS_PER_SAMPLE, _SAMPLES_PER_PIXEL, _SUB_IMAGES = 258, 277, 330  # TIFF's tags


class SavedImage(NamedTuple):
    frames: list[Frame]
    format: str
    durations: list[float]  # of each frame in milliseconds; zero where the file gives none
    loops: int | None
    colours: list[tuple[object, ...]]  # how each frame's values are to be shown
    omitted: list[str]  # what the file holds and `frames` does not


def is_named_as_image(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES)


def read(path: Path) -> SavedImage:
    try:
        with _strict_pillow() as warned, Image.open(path, formats=FORMATS) as image:
            saved = _decoded(image, str(path))
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} is over the limit of {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise InputError(f"{path} {_what_it_is(path)}") from error
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InputError(f"{path} cannot be read: {error}") from error
    # Pillow only warns as it drops a broken animation or EXIF block.
    dropped = [f"a damaged part ({it.message})" for it in warned if it.category is UserWarning]
    return saved._replace(omitted=list(dict.fromkeys(saved.omitted + dropped)))


def timing_fault(a: SavedImage, b: SavedImage) -> str | None:
    """Encoders fold equal frames into a longer one, so other durations can mean other frames."""
    is_still = len(a.frames) == 1 and not (a.durations[0] and b.durations[0])
    if is_still or not {a.format, b.format} <= _TICKS.keys():
        return None
    rounding = 0.0 if a.format == b.format else max(_TICKS[a.format], _TICKS[b.format])
    for index, (one, other) in enumerate(zip(a.durations, b.durations, strict=True)):
        if not math.isclose(one, other) and abs(one - other) >= rounding:
            return f"frame {index} lasts {one:g} ms in the reference and {other:g} in the candidate"
    return None


def unscored_differences(a: SavedImage, b: SavedImage) -> Iterator[str]:
    if a.colours != b.colours:
        yield "the colour profiles differ, and only the stored values were scored"
    if len(a.frames) > 1 and (a.format in _TICKS) != (b.format in _TICKS):
        yield "only one side has frame durations, so they were not compared"
    elif len(a.frames) > 1 and a.loops != b.loops:
        counts = " and ".join("none" if it.loops is None else str(it.loops) for it in (a, b))
        yield f"the loop counts differ ({counts}), and one pass was scored"


def _decoded(image: Image.Image, name: str) -> SavedImage:
    saved = SavedImage([], str(image.format), [], image.info.get("loop"), [], [])
    for page in pages_of(image, name):
        saved.omitted.extend(_omitted(page))  # before decoding, which forgets the file's layout
        saved.frames.append(frame_of(page, name))
        saved.durations.append(float(page.info.get("duration") or 0))
        saved.colours.append(tuple(page.info.get(key) or None for key in _COLOUR_KEYS))
    return saved


def _omitted(page: Image.Image) -> Iterator[str]:
    tags = getattr(page, "tag_v2", {})
    layouts = [str(tile[3]) for tile in getattr(page, "tile", None) or ()]
    is_deep_png = page.format == "PNG" and any(";16" in layout for layout in layouts)
    if is_deep_png or max(tags.get(_BITS_PER_SAMPLE, (8,))) > 8:
        yield "all but the top 8 of its 16 bits"
    if tags.get(_SAMPLES_PER_PIXEL, 1) > len(set(page.getbands()) - {"X"}):
        yield "its extra channels"
    if _SUB_IMAGES in tags or (page.format == "MPO" and getattr(page, "n_frames", 1) > 1):
        yield "its further pictures, such as previews"


@contextlib.contextmanager
def _strict_pillow() -> Iterator[list[warnings.WarningMessage]]:
    """Many programs tell Pillow to fill in truncated images, for the whole process."""
    lenient, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
    try:
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            yield warned
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = lenient


def _what_it_is(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        return "is empty"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer: run `git lfs pull`"
    return f"is damaged, or is none of {', '.join(FORMATS)}"
