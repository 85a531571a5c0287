"""The all-to-all of Ulysses, between a rank's tokens of all heads and all tokens of its heads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hotshoe.core.call import Call
from hotshoe.core.validation import accumulation_dtype
from hotshoe.distributed import shards
from hotshoe.distributed.mesh import Axis, Mesh, Transfer
from hotshoe.distributed.shards import Shard, as_slice, consecutive_ranges, even_sizes

_Parts = list[tuple[int, Tensor]]  # pairs of a peer's rank and a view of a tensor


def split_heads(heads: int, kv_heads: int, ranks: int) -> tuple[list[range], list[range]]:
    """Return each rank's query heads and its KV heads. No rank needs a KV head twice.

    With enough KV heads a rank takes whole GQA groups. With fewer, several ranks share one group.
    """
    group = heads // kv_heads
    if kv_heads >= ranks:
        sizes = even_sizes(kv_heads, ranks)
        return consecutive_ranges(size * group for size in sizes), consecutive_ranges(sizes)
    shares = [
        (size, range(kv_head, kv_head + min(size, 1)))
        for kv_head, sharers in enumerate(even_sizes(ranks, kv_heads))
        for size in even_sizes(group, sharers)
    ]
    return consecutive_ranges(size for size, _ in shares), [kv_head for _, kv_head in shares]


@dataclass(frozen=True)
class AllToAll:
    """Reshards (B, L, H, D) tensors. Each of its two directions is the other's backward pass."""

    axis: Axis
    tokens: Sequence[Shard]  # for each rank
    heads: Sequence[range]  # for each rank; the ranges may overlap

    def scatter_heads(self, by_tokens: Tensor) -> Tensor:
        """Turn this rank's tokens of all heads into all tokens of this rank's heads."""
        tokens, heads = shards.token_count(shards.union(self.tokens)), self.heads[self.axis.rank]
        shape = (len(by_tokens), tokens, len(heads), by_tokens.shape[3])
        # Tokens are outermost in memory, so that each chunk is received in place.
        dtype, device = by_tokens.dtype, by_tokens.device
        result = torch.empty_permuted(shape, (1, 0, 2, 3), dtype=dtype, device=device)
        kept, sends = self._split_by_heads(by_tokens)
        targets, receives = self._split_by_tokens(result)
        transfer = Transfer(self.axis, sends, receives)
        for source, target in zip(kept, targets, strict=True):
            target.copy_(source)
        transfer.wait()
        return result

    def scatter_tokens(self, by_heads: Tensor) -> Tensor:
        """Reverse `scatter_heads`. Where several ranks hold a head, their values are summed."""
        heads = max(it.stop for it in self.heads)
        tokens = shards.token_count(self.tokens[self.axis.rank])
        shape = (len(by_heads), tokens, heads, by_heads.shape[3])
        is_sum = sum(map(len, self.heads)) > heads
        wide = accumulation_dtype(by_heads.dtype)
        result = by_heads.new_zeros(shape, dtype=wide) if is_sum else by_heads.new_empty(shape)
        kept, sends = self._split_by_tokens(by_heads)
        own_targets, peer_targets = self._split_by_heads(result)
        receives = [(peer, by_heads.new_empty(it.shape)) for peer, it in peer_targets]
        transfer = Transfer(self.axis, sends, receives)
        put = Tensor.add_ if is_sum else Tensor.copy_
        for source, target in zip(kept, own_targets, strict=True):
            put(target, source)
        transfer.wait()
        for (_, source), (_, target) in zip(receives, peer_targets, strict=True):
            put(target, source)
        return result.to(by_heads.dtype)

    def _split_by_heads(self, by_tokens: Tensor) -> tuple[list[Tensor], _Parts]:
        parts = [
            (peer, by_tokens[:, rows, as_slice(heads)])
            for peer, heads in enumerate(self.heads)
            for _, rows in shards.chunk_rows(self.tokens[self.axis.rank])
        ]
        return self._own_and_peers(parts)

    def _split_by_tokens(self, by_heads: Tensor) -> tuple[list[Tensor], _Parts]:
        all_tokens = shards.union(self.tokens)
        parts = [
            (peer, by_heads[:, rows])
            for peer, shard in enumerate(self.tokens)
            for _, rows in shards.chunk_rows(shard, all_tokens)
        ]
        return self._own_and_peers(parts)

    def _own_and_peers(self, parts: _Parts) -> tuple[list[Tensor], _Parts]:
        """Separate this rank's parts from its peers', and view each as (L, B, H, D)."""
        own = [part.transpose(0, 1) for peer, part in parts if peer == self.axis.rank]
        return own, [(peer, part.transpose(0, 1)) for peer, part in parts if peer != self.axis.rank]


