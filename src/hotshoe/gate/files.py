"""Reading saved outputs: pictures with Pillow, videos with PyAV, and arrays with NumPy."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError
from torch import Tensor

from hotshoe.core.errors import HotshoeError, InputError, Reason, UnavailableError
from hotshoe.gate import images
from hotshoe.gate.images import Frame, NotImagesError
from hotshoe.gate.metrics import latents_of

_PICTURE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "TIFF", "BMP")
_PICTURES = (
    ".png", ".apng", ".jpg", ".jpeg", ".jfif", ".webp", ".gif", ".tif", ".tiff", ".bmp",
    # These cannot be read. They are listed so that a folder cannot pass with them unscored.
    ".avif", ".exr", ".heic", ".heif", ".jp2", ".jxl", ".pgm", ".ppm", ".tga",
)  # fmt: skip
_VIDEOS, _ARRAYS = (".mp4", ".m4v", ".mov"), (".npy", ".npz")
FORMATS = (*_PICTURE_FORMATS, "MP4", "NumPy")
_MAX_ARRAY_BYTES = 2**32
_DEEP = "all but the top 8 of its {} bits"
_COLOUR_KEYS = ("icc_profile", "gamma", "chromaticity")
_BITS_PER_SAMPLE, _SAMPLES_PER_PIXEL, _SUB_IMAGES = 258, 277, 330  # TIFF's tags


class SavedImage(NamedTuple):
    """A file's frames, with what their 8-bit pixels do not show."""

    frames: list[Frame]
    format: str
    durations: list[float]  # of each frame in milliseconds; zero where the file gives none
    loops: int | None
    colours: list[tuple[object, ...]]  # how each frame of a picture is to be shown
    omitted: list[str]  # what the file holds and `frames` does not


def is_named_as_picture(path: Path) -> bool:
    return path.name.lower().endswith(_PICTURES)


def is_named_as_output(path: Path) -> bool:
    return path.name.lower().endswith((*_PICTURES, *_VIDEOS, *_ARRAYS))


def is_named_as_latents(path: Path) -> bool:
    return path.name.lower().endswith(_ARRAYS) and "latent" in path.name.lower()


def read_file(path: Path) -> SavedImage:
    """The suffix chooses the library. Pillow then goes by the content."""
    with _reading(path):
        if path.name.lower().endswith(_VIDEOS):
            return _read_video(path)
        if path.name.lower().endswith(_ARRAYS):
            array, others = _read_array(path)
            deep = [_DEEP.format(16)] if array.dtype.name == "uint16" else []
            frames = images.frames_of(array, str(path))
            return SavedImage(frames, "NumPy", [0.0] * len(frames), None, [], others + deep)
        return _read_picture(path)


def read_latents(path: Path) -> tuple[Tensor, list[str]]:
    """Return the latents, and what else the file holds."""
    with _reading(path):
        array, others = _read_array(path)
        return latents_of(array, str(path)), others


