"""The gate's `calls` check: sampled rows of real attention calls, against float64."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from hotshoe.conformance.comparison import output_tolerance
from hotshoe.core.call import Call
from hotshoe.gate.cases import Case
from hotshoe.observe import rows
from hotshoe.observe.audit import quantising_error
from hotshoe.observe.receipts import Receipt

# Kernels keep scores in float32, so large scores blur the weights whatever the dtype.
_SCORE_ROUNDING = 4 * torch.finfo(torch.float32).eps
# Another machine or thread count rounds q, k and v a little differently. They count as the same
# up to this relative distance, which is estimated from a few sums of each.
_SAME_INPUTS = 1e-5
_ESTIMATE_MARGIN = 3
_WORST_ROW = 2  # times the mean error over rows, which the audit bounds
SUMS = 11
_UNKNOWN = torch.empty(0, device="cpu")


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


class Excerpt(NamedTuple):
    """The exact result for the sampled rows of one sequence of a call."""

    shapes: str  # of the sampled q, k and v
    inputs: Tensor  # (3, 1 + SUMS): the norm of each, and its sums of interleaved elements
    exact: Tensor  # (heads, rows, size). A baseline keeps only the first heads and columns
    call: str = ""  # a description, for messages
    # These are (heads, rows), and a baseline keeps none.
    magnitude: Tensor = _UNKNOWN  # of the values that were averaged, with which rounding scales
    tolerance: Tensor = _UNKNOWN
    gain: Tensor = _UNKNOWN  # the most that the softmax can magnify a change in the inputs

    def distance(self, other: "Excerpt") -> float:
        """Estimate the relative L2 distances of q, k and v from the other's, and add them up."""
        if (self.shapes, self.exact.shape[1]) != (other.shapes, other.exact.shape[1]):
            return math.inf
        gaps = (self.inputs - other.inputs).norm(dim=1)
        return float((gaps / self.inputs[:, 0]).masked_fill(gaps == 0, 0.0).sum())

    def compare(self, found: Tensor, allowance: float = 0.0) -> Sample:
        """`allowance` is added to the tolerance, for a kernel that quantises."""
        tolerances = self.tolerance + allowance
        gaps = (found - self.exact).abs().nan_to_num(torch.inf, torch.inf)
        errors = gaps.masked_fill(~self.exact.isfinite(), 0.0).amax(-1) / self.magnitude
        worst = (errors / tolerances).argmax()
        error, tolerance = (float(it.flatten()[worst]) for it in (errors, tolerances))
        return Sample(error, tolerance, self.call)


FirstCalls = Mapping[str, list[Excerpt]]  # of each component in one run


class Sampler:
    """Samples calls 1, 2, 4, 8 and so on of each kind that each module makes during one run."""

    def __init__(self, case: Case) -> None:
        self.samples: list[Sample] = []
        self.with_dropout: set[str] = set()  # components. No reference knows such a call's mask
        self.first_calls: dict[str, list[Excerpt]] = {}  # by component
        self._case = case
        self._counts: Counter[object] = Counter()

    def take(self, call: Call, out: Tensor, receipt: Receipt) -> None:
        """Count the call, and if it is due, add its worst sampled row to `samples`."""
        component, module = receipt.component or "", receipt.module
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
            f"call {number} of {module or component or 'its kind'} at {self._case.label} "
            f"({request}; {call.q.shape[-3]} queries, {call.k.shape[-3]} keys)"
        )
        # Runs with one seed take the same rows of a component's first call, to be compared later.
        turn = len(self.samples) if component in self.first_calls else "first"
        rng = random.Random(f"{self._case.seed} {turn}")
        taken = [(_excerpt(call, it, name), it.found) for it in rows.sampled(call, out, rng)]
        if taken:
            self.first_calls.setdefault(component, [exact for exact, _ in taken])
            allowance = _WORST_ROW * quantising_error(receipt)
            samples = (exact.compare(found, allowance) for exact, found in taken)
            self.samples.append(max(samples, key=lambda sample: sample.excess))


def comparable(
    reference: FirstCalls, candidate: FirstCalls
) -> Iterator[tuple[str, Excerpt, Excerpt]]:
    """Yield each component's sequences to which two runs gave equal q, k and v."""
    for component, excerpts in candidate.items():
        for a, b in zip(reference.get(component, ()), excerpts, strict=False):
            if b.distance(a) <= _SAME_INPUTS:
                yield component, a, b


def disagreements(reference: FirstCalls, candidate: FirstCalls) -> Iterator[Sample]:
    """Yield each first call to which two runs gave equal q, k and v, but another mask or scale.

    Each kernel may then be right about its own call, while the code before it is wrong.
    """
    for _, a, b in comparable(reference, candidate):
        heads, size = (min(a.exact.shape[it], b.exact.shape[it]) for it in (0, 2))
        theirs = b.exact.clone()
        theirs[:heads, :, :size] = a.exact[:heads, :, :size]
        # Hosts differ on what a row of padding that sees no key should hold.
        is_padding = ~(theirs[..., :size].any(-1, True) & b.exact.any(-1, True))
        widened = b._replace(tolerance=b.tolerance + _ESTIMATE_MARGIN * b.distance(a) * b.gain)
        sample = widened.compare(torch.where(is_padding, b.exact, theirs))
        if sample.excess > 1:
            yield sample


def _excerpt(call: Call, taken: rows.Rows, name: str) -> Excerpt:
    q, k, _ = taken.inputs
    largest_score = (
        abs(call.scale()) * q.norm(dim=-1) * k.norm(dim=-1).nan_to_num(0.0).amax(-1, True)
    )
    largest_score = (largest_score.cpu() + taken.largest_bias.abs()).nan_to_num(0.0, 0.0)
    return Excerpt(
        str([list(it.shape) for it in taken.inputs]),
        torch.stack([_fingerprint(it) for it in taken.inputs]),
        taken.exact,
        name,
        taken.magnitude.nan_to_num(0.0, 0.0).amax(-1).clamp(min=torch.finfo(call.q.dtype).tiny),
        output_tolerance(call.request()) + _SCORE_ROUNDING * largest_score,
        1 + 2 * largest_score,
    )


def _fingerprint(tensor: Tensor) -> Tensor:
    values = tensor.nan_to_num(0.0, 0.0, 0.0).flatten()
    sums = pad(values, (0, -len(values) % SUMS)).view(-1, SUMS).sum(0)
    return torch.cat([values.norm()[None], sums]).cpu()
