"""Checks a kernel's dropout, whose mask is its own affair, by reading that mask back.

Where V is an identity matrix, the output is the dropped weights. Under one seed, a kernel must use
the same mask for any V, and in its backward pass.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from hotshoe.core.call import Call, Result
from hotshoe.providers import reference
from hotshoe.providers.base import Kernel

_SIGMAS = 5
_COARSEST_RATE = 1 / 256  # FlashAttention 2 compares 8 random bits
_LEAST_WEIGHT = 1e-4  # a smaller one could round to zero, and pass for dropped


class UnderMask(Kernel):
    """`reference`, with the mask that another kernel drew."""

    def __init__(self, kept: Tensor) -> None:
        self.kept = kept  # (..., queries, heads, keys); a pack's keys are all of its tokens

    def forward(self, call: Call) -> Result:
        weights, lse = _weights(call)
        v = call.v.repeat_interleave(call.q.shape[-2] // call.v.shape[-2], -2)
        dropped = weights * self.kept / (1 - call.dropout_p)
        return torch.einsum("...qhk,...khd->...qhd", dropped, v), lse

    def departures(self, call: Call) -> Iterator[tuple[str, float, float]]:
        """How far the mask is from independent draws at the call's rate, and how far it may be."""
        counted, p = _weights(call)[0].detach() > _LEAST_WEIGHT, call.dropout_p
        yield "the share of dropped weights", *_departure(~self.kept[counted], p)
        axes = {"keys": -1, "heads": -2, "queries": -3, "sequences": -4}
        for name, axis in list(axes.items())[: self.kept.ndim]:
            length = self.kept.shape[axis] // 2
            kept, seen = (
                [it.narrow(axis, start, length) for start in (0, length)]
                for it in (self.kept, counted)
            )
            differs = (kept[0] != kept[1])[seen[0] & seen[1]]
            yield f"the share in which two {name} differ", *_departure(differs, 2 * p * (1 - p))


def read_back(call: Call, run: Callable[[], Tensor]) -> UnderMask:
    """`run` repeats the call under one seed. V is changed in place, so that its route stays."""
    values, (keys, _, size) = call.v.detach().clone(), call.v.shape[-3:]
    identity = torch.eye(keys, math.ceil(keys / size) * size, device=call.v.device)
    parts = []
    for columns in identity.split(size, 1):
        call.v.detach().copy_(columns[:, None])
        parts.append(run().detach().cpu() != 0)
    call.v.detach().copy_(values)
    return UnderMask(torch.cat(parts, -1)[..., :keys])


def with_equal_weights(call: Call) -> Call:
    """For a kernel that quantises, in which a small weight would round to zero."""
    slopes, mask = call.alibi_slopes, call.mask
    if mask is not None and mask.is_floating_point():
        mask = mask.where(mask == -torch.inf, 0.0)
    slopes = None if slopes is None else torch.zeros_like(slopes)
    return call._replace(q=torch.zeros_like(call.q), mask=mask, alibi_slopes=slopes)


def _weights(call: Call) -> Result:
    keys = call.v.shape[-3]
    identity = torch.eye(keys, dtype=call.v.dtype)[:, None].expand(*call.v.shape[:-1], keys)
    return reference.PROVIDER.load().forward(call._replace(v=identity, dropout_p=0.0))


def _departure(events: Tensor, chance: float) -> tuple[float, float]:
    if not len(events):
        return 0.0, 1.0
    deviation = math.sqrt(chance * (1 - chance) / len(events))
    return abs(float(events.double().mean()) - chance), _SIGMAS * deviation + _COARSEST_RATE
