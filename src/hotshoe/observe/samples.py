"""Rows of a model's real attention calls, computed again by `reference` in float64."""

import random
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hotshoe.conformance.trial import output_tolerance
from hotshoe.core import visibility
from hotshoe.core.call import Call
from hotshoe.core.options import NO_WINDOW
from hotshoe.observe.places import Place
from hotshoe.providers import reference

_SEQUENCES, _HEADS, _ROWS = 4, 4, 32
# Kernels keep scores in float32, so large scores blur the weights whatever the dtype.
_SCORE_ROUNDING = 4 * torch.finfo(torch.float32).eps


class Sample(NamedTuple):
    """The worst of the rows taken from one call."""

    error: float
    tolerance: float
    call: str

    @property
    def excess(self) -> float:
        return self.error / self.tolerance

    def __str__(self) -> str:
        return f"{self.call} is off by {self.error:.2g}, where {self.tolerance:.2g} is allowed"


class _Rows(NamedTuple):
    """Of one sequence, each (rows, heads, size)."""

    inputs: tuple[object, ...]  # a fingerprint of q, k and v
    exact: Tensor
    magnitude: Tensor  # of the values that were averaged, with which rounding errors scale
    tolerance: Tensor

    def against(self, found: Tensor, call: str) -> Sample:
        gaps = (found - self.exact).abs().nan_to_num(torch.inf, torch.inf)
        errors = gaps.masked_fill(~self.exact.isfinite(), 0.0).amax(-1) / self.magnitude
        worst = (errors / self.tolerance).argmax()
        return Sample(float(errors.flatten()[worst]), float(self.tolerance.flatten()[worst]), call)


class Sampler:
    """For one run. Of each module's calls of a kind, it takes numbers 1, 2, 4, 8 and so on."""

    def __init__(self, seed: int) -> None:
        self.samples: list[Sample] = []
        self._seed = seed
        self._counts: Counter[object] = Counter()
        self._openings: dict[str, tuple[str, list[_Rows]]] = {}  # each component's first call

    def take(self, call: Call, out: Tensor, place: Place) -> None:
        request = call.request()
        kind = (place, request, call.q.shape, call.k.shape)
        self._counts[kind] += 1
        number = self._counts[kind]
        if number & (number - 1) or not out.numel() or out.is_meta:
            return
        name = (
            f"call {number} of {place.module or place.component or 'its kind'} "
            f"at seed {self._seed} ({request}; {call.q.shape[-3]} queries, {call.k.shape[-3]} keys)"
        )
        # Both sides take the same rows of a component's first call.
        turn = len(self.samples) if place.component in self._openings else "first"
        chance = random.Random(f"{self._seed} {turn}")
        taken = list(_taken(call, out, chance))
        if taken:
            self._openings.setdefault(place.component, (name, [rows for rows, _ in taken]))
            samples = (rows.against(found, name) for rows, found in taken)
            self.samples.append(max(samples, key=lambda sample: sample.excess))

    def has_sampled(self, component: str | None) -> bool:
        return component in self._openings

    def disagreements(self, other: "Sampler") -> Iterator[Sample]:
        """First calls to which both sides gave the same q, k and v, but another mask or scale.

        Each kernel is then right about its own call, and the fault lies on the way to it.
        """
        for component in self._openings.keys() & other._openings.keys():
            (name, ours), (_, theirs) = self._openings[component], other._openings[component]
            for a, b in zip(ours, theirs, strict=False):
                if a.inputs == b.inputs:
                    # Hosts differ on what a row of padding that sees no key should hold.
                    is_padding = ~(a.exact.any(-1, True) & b.exact.any(-1, True))
                    sample = b.against(torch.where(is_padding, b.exact, a.exact), name)
                    if sample.excess > 1:
                        yield sample
                        break


def _taken(call: Call, out: Tensor, chance: random.Random) -> Iterator[tuple[_Rows, Tensor]]:
    sequences = list(call.sequences())
    outs = out.flatten(0, -3).split([it.q.shape[1] for it in sequences])
    heads = _some(call.q.shape[-2], _HEADS, chance)
    for index in _some(len(sequences), _SEQUENCES, chance):
        queries, keys = sequences[index].longest()
        if queries and keys:
            rows = _some(queries, _ROWS, chance)
            yield _computed(sequences[index], rows, heads), _wide(outs[index][rows][:, heads]).cpu()


def _computed(call: Call, rows: list[int], heads: list[int]) -> _Rows:
    """`call` is one sequence."""
    bias = _bias(call, rows, heads)
    q, k, v = (tensor[0] for tensor in call[:3])
    kv_heads = [head // (q.shape[1] // k.shape[1]) for head in heads]
    q, k, v = _wide(q[rows][:, heads]), _wide(k[:, kv_heads]), _wide(v[:, kv_heads])
    inputs = tuple((it.shape, float(it.sum())) for it in (q, k, v))
    hidden = bias.isneginf().all(1).T[..., None]
    k, v = k.masked_fill(hidden, 0.0), v.masked_fill(hidden, 0.0)  # padding may hold anything
    part = call._replace(
        q=q[None], k=k[None], v=torch.cat([v, v.abs()], -1)[None],
        sinks=None if call.sinks is None else _wide(call.sinks[heads]),
        mask=bias[None], key_mask=None, causal=False, window_size=NO_WINDOW,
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
    """(heads, rows, keys): every mask and the band, since these rows have left their positions."""

    def taken(mask: Tensor) -> Tensor:
        return mask[0].expand(call.q.shape[2], -1, -1)[heads].to(bias.device)

    bias = _wide(call.q.new_zeros(len(heads), len(rows), call.k.shape[1]))
    if call.mask is not None and call.mask.dtype != torch.bool:
        bias = bias + _wide(taken(visibility.mask_rows(call.mask, rows)))
    visible = visibility.visible(call, rows)
    return bias if visible is None else bias.masked_fill(~taken(visible), -torch.inf)


def _some(count: int, most: int, chance: random.Random) -> list[int]:
    """Always the first and the last, where kernels go wrong."""
    if count <= most:
        return list(range(count))
    return [0, *sorted(chance.sample(range(1, count - 1), most - 2)), count - 1]


def _wide(tensor: Tensor) -> Tensor:
    """Few other devices have float64."""
    return (tensor if tensor.is_cuda else tensor.cpu()).detach().double().contiguous()
