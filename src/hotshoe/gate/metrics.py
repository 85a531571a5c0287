"""SSIM and PSNR as vLLM-Omni's accuracy tests take them, and the thresholds on them."""

import decimal
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from hotshoe.gate.report import Check, LatentScore, Score, judged, lowest, rank
from hotshoe.observe.receipts import counted

_PIXELS_IN_BAND = 512 * 512
# For each threshold, how far a value is from that of equal outputs.
_DISTANCES: dict[str, Callable[[float], float]] = {
    "min_ssim": lambda ssim: 1 - ssim,
    "min_psnr": lambda psnr: 10 ** (-psnr / 20),
    "max_latent_error": lambda error: error,
}
_MARGIN = 1.25  # a threshold between closer distances would flip from one run to the next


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


def scored(
    source: int | str, a: list[Frame], b: list[Frame], prompt: int | None = None
) -> list[Score]:
    pairs = enumerate(zip(a, b, strict=True))
    return [Score(source, index, _ssim(*pair), _psnr(*pair), prompt) for index, pair in pairs]


@dataclass(frozen=True)
class Measures:
    """How close some outputs are to others."""

    scores: tuple[Score, ...] = ()
    latents: tuple[LatentScore, ...] = ()

    @classmethod
    def joined(cls, parts: Iterable["Measures"]) -> "Measures":
        parts = list(parts)
        scores = tuple(it for part in parts for it in part.scores)
        return cls(scores, tuple(it for part in parts for it in part.latents))

    def worst(self) -> dict[str, float]:
        """Return the worst value that each threshold would have to judge."""
        found = {}
        if self.scores:
            found["min_ssim"] = lowest(self.scores).ssim
            found["min_psnr"] = min(score.psnr for score in self.scores)
        if self.latents:
            found["max_latent_error"] = max(self.latents, key=_size).error
        return found

    def errors_by_seed(self) -> dict[int, float]:
        errors = {it.source: it.error for it in self.latents}  # for the order of the seeds
        errors |= {it.source: it.error for it in sorted(self.latents, key=_size)}
        return {seed: error for seed, error in errors.items() if isinstance(seed, int)}

    def __str__(self) -> str:
        if self.scores:
            return f"SSIM {_rounded_down(self.worst()['min_ssim'], 4)} or more"
        return f"a latent error of at most {self.worst()['max_latent_error']:.2g}"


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

    def require_limit(self, measures: Measures) -> None:
        """Latents alone would pass whatever they hold, unless they have a limit."""
        if not measures.scores and self.max_latent_error is None:
            worst = max(measures.latents, key=_size)
            raise InputError(
                f"there are only latents to compare, so set max_latent_error: "
                f"the error of {worst.label} is {worst.error:.2g}"
            )

    def faults(self, measures: Measures) -> list[str]:
        return [*self._image_faults(measures.scores), *self._latent_faults(measures.latents)]

    def rank(self, measures: Measures) -> tuple[object, ...]:
        """Return a sort key that puts the worst measures first."""
        of_images = min(map(rank, measures.scores), default=(1.0, math.inf))
        return not self.faults(measures), of_images, -max(map(_size, measures.latents), default=0)

    def check_images(self, scores: Sequence[Score], other_faults: Sequence[str] = ()) -> Check:
        if not scores:
            return Check("images", "not-run", "there are only latents")
        worst = lowest(scores)
        summary = (
            f"the worst of {counted(len(scores), 'image')} has SSIM {worst.ssim:.4f} "
            f"({worst.label}), and {self.min_ssim:.12g} is needed"
        )
        return judged("images", [*self._image_faults(scores), *other_faults], summary)

    def check_latents(self, latents: Sequence[LatentScore]) -> Check:
        if not latents:
            return Check("latents", "not-run", "this check needs latents from both sides")
        error, limit = max(latents, key=_size).error, self.max_latent_error
        bound = "no limit is set" if limit is None else f"{limit:g} is allowed"
        summary = f"all are finite; the largest relative error is {error:.2g}, and {bound}"
        return judged("latents", self._latent_faults(latents), summary)

    def _image_faults(self, scores: Sequence[Score]) -> Iterator[str]:
        if not scores:
            return
        worst, coarsest = lowest(scores), min(scores, key=lambda score: score.psnr)
        if math.isnan(worst.ssim):
            yield f"{worst.label} is not finite"
            return
        if worst.ssim < self.min_ssim:
            yield f"SSIM is {_under(worst.ssim, self.min_ssim, 4)} at {worst.label}"
        if self.min_psnr is not None and coarsest.psnr < self.min_psnr:
            yield f"PSNR is {_under(coarsest.psnr, self.min_psnr, 2)} at {coarsest.label}"

    def _latent_faults(self, latents: Sequence[LatentScore]) -> Iterator[str]:
        if not latents:
            return
        worst, limit = max(latents, key=_size), self.max_latent_error
        if math.isnan(worst.error):
            yield f"the latents of {worst.label} are not finite"
        elif limit is not None and worst.error > limit:
            yield f"the latents' error is {worst.error:.3g}, over {limit:g}, at {worst.label}"


def separating(sound: Measures, faulty: Measures) -> dict[str, float]:
    """Return a value for each threshold that `sound` meets and `faulty` misses, if there is one."""
    found, good = {}, sound.worst()
    for name, bad in faulty.worst().items():
        sign = -1 if name == "max_latent_error" else 1
        limit = _round_number_above(sign * bad, sign * (bad + good.get(name, bad)) / 2)
        distance = _DISTANCES[name]
        if limit is not None and distance(bad) > _MARGIN * distance(good[name]):
            found[name] = sign * limit
    return found


def _round_number_above(low: float, high: float) -> float | None:
    """Return the first number above `low` with the fewest digits that keep it under `high`."""
    steps = (decimal.Context(digits).next_plus(decimal.Decimal(low)) for digits in range(2, 9))
    return next((it for it in map(float, steps) if low < it < high), None)


def _size(latents: LatentScore) -> float:
    return math.inf if math.isnan(latents.error) else latents.error


def _under(value: float, threshold: float, digits: int) -> str:
    """The value is rounded down, or a near miss would read as the threshold itself."""
    return f"{_rounded_down(value, digits)}, under {threshold:.12g},"


def _rounded_down(value: float, digits: int) -> str:
    return f"{np.floor(value * 10**digits) / 10**digits:.{digits}f}"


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
