"""Computes a few rows of a real attention call again, in float64."""

import contextlib
import math
import random
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hotshoe import _torch
from hotshoe.core import modes, visibility
from hotshoe.core.call import Call

_SEQUENCES, _HEADS, _ROWS = 4, 4, 32  # the most that are taken from one call
_MANY_KEYS = 2048  # each head that is taken needs a copy of its keys and values
_HIDING = 1e4  # models hide a key by taking this or more from its score
_CANCELLATION = 1e-3  # an output this much smaller than the values that it averages is about zero


class Rows(NamedTuple):
    """The sampled rows of one sequence. Tensors are (heads, rows, ...), on the CPU."""

    found: Tensor
    exact: Tensor
    magnitude: Tensor  # the same average of |v|, with which rounding errors scale
    largest_bias: Tensor
    inputs: tuple[Tensor, Tensor, Tensor]  # the parts of q, k and v behind them
    is_overflow: bool  # the sequence's inputs are finite, and some row of its output is not

    def relative_error(self, dtype: torch.dtype) -> float | None:
        """The L2 error, with each query's output scaled to norm 1, so that none hides another."""
        if self.is_overflow:
            return math.inf
        # Kernels differ on a row of padding, all of whose keys are hidden: its scores round away.
        counts = (self.largest_bias.abs() < _HIDING) & (self.found - self.exact).isfinite().all(-1)
        sizes = self.exact.abs().maximum(self.magnitude * _CANCELLATION)
        both = torch.stack([self.found - self.exact, sizes.clamp(min=torch.finfo(dtype).tiny)])
        errors, norms = both.where(counts[..., None], 0.0).square().sum((1, 3))[:, counts.any(0)]
        return float((errors / norms).nan_to_num(0.0).mean().sqrt()) if len(norms) else None


def can_recompute(call: Call, out: Tensor) -> bool:
    """No reference knows dropout's mask, and values cannot be read while torch traces."""
    is_traced = modes.is_transformed() or torch.jit.is_tracing() or modes.is_capturing(out)
    return not (is_traced or call.dropout_p) and modes.has_values(out.detach()) and out.numel() > 0


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Keep our own arithmetic from the program's autograd and modes, such as a FLOP counter."""
    with _torch.without_function_modes(), modes.without_dispatch_modes(), torch.no_grad():
        yield


def error_of(call: Call, out: Tensor) -> float | None:
    """The worst relative error among a few sequences, or None if it cannot be known."""
    if not can_recompute(call, out):
        return None
    rng = random.Random(hash((call.q.shape, call.k.shape)))
    sequences = _SEQUENCES if call.longest()[0] > 1 else 1  # a step of decoding is quick
    errors = (it.relative_error(out.dtype) for it in sampled(call, out, rng, sequences))
    return max((it for it in errors if it is not None), default=None)


def sampled(
    call: Call, out: Tensor, rng: random.Random, sequences: int = _SEQUENCES
) -> Iterator[Rows]:
    """Take a few sequences, with the longest, and the first whose output is not finite."""
    out = out.detach().flatten(0, -3)
    if call.packing is None:
        batch, queries, keys = len(call.q), call.q.shape[1], call.k.shape[1]
        spans = [(n * queries, queries, 0, keys) for n in range(batch)]
    else:
        lists = (it.tolist() for side in call.packing[:2] for it in (side.starts(), side.lengths()))
        spans = list(zip(*lists, strict=True))
    used = [n for n, (_, queries, _, keys) in enumerate(spans) if queries and keys]
    picked = [used[n] for n in _pick(len(used), sequences, rng)]
    picked += sorted(used, key=lambda n: -spans[n][3])[:1]
    spoilt = []
    if not all(it.isfinite() for it in out.aminmax()):
        spoilt = [n for n in used if not out.narrow(0, *spans[n][:2]).isfinite().all()]
    for n in dict.fromkeys(picked + spoilt[:1]):
        sequence = _sequence(call, n, *spans[n])
        is_overflow = n in spoilt and _has_finite_inputs(sequence)
        yield _rows(sequence, out.narrow(0, *spans[n][:2]), rng, is_overflow)


