"""One side of the gate: a function of a seed, run under a watch."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from hotshoe.core.errors import InputError
from hotshoe.core.modes import is_capturing
from hotshoe.core.validation import shown
from hotshoe.gate.cases import Case
from hotshoe.gate.evidence import Evidence
from hotshoe.gate.images import Frame, frames_of
from hotshoe.gate.kernels import Expectation, has_other_process
from hotshoe.gate.metrics import latents_of
from hotshoe.gate.report import Check
from hotshoe.gate.samples import Excerpt, Sample, Sampler
from hotshoe.observe import rows
from hotshoe.observe.folders import Folder
from hotshoe.observe.places import Place
from hotshoe.observe.receipts import Receipt, Seen, counted
from hotshoe.observe.recording import Translate


@dataclass(frozen=True)
class Output:
    """What a side returns if it has latents to compare, beside its images or in their place."""

    images: object = None
    latents: object = None


class Run(NamedTuple):
    """What one side made of one case."""

    name: str
    case: Case
    frames: list[Frame]  # none if it made only latents
    latents: Tensor | None
    seen: Seen
    first_calls: Mapping[str, list[Excerpt]]  # by component

    @property
    def finite(self) -> bool:
        has_finite_latents = self.latents is None or bool(self.latents.isfinite().all())
        return has_finite_latents and all(frame.finite for frame in self.frames)


class Side:
    """The reference or the candidate, with its runs so far."""

    def __init__(
        self,
        name: str,
        function: object,
        case: Case,
        expected: Expectation,
        folder: Folder | None,
        progress: Callable[[str], object] | None,
    ) -> None:
        """`case` is any that the function will be given, and `folder` holds a server's receipts."""
        self.name, self._function = name, _checked_function(name, function, case)
        self._expected, self._folder, self._progress = expected, folder, progress
        self.faults: list[str] = []  # of the observer
        self.notes: list[str] = []
        # These leave out the runs with a planted bug.
        self.runs: list[Run] = []
        self._samplers: list[Sampler] = []
        self._intercepted = Counter[Place]()  # calls whose outputs the gate could read and replace

    @property
    def seen(self) -> Seen:
        return [it for run in self.runs for it in run.seen]

    def run(self, case: Case, bug_in: str | None = None) -> Run:
        """Run one case. `bug_in` names a component whose attention then returns zeros."""
        sampler, has_bug = Sampler(case), bug_in is not None
        if self._progress is not None:
            again = ", again" if any(run.case == case for run in self.runs) else ""
            note = ", with a planted bug" if has_bug else again
            self._progress(f"{self.name}, {case.label}{note}")

        def inspected(receipt: Receipt, translate: Translate, out: Tensor) -> Tensor:
            place = Place(receipt.component, receipt.module)
            if is_capturing(out):
                return out
            if has_bug:
                return out * 0 if (place.component or "") == bug_in else out
            self._intercepted[place] += 1
            with rows.unobserved():
                if (computed := translate()) is not None:
                    sampler.take(*computed, receipt)
            return out

        evidence = Evidence()
        with evidence.collecting(self._expected.names, inspected, self._folder):
            images, latents = _unpacked(self._function(*case.arguments))
        self.notes += evidence.remarked("unread")
        self.faults += evidence.remarked("fault")
        name = f"the {self.name}'s output for {case.label}"
        has_only_latents = images is None and latents is not None
        frames = [] if has_only_latents else frames_of(images, name, clamp=has_bug)
        latents = None if latents is None else latents_of(latents, f"the {self.name}")
        run = Run(name, case, frames, latents, evidence.seen, sampler.first_calls)
        if not has_bug:
            self.runs.append(run)
            self._samplers.append(sampler)
        return run

    def main_component(self) -> str | None:
        """Return the component under test with the most intercepted calls.

        Return None if as many calls could not be intercepted, since they may be the main ones.
        """
        is_tested = self._expected.is_under_test
        places = self._intercepted.elements()
        counts = Counter(it.component or "" for it in places if is_tested(it.module))
        missed = sum(it.calls for _, it in self.seen if is_tested(it.module)) - counts.total()
        return next((name for name, calls in counts.most_common(1) if calls > missed), None)

    def why_not_intercepted(self) -> str:
        if has_other_process(self.seen):
            return f"the {self.name}'s calls run in another process"
        if not self.seen:
            return f"no call of the {self.name} was seen"
        return f"the {self.name}'s calls run in compiled code, or with arguments that hotshoe lacks"

    @property
    def samples(self) -> list[Sample]:
        return [sample for sampler in self._samplers for sample in sampler.samples]

    def calls(self) -> Check:
        """The sampled calls must be right, and must include the main component."""
        samples, main = self.samples, self.main_component()
        if wrong := [sample for sample in samples if sample.excess > 1]:
            count = f"{len(wrong)} of {counted(len(samples), 'sampled call')}"
            worst = max(wrong, key=lambda sample: sample.excess)
            return Check("calls", "failed", f"{count} of the {self.name} are wrong: {worst}")
        if any(main in run.first_calls for run in self.runs):
            share = within(max(sample.excess for sample in samples), len(samples))
            return Check("calls", "passed", f"the {self.name} is {share}")
        why = self.why_not_intercepted()
        if any(main in sampler.with_dropout for sampler in self._samplers):
            why = f"the {self.name}'s calls have dropout: call eval() on its model"
        return Check("calls", "not-run", f"sampling is impossible, since {why}")


def within(excess: float, calls: int) -> str:
    return f"within {excess:.0%} of the tolerance in {counted(calls, 'sampled call')}"


def _checked_function(name: str, function: object, case: Case) -> Callable[..., object]:
    takes = "a seed" if case.prompt is None else "a seed and a prompt"
    if not callable(function):
        raise InputError(f"{name} must be a function of {takes}, got {shown(function)}")
    try:
        inspect.signature(function, follow_wrapped=False).bind(*case.arguments)
    except TypeError as error:
        raise InputError(f"{name} must be a function of {takes}: {error}") from error
    except ValueError:  # it is built in, and has no signature
        pass
    return function


def _unpacked(output: Any) -> tuple[object, Any]:
    """Return the images and latents of an `Output`, a pipeline's output or bare images."""
    fields = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
    if not {"images", "frames", "latents"} & fields.keys():
        return output, None
    return fields.get("images", fields.get("frames")), fields.get("latents")
