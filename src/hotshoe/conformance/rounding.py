"""Tells an approximate kernel's rounding from its bugs.

On random inputs a dropped key or a scale that is 5% off costs about as much as fp8 does. So each
query here gives most of its weight to two keys, and losing or leaking either spoils its whole row.
A wrong scale moves all rows in one known direction, along which rounding averages out.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hotshoe.core.call import Call

SCALE_STEP = 0.05  # the reference is computed again with its scale larger by this share
_SIGMAS = 3
# As multiples of the stated error, which is for milder scores than these.
_OUT_TOLERANCE, _ROW_TOLERANCE, _LSE_TOLERANCE = 2, 5, 7
_SMALLEST_ROW = 0.75  # a row's error is relative to at least this share of the usual row
_FEW_ELEMENTS = 32  # in a shorter row, rounding errors do not average out
_OFFSET = 0.5  # which all keys share, as they do in models


def structured(call: Call, queries: Sequence[int], keys: Sequence[int]) -> Call:
    """Gives structure to a call on normal values, in place. The lengths are its sequences'."""
    sides = (call.q, queries), (call.k, keys), (call.v, keys)
    sequences = (tensor.flatten(0, -3).split(list(lengths)) for tensor, lengths in sides)
    for number, (q, k, v) in enumerate(zip(*sequences, strict=True)):
        if len(q) and len(k):
            _aim(q, k, call)
            # No two neighbours share a magnitude, so that a swap of their scales shows.
            gain = 0.7 + 0.3 * ((number + torch.arange(k.shape[1], device="cpu")[:, None]) % 3)
            q.div_(gain.repeat_interleave(q.shape[1] // k.shape[1], 0))
            k.add_(_OFFSET * k[0].sign()).mul_(gain)
            v.div_(gain)
    # The usual cap would flatten the two keys.
    return call._replace(softcap=call.softcap and 1.5 * _lift(max(keys)))


def _lift(keys: int) -> float:
    """The score at which a key weighs as much as all ordinary keys together."""
    return math.log(keys) + 0.5


def _aim(q: Tensor, k: Tensor, call: Call) -> None:
    """Points each query at two keys. One sweeps over all keys, and one over the band's edges."""
    (queries, heads, size), keys = q.shape, len(k)
    left, right = call.band()
    edges = [max(right, 0), max(right, 0) + 1, *([-left, -left - 1] if left >= 0 else [])]
    row, head = torch.arange(queries, device="cpu")[:, None], torch.arange(heads, device="cpu")
    at_edge = row + keys - queries + torch.tensor(edges, device="cpu")[(row + head) % len(edges)]
    swept = -1 - head - (queries - 1 - row) * heads
    k.mul_(math.sqrt(size) / k.norm(dim=-1, keepdim=True))
    first, second = (k[it % keys, head * k.shape[1] // heads] for it in (at_edge, swept))
    overlap = (first * second).sum(-1, keepdim=True).clamp(min=0)
    q.copy_((first + second) * _lift(keys) / ((size + overlap) * (call.scale() or 1.0)))


def departures(
    found: dict[str, Tensor], truth: dict[str, Tensor], rescaled: Tensor, stated: float
) -> list[tuple[str, float, float]]:
    """Each quantity's error and tolerance. `rescaled` is the true `out` at the larger scale."""
    out, exact = found["out"].detach().cpu().double(), truth["out"]
    if out.shape != exact.shape:
        return [("out", math.inf, stated)]
    error = (out - exact).masked_fill(out.isnan() & exact.isnan(), 0)
    if not error.isfinite().all():
        return [("out", math.inf, stated)]
    sizes, direction = exact.nan_to_num(0).norm(dim=-1), (rescaled - exact).nan_to_num(0)
    usual = _root_mean_square(sizes[sizes > 0]) or 1.0
    rows = error.norm(dim=-1) / sizes.clamp(min=_SMALLEST_ROW * usual)
    counted = rows[sizes > 0]
    # The fewer rows there are, the nearer their mean may come to the worst.
    multiple = _OUT_TOLERANCE + (_ROW_TOLERANCE - _OUT_TOLERANCE) / math.sqrt(len(counted) or 1)
    spread = max(1.0, _FEW_ELEMENTS / exact.shape[-1]) ** 0.25
    measures = [
        ("the worst row", float(rows.max()), _rounded(_ROW_TOLERANCE * spread * stated)),
        ("out", _root_mean_square(counted), _rounded(multiple * stated)),
    ]
    if length := float(direction.square().sum()):  # or the scale changes nothing, as with one key
        found_step = SCALE_STEP * abs(float((error * direction).sum())) / length
        noise = SCALE_STEP * stated * float((sizes * direction.norm(dim=-1)).norm()) / length
        measures.append(("the scale", found_step, _rounded(max(SCALE_STEP / 2, _SIGMAS * noise))))
    return measures


def lse_tolerance(stated: float) -> float:
    return _rounded(_LSE_TOLERANCE * stated)


def _rounded(tolerance: float) -> float:
    return float(f"{tolerance:.2g}")


def _root_mean_square(values: Tensor) -> float:
    return float(values.square().mean().sqrt()) if len(values) else 0.0
