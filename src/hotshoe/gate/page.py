"""Writing a report as one HTML page that needs no other file."""

import base64
import io
import math
import os
from collections.abc import Iterable
from importlib import resources
from typing import Any

import jinja2
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn.functional import max_pool2d

from hotshoe.core.errors import InputError
from hotshoe.core.paths import user_path
from hotshoe.gate.images import picture

_LONGEST_SIDE = 1024
_MEANINGS = {
    "pass": "No check failed.",
    "wrong-kernel": "A side did not run the expected kernel, so the scores prove nothing.",
    "noisy": "A side differs from its own repeat by enough to cross the threshold.",
    "drift": "The two sides do not compute the same thing.",
    "blind": "The outputs pass even with a bug in attention, so they prove nothing.",
}


def save(
    report: Any, pairs: Iterable[tuple[object, Tensor, Tensor]], path: str | os.PathLike[str]
) -> None:
    """Fill page.html from a `Report`. Each of `pairs` is a score and its two images."""
    source = resources.files("hotshoe.gate").joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    page = template.render(
        report=report,
        meaning=_MEANINGS[report.verdict],
        figures=(_figure(*pair) for pair in pairs),
        number=_number,
        is_saving="candidate" not in report.kernels,
    )
    try:
        # A file's name need not be valid Unicode.
        user_path(path).write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(f"the report cannot be written: {error}") from error


def _figure(score: object, reference: Tensor, candidate: Tensor) -> dict[str, object]:
    gaps = (reference.float() - candidate.float()).abs().amax(0)
    shrink = math.ceil(max(gaps.shape) / _LONGEST_SIDE)
    largest = int(gaps.max())
    # Shrinking takes the maximum, so that a single wrong pixel stays visible.
    levels = max_pool2d(gaps[None], shrink, ceil_mode=True)[0] * (255 / max(largest, 1))
    grey = Image.fromarray(levels.round().to(torch.uint8).numpy())
    return {
        "score": score,
        "largest": largest,
        "reference": _data_url(picture(reference).reduce(shrink)),
        "candidate": _data_url(picture(candidate).reduce(shrink)),
        "difference": _data_url(ImageOps.colorize(grey, "#000000", "#fff3b0", mid="#c2366b")),
    }


def _data_url(image: Image.Image) -> str:
    encoded = io.BytesIO()
    image.save(encoded, "PNG")
    return f"data:image/png;base64,{base64.b64encode(encoded.getvalue()).decode()}"


def _number(value: float, form: str) -> str:
    return "not finite" if math.isnan(value) else "∞" if math.isinf(value) else format(value, form)
