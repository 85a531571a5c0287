"""Converting whatever a side returns or an image file holds to 8-bit RGB frames."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError
from torch import Tensor

from hotshoe.core.errors import InputError
from hotshoe.core.validation import shown

_MAX_PIXELS = 4096 * 4096
_MAX_PIXELS_IN_FILE = 16 * _MAX_PIXELS  # over all the frames of an animation
SSIM_RADIUS = 5  # SSIM's window is reflected at the border, so an image must be larger
_MIN_SIDE = SSIM_RADIUS + 1
_CHANNELS = (1, 3, 4)
_OVERSHOOT = 0.1  # a decoder's output may stray this far from [0, 1]
_EIGHT_BIT_MODES = ("1", "L", "LA", "P", "PA", "RGB", "RGBA", "RGBX", "YCbCr")

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "TIFF", "BMP")
_SUFFIXES = (
    ".png", ".apng", ".jpg", ".jpeg", ".jfif", ".webp", ".gif", ".tif", ".tiff", ".bmp",
    # These cannot be read. They are listed so that a folder cannot pass with them unscored.
    ".avif", ".exr", ".heic", ".heif", ".jp2", ".jxl", ".pgm", ".ppm", ".tga",
)  # fmt: skip
_COLOUR_KEYS = ("icc_profile", "gamma", "chromaticity")
_BITS_PER_SAMPLE, _SAMPLES_PER_PIXEL, _SUB_IMAGES = 258, 277, 330  # TIFF's tags


class Frame(NamedTuple):
    pixels: Tensor  # uint8 (3, H, W)
    finite: bool = True

    @property
    def size(self) -> str:
        return f"{self.pixels.shape[2]}x{self.pixels.shape[1]}"


class SavedImage(NamedTuple):
    """An image file's frames, with what their 8-bit pixels do not show."""

    frames: list[Frame]
    format: str
    durations: list[float]  # of each frame in milliseconds; zero where the file gives none
    loops: int | None
    colours: list[tuple[object, ...]]  # how each frame's values are to be shown
    omitted: list[str]  # what the file holds and `frames` does not


def frames_of(images: Any, name: str, clamp: bool = False) -> list[Frame]:
    """Convert `images`, which messages call `name`. With `clamp`, floats may have any range."""
    frames = _frames(images, name, clamp)
    if not frames:
        raise InputError(f"{name} holds no image")
    return frames


def _pages(image: Image.Image, name: str) -> Iterator[Image.Image]:
    """Seek to each frame in turn and yield the image. Sizes are checked before any decoding."""
    # A camera's JPEG may carry previews as further frames.
    count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    start, pixels = image.tell(), 0
    for index in range(count):
        if count > 1:
            image.seek(index)
        check_size(*image.size, name)
        if pixels + (count - index) * image.width * image.height > _MAX_PIXELS_IN_FILE:
            raise InputError(
                f"{name} has {count} frames, over {_MAX_PIXELS_IN_FILE:,} pixels in all"
            )
        pixels += image.width * image.height
        yield image
    if count > 1:
        image.seek(start)


def _page_frame(page: Image.Image, name: str, clamp: bool = False) -> Frame:
    return _frames(_array_of(page, name), name, clamp)[0]


def check_size(width: int, height: int, name: str) -> None:
    if width * height > _MAX_PIXELS:
        raise InputError(f"{name} is {width}x{height}, over the limit of {_MAX_PIXELS:,} pixels")
    if min(width, height) < _MIN_SIDE:
        raise InputError(f"{name} is {width}x{height}, and SSIM needs {_MIN_SIDE} pixels a side")


def check_alike(a: list[Frame], b: list[Frame], a_name: str, b_name: str) -> None:
    if len(a) != len(b):
        raise InputError(
            f"the numbers of images differ: {len(a)} in {a_name}, {len(b)} in {b_name}"
        )
    for one, other in zip(a, b, strict=True):
        if one.size != other.size:
            raise InputError(f"the sizes differ: {a_name} is {one.size}, {b_name} is {other.size}")


def _frames(images: Any, name: str, clamp: bool) -> list[Frame]:
    if isinstance(images, (list, tuple)):
        return [frame for item in images for frame in _frames(item, name, clamp)]
    if isinstance(images, Image.Image):
        return [_page_frame(page, name, clamp) for page in _pages(images, name)]
    if isinstance(images, np.ndarray) and images.dtype.kind in "uif":
        images = torch.from_numpy(images.astype(images.dtype.newbyteorder("="), order="C"))
    if not isinstance(images, Tensor):
        raise InputError(f"{name} must be PIL, NumPy or torch images, got {shown(images)}")
    return [_frame(image, name, clamp) for image in _batch(images.detach().cpu(), name)]


