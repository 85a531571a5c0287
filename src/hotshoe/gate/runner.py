"""`gate.run`, which runs both sides on every seed and then makes each check."""

import math
import numbers
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from torch import Tensor

from hotshoe.core.errors import InputError
from hotshoe.core.modes import is_capturing
from hotshoe.core.paths import user_path
from hotshoe.core.validation import shown
from hotshoe.gate.evidence import Evidence
from hotshoe.gate.images import Frame, check_alike, frames_of
from hotshoe.gate.kernels import Expect, Expectation, has_other_process
from hotshoe.gate.metrics import Thresholds, latent_error, latents_of, scored
from hotshoe.gate.report import SIDES, Check, Pair, Report, Score, judged, lowest, rank
from hotshoe.gate.samples import Sampler
from hotshoe.observe import rows
from hotshoe.observe.folders import Folder
from hotshoe.observe.places import Place
from hotshoe.observe.receipts import Seen, counted
from hotshoe.observe.recording import Translate


@dataclass(frozen=True)
class Output:
    """What a side returns if it has latents to compare beside its images."""

    images: object
    latents: object = None


def run(
    reference: Callable[[int], object],
    candidate: Callable[[int], object],
    *,
    expect: Expect,
    seeds: Iterable[int] = (0, 1, 2),
    min_ssim: float = 0.94,
    min_psnr: float | None = None,
    max_latent_error: float | None = None,
    receipts: Folder | Sequence[Folder | None] | None = None,
    progress: Callable[[str], object] | None = None,
) -> Report:
    """Compare the images of two functions of a seed, and prove which kernels made them.

    `expect` is the provider that both must run, a pair (reference, candidate), or a mapping from
    components' paths to either, where "" is the rest. `receipts` is the HOTSHOE_RECEIPTS folder
    of a server that is already running, or a pair of them. `progress` gets a line before each
    run. An error that a side raises is passed on.
    """
    expectation = Expectation(expect)
    thresholds = Thresholds(min_ssim, min_psnr, max_latent_error)
    seeds = _checked_seeds(seeds)
    each = zip(SIDES, (reference, candidate), _folders(receipts), strict=True)
    first, second = (
        _Side(*side, expectation.names, progress or (lambda line: None)) for side in each
    )
    gate = _Gate((first, second), expectation, thresholds, seeds)

    kernels = gate.kernels()
    noise = _skipped("noise")
    if kernels.status == "passed":
        noise = gate.noise()
        kernels = gate.kernels()  # the repeats are evidence too
    checks = [kernels, noise, gate.images(), gate.latents(), gate.calls()]
    failed = any(check.status == "failed" for check in checks)
    checks.append(_skipped("sensitivity") if failed else gate.sensitivity())
    return Report(
        tuple(checks),
        tuple(gate.scores),
        {side.name: expectation.kernels(side.seen) for side in (first, second)},
        asdict(thresholds),
        gate.latent_errors,
        _pairs=tuple(gate.pairs()),
        not_compared=tuple(dict.fromkeys(first.notes + second.notes)),
    )


class _Run(NamedTuple):
    """What one side made of one seed."""

    name: str
    seed: int
    frames: list[Frame]
    latents: Tensor | None
    seen: Seen
    intercepted: Counter[Place]  # the calls whose outputs the gate could read and replace
    sampler: Sampler

    @property
    def finite(self) -> bool:
        has_finite_latents = self.latents is None or bool(self.latents.isfinite().all())
        return has_finite_latents and all(frame.finite for frame in self.frames)


class _Comparison(NamedTuple):
    scores: list[Score]
    latent_error: float | None
    faults: list[str]


