"""`reference`: the contract in plain torch, on any device, a chunk of queries at a time."""

import functools
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from hotshoe.core.call import Call, Gradients, accumulation_dtype, without_autocast
from hotshoe.core.capabilities import Capabilities
from hotshoe.core.request import Feature
from hotshoe.providers.base import Provider
from hotshoe.providers.gradients import sink_gradient
from hotshoe.providers.opaque import OpaqueKernel

CAPABILITIES = Capabilities(
    devices=None,
    dtypes=("bfloat16", "float16", "float32", "float64"),
    features=frozenset(Feature),
)
_SCORES_PER_CHUNK = 2**22


class _Sequence(NamedTuple):
    """One sequence with heads first, widened, its hidden keys zeroed."""

    batch: int
    queries: slice
    keys: slice
    q: Tensor  # (Hkv, G, Lq, D)
    k: Tensor  # (Hkv, Lk, D)
    v: Tensor  # (Hkv, Lk, Dv)

    def chunks(self) -> Iterator[tuple[slice, slice]]:
        """Runs of queries, as positions in the sequence and in the whole tensor."""
        kv_heads, group, length, _ = self.q.shape
        step = max(1, _SCORES_PER_CHUNK // max(1, kv_heads * group * self.k.shape[1]))
        for start in range(0, length, step):
            stop = min(start + step, length)
            yield slice(start, stop), slice(self.queries.start + start, self.queries.start + stop)


class ReferenceKernel(OpaqueKernel):
    build = f"plain torch {torch.__version__}"
    capabilities = CAPABILITIES

    def compute(self, call: Call) -> tuple[Tensor, Tensor | None]:
        out, lse = call.empty_out(), call.empty_lse()
        outs, lses = _batched(call, out), _batched(call, lse)
        with without_autocast(call.q):
            for sequence in _sequences(call):
                for rows, tokens in sequence.chunks():
                    scores, _ = _scores(call, sequence, rows)
                    weights, total = _softmax(scores, call.sinks)
                    blind = (scores == -torch.inf).all(-1, keepdim=True)
                    values = _times(weights, sequence.v).masked_fill(blind, 0.0)
                    outs[sequence.batch, tokens] = _tokens_first(values)
                    lses[sequence.batch, :, tokens] = total.flatten(0, 1)
        return out, lse if call.return_lse else None

    def backward(
        self, call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None = None
    ) -> Gradients:
        wide = accumulation_dtype(out.dtype)
        delta = (out.to(wide) * d_out.to(wide)).sum(-1).mT - (0.0 if d_lse is None else d_lse)
        inputs = (call.q, call.k, call.v)
        dq, dk, dv = (t.new_zeros(t.shape, dtype=wide) for t in inputs)
        d_mask = None
        if call.mask is not None and call.mask.requires_grad:
            d_mask = call.mask.new_zeros(call.mask.shape, dtype=wide)
        with torch.no_grad(), without_autocast(out):
            for sequence in _sequences(call):
                batch, kv_heads = sequence.batch, len(sequence.q)
                for rows, tokens in sequence.chunks():
                    row_lse, row_delta = (
                        _batched(call, t)[batch, :, tokens, None].unflatten(0, (kv_heads, -1))
                        for t in (lse, delta)
                    )
                    scores, slope = _scores(call, sequence, rows)
                    hidden = scores == -torch.inf
                    blind = hidden.all(-1, keepdim=True)
                    q = sequence.q[:, :, rows].masked_fill(blind, 0.0)
                    d_rows = _heads_first(_batched(call, d_out)[batch, tokens], kv_heads)
                    d_rows = d_rows.masked_fill(blind, 0.0)
                    weights = torch.exp(scores - row_lse).masked_fill(hidden, 0.0)
                    d_scores = weights * (_times(d_rows, sequence.v.mT) - row_delta)
                    if d_mask is not None:
                        target = _mask_rows(d_mask, batch, rows)
                        visible = d_scores.masked_fill(hidden, 0.0).flatten(0, 1)
                        target += visible.sum_to_size(target.shape)
                    d_raw = (d_scores * slope).masked_fill(hidden, 0.0)
                    _batched(call, dq)[batch, tokens] = _tokens_first(_times(d_raw, sequence.k))
                    for total, by_key, by_row in ((dk, d_raw, q), (dv, weights, d_rows)):
                        part = by_key.flatten(1, 2).mT @ by_row.flatten(1, 2)
                        _batched(call, total)[batch, sequence.keys] += part.transpose(0, 1)
        return Gradients(
            dq.to(out.dtype),
            dk.to(out.dtype),
            dv.to(out.dtype),
            None if call.sinks is None else sink_gradient(call.sinks, lse, delta),
            None if d_mask is None or call.mask is None else d_mask.to(call.mask.dtype),
        )


def _sequences(call: Call) -> Iterator[_Sequence]:
    q, k, v = (_batched(call, t) for t in (call.q, call.k, call.v))
    if call.packing is None:
        spans = [(batch, slice(0, q.shape[1]), slice(0, k.shape[1])) for batch in range(len(q))]
    else:
        queries, keys = (pairwise(offsets.tolist()) for offsets in call.packing[:2])
        spans = [(0, slice(*i), slice(*j)) for i, j in zip(queries, keys, strict=True)]
    for batch, query_span, key_span in spans:
        tensors = [q[batch, query_span], k[batch, key_span], v[batch, key_span]]
        if call.key_mask is not None:
            hidden = ~call.key_mask[batch, :, None, None]
            tensors[1:] = [t.masked_fill(hidden, 0.0) for t in tensors[1:]]
        own_q, own_k, own_v = (_heads_first(t, k.shape[2]) for t in tensors)
        yield _Sequence(batch, query_span, key_span, own_q, own_k[:, 0], own_v[:, 0])


def _scores(call: Call, sequence: _Sequence, rows: slice) -> tuple[Tensor, Tensor | float]:
    """(Hkv, G, rows, Lk), -inf where a key is hidden; and their slope with respect to q . k."""
    scores = _times(sequence.q[:, :, rows], sequence.k.mT) * call.scale()
    slope: Tensor | float = call.scale()
    if call.softcap > 0:
        squashed = torch.tanh(scores / call.softcap)
        scores, slope = call.softcap * squashed, call.scale() * (1 - squashed * squashed)
    if call.mask is not None:
        mask = _mask_rows(call.mask, sequence.batch, rows)
        mask = mask.expand(call.q.shape[-2], -1, -1).unflatten(0, scores.shape[:2])
        if mask.dtype == torch.bool:
            scores = scores.masked_fill(~mask, -torch.inf)
        else:
            scores = (scores + mask.to(scores.dtype)).masked_fill(mask == -torch.inf, -torch.inf)
    if call.key_mask is not None:
        scores = scores.masked_fill(~call.key_mask[sequence.batch], -torch.inf)
    queries, keys = sequence.q.shape[2], sequence.k.shape[1]
    position = torch.arange(rows.start, rows.stop, device=scores.device) + (keys - queries)
    ahead = torch.arange(keys, device=scores.device) - position[:, None]
    left, right = call.band()
    if left >= 0:
        scores = scores.masked_fill(ahead < -left, -torch.inf)
    if right >= 0:
        scores = scores.masked_fill(ahead > right, -torch.inf)
    return scores, slope


def _softmax(scores: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """The weights of the keys, and the LSE. The sink is one more key, with no value."""
    sink = scores.new_full((*scores.shape[:-1], 1), -torch.inf)
    if sinks is not None:
        sink[:] = sinks.reshape(*scores.shape[:2], 1, 1)
    logits = torch.cat([scores, sink], -1)
    return logits.softmax(-1)[..., :-1], logits.logsumexp(-1)


def _times(grouped: Tensor, shared: Tensor) -> Tensor:
    """A group's heads become rows: broadcasting would copy `shared` for each of them."""
    return torch.unflatten(grouped.flatten(1, 2) @ shared, 1, grouped.shape[1:3])


def _mask_rows(mask: Tensor, batch: int, rows: slice) -> Tensor:
    return mask[batch if len(mask) > 1 else 0, :, rows if mask.shape[2] > 1 else slice(None)]


def _batched(call: Call, tensor: Tensor) -> Tensor:
    """A pack is a batch of one."""
    return tensor if call.packing is None else tensor.unsqueeze(0)


def _heads_first(tokens: Tensor, kv_heads: int) -> Tensor:
    widened = tokens.transpose(0, 1).to(accumulation_dtype(tokens.dtype))
    return torch.unflatten(widened.contiguous(), 0, (kv_heads, -1))


def _tokens_first(heads: Tensor) -> Tensor:
    return heads.flatten(0, 1).transpose(0, 1)


PROVIDER = Provider(
    "reference", CAPABILITIES, functools.cache(lambda: ReferenceKernel("reference")), embedded=True
)
