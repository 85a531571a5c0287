"""SSIM and PSNR as vLLM-Omni's accuracy tests take them, and the thresholds on them."""

import math
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics.functional.image import (
    peak_signal_noise_ratio,
    structural_similarity_index_measure,
)

from hotshoe.core.errors import InputError
from hotshoe.core.validation import shown
from hotshoe.gate.images import SSIM_RADIUS, Frame, check_alike, frames_of
from hotshoe.gate.report import Check, Score, judged, lowest
from hotshoe.observe.receipts import counted

_PIXELS_IN_BAND = 512 * 512


def ssim(a: object, b: object) -> float:
    """Return torchmetrics' SSIM on 8-bit RGB: the lowest of a batch, or NaN if not finite."""
    return _least([_ssim(*pair) for pair in _paired(a, b)])


def psnr(a: object, b: object) -> float:
    """Return torchmetrics' PSNR in dB, as `ssim` does. Equal images give infinity."""
    return _least([_psnr(*pair) for pair in _paired(a, b)])


def latent_error(reference: object, candidate: object) -> float:
    """Return |candidate - reference| / |reference| in the L2 norm, for the batch's worst item."""
    a, b = latents_of(reference, "the reference"), latents_of(candidate, "the candidate")
    if a.shape != b.shape:
        raise InputError(f"the latents' shapes differ: {tuple(a.shape)} and {tuple(b.shape)}")
    a, b = (torch.atleast_2d(side).flatten(1).double() for side in (a, b))
    if not (a.isfinite().all() and b.isfinite().all()):
        return math.nan
    gap = (b - a).norm(dim=1)
    return float((gap / a.norm(dim=1)).masked_fill(gap == 0, 0.0).max())


def latents_of(latents: object, owner: str) -> Tensor:
    if isinstance(latents, np.ndarray) and latents.dtype.kind == "f":
        latents = torch.from_numpy(latents.astype(np.float64, order="C"))
    if not isinstance(latents, Tensor) or not latents.is_floating_point() or not latents.numel():
        raise InputError(f"{owner}'s latents must be a float tensor or array, got {shown(latents)}")
    return latents.detach().to("cpu", copy=True)


def scored(source: int | str, a: list[Frame], b: list[Frame]) -> list[Score]:
    pairs = enumerate(zip(a, b, strict=True))
    return [Score(source, index, _ssim(*pair), _psnr(*pair)) for index, pair in pairs]


@dataclass(frozen=True)
class Thresholds:
    """The limits that images and latents must meet. They are checked when they are made."""

    min_ssim: float
    min_psnr: float | None = None
    max_latent_error: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is None and name != "min_ssim":
                continue
            highest = 1.0 if name == "min_ssim" else 1e6
            is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
            if not is_number or not 0 <= float(value) <= highest:
                raise InputError(f"{name} must be from 0 to {highest:g}, got {shown(value)}")
            object.__setattr__(self, name, float(value))

    def faults(self, scores: Sequence[Score]) -> Iterator[str]:
        worst, coarsest = lowest(scores), min(scores, key=lambda score: score.psnr)
        if math.isnan(worst.ssim):
            yield f"{worst.label} is not finite"
            return
        if worst.ssim < self.min_ssim:
            yield f"SSIM is {_under(worst.ssim, self.min_ssim, 4)} at {worst.label}"
        if self.min_psnr is not None and coarsest.psnr < self.min_psnr:
            yield f"PSNR is {_under(coarsest.psnr, self.min_psnr, 2)} at {coarsest.label}"

    def latent_faults(self, seed: int, error: float | None) -> Iterator[str]:
        limit = self.max_latent_error
        if error is not None and math.isnan(error):
            yield f"the latents of seed {seed} are not finite"
        elif error is not None and limit is not None and error > limit:
            yield f"the latents' error is {error:.3g}, over {limit:g}, at seed {seed}"

    def check(self, scores: Sequence[Score], other_faults: Sequence[str] = ()) -> Check:
        worst = lowest(scores)
        summary = (
            f"the worst of {counted(len(scores), 'image')} has SSIM {worst.ssim:.4f} "
            f"({worst.label}), and {self.min_ssim:g} is needed"
        )
        return judged("images", [*self.faults(scores), *other_faults], summary)


def _under(value: float, threshold: float, digits: int) -> str:
    """The value is rounded down, or a near miss would read as the threshold itself."""
    return f"{math.floor(value * 10**digits) / 10**digits:.{digits}f}, under {threshold:g},"


def _paired(a: object, b: object) -> Iterator[tuple[Frame, Frame]]:
    first, second = frames_of(a, "a"), frames_of(b, "b")
    check_alike(first, second, "a", "b")
    return zip(first, second, strict=True)


def _ssim(a: Frame, b: Frame) -> float:
    return _measured(_ssim_in_bands, a, b, if_equal=1.0)


def _psnr(a: Frame, b: Frame) -> float:
    return _measured(peak_signal_noise_ratio, a, b, if_equal=math.inf)


def _ssim_in_bands(a: Tensor, b: Tensor, data_range: float) -> Tensor:
    """Take the same mean band by band, since torchmetrics needs over 400 bytes for each pixel."""
    if a.shape[3] > a.shape[2]:
        a, b = a.mT, b.mT
    height, rows = a.shape[2], _PIXELS_IN_BAND // a.shape[3]
    total = torch.zeros((), dtype=torch.float64)
    for start in range(0, height, rows):
        top = max(start - SSIM_RADIUS, 0)
        x, y = (it[:, :, top : start + rows + SSIM_RADIUS].contiguous() for it in (a, b))
        _, scores = structural_similarity_index_measure(
            x, y, data_range=data_range, return_full_image=True
        )
        total += scores[:, :, start - top :][:, :, :rows].sum(dtype=torch.float64)
    return total / a.numel()


def _measured(metric: Any, a: Frame, b: Frame, if_equal: float) -> float:
    if not (a.finite and b.finite):
        return math.nan
    if torch.equal(a.pixels, b.pixels):
        return if_equal
    # The caller's autocast or default device must not reach the metric.
    with torch.autocast("cpu", enabled=False), torch.device("cpu"):
        return float(metric(*(it.pixels[None].float() / 255 for it in (b, a)), data_range=1.0))


def _least(values: list[float]) -> float:
    return math.nan if any(map(math.isnan, values)) else min(values)