class _Side:
    """The reference or the candidate, with its runs so far."""

    def __init__(
        self,
        name: str,
        function: object,
        folder: Folder | None,
        names: list[str],
        progress: Callable[[str], object],
    ) -> None:
        if not callable(function):
            raise InputError(f"{name} must be a function of a seed, got {shown(function)}")
        self.name, self._function, self._folder, self._progress = name, function, folder, progress
        self._names = names
        self.faults: list[str] = []  # of the observer
        self.runs: list[_Run] = []  # those without a planted bug
        self.notes: list[str] = []

    @property
    def seen(self) -> Seen:
        return [it for run in self.runs for it in run.seen]

    def run(self, seed: int, note: str = "", bug_in: str | None = None) -> _Run:
        """Run one seed. `bug_in` names a component whose attention then returns zeros."""
        self._progress(f"{self.name}, seed {seed}{note}")
        sampler, has_bug, intercepted = Sampler(seed), bug_in is not None, Counter[Place]()

        def inspect(place: Place, translate: Translate, out: Tensor) -> Tensor:
            if is_capturing(out):
                return out
            intercepted[place] += 1
            if has_bug:
                return out * 0 if (place.component or "") == bug_in else out
            with rows.unobserved():
                if (computed := translate()) is not None:
                    sampler.take(*computed, place.component or "", place.module)
            return out

        evidence = Evidence()
        with evidence.collecting(self._names, inspect, self._folder):
            images, latents = _unpacked(self._function(seed))
        self.notes += evidence.remarked("unread")
        self.faults += evidence.remarked("fault")
        name = f"the {self.name}'s output for seed {seed}"
        frames = frames_of(images, name, clamp=has_bug)
        latents = None if latents is None else latents_of(latents, f"the {self.name}")
        run = _Run(name, seed, frames, latents, evidence.seen, intercepted, sampler)
        if not has_bug:
            self.runs.append(run)
        return run

    def main_component(self, expectation: Expectation) -> str | None:
        """Return the component under test with the most intercepted calls.

        Return None if as many calls could not be intercepted, since they may be the main ones.
        """
        is_tested = expectation.is_under_test
        places = (it for run in self.runs for it in run.intercepted.elements())
        counts = Counter(it.component or "" for it in places if is_tested(it.module))
        missed = sum(it.calls for _, it in self.seen if is_tested(it.module)) - counts.total()
        return next((name for name, calls in counts.most_common(1) if calls > missed), None)

    def why_not_intercepted(self) -> str:
        if has_other_process(self.seen):
            return f"the {self.name}'s calls run in another process"
        if not self.seen:
            return f"no call of the {self.name} was seen"
        return f"the {self.name}'s calls run in compiled code, or with arguments that hotshoe lacks"


