"""The all-to-all that trades a rank's own tokens of all heads for all tokens of its own heads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hotshoe.core.validation import accumulation_dtype
from hotshoe.distributed.layout import (
    Runs,
    as_slice,
    count,
    end_to_end,
    even_sizes,
    placed,
    united,
)
from hotshoe.distributed.team import Axis, Team, Transfer


def head_shares(heads: int, kv_heads: int, ranks: int) -> tuple[list[range], list[range]]:
    """Each rank's query heads, and its KV heads. No rank needs a KV head twice.

    With enough KV heads a rank takes whole groups. With fewer, several ranks share one group.
    """
    group = heads // kv_heads
    if kv_heads >= ranks:
        sizes = even_sizes(kv_heads, ranks)
        return end_to_end(size * group for size in sizes), end_to_end(sizes)
    shares = [
        (size, range(kv_head, kv_head + min(size, 1)))
        for kv_head, sharers in enumerate(even_sizes(ranks, kv_heads))
        for size in even_sizes(group, sharers)
    ]
    return end_to_end(size for size, _ in shares), [kv_head for _, kv_head in shares]


@dataclass(frozen=True)
class Trade:
    """For (B, L, H, D) tensors. Its two directions are each other's gradient."""

    axis: Axis
    tokens: Sequence[Runs]  # of each rank
    heads: Sequence[range]  # of each rank; they may overlap

    def to_heads(self, own: Tensor) -> Tensor:
        me, everything = self.axis.rank, united(self.tokens)
        shape = (len(own), count(everything), len(self.heads[me]), own.shape[3])
        # Tokens outermost, so that each run arrives in place.
        result = torch.empty_permuted(shape, (1, 0, 2, 3), dtype=own.dtype, device=own.device)
        whole, own = result.transpose(0, 1), own.transpose(0, 1)
        sends = [(peer, own[rows, :, heads]) for peer, rows, heads in self._own_parts()]
        receives = [(peer, whole[rows]) for peer, rows in self._whole_parts()]
        transfer = Transfer(self.axis, self._of_others(sends), self._of_others(receives))
        for source, target in zip(self._kept(sends), self._kept(receives), strict=True):
            target.copy_(source)
        transfer.wait()
        return result

    def to_tokens(self, whole: Tensor) -> Tensor:
        """Where several ranks hold a head, their shares add up."""
        me, width = self.axis.rank, max(heads.stop for heads in self.heads)
        shape = (len(whole), count(self.tokens[me]), width, whole.shape[3])
        is_sum = sum(map(len, self.heads)) > width
        wide = accumulation_dtype(whole.dtype)
        result = whole.new_zeros(shape, dtype=wide) if is_sum else whole.new_empty(shape)
        own, whole = result.transpose(0, 1), whole.transpose(0, 1)
        sends = [(peer, whole[rows]) for peer, rows in self._whole_parts()]
        targets = [(peer, own[rows, :, heads]) for peer, rows, heads in self._own_parts()]
        receives = [(peer, whole.new_empty(it.shape)) for peer, it in self._of_others(targets)]
        transfer = Transfer(self.axis, self._of_others(sends), receives)
        put = Tensor.add_ if is_sum else Tensor.copy_
        for source, target in zip(self._kept(sends), self._kept(targets), strict=True):
            put(target, source)
        transfer.wait()
        for (_, source), (_, target) in zip(receives, self._of_others(targets), strict=True):
            put(target, source)
        return result.to(whole.dtype)

    def _own_parts(self) -> list[tuple[int, slice, slice]]:
        """Each peer's rows and heads in the tensor of this rank's tokens."""
        return [
            (peer, rows, as_slice(heads))
            for peer, heads in enumerate(self.heads)
            for _, rows in placed(self.tokens[self.axis.rank])
        ]

    def _whole_parts(self) -> list[tuple[int, slice]]:
        """Each peer's rows in the tensor of all tokens."""
        everything = united(self.tokens)
        return [
            (peer, rows)
            for peer, runs in enumerate(self.tokens)
            for _, rows in placed(runs, everything)
        ]

    def _of_others(self, parts: list[tuple[int, Tensor]]) -> list[tuple[int, Tensor]]:
        return [(peer, part) for peer, part in parts if peer != self.axis.rank]

    def _kept(self, parts: list[tuple[int, Tensor]]) -> list[Tensor]:
        return [part for peer, part in parts if peer == self.axis.rank]


def to_heads(trades: Sequence[Trade], tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return tensors if trades[0].axis.size == 1 else _apply_trades(trades, True, *tensors)


def to_tokens(trades: Sequence[Trade], tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return tensors if trades[0].axis.size == 1 else _apply_trades(trades, False, *tensors)


def everywhere(team: Team, tokens: Sequence[Runs], tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Every rank's tokens of (B, L, H, D) tensors, in order, on every rank."""
    rows = team.rows(tokens)
    for axis, parts in ((team.ulysses, rows[team.ring.rank]), (team.ring, [*map(united, rows)])):
        trades = [Trade(axis, parts, [range(it.shape[2])] * axis.size) for it in tensors]
        tensors = to_heads(trades, tensors)
    return tensors


class _Traded(torch.autograd.Function):
    """One node for all tensors, so that every rank's backward pass sends in the same order."""

    @staticmethod
    def forward(ctx: Any, trades: Sequence[Trade], inward: bool, *tensors: Tensor) -> Any:
        ctx.set_materialize_grads(False)  # an unused LSE must not reach the provider as zeros
        ctx.trades, ctx.inward = trades, inward
        return _traded(trades, inward, tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        return None, None, *_traded(ctx.trades, not ctx.inward, gradients)


_apply_trades: Callable[..., Sequence[Tensor]] = _Traded.apply


def _traded(
    trades: Sequence[Trade], inward: bool, tensors: Sequence[Tensor | None]
) -> tuple[Tensor | None, ...]:
    direction = Trade.to_heads if inward else Trade.to_tokens
    pairs = zip(trades, tensors, strict=True)
    return tuple(None if tensor is None else direction(trade, tensor) for trade, tensor in pairs)