def _sequence(call: Call, n: int, q_start: int, queries: int, k_start: int, keys: int) -> Call:
    """Sequence `n` as a dense call with a batch of one."""

    def of_keys(tensor: Tensor) -> Tensor:
        if call.packing is not None and (table := call.packing.k.pages) is not None:
            pages = table[n, : -(-keys // tensor.shape[1])]
            return tensor[pages.long()].flatten(0, 1)[None, :keys]
        if tensor.ndim == 3:
            return tensor[None, k_start : k_start + keys]
        return tensor[n : n + 1, :keys]

    q = call.q[n : n + 1] if call.packing is None else call.q[None, q_start : q_start + queries]
    k, v = of_keys(call.k), of_keys(call.v)
    return call._replace(q=q, k=k, v=v, packing=None, **call.options_of(n))


def _has_finite_inputs(call: Call) -> bool:
    biases = (it for it in (call.mask, call.sinks) if it is not None and it.is_floating_point())
    return all(it.isfinite().all() for it in call[:3]) and all(
        (it < math.inf).all() for it in biases
    )


def _rows(call: Call, out: Tensor, rng: random.Random, is_overflow: bool) -> Rows:
    q, k, v = (tensor.detach()[0] for tensor in call[:3])
    rows = _pick(len(q), _ROWS, rng)
    is_cheap = len(k) <= min(_MANY_KEYS, len(q) * _ROWS)  # beside the call itself
    heads = _pick(q.shape[1], _HEADS if is_cheap else 2, rng)

    def taken(tensor: Tensor) -> Tensor:
        """The sampled heads of a (tokens, heads, size) tensor, with the heads first."""
        group = call.q.shape[2] // tensor.shape[1]
        return _float64(torch.stack([tensor[:, head // group] for head in heads]))

    q, k, v, found = taken(q[rows]), taken(k), taken(v), taken(out[rows])
    inputs, scores = (q, k, v), q @ k.mT * call.scale()
    if call.softcap:
        scores = (scores / call.softcap).tanh() * call.softcap
    largest_bias = torch.zeros(q.shape[:2], dtype=q.dtype, device="cpu")
    if (bias := _bias(call, rows, heads)) is not None:
        hidden = bias.isneginf()
        scores = (scores + bias).masked_fill(hidden, -math.inf)
        v = v.masked_fill(hidden.all(1)[..., None], 0.0)  # padding may hold anything
        largest_bias += bias.amax(-1).cpu()
    total = scores.logsumexp(-1, keepdim=True)
    if call.sinks is not None:
        total = total.logaddexp(_float64(call.sinks[heads])[:, None, None])
    weights = (scores - total.masked_fill(total.isneginf(), 0.0)).exp()
    exact, magnitude = (weights @ v).cpu(), (weights @ v.abs()).cpu()
    return Rows(found.cpu(), exact, magnitude, largest_bias, inputs, is_overflow)


def _bias(call: Call, rows: list[int], heads: list[int]) -> Tensor | None:
    """Fold the masks, ALiBi, causality and window into one bias for these rows and heads."""

    def taken(mask: Tensor) -> Tensor:
        return _float64(mask[0] if mask.shape[1] == 1 else mask[0, heads])

    terms = []
    if call.mask is not None and call.mask.dtype != torch.bool:
        terms.append(taken(visibility.mask_rows(call.mask, rows)))
    if call.alibi_slopes is not None:
        terms.append(taken(visibility.alibi_bias(call, rows)))
    if (visible := visibility.visible(call, rows)) is not None:
        terms.append(taken(visible).log())
    return sum(terms[1:], terms[0]) if terms else None


def _pick(count: int, most: int, rng: random.Random) -> list[int]:
    """Pick up to `most` indices. Two or more include both ends, where kernels go wrong."""
    if count <= most:
        return list(range(count))
    if most == 1:
        return [rng.randrange(count)]
    return [0, *sorted(rng.sample(range(1, count - 1), most - 2)), count - 1]


def _float64(tensor: Tensor) -> Tensor:
    """Convert to float64, on the CPU unless the device is CUDA: few others have that dtype."""
    return (tensor if tensor.is_cuda else tensor.cpu()).detach().double()