class _Gate:
    """Runs both sides on every seed. Each check is then the method of its name."""

    def __init__(
        self,
        sides: tuple[_Side, _Side],
        expected: Expectation,
        thresholds: Thresholds,
        seeds: list[int],
    ) -> None:
        self._sides, self._expected, self._thresholds = sides, expected, thresholds
        self._runs: dict[int, tuple[_Run, _Run]] = {}
        self._compared: dict[int, _Comparison] = {}
        for seed in seeds:
            self._runs[seed] = sides[0].run(seed), sides[1].run(seed)
            self._compared[seed] = self._compare(*self._runs[seed])
        self.scores = [score for it in self._compared.values() for score in it.scores]
        errors = {seed: it.latent_error for seed, it in self._compared.items()}
        self.latent_errors = {seed: error for seed, error in errors.items() if error is not None}

    def kernels(self) -> Check:
        idle = [
            f"{run.name} came without an attention call{f' in {path}' if path else ''}"
            for side in self._sides
            for run in side.runs
            for path in self._expected.silent_components(side.name, run.seen)
        ]
        unproved = [f"the observer failed: {it}" for side in self._sides for it in side.faults]
        seen = {side.name: side.seen for side in self._sides}
        return self._expected.check(seen, unproved[:1] or idle[:1])

    def noise(self) -> Check:
        """Each side repeats the worst seed, and must match itself and keep the seed's outcome."""
        seed = min(self._compared, key=lambda seed: self._worst_first(self._compared[seed]))
        runs, passed = self._runs[seed], not self._compared[seed].faults
        faults, scores = [], []
        for side, before, other in zip(self._sides, runs, runs[::-1], strict=True):
            again = side.run(seed, ", again")
            if not (before.finite and again.finite and other.finite):
                return Check("noise", "not-run", "an output is not finite")
            itself = self._compare(before, again)
            against_other = self._compare(
                *((again, other) if before is runs[0] else (other, again))
            )
            scores += itself.scores
            if itself.faults:
                faults.append(f"the {side.name} differs from itself: {itself.faults[0]}")
            elif passed == bool(against_other.faults):
                faults.append(
                    f"seed {seed} passes on one run of the {side.name} and not on another"
                )
        summary = f"each side repeats seed {seed} with SSIM {lowest(scores).ssim:.4f} or more"
        return judged("noise", faults, summary)

    def images(self) -> Check:
        broken = [run.name for side in self._sides for run in side.runs if not run.finite]
        if broken:
            return Check("images", "failed", f"{broken[0]} is not finite")
        return self._thresholds.check(self.scores)

    def latents(self) -> Check:
        errors = self.latent_errors
        if len(errors) < len(self._runs):
            return Check("latents", "not-run", "this check needs latents from both sides")
        seed = max(errors, key=lambda it: math.inf if math.isnan(errors[it]) else errors[it])
        limit = self._thresholds.max_latent_error
        bound = "no limit is set" if limit is None else f"{limit:g} is allowed"
        summary = f"all are finite; the largest relative error is {errors[seed]:.2g}, and {bound}"
        return judged("latents", self._thresholds.latent_faults(seed, errors[seed]), summary)

    def calls(self) -> Check:
        """The sampled calls must be right, and must include each side's main component."""
        faults, summary, is_complete = [], [], True
        for side in self._sides:
            samples = [sample for run in side.runs for sample in run.sampler.samples]
            wrong = [sample for sample in samples if sample.excess > 1]
            main = side.main_component(self._expected)
            if wrong:
                count = f"{len(wrong)} of {counted(len(samples), 'sampled call')}"
                worst = max(wrong, key=lambda sample: sample.excess)
                faults.append(f"{count} of the {side.name} are wrong: {worst}")
            elif any(run.sampler.has_sampled(main) for run in side.runs):
                share = max(sample.excess for sample in samples)
                count = counted(len(samples), "sampled call")
                summary.append(f"the {side.name} is within {share:.0%} of the tolerance in {count}")
            else:
                is_complete = False
                why = side.why_not_intercepted()
                if any(main in run.sampler.with_dropout for run in side.runs):
                    why = f"the {side.name}'s calls have dropout: call eval() on its model"
                summary.append(f"sampling is impossible, since {why}")
        unlike = (it for a, b in self._runs.values() for it in b.sampler.disagreements(a.sampler))
        if sample := next(unlike, None):
            faults.append(f"the sides give the same q, k and v another mask or scale: {sample}")
        if faults or is_complete:
            return judged("calls", faults, "; ".join(summary))
        return Check("calls", "not-run", "; ".join(summary))

    def sensitivity(self) -> Check:
        """The images must fail once a bug is planted in one side's attention.

        Only the main component gets the bug, or a sensitive VAE could hide a blind denoiser.
        """
        reachable = [
            side for side in self._sides if side.main_component(self._expected) is not None
        ]
        if not reachable:
            cause = self._sides[1].why_not_intercepted()
            return Check("sensitivity", "not-run", f"no bug can be planted, since {cause}")
        side, scores = reachable[-1], []
        component = side.main_component(self._expected)
        bug = (
            f"with the {side.name}'s attention{f' in {component}' if component else ''} set to zero"
        )
        for seed, (first, second) in self._runs.items():
            planted = side.run(seed, ", with a planted bug", component)
            found = self._compare(
                *((first, planted) if side is self._sides[1] else (planted, second))
            )
            if found.faults:
                return Check("sensitivity", "passed", f"{bug}, {found.faults[0]}")
            scores += found.scores
        detail = f"{bug}, every image still passes, with SSIM {lowest(scores).ssim:.4f} or more"
        return Check("sensitivity", "failed", detail)

    def pairs(self) -> Iterator[Pair]:
        """Yield the worst pair of images of each seed."""
        for seed, (first, second) in self._runs.items():
            score = lowest(self._compared[seed].scores)
            yield Pair(score, first.frames[score.index].pixels, second.frames[score.index].pixels)

    def _compare(self, a: _Run, b: _Run) -> _Comparison:
        check_alike(a.frames, b.frames, a.name, b.name)
        scores, error = scored(a.seed, a.frames, b.frames), None
        if a.latents is not None and b.latents is not None:
            error = latent_error(a.latents, b.latents)
        elif self._thresholds.max_latent_error is not None:
            lacking = a.name if a.latents is None else b.name
            raise InputError(f"max_latent_error is set, and {lacking} has no latents")
        faults = [*self._thresholds.faults(scores), *self._thresholds.latent_faults(a.seed, error)]
        return _Comparison(scores, error, faults)

    @staticmethod
    def _worst_first(comparison: _Comparison) -> tuple[bool, tuple[float, float]]:
        return not comparison.faults, rank(lowest(comparison.scores))


def _skipped(name: str) -> Check:
    return Check(name, "not-run", "an earlier check failed")


def _unpacked(output: Any) -> tuple[object, Any]:
    """Return the images and latents of an `Output`, a pipeline's output or bare images."""
    fields = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
    for name in ("images", "frames"):
        if name in fields:
            return fields[name], fields.get("latents")
    return output, None


def _checked_seeds(seeds: Any) -> list[int]:
    given = list(seeds) if isinstance(seeds, Iterable) else []
    if not given or not all(isinstance(it, numbers.Integral) for it in given):
        raise InputError(f"seeds must be one or more integers, got {shown(seeds)}")
    return list(dict.fromkeys(map(int, given)))


def _folders(receipts: Any) -> Sequence[Folder | None]:
    pair = receipts if isinstance(receipts, (tuple, list)) else (receipts, receipts)
    if len(pair) != 2 or not all(it is None or isinstance(it, (str, os.PathLike)) for it in pair):
        raise InputError(f"receipts must be a folder or a pair of them, got {shown(receipts)}")
    for folder in pair:
        if folder is not None:
            user_path(folder)  # an unusable path is refused before either side runs
    return pair
