"""The gate's checks. Each is the method of its name."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from hotshoe.core.errors import InputError
from hotshoe.gate.baseline import Baseline
from hotshoe.gate.cases import Case
from hotshoe.gate.images import check_alike
from hotshoe.gate.kernels import Expectation
from hotshoe.gate.metrics import Measures, Thresholds, latent_error, scored, separating
from hotshoe.gate.report import Check, LatentScore, Pair, Report, judged, lowest, worst_pairs
from hotshoe.gate.samples import comparable, disagreements
from hotshoe.gate.sides import Run, Side

_NOT_FINITE = Check("noise", "not-run", "an output is not finite")


class Gate:
    """Runs the first side and the last on every case, and judges what they made."""

    def __init__(
        self,
        sides: Sequence[Side | Baseline],
        expected: Expectation,
        thresholds: Thresholds,
        cases: Sequence[Case],
    ) -> None:
        self._sides, self._expected, self._thresholds = sides, expected, thresholds
        self._live = [side for side in sides if isinstance(side, Side)]
        self.runs: dict[Case, tuple[Run, Run]] = {}
        self.measures: dict[Case, Measures] = {}
        for case in cases:
            self.runs[case] = sides[0].run(case), sides[-1].run(case)
            self.measures[case] = self._measured(*self.runs[case])
        self._all = Measures.joined(self.measures.values())
        self._repeats: list[Measures] = []  # of each repeat, against itself and the other side
        self._would_see: dict[str, float] = {}

    def report(self) -> Report:
        kernels, noise = self.kernels(), _skipped("noise")
        if kernels.status == "passed":
            noise = self.noise()
            kernels = self.kernels()  # the repeats are evidence too
        checks = [kernels, noise, self.images(), self.latents(), self.calls()]
        failed = any(check.status == "failed" for check in checks)
        checks.append(_skipped("sensitivity") if failed else self.sensitivity())
        return Report(
            tuple(checks),
            self._all.scores,
            {side.name: self._expected.kernels(side.seen) for side in self._sides},
            asdict(self._thresholds),
            self._all.errors_by_seed(),
            _pairs=worst_pairs(self._pairs()),
            not_compared=tuple(dict.fromkeys(it for side in self._sides for it in side.notes)),
            latent_scores=self._all.latents,
            one_sided=self._expected.is_one_sided,
            would_see=self._would_see,
        )

    def kernels(self) -> Check:
        idle = [
            f"{run.name} came without an attention call{f' in {path}' if path else ''}"
            for side in self._live
            for run in side.runs
            for path in self._expected.silent_components(side.name, run.seen)
        ]
        unproved = [f"the observer failed: {it}" for side in self._live for it in side.faults]
        seen = {side.name: side.seen for side in self._sides}
        return self._expected.check(seen, unproved[:1] or idle[:1])

    def noise(self) -> Check:
        """Each side repeats the worst case, and must match itself and keep the case's outcome."""
        case = min(self.measures, key=lambda case: self._thresholds.rank(self.measures[case]))
        runs, passed = self.runs[case], not self._thresholds.faults(self.measures[case])
        faults, own = [], []
        for side, before, other in zip(self._sides, runs, runs[::-1], strict=True):
            if isinstance(side, Baseline):
                itself, across = side.repeat(case), self.measures[case]
            else:
                again = side.run(case)
                if not (before.finite and again.finite and other.finite):
                    return _NOT_FINITE
                itself = self._measured(before, again)
                across = self._measured(*((again, other) if before is runs[0] else (other, again)))
            own.append(itself)
            self._repeats += [itself, across]
            if found := self._thresholds.faults(itself):
                faults.append(f"the {side.name} differs from itself: {found[0]}")
            elif passed == bool(self._thresholds.faults(across)):
                faults.append(
                    f"{case.label} passes on one run of the {side.name} and not on another"
                )
        summary = f"each side repeats {case.label} with {Measures.joined(own)}"
        if len(self._live) < len(self._sides):
            summary += "; the reference did so when it was saved"
        return judged("noise", faults, summary)

    def images(self) -> Check:
        broken = self._not_finite()
        if broken and self._all.scores:
            return Check("images", "failed", broken[0])
        return self._thresholds.check_images(self._all.scores)

    def latents(self) -> Check:
        broken = self._not_finite()
        if broken and not self._all.scores:
            return Check("latents", "failed", broken[0])
        is_complete = len(self._all.latents) == len(self.runs)
        return self._thresholds.check_latents(self._all.latents if is_complete else ())

    def calls(self) -> Check:
        """Each side's sampled calls must be right, and both must ask for the same attention."""
        found = {side.name: side.calls() for side in self._sides}
        # A side that need not prove its kernel may have no calls to sample.
        checks = [
            check
            for name, check in found.items()
            if check.status != "not-run" or self._expected.proves(name)
        ]
        faults = [check.detail for check in checks if check.status == "failed"]
        summary = [check.detail for check in checks]
        firsts = [(a.first_calls, b.first_calls) for a, b in self.runs.values()]
        if sample := next((it for pair in firsts for it in disagreements(*pair)), None):
            faults.append(f"the sides give the same q, k and v another mask or scale: {sample}")
        if not faults and any(check.status == "not-run" for check in checks):
            return Check("calls", "not-run", "; ".join(summary))
        main = self._live[-1].main_component()
        if not any(name == main for pair in firsts for name, *_ in comparable(*pair)):
            summary.append("masks and scales were not compared, for lack of equal q, k and v")
        return judged("calls", faults, "; ".join(summary))

    def sensitivity(self) -> Check:
        """The outputs must fail once a bug is planted in one side's attention.

        Only the main component gets the bug, or a sensitive VAE could hide a blind denoiser.
        """
        reachable = [side for side in self._live if side.main_component() is not None]
        if not reachable:
            cause = self._live[-1].why_not_intercepted()
            return Check("sensitivity", "not-run", f"no bug can be planted, since {cause}")
        side, missed = reachable[-1], []
        component = side.main_component()
        bug = (
            f"with the {side.name}'s attention{f' in {component}' if component else ''} set to zero"
        )
        for case, (first, second) in self.runs.items():
            planted = side.run(case, component)
            pair = (first, planted) if side is self._sides[1] else (planted, second)
            missed.append(self._measured(*pair))
            if faults := self._thresholds.faults(missed[-1]):
                return Check("sensitivity", "passed", f"{bug}, {faults[0]}")
        faulty = Measures.joined(missed)
        self._would_see = separating(Measures.joined([self._all, *self._repeats]), faulty)
        advice = "no threshold tells that clearly from the real outputs, so try more steps"
        if self._would_see:
            limits = " or ".join(f"{name}={limit}" for name, limit in self._would_see.items())
            advice = f"{limits} would have seen the bug, and still passed the real outputs"
        detail = f"{bug}, every output still passes, with {faulty}; {advice}"
        return Check("sensitivity", "failed", detail)

    def _measured(self, a: Run, b: Run) -> Measures:
        check_alike(a.frames, b.frames, a.name, b.name)
        seed, prompt, _ = a.case
        scores = tuple(scored(seed, a.frames, b.frames, prompt))
        if a.latents is not None and b.latents is not None:
            error = latent_error(a.latents, b.latents)
            return self._judgeable(Measures(scores, (LatentScore(seed, error, prompt),)))
        if self._thresholds.max_latent_error is not None:
            lacking = a.name if a.latents is None else b.name
            raise InputError(f"max_latent_error is set, and {lacking} has no latents")
        return Measures(scores)

    def _judgeable(self, measures: Measures) -> Measures:
        self._thresholds.require_limit(measures)
        return measures

    def _not_finite(self) -> list[str]:
        runs = (run for side in self._live for run in side.runs)
        return [f"{run.name} is not finite" for run in runs if not run.finite]

    def _pairs(self) -> Iterator[Pair]:
        """Yield the worst pair of images of each case."""
        for case, (a, b) in self.runs.items():
            if scores := self.measures[case].scores:
                score = lowest(scores)
                yield Pair(score, a.frames[score.index].pixels, b.frames[score.index].pixels)


class RepeatGate(Gate):
    """The gate of one side against its own repeat, which a baseline passes before it is saved.

    Every case is repeated, since any of them may be a later candidate's worst.
    """

    def noise(self) -> Check:
        if self._not_finite():
            return _NOT_FINITE
        found = self._thresholds.faults(self._all)[:1]
        faults = [f"the reference differs from itself: {it}" for it in found]
        return judged("noise", faults, f"the reference repeats every output with {self._all}")

    def sensitivity(self) -> Check:
        return Check("sensitivity", "not-run", "the bug is planted when the baseline is used")

    def _judgeable(self, measures: Measures) -> Measures:
        """Latents that have neither images nor a limit must repeat exactly."""
        if not measures.scores and self._thresholds.max_latent_error is None:
            self._thresholds = replace(self._thresholds, max_latent_error=0.0)
        return measures


def _skipped(name: str) -> Check:
    return Check(name, "not-run", "an earlier check failed")
