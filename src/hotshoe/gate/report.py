"""What the gate found, as values, as text and as JSON."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor

from hotshoe.core.errors import HotshoeError, InputError
from hotshoe.observe.receipts import counted

SIDES = ("reference", "candidate")
ONE_SIDED = "only the candidate's kernel was checked"
_NOTES_SHOWN = 20
_PAIRS_KEPT = 12  # the worst pairs, which the page shows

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
    prompt: int | None = None  # its place in `Report.prompts`

    @property
    def label(self) -> str:
        source = label_of(self.source, self.prompt)
        return f"{source}, image {self.index}" if self.index else source


@dataclass(frozen=True)
class LatentScore:
    """The relative error of the candidate's latents. NaN if either side's are not finite."""

    source: int | str  # the seed, or the file
    error: float
    prompt: int | None = None  # its place in `Report.prompts`

    @property
    def label(self) -> str:
        return label_of(self.source, self.prompt)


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
    latent_errors: Mapping[int, float] = field(default_factory=dict)  # each seed's worst
    about: dict[str, str] = field(default_factory=dict)
    _pairs: tuple[Pair, ...] = field(default=(), compare=False)
    not_compared: tuple[str, ...] = ()  # a sentence for each thing that the verdict leaves out
    prompts: tuple[str, ...] = ()
    latent_scores: tuple[LatentScore, ...] = ()
    one_sided: bool = False  # the reference did not have to prove its kernel
    would_see: Mapping[str, float] = field(default_factory=dict)  # thresholds, if it is blind
    baseline: str | None = None  # the folder that was the reference, or was to be saved
    changes: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # the baseline's, and now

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
        if not self.scores:
            raise InputError("this report has no images: see its latent_scores")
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
            "kernels": {side: [asdict(it) for it in self.kernels.get(side, ())] for side in SIDES},
            "scores": [
                asdict(score) | {"ssim": _finite(score.ssim), "psnr": _finite(score.psnr)}
                for score in self.scores
            ],
            "latent_errors": {str(seed): _finite(it) for seed, it in self.latent_errors.items()},
            "latent_scores": [
                asdict(it) | {"error": _finite(it.error)} for it in self.latent_scores
            ],
            "prompts": list(self.prompts),
            "one_sided": self.one_sided,
            "would_see": dict(self.would_see),
            "baseline": self.baseline,
            "changes": [
                {"name": name, "baseline": before, "now": now}
                for name, (before, now) in self.changes.items()
            ],
        }

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained page."""
        from hotshoe.gate import page  # this needs the gate extra, unlike the pytest marker

        page.save(self, self._pairs, path)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        """Give the whole report, since this is what a failed `assert report` shows."""
        checks = (f"  {check.name}: {check.status}: {check.detail}" for check in self.checks)
        kernels = (f"  {side} ran {it}" for side, found in self.kernels.items() for it in found)
        prompts = (f"  prompt {number}: {text!r}" for number, text in enumerate(self.prompts))
        changes = (f"  changed: {name}: {a} -> {b}" for name, (a, b) in self.changes.items())
        notes = (f"  not compared: {note}" for note in shortened(self.not_compared))
        heading = [f"verdict: {self.verdict}{f' ({ONE_SIDED})' if self.one_sided else ''}"]
        heading += [f"  baseline: {self.baseline}"] if self.baseline else []
        return "\n".join([*heading, *checks, *kernels, *prompts, *changes, *notes])


class NotSavedError(HotshoeError):
    """A side failed a check, so its baseline was not saved. `report` says which."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return f"nothing was saved\n{self.report}"


def label_of(source: int | str, prompt: int | None) -> str:
    name = f"seed {source}" if isinstance(source, int) else source
    return name if prompt is None else f"prompt {prompt}, {name}"


def worst_pairs(pairs: Iterable[Pair]) -> tuple[Pair, ...]:
    return tuple(sorted(pairs, key=lambda pair: rank(pair.score))[:_PAIRS_KEPT])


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