def scatter_heads(plans: Sequence[AllToAll], tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Apply each plan's `scatter_heads` to its tensor, with gradients."""
    return tensors if plans[0].axis.size == 1 else _reshard(plans, True, *tensors)


def scatter_tokens(plans: Sequence[AllToAll], tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Apply each plan's `scatter_tokens` to its tensor, with gradients."""
    return tensors if plans[0].axis.size == 1 else _reshard(plans, False, *tensors)


def call_on_own_heads(call: Call, for_q: AllToAll, for_kv: AllToAll) -> Call:
    """Reshard every tensor of a call, so that it covers all tokens of this rank's heads."""
    axis, key_mask, mask, sinks = for_q.axis, call.key_mask, call.mask, call.sinks
    if axis.size == 1:
        return call
    q, k, v = scatter_heads([for_q, for_kv, for_kv], [call.q, call.k, call.v])
    if key_mask is not None:
        to_all = AllToAll(axis, for_kv.tokens, [range(1)] * axis.size)
        key_mask = to_all.scatter_heads(key_mask[:, :, None, None])[:, :, 0, 0].contiguous()
    if mask is not None:
        for_mask = AllToAll(axis, for_kv.tokens, for_q.heads)
        mask = for_mask.scatter_heads(mask.movedim(3, 1)).movedim(1, 3).contiguous()
    if sinks is not None:
        sinks = sinks[as_slice(for_q.heads[axis.rank])].clone()  # Kernels need aligned memory.
    return call._replace(q=q, k=k, v=v, key_mask=key_mask, mask=mask, sinks=sinks)


def all_gather_tokens(
    mesh: Mesh, tokens: Sequence[Shard], tensors: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Give every rank all tokens of (B, L, H, D) tensors: scatter, with all heads to each rank."""
    rows = mesh.rows(tokens)
    stages = (mesh.ulysses, rows[mesh.ring.rank]), (mesh.ring, [*map(shards.union, rows)])
    for axis, held in stages:
        plans = [AllToAll(axis, held, [range(it.shape[2])] * axis.size) for it in tensors]
        tensors = scatter_heads(plans, tensors)
    return tensors


class _Reshard(torch.autograd.Function):
    """One node covers all tensors, so that every rank's backward pass sends in the same order."""

    @staticmethod
    def forward(ctx: Any, plans: Sequence[AllToAll], to_heads: bool, *tensors: Tensor) -> Any:
        ctx.set_materialize_grads(False)  # An unused LSE must not reach the provider as zeros.
        ctx.plans, ctx.to_heads = plans, to_heads
        return _scatter(plans, to_heads, tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        return None, None, *_scatter(ctx.plans, not ctx.to_heads, gradients)


_reshard: Callable[..., Sequence[Tensor]] = _Reshard.apply


def _scatter(
    plans: Sequence[AllToAll], to_heads: bool, tensors: Sequence[Tensor | None]
) -> tuple[Tensor | None, ...]:
    scatter = AllToAll.scatter_heads if to_heads else AllToAll.scatter_tokens
    pairs = zip(plans, tensors, strict=True)
    return tuple(None if tensor is None else scatter(plan, tensor) for plan, tensor in pairs)
