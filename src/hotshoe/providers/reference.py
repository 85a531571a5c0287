"""`reference`: the contract in plain torch, on any device, a chunk of queries at a time.

Nothing here writes in place, and no hidden key meets a NaN. So autograd and `torch.func` can
follow both passes, which gives this provider its forward-mode and second derivatives.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hotshoe import _torch
from hotshoe.core import visibility
from hotshoe.core.call import Call, Gradients, Result
from hotshoe.core.capabilities import Capabilities
from hotshoe.core.modes import without_autocast
from hotshoe.core.options import features
from hotshoe.core.validation import accumulation_dtype
from hotshoe.providers.base import Provider
from hotshoe.providers.gradients import sink_gradient
from hotshoe.providers.opaque import OpaqueKernel

CAPABILITIES = Capabilities(
    devices=None,
    dtypes=("bfloat16", "float16", "float32", "float64"),
    features=features(
        "packed gqa value_dim causal window softcap sinks key_mask bool_mask "
        "float_mask nonpositive_scale lse deterministic gradients sink_gradients "
        "mask_gradients external_backward dropout alibi paged block_mask"
    ),
)
_SCORES_PER_CHUNK = 2**22


class _Sequence(NamedTuple):
    """One sequence in the accumulation dtype, with heads first and its hidden keys zeroed."""

    call: Call  # dense, with a batch of one
    first: int  # the place of its first query, among those of all sequences
    q: Tensor  # (Hkv, G, Lq, D)
    k: Tensor  # (Hkv, Lk, D)
    v: Tensor  # (Hkv, Lk, Dv)

    def chunks(self) -> Iterator[slice]:
        """Slices of the queries whose scores fit in memory. There is always at least one."""
        kv_heads, group, length, _ = self.q.shape
        step = max(1, _SCORES_PER_CHUNK // max(1, kv_heads * group * self.k.shape[1]))
        for start in range(0, max(1, length), step):
            yield slice(start, min(start + step, length))

    def rows_of(self, tokens: Tensor, rows: slice) -> Tensor:
        """(Hkv, G, rows, size), from a tensor of (all queries, H, size)."""
        return _heads_first(tokens[self.first + rows.start : self.first + rows.stop], len(self.q))


class ReferenceKernel(OpaqueKernel):
    build = f"plain torch {torch.__version__}"
    capabilities = CAPABILITIES

    def compute(self, call: Call) -> Result:
        with without_autocast(call.q):
            out, lse = _attention(call)
        return out, lse if call.return_lse else None

    def backward(
        self, call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None = None
    ) -> Gradients:
        for_mask = call.mask is not None and call.mask.requires_grad
        with torch.no_grad(), without_autocast(out):
            return _gradients(call, out, lse, d_out, d_lse, for_mask, has_all_keys=False)

    def backward_for_op(
        self, call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor, for_mask: bool
    ) -> Gradients:
        with without_autocast(out):
            if for_mask and out.dtype != accumulation_dtype(out.dtype):
                out = self.unrounded_out(call)
            return _gradients(call, out, lse, d_out, d_lse, for_mask, has_all_keys=True)


def _attention(call: Call) -> tuple[Tensor, Tensor]:
    outs, lses, gains_for = [], [], _dropout(call)
    for sequence in _sequences(call):
        for rows in sequence.chunks():
            scores, _ = _scores(sequence, rows)
            weights, total = _softmax(scores, call.sinks)
            empty = (scores == -torch.inf).all(-1, keepdim=True)
            values = _times(weights * gains_for(weights), sequence.v).masked_fill(empty, 0.0)
            outs.append(_tokens_first(values).to(call.q.dtype))
            lses.append(_tokens_first(total))
    if not outs:
        return call.empty_out(), call.empty_lse()
    rows_shape = call.q.shape[:-1]
    out = torch.cat(outs).reshape(*rows_shape, call.v.shape[-1])
    return out.contiguous(), torch.cat(lses).reshape(rows_shape).mT.contiguous()


def _gradients(
    call: Call,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
    for_mask: bool,
    has_all_keys: bool,
) -> Gradients:
    """The backward pass. Given all keys it repeats the softmax, since a large LSE is imprecise."""
    wide = accumulation_dtype(out.dtype)
    delta = (out.to(wide) * d_out.to(wide)).sum(-1).mT - (0.0 if d_lse is None else d_lse)
    lses, deltas = (t.mT.flatten(0, -2).unsqueeze(-1) for t in (lse, delta))
    d_outs = d_out.flatten(0, -3)
    dqs, dks, dvs, d_masks, gains_for = [], [], [], [], _dropout(call)
    for sequence in _sequences(call):
        dk, dv, d_mask_rows = torch.zeros_like(sequence.k), torch.zeros_like(sequence.v), []
        for rows in sequence.chunks():
            scores, slope = _scores(sequence, rows)
            hidden = scores == -torch.inf
            empty = hidden.all(-1, keepdim=True)
            q = sequence.q[:, :, rows].masked_fill(empty, 0.0)
            d_rows = sequence.rows_of(d_outs, rows).masked_fill(empty, 0.0)
            if has_all_keys:
                weights, _ = _softmax(scores, call.sinks)
            else:
                weights = torch.exp(scores - sequence.rows_of(lses, rows))
            weights = weights.masked_fill(hidden, 0.0)
            gains = gains_for(weights)
            d_weights = _times(d_rows, sequence.v.mT) * gains
            d_scores = weights * (d_weights - sequence.rows_of(deltas, rows))
            if for_mask and call.mask is not None:
                shape = visibility.mask_rows(sequence.call.mask, rows).shape[1:]
                visible = d_scores.masked_fill(hidden, 0.0).flatten(0, 1)
                d_mask_rows.append(visible.sum_to_size(shape))
            d_raw = (d_scores * slope).masked_fill(hidden, 0.0)
            dqs.append(_tokens_first(_times(d_raw, sequence.k)))
            dk = dk + d_raw.flatten(1, 2).mT @ q.flatten(1, 2)
            dv = dv + (weights * gains).flatten(1, 2).mT @ d_rows.flatten(1, 2)
        dks.append(dk.transpose(0, 1))
        dvs.append(dv.transpose(0, 1))
        d_masks += [torch.cat(d_mask_rows, 1)] if d_mask_rows else []
    return Gradients(
        _joined(dqs, call.q),
        _joined(dks, call.k),
        _joined(dvs, call.v),
        None if call.sinks is None else sink_gradient(call.sinks, lse, delta),
        _mask_gradient(d_masks, call.mask) if for_mask and call.mask is not None else None,
    )


def _dropout(call: Call) -> Callable[[Tensor], Tensor | float]:
    """What each next chunk of weights is multiplied by. Both passes ask in the same order."""
    rate: float = call.dropout_p
    if not rate:
        return lambda weights: 1.0
    generator = torch.Generator(call.q.device).manual_seed(int(call.with_seed().seed))

    def gains(weights: Tensor) -> Tensor:
        shape, device = weights.shape, weights.device
        with _torch.without_transforms():  # the seed decides, whatever `vmap`'s randomness is
            draws = torch.rand(shape, generator=generator, dtype=torch.float32, device=device)
        return (draws >= rate).to(weights.dtype) / (1 - rate)

    return gains


def _joined(parts: list[Tensor], like: Tensor) -> Tensor:
    whole = torch.cat(parts).reshape(like.shape) if parts else like.new_zeros(like.shape)
    return whole.to(like.dtype).contiguous()


def _mask_gradient(by_item: list[Tensor], mask: Tensor) -> Tensor:
    return _joined([torch.stack(by_item).sum_to_size(mask.shape)] if by_item else [], mask)


def _sequences(call: Call) -> Iterator[_Sequence]:
    first, kv_heads = 0, call.k.shape[-2]
    for own in call.sequences():
        q, k, v = (tensor.squeeze(0) for tensor in own[:3])
        if own.key_mask is not None:
            k, v = (tensor.masked_fill(~own.key_mask[0, :, None, None], 0.0) for tensor in (k, v))
        q, k, v = (_heads_first(tensor, kv_heads) for tensor in (q, k, v))
        yield _Sequence(own, first, q, k[:, 0], v[:, 0])
        first += own.q.shape[1]


def _scores(sequence: _Sequence, rows: slice) -> tuple[Tensor, Tensor | float]:
    """(Hkv, G, rows, Lk), -inf where a key is hidden; and their slope with respect to q . k."""

    def grouped(mask: Tensor) -> Tensor:
        return torch.unflatten(mask[0].expand(call.q.shape[-2], -1, -1), 0, scores.shape[:2])

    call = sequence.call
    scores = _times(sequence.q[:, :, rows], sequence.k.mT) * call.scale()
    slope: Tensor | float = call.scale()
    if call.softcap > 0:
        squashed = torch.tanh(scores / call.softcap)
        scores, slope = call.softcap * squashed, call.scale() * (1 - squashed * squashed)
    if call.alibi_slopes is not None:
        scores = scores + grouped(visibility.alibi_bias(call, rows))
    if call.mask is not None and call.mask.dtype != torch.bool:
        scores = scores + grouped(visibility.mask_rows(call.mask, rows)).to(scores.dtype)
    if (visible := visibility.visible(call, rows)) is not None:
        scores = scores.masked_fill(grouped(~visible), -torch.inf)
    return scores, slope


def _softmax(scores: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """The weights of the keys, and the LSE. The sink is one more key, with no value."""
    sink = scores.new_full((*scores.shape[:-1], 1), -torch.inf)
    if sinks is not None:
        sink = sinks.to(scores.dtype).reshape(*scores.shape[:2], 1, 1).expand(sink.shape)
    logits = torch.cat([scores, sink], -1)
    empty = (logits == -torch.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(empty, 0.0)
    total = logits.logsumexp(-1, keepdim=True).masked_fill(empty, -torch.inf)
    return logits.softmax(-1)[..., :-1].masked_fill(empty, 0.0), total


def _times(grouped: Tensor, shared: Tensor) -> Tensor:
    """A group's heads become rows: broadcasting would copy `shared` for each of them."""
    return torch.unflatten(grouped.flatten(1, 2) @ shared, 1, grouped.shape[1:3])


def _heads_first(tokens: Tensor, kv_heads: int) -> Tensor:
    widened = tokens.transpose(0, 1).to(accumulation_dtype(tokens.dtype))
    return torch.unflatten(widened.contiguous(), 0, (kv_heads, -1))


def _tokens_first(heads: Tensor) -> Tensor:
    return heads.flatten(0, 1).transpose(0, 1)


PROVIDER = Provider(
    "reference", CAPABILITIES, functools.cache(lambda: ReferenceKernel("reference")), embedded=True
)
