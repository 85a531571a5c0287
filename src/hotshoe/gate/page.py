"""A report as one HTML page that needs no other file."""

import base64
import io
import math
import os
from importlib import resources

import jinja2
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn.functional import max_pool2d

from hotshoe.core.errors import InputError
from hotshoe.gate.paths import user_path
from hotshoe.gate.report import Pair, Report, rank

_LONGEST_SIDE = 1024
_MEANINGS = {
    "pass": "No check failed.",
    "wrong-kernel": "A side did not run the expected kernel, so the scores prove nothing.",
    "noisy": "A side differs from its own repeat by enough to cross the threshold.",
    "drift": "The two sides do not compute the same thing.",
    "blind": "The images pass even with a bug in attention, so they prove nothing.",
}


def save(report: Report, path: str | os.PathLike[str]) -> None:
    source = resources.files("hotshoe.gate").joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    pairs = sorted(report._pairs, key=lambda pair: rank(pair.score))
    page = template.render(
        report=report,
        meaning=_MEANINGS[report.verdict],
        figures=map(_figure, pairs),
        number=_number,
    )
    try:
        # A file's name need not be valid Unicode.
        user_path(path).write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(f"the report cannot be written: {error}") from error


def _figure(pair: Pair) -> dict[str, object]:
    gaps = (pair.reference.float() - pair.candidate.float()).abs().amax(0)
    shrink = math.ceil(max(gaps.shape) / _LONGEST_SIDE)
    largest = int(gaps.max())
    # By the maximum, so that one wrong pixel survives the shrinking.
    levels = max_pool2d(gaps[None], shrink, ceil_mode=True)[0] * (255 / max(largest, 1))
    grey = Image.fromarray(levels.round().to(torch.uint8).numpy())
    return {
        "score": pair.score,
        "largest": largest,
        "reference": _address(_picture(pair.reference).reduce(shrink)),
        "candidate": _address(_picture(pair.candidate).reduce(shrink)),
        "difference": _address(ImageOps.colorize(grey, "#000000", "#fff3b0", mid="#c2366b")),
    }


def _picture(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.permute(1, 2, 0).contiguous().numpy())


def _address(image: Image.Image) -> str:
    encoded = io.BytesIO()
    image.save(encoded, "PNG")
    return f"data:image/png;base64,{base64.b64encode(encoded.getvalue()).decode()}"


def _number(value: float, form: str) -> str:
    return "not finite" if math.isnan(value) else "∞" if math.isinf(value) else format(value, form)
