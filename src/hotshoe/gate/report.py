"""What the gate found, as values, as text and as JSON."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor

from hotshoe.observe.receipts import counted

SIDES = ("reference", "candidate")
_NOTES_SHOWN = 20

Verdict = Literal["wrong-kernel", "noisy", "drift", "blind", "pass"]

# Each check, and the verdict if it is the first to fail.
VERDICTS: Mapping[str, Verdict] = {
    "kernels": "wrong-kernel",
    "noise": "noisy",
    "images": "drift",
    "latents": "drift",
    "calls": "drift",
    "sensitivity": "blind",
}


@dataclass(frozen=True)
class Check:
    """The outcome of one of the checks in `VERDICTS`."""

    name: str
    status: Literal["passed", "failed", "not-run"]
    detail: str


@dataclass(frozen=True)
class Kernel:
    """The calls that one side made to one build."""

    provider: str
    build: str
    calls: int
    component: str | None  # the key of `expect` that covers them; None if none does
    modules: tuple[str, ...]
    evidence: str

    def __str__(self) -> str:
        place = f" in {self.component}" if self.component else ""
        calls = counted(self.calls, "call")
        return f"{self.provider} ({self.build}): {calls}{place}, by {self.evidence}"


@dataclass(frozen=True)
class Score:
    """How close one image of the candidate is to the reference's. NaN if either is not finite."""

    source: int | str  # the seed, or the file
    index: int  # in the batch, or among the frames
    ssim: float
    psnr: float

    @property
    def label(self) -> str:
        source = f"seed {self.source}" if isinstance(self.source, int) else self.source
        return f"{source}, image {self.index}" if self.index else source


class Pair(NamedTuple):
    """Two 8-bit (3, H, W) images, kept for the page."""

    score: Score
    reference: Tensor
    candidate: Tensor


@dataclass(frozen=True, repr=False)
class Report:
    """The gate's findings. A report is true if it passed.

    `about` holds lines of your own for the page, such as the prompt.
    """

    checks: tuple[Check, ...]
    scores: tuple[Score, ...]
    kernels: Mapping[str, tuple[Kernel, ...]]  # by side
    thresholds: Mapping[str, float | None]
    latent_errors: Mapping[int, float] = field(default_factory=dict)  # by seed
    about: dict[str, str] = field(default_factory=dict)
    _pairs: tuple[Pair, ...] = field(default=(), compare=False)
    not_compared: tuple[str, ...] = ()  # a sentence for each thing that the verdict leaves out

    @property
    def verdict(self) -> Verdict:
        failed = (check.name for check in self.checks if check.status == "failed")
        return next((VERDICTS[name] for name in failed), "pass")

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def not_run(self) -> tuple[str, ...]:
        return tuple(check.name for check in self.checks if check.status == "not-run")

    @property
    def worst(self) -> Score:
        return lowest(self.scores)

    def to_dict(self) -> dict[str, Any]:
        """Return the report's JSON form, in which a number that is not finite becomes None."""
        return {
            "verdict": self.verdict,
            "passed": self.passed,
            "about": dict(self.about),
            "thresholds": dict(self.thresholds),
            "checks": [asdict(check) for check in self.checks],
            "not_compared": list(self.not_compared),
            "kernels": {side: [asdict(it) for it in self.kernels[side]] for side in SIDES},
            "scores": [
                asdict(score) | {"ssim": _finite(score.ssim), "psnr": _finite(score.psnr)}
                for score in self.scores
            ],
            "latent_errors": {str(seed): _finite(it) for seed, it in self.latent_errors.items()},
        }

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained page."""
        from hotshoe.gate import page  # this needs the gate extra, unlike the pytest marker

        page.save(self, sorted(self._pairs, key=lambda pair: rank(pair.score)), path)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        """Give the whole report, since this is what a failed `assert report` shows."""
        checks = (f"  {check.name}: {check.status}: {check.detail}" for check in self.checks)
        kernels = (f"  {side} ran {kernel}" for side in SIDES for kernel in self.kernels[side])
        notes = (f"  not compared: {note}" for note in shortened(self.not_compared))
        return "\n".join([f"verdict: {self.verdict}", *checks, *kernels, *notes])


def shortened(notes: Sequence[str]) -> list[str]:
    """Cut a long list of notes short for a terminal. The JSON and the page hold them all."""
    hidden = len(notes) - _NOTES_SHOWN
    rest = [f"and {hidden} more, which the JSON and the page list"] if hidden > 0 else []
    return [*notes[:_NOTES_SHOWN], *rest]


def judged(name: str, faults: Iterable[str], summary: str) -> Check:
    """Return a check that failed with `faults`, or passed with `summary` if there are none."""
    found = "; ".join(faults)
    return Check(name, "failed", found) if found else Check(name, "passed", summary)


def rank(score: Score) -> tuple[float, float]:
    """Return a sort key that puts the worst score first."""
    return (-math.inf, 0.0) if math.isnan(score.ssim) else (score.ssim, score.psnr)


def lowest(scores: Iterable[Score]) -> Score:
    return min(scores, key=rank)


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