def _array_of(image: Image.Image, name: str) -> Any:
    is_16_bit = image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PNG")
    upright = ImageOps.exif_transpose(image)
    if is_16_bit:  # Pillow's own conversion would clip these at 255
        grey = np.asarray(upright).astype(np.uint16)
        opaque = grey != image.info.get("transparency", -1)
        return np.stack([grey, grey, grey, opaque * np.uint16(65535)], -1)
    if image.mode not in _EIGHT_BIT_MODES:
        raise InputError(
            f"{name} is in mode {image.mode}, which has no single RGB form: save it as RGB"
        )
    return np.asarray(upright.convert("RGBA" if upright.has_transparency_data else "RGB"))


def _batch(images: Tensor, name: str) -> Tensor:
    """Rearrange to (N, C, H, W). Heights and widths exceed 4, so the channels can be found."""
    shape = tuple(images.shape)
    if images.ndim == 2:
        images = images[None]
    axes = [
        axis for axis in (-1, -3, -4) if images.ndim >= -axis and images.shape[axis] in _CHANNELS
    ]
    if not axes or (axes[0] == -4 and images.ndim < 5):
        raise InputError(
            f"{name} has shape {shape}, and images have 1, 3 or 4 channels before or after "
            f"their height and width; latents go in hotshoe.gate.Output(images, latents)"
        )
    images = images.movedim(axes[0], -3)[None].flatten(0, -4)
    check_size(images.shape[3], images.shape[2], name)
    return images


def _frame(image: Tensor, name: str, clamp: bool) -> Frame:
    finite = True
    if image.is_floating_point():
        image = image.float()
        finite = bool(image.isfinite().all())
        low, high = image.aminmax()
        if finite and not clamp and (low < -_OVERSHOOT or high > 1 + _OVERSHOOT):
            raise InputError(
                f"{name} has values from {low:.3g} to {high:.3g}, and float images lie in [0, 1]"
            )
        image = (image.nan_to_num(0.0).clamp(0, 1) * 255).round()
    elif image.dtype == torch.uint16:
        image = image.int() >> 8  # as Pillow reads 16-bit colour
    elif image.dtype != torch.uint8:
        raise InputError(f"{name} is {image.dtype}, and images are uint8, uint16 or float")
    if len(image) == 4 and finite and not clamp and bool((image[3] != 255).any()):
        raise InputError(
            f"{name} has transparent pixels, whose colour depends on what lies behind: "
            f"flatten it onto a background"
        )
    # This copies, since a side may write its next image into the same buffer.
    return Frame(image[:3].expand(3, -1, -1).to(torch.uint8, copy=True).contiguous(), finite)


def is_named_as_image(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES)


def read_file(path: Path) -> SavedImage:
    try:
        with _strict_pillow() as warned, Image.open(path, formats=FORMATS) as image:
            saved = _decoded(image, str(path))
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} is over the limit of {_MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise InputError(f"{path} {_why_unreadable(path)}") from error
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InputError(f"{path} cannot be read: {error}") from error
    # Pillow only warns as it drops a broken animation or EXIF block.
    dropped = [f"a damaged part ({it.message})" for it in warned if it.category is UserWarning]
    return saved._replace(omitted=list(dict.fromkeys(saved.omitted + dropped)))


def _decoded(image: Image.Image, name: str) -> SavedImage:
    saved = SavedImage([], str(image.format), [], image.info.get("loop"), [], [])
    for page in _pages(image, name):
        saved.omitted.extend(_omitted(page))  # before decoding, which forgets the file's layout
        saved.frames.append(_page_frame(page, name))
        saved.durations.append(float(page.info.get("duration") or 0))
        saved.colours.append(tuple(page.info.get(key) or None for key in _COLOUR_KEYS))
    return saved


def _omitted(page: Image.Image) -> Iterator[str]:
    """Name the parts of a frame that are lost in 8-bit RGB."""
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
    """Collect Pillow's warnings, and refuse truncated files even if the program allows them."""
    lenient, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
    try:
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            yield warned
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = lenient


def _why_unreadable(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        return "is empty"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer: run `git lfs pull`"
    return f"is damaged, or is none of {', '.join(FORMATS)}"
