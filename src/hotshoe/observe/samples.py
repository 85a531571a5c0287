"""Checking real attention calls: `reference` computes a few of their rows again in float64."""

import random
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hotshoe.conformance.comparison import output_tolerance
from hotshoe.core import visibility
from hotshoe.core.call import Call
from hotshoe.core.options import NO_WINDOW
from hotshoe.providers import reference

_SEQUENCES, _HEADS, _ROWS = 4, 4, 32  # the most that are taken from one call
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
    """The reference's result for the sampled rows of one sequence."""

    inputs: tuple[object, ...]  # a fingerprint of q, k and v
    exact: Tensor  # (rows, heads, size)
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
        if number & (number - 1) or not out.numel() or out.is_meta:
            return
        name = (
            f"call {number} of {module or component or 'its kind'} "
            f"at seed {self._seed} ({request}; {call.q.shape[-3]} queries, {call.k.shape[-3]} keys)"
        )
        # Runs with one seed take the same rows of a component's first call, to be compared later.
        turn = len(self.samples) if component in self._first_calls else "first"
        rng = random.Random(f"{self._seed} {turn}")
        taken = list(_sampled_rows(call, out, rng))
        if taken:
            self._first_calls.setdefault(component, (name, [rows for rows, _ in taken]))
            samples = (rows.compare(found, name) for rows, found in taken)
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


def _sampled_rows(call: Call, out: Tensor, rng: random.Random) -> Iterator[tuple[_Rows, Tensor]]:
    """For a few sequences, yield the reference's rows and the same rows of `out`."""
    sequences = list(call.sequences())
    outs = out.flatten(0, -3).split([it.q.shape[1] for it in sequences])
    heads = _pick(call.q.shape[-2], _HEADS, rng)
    for index in _pick(len(sequences), _SEQUENCES, rng):
        queries, keys = sequences[index].longest()
        if queries and keys:
            rows = _pick(queries, _ROWS, rng)
            yield (
                _reference_rows(sequences[index], rows, heads),
                _float64(outs[index][rows][:, heads]).cpu(),
            )


def _reference_rows(call: Call, rows: list[int], heads: list[int]) -> _Rows:
    """Run `reference` on some rows and heads of a call that has one sequence."""
    bias = _bias(call, rows, heads)
    q, k, v = (tensor[0] for tensor in call[:3])
    kv_heads = [head // (q.shape[1] // k.shape[1]) for head in heads]
    q, k, v = _float64(q[rows][:, heads]), _float64(k[:, kv_heads]), _float64(v[:, kv_heads])
    inputs = tuple((it.shape, float(it.sum())) for it in (q, k, v))
    hidden = bias.isneginf().all(1).T[..., None]
    k, v = k.masked_fill(hidden, 0.0), v.masked_fill(hidden, 0.0)  # padding may hold anything
    # Averaging |v| beside v gives the magnitude in the same pass.
    part = call._replace(
        q=q[None], k=k[None], v=torch.cat([v, v.abs()], -1)[None],
        sinks=None if call.sinks is None else _float64(call.sinks[heads]),
        mask=bias[None], key_mask=None, causal=False, window_size=NO_WINDOW, alibi_slopes=None,
    )  # fmt: skip
    exact, magnitude = reference.PROVIDER.load().forward(part)[0][0].cpu().chunk(2, -1)
    largest_score = abs(call.scale()) * q.norm(dim=-1) * k.norm(dim=-1).amax(0)
    largest_score = (largest_score + bias.amax(-1).abs().T).nan_to_num(0.0, 0.0).cpu()
    return _Rows(
        inputs,
        exact,
        magnitude.nan_to_num(0.0, 0.0).amax(-1).clamp(min=torch.finfo(call.q.dtype).tiny),
        output_tolerance(call.request()) + _SCORE_ROUNDING * largest_score,
    )


def _bias(call: Call, rows: list[int], heads: list[int]) -> Tensor:
    """Fold the masks, ALiBi, causality and window into one (heads, rows, keys) bias.

    The sampled rows lose their positions, so `causal` and `window_size` would be wrong for them.
    """

    def taken(mask: Tensor) -> Tensor:
        return mask[0].expand(call.q.shape[2], -1, -1)[heads].to(bias.device)

    bias = _float64(call.q.new_zeros(len(heads), len(rows), call.k.shape[1]))
    if call.mask is not None and call.mask.dtype != torch.bool:
        bias = bias + _float64(taken(visibility.mask_rows(call.mask, rows)))
    if call.alibi_slopes is not None:
        bias = bias + _float64(taken(visibility.alibi_bias(call, rows)))
    visible = visibility.visible(call, rows)
    return bias if visible is None else bias.masked_fill(~taken(visible), -torch.inf)


def _pick(count: int, most: int, rng: random.Random) -> list[int]:
    """Pick up to `most` indices, always with the first and the last, where kernels go wrong."""
    if count <= most:
        return list(range(count))
    return [0, *sorted(rng.sample(range(1, count - 1), most - 2)), count - 1]


def _float64(tensor: Tensor) -> Tensor:
    """Convert to float64, on the CPU unless the device is CUDA: few others have that dtype."""
    return (tensor if tensor.is_cuda else tensor.cpu()).detach().double().contiguous()
