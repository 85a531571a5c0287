"""The ways to put a call to a library that has SDPA's interface. A peer is timed in its best.

Peers get contiguous heads-first tensors, and neither that copy nor the way back is timed.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hotshoe.bench.shapes import Inputs


class Piece(NamedTuple):
    """One SDPA call: (B, H, L, D) tensors, and an additive mask."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    causal: bool = False
    sinks: Tensor | None = None

    def with_gradients(self) -> "Piece":
        q, k, v = (t.detach().requires_grad_() for t in (self.q, self.k, self.v))
        return self._replace(q=q, k=k, v=v)


class Layout(NamedTuple):
    name: str
    pieces: Sequence[Piece]
    restore: Callable[[Sequence[Tensor]], Tensor]  # from the pieces' outputs to hotshoe's


def layouts(inputs: Inputs) -> Iterator[Layout]:
    if inputs.shape.packed:
        yield from (_looped(inputs), _padded(inputs))
        return
    shape = inputs.shape
    q, k, v = (_heads_first(t) for t in (inputs.q, inputs.k, inputs.v))
    causal = shape.causal and not shape.window and shape.queries == shape.keys
    mask = None if causal else _dense_mask(inputs)
    piece = Piece(q, k, v, mask, causal, inputs.options.get("sinks"))
    yield Layout("plain", [piece], lambda outs: outs[0].transpose(1, 2))
    group = shape.heads // shape.kv_heads
    if group == 1:
        return
    if not causal and mask is None and piece.sinks is None:
        rows = piece._replace(q=q.view(shape.batch, shape.kv_heads, -1, shape.head_dim))
        yield Layout("group as rows", [rows], lambda outs: outs[0].reshape(q.shape).transpose(1, 2))
    else:
        repeated = piece._replace(k=k.repeat_interleave(group, 1), v=v.repeat_interleave(group, 1))
        yield Layout("repeated K and V", [repeated], lambda outs: outs[0].transpose(1, 2))


def _looped(inputs: Inputs) -> Layout:
    pieces = [
        Piece(_heads_first(q[None]), _heads_first(k[None]), _heads_first(v[None]))
        for q, k, v in zip(*_sequences(inputs), strict=True)
    ]
    return Layout("loop", pieces, lambda outs: torch.cat([out[0].transpose(0, 1) for out in outs]))


def _padded(inputs: Inputs) -> Layout:
    q, k, v = (_heads_first(pad_sequence(list(t), batch_first=True)) for t in _sequences(inputs))
    lengths = torch.tensor(inputs.shape.packed, device=q.device)
    present = torch.arange(q.shape[2], device=q.device) < lengths[:, None]
    piece = Piece(q, k, v, _additive(present[:, None, None], q))
    return Layout("padding", [piece], lambda outs: outs[0].transpose(1, 2)[present])


def _sequences(inputs: Inputs) -> list[tuple[Tensor, ...]]:
    return [t.split(inputs.shape.packed) for t in (inputs.q, inputs.k, inputs.v)]


def _dense_mask(inputs: Inputs) -> Tensor | None:
    shape, q = inputs.shape, inputs.q
    if shape.hole:
        return _additive(inputs.options["key_mask"][:, None, None], q)
    if not shape.window and (not shape.causal or shape.queries == 1):
        return None
    last = shape.keys - shape.queries
    visible = q.new_ones((1, 1, shape.queries, shape.keys), dtype=torch.bool).tril(last)
    return _additive(visible.triu(last - shape.window + 1) if shape.window else visible, q)


def _additive(visible: Tensor, like: Tensor) -> Tensor:
    return like.new_zeros(visible.shape).masked_fill(~visible, -torch.inf)


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor.detach().transpose(1, 2).contiguous()
