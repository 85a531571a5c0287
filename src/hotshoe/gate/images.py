"""Converting whatever a side returns or a file holds to 8-bit RGB frames."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from hotshoe.core.errors import InputError
from hotshoe.core.validation import shown

MAX_PIXELS = 4096 * 4096
MAX_PIXELS_IN_FILE = 16 * MAX_PIXELS  # over all the frames of an animation
SSIM_RADIUS = 5  # SSIM's window is reflected at the border, so an image must be larger
_MIN_SIDE = SSIM_RADIUS + 1
_CHANNELS = (1, 3, 4)
_OVERSHOOT = 0.1  # a decoder's output may stray this far from [0, 1]
_EIGHT_BIT_MODES = ("1", "L", "LA", "P", "PA", "RGB", "RGBA", "RGBX", "YCbCr")
_LATENTS = (
    "latents go in hotshoe.gate.Output(latents=...), or in a file with 'latent' in its name, "
    "or take --latents-only"
)


class NotImagesError(InputError):
    """An array has a shape or a dtype that no images have."""


class Frame(NamedTuple):
    pixels: Tensor  # uint8 (3, H, W)
    finite: bool = True

    @property
    def size(self) -> str:
        return f"{self.pixels.shape[2]}x{self.pixels.shape[1]}"


def frames_of(images: Any, name: str, clamp: bool = False) -> list[Frame]:
    """Convert `images`, which messages call `name`. With `clamp`, floats may have any range."""
    frames = _frames(images, name, clamp)
    if not frames:
        raise InputError(f"{name} holds no image")
    return frames


def pages(image: Image.Image, name: str) -> Iterator[Image.Image]:
    """Seek to each frame in turn and yield the image. Sizes are checked before any decoding."""
    # A camera's JPEG may carry previews as further frames.
    count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    start, pixels = image.tell(), 0
    for index in range(count):
        if count > 1:
            image.seek(index)
        check_size(*image.size, name)
        check_length(count, pixels + (count - index) * image.width * image.height, name)
        pixels += image.width * image.height
        yield image
    if count > 1:
        image.seek(start)


def page_frame(page: Image.Image, name: str, clamp: bool = False) -> Frame:
    return _frames(_array_of(page, name), name, clamp)[0]


def check_size(width: int, height: int, name: str) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(f"{name} is {width}x{height}, over the limit of {MAX_PIXELS:,} pixels")
    if min(width, height) < _MIN_SIDE:
        raise InputError(f"{name} is {width}x{height}, and SSIM needs {_MIN_SIDE} pixels a side")


def check_length(frames: int, pixels: int, name: str) -> None:
    if pixels > MAX_PIXELS_IN_FILE:
        raise InputError(f"{name} has {frames} frames, over {MAX_PIXELS_IN_FILE:,} pixels in all")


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
        return [page_frame(page, name, clamp) for page in pages(images, name)]
    if isinstance(images, np.ndarray) and images.dtype.kind in "uif":
        images = torch.from_numpy(images.astype(images.dtype.newbyteorder("="), order="C"))
    if not isinstance(images, Tensor):
        raise NotImagesError(f"{name} must be PIL, NumPy or torch images, got {shown(images)}")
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
        raise NotImagesError(
            f"{name} has shape {shape}, and images have 1, 3 or 4 channels before or after "
            f"their height and width; {_LATENTS}"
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
                f"{name} has values from {low:.3g} to {high:.3g}, and float images lie in [0, 1]; "
                f"{_LATENTS}"
            )
        image = (image.nan_to_num(0.0).clamp(0, 1) * 255).round()
    elif image.dtype == torch.uint16:
        image = image.int() >> 8  # as Pillow reads 16-bit colour
    elif image.dtype != torch.uint8:
        raise NotImagesError(f"{name} is {image.dtype}, and images are uint8, uint16 or float")
    if len(image) == 4 and finite and not clamp and bool((image[3] != 255).any()):
        raise InputError(
            f"{name} has transparent pixels, whose colour depends on what lies behind: "
            f"flatten it onto a background"
        )
    # This copies, since a side may write its next image into the same buffer.
    return Frame(image[:3].expand(3, -1, -1).to(torch.uint8, copy=True).contiguous(), finite)


def picture(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.permute(1, 2, 0).contiguous().numpy())