def check_not_placeholder(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise InputError(f"{path} is empty")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer: run `git lfs pull`")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        check_not_placeholder(path)
        yield
    except HotshoeError:
        raise
    except Exception as error:  # decoders raise many kinds
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read: {cause}") from error


def _read_array(path: Path) -> tuple[Any, list[str]]:
    """Return the file's one array of two or more dimensions, and a phrase for each other one."""
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            _check_bytes(loaded.nbytes, path)
            return np.asarray(loaded), []
        with loaded:
            _check_bytes(sum(it.file_size for it in loaded.zip.infolist()), path)
            arrays = dict(loaded)
    except InputError:
        raise
    except ValueError as error:  # NumPy's own message may advise loading the pickle
        raise InputError(
            f"{path} is truncated or damaged, or holds pickled objects, which are never loaded"
        ) from error
    names = [name for name, it in arrays.items() if np.ndim(it) > 1]
    if len(names) != 1:
        held = ", ".join(map(repr, arrays)) or "nothing"
        raise NotImagesError(f"{path} holds {held}, and exactly one array must be the images")
    return arrays.pop(names[0]), [f"its array {name!r}" for name in arrays]


def _check_bytes(size: int, path: Path) -> None:
    if size > _MAX_ARRAY_BYTES:
        raise InputError(f"{path} holds {size:,} bytes, over the limit of {_MAX_ARRAY_BYTES:,}")


def _read_video(path: Path) -> SavedImage:
    try:
        import av
    except ModuleNotFoundError as error:
        reason = Reason("not-installed", "there is no module av", "pip install 'hotshoe[gate]'")
        raise UnavailableError(f"{path} cannot be read here", [reason]) from error

    # Given a name and no format, FFmpeg would take it for a URL or follow a playlist.
    with path.open("rb") as file, av.open(file, "r", "mp4", metadata_errors="replace") as container:
        if not container.streams.video:
            raise InputError(f"{path} holds no video")
        stream = container.streams.video[0]
        omitted = [
            f"its {it.type} track {it.index}" for it in container.streams if it is not stream
        ]
        frames, times = [], []
        for frame in _decoded_video(container, stream, str(path)):
            parts = frame.format.components
            if (bits := max(it.bits for it in parts)) > 8:
                omitted.append(_DEEP.format(bits))
            pixels = frame.to_ndarray(format="rgba" if len(parts) == 4 else "rgb24")
            frames += images.frames_of(np.rot90(pixels, round(frame.rotation / 90)), str(path))
            times.append(1000 * frame.time)
    if not frames:
        raise InputError(f"{path} holds no frame")
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    durations = gaps + (gaps[-1:] or [0.0])  # encoders differ on the last frame's
    return SavedImage(frames, "MP4", durations, None, [], list(dict.fromkeys(omitted)))


def _decoded_video(container: Any, stream: Any, name: str) -> Iterator[Any]:
    """Yield each frame. Left to itself, FFmpeg paints over damage and stops early in silence."""
    images.check_size(stream.width, stream.height, name)
    images.check_length(stream.frames, stream.frames * stream.width * stream.height, name)
    stream.codec_context.options = {"err_detect": "explode"}
    packets = count = 0
    for packet in container.demux(stream):
        packets += bool(packet.size)
        for frame in packet.decode():
            count += 1
            images.check_length(count, count * frame.width * frame.height, name)
            if packet.is_corrupt or frame.is_corrupt:
                raise InputError(f"{name} is damaged at frame {count - 1}")
            yield frame
    if packets < stream.frames:
        raise InputError(f"{name} is truncated: it has {packets} of its {stream.frames} frames")


def _read_picture(path: Path) -> SavedImage:
    try:
        with _strict_pillow() as warned, Image.open(path, formats=_PICTURE_FORMATS) as image:
            saved = _decoded(image, str(path))
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} is over the limit of {images.MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise InputError(
            f"{path} is damaged, or is none of {', '.join(_PICTURE_FORMATS)}"
        ) from error
    # Pillow only warns as it drops a broken animation or EXIF block.
    dropped = [f"a damaged part ({it.message})" for it in warned if it.category is UserWarning]
    return saved._replace(omitted=list(dict.fromkeys(saved.omitted + dropped)))


def _decoded(image: Image.Image, name: str) -> SavedImage:
    saved = SavedImage([], str(image.format), [], image.info.get("loop"), [], [])
    for page in images.pages(image, name):
        saved.omitted.extend(_omitted(page))  # before decoding, which forgets the file's layout
        saved.frames.append(images.page_frame(page, name))
        saved.durations.append(float(page.info.get("duration") or 0))
        saved.colours.append(tuple(page.info.get(key) or None for key in _COLOUR_KEYS))
    return saved


def _omitted(page: Image.Image) -> Iterator[str]:
    """Name the parts of a frame that are lost in 8-bit RGB."""
    tags = getattr(page, "tag_v2", {})
    layouts = [str(tile[3]) for tile in getattr(page, "tile", None) or ()]
    is_deep_png = page.format == "PNG" and any(";16" in layout for layout in layouts)
    if is_deep_png or max(tags.get(_BITS_PER_SAMPLE, (8,))) > 8:
        yield _DEEP.format(16)
    if tags.get(_SAMPLES_PER_PIXEL, 1) > len(set(page.getbands()) - {"X"}):
        yield "its extra channels"
    if _SUB_IMAGES in tags or (page.format == "MPO" and getattr(page, "n_frames", 1) > 1):
        yield "its further pictures, such as previews"


@contextlib.contextmanager
def _strict_pillow() -> Iterator[list[warnings.WarningMessage]]:
    """Collect Pillow's warnings, and refuse truncated files even if the program allows them."""
    lenient, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
    try:
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            yield warned
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = lenient
