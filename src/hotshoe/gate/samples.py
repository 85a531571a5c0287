"""The gate's `calls` check: sampled rows of real attention calls, against float64."""

import random
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hotshoe.conformance.comparison import output_tolerance
from hotshoe.core.call import Call
from hotshoe.observe import rows

# Kernels keep scores in float32, so large scores blur the weights whatever the dtype.
_SCORE_ROUNDING = 4 * torch.finfo(torch.float32).eps


class Sample(NamedTuple):
    """The worst of the rows taken from one call."""

    error: float
    tolerance: float
    call: str  # a description, for messages

    @property
    def excess(self) -> float:
        """The error as a multiple of the tolerance. Above 1, the call is wrong."""
        return self.error / self.tolerance

    def __str__(self) -> str:
        return f"{self.call} is off by {self.error:.2g}, where {self.tolerance:.2g} is allowed"


class _Rows(NamedTuple):
    """The exact result for the sampled rows of one sequence."""

    inputs: tuple[object, ...]  # a fingerprint of q, k and v
    exact: Tensor  # (heads, rows, size)
    magnitude: Tensor  # of the values that were averaged, with which rounding errors scale
    tolerance: Tensor

    def compare(self, found: Tensor, call: str) -> Sample:
        gaps = (found - self.exact).abs().nan_to_num(torch.inf, torch.inf)
        errors = gaps.masked_fill(~self.exact.isfinite(), 0.0).amax(-1) / self.magnitude
        worst = (errors / self.tolerance).argmax()
        return Sample(float(errors.flatten()[worst]), float(self.tolerance.flatten()[worst]), call)


class Sampler:
    """Samples calls 1, 2, 4, 8 and so on of each kind that each module makes during one run."""

    def __init__(self, seed: int) -> None:
        self.samples: list[Sample] = []
        self.with_dropout: set[str] = set()  # components. No reference knows such a call's mask
        self._seed = seed
        self._counts: Counter[object] = Counter()
        self._first_calls: dict[str, tuple[str, list[_Rows]]] = {}  # by component

    def take(self, call: Call, out: Tensor, component: str, module: str | None) -> None:
        """Count the call, and if it is due, add its worst sampled row to `samples`."""
        if call.dropout_p:
            self.with_dropout.add(component)
            return
        request = call.request()
        kind = (component, module, request, call.q.shape, call.k.shape)
        self._counts[kind] += 1
        number = self._counts[kind]
        if number & (number - 1) or not rows.can_recompute(call, out):
            return
        name = (
            f"call {number} of {module or component or 'its kind'} "
            f"at seed {self._seed} ({request}; {call.q.shape[-3]} queries, {call.k.shape[-3]} keys)"
        )
        # Runs with one seed take the same rows of a component's first call, to be compared later.
        turn = len(self.samples) if component in self._first_calls else "first"
        rng = random.Random(f"{self._seed} {turn}")
        taken = [(_with_tolerance(call, it), it.found) for it in rows.sampled(call, out, rng)]
        if taken:
            self._first_calls.setdefault(component, (name, [exact for exact, _ in taken]))
            samples = (exact.compare(found, name) for exact, found in taken)
            self.samples.append(max(samples, key=lambda sample: sample.excess))

    def has_sampled(self, component: str | None) -> bool:
        return component in self._first_calls

    def disagreements(self, other: "Sampler") -> Iterator[Sample]:
        """Yield each first call to which two runs gave equal q, k and v, but another mask or scale.

        Each kernel may then be right about its own call, while the code before it is wrong.
        """
        for component in self._first_calls.keys() & other._first_calls.keys():
            (name, ours), (_, theirs) = self._first_calls[component], other._first_calls[component]
            for a, b in zip(ours, theirs, strict=False):
                if a.inputs == b.inputs:
                    # Hosts differ on what a row of padding that sees no key should hold.
                    is_padding = ~(a.exact.any(-1, True) & b.exact.any(-1, True))
                    sample = b.compare(torch.where(is_padding, b.exact, a.exact), name)
                    if sample.excess > 1:
                        yield sample
                        break


def _with_tolerance(call: Call, taken: rows.Rows) -> _Rows:
    q, k, _ = taken.inputs
    largest_score = (
        abs(call.scale()) * q.norm(dim=-1) * k.norm(dim=-1).nan_to_num(0.0).amax(-1, True)
    )
    largest_score = (largest_score.cpu() + taken.largest_bias.abs()).nan_to_num(0.0, 0.0)
    return _Rows(
        tuple((it.shape, float(it.nan_to_num(0.0).sum())) for it in taken.inputs),
        taken.exact,
        taken.magnitude.nan_to_num(0.0, 0.0).amax(-1).clamp(min=torch.finfo(call.q.dtype).tiny),
        output_tolerance(call.request()) + _SCORE_ROUNDING * largest_score,
    )
