"""Ring attention. At step s a rank attends to the KV block of the rank s places before it.

A block comes straight from its owner during the previous step, trimmed to the keys that some query
sees. Its gradients go straight back, so no transfer waits for another and none has to be in fp32.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotshoe.core.call import Call
from hotshoe.core.options import OPTIONS
from hotshoe.core.validation import accumulation_dtype
from hotshoe.distributed.local_kernel import LocalKernel, band_options
from hotshoe.distributed.mesh import Axis, StartTransfer, Transfer, overlapping
from hotshoe.distributed.shards import Shard, as_shard, as_slice
from hotshoe.distributed.tiles import Pattern, Tile, tiles
from hotshoe.providers.gradients import sink_gradient

_KEY_DIMS = {"k": 1, "v": 1, "key_mask": 1, "mask": 3}  # a block's tensors, and their key dimension
_TENSORS = ("q", "k", "v", *(name for name, option in OPTIONS.items() if option.tensor))
_CACHED_ELEMENTS = 2**17  # A CPU merges this many at a time, so the fp32 copies stay in its cache.


class _Step(NamedTuple):
    source: int
    received: range  # the rows of the source's keys that this rank receives
    tiles: Sequence[Tile]  # Their keys are numbered from the first received row.
    target: int
    sent: range  # the rows of this rank's keys that the target receives


class _OutputAccumulator:
    """Merges the `out` and `lse` of a call's tiles by online softmax. The sinks start the LSE."""

    def __init__(self, call: Call, tile_count: int) -> None:
        self._call = call
        # Two terms need only one rounding, so they are merged without an fp32 accumulator.
        terms = tile_count + (call.sinks is not None)
        self._dtype = call.q.dtype if terms <= 2 else accumulation_dtype(call.q.dtype)
        self._state: tuple[Tensor, Tensor] | None = None

    def add(self, queries: range, out: Tensor, lse: Tensor) -> None:
        """Merge one tile's result. The accumulator may keep and overwrite `out` and `lse`."""
        call = self._call
        if self._state is None and call.sinks is None and len(queries) == call.q.shape[1]:
            self._state = out.to(self._dtype), lse
            return
        self._state = self._state or self._initial_state()
        outs, lses = self._state[0][:, as_slice(queries)], self._state[1][..., as_slice(queries)]
        weight = torch.sigmoid(lse - lses).masked_fill_(lse == -torch.inf, 0.0).mT.unsqueeze(-1)
        lses.copy_(torch.logaddexp(lses, lse))
        rows = len(queries)
        if out.is_cpu:
            rows = max(1, _CACHED_ELEMENTS * torch.get_num_threads() // max(1, out[:, 0].numel()))
        for old, new, share in zip(*(t.split(rows, 1) for t in (outs, out, weight)), strict=True):
            mixed = old.to(share.dtype).lerp_(new.to(share.dtype), share)
            if mixed is not old:
                old.copy_(mixed)

    def result(self) -> tuple[Tensor, Tensor]:
        out, lse = self._state or self._initial_state()
        return out.to(self._call.q.dtype).contiguous(), lse.contiguous()

    def _initial_state(self) -> tuple[Tensor, Tensor]:
        q, v, sinks = self._call.q, self._call.v, self._call.sinks
        lse = self._call.empty_lse()
        lse[:] = -torch.inf if sinks is None else sinks.unsqueeze(-1)
        return q.new_zeros((*q.shape[:-1], v.shape[-1]), dtype=self._dtype), lse


class _GradientAccumulator:
    """Sums the partial gradients of a (B, L, H, D) tensor, and rounds them to its dtype once."""

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self._total: Tensor | None = None

    def add(self, rows: range, partial: Tensor) -> None:
        """Add the gradient of some rows. The accumulator may keep and overwrite `partial`."""
        like, total, wide = self._like, self._total, accumulation_dtype(self._like.dtype)
        if total is None and len(rows) == like.shape[1]:
            self._total = partial
        elif rows:
            total = like.new_zeros(like.shape, dtype=wide) if total is None else total.to(wide)
            total[:, as_slice(rows)].add_(partial)
            self._total = total

    def result(self) -> Tensor:
        like = self._like
        return like.new_zeros(like.shape) if self._total is None else self._total.to(like.dtype)


@dataclass(frozen=True)
class Ring:
    """This rank's part in a ring. It takes dense calls, so packed sequences are a batch of one."""

    axis: Axis
    kernel: LocalKernel
    pattern: Pattern
    queries: tuple[Shard, ...]  # for each rank
    keys: tuple[Shard, ...]

    def attend(self, call: Call) -> tuple[Tensor, Tensor]:
        apply: Callable[..., tuple[Tensor, Tensor]] = _RingAttention.apply
        return apply(self, call, call.q, call.k, call.v, call.sinks)

    def forward(self, start: StartTransfer, call: Call) -> tuple[Tensor, Tensor]:
        steps = _steps(self.pattern, self.queries, self.keys, self.axis.rank)
        output = _OutputAccumulator(call, sum(len(step.tiles) for step in steps))
        for step, block in _blocks(start, call, steps):
            for tile in step.tiles:
                out, lse = self.kernel.forward(_tile_call(block, tile), tile.lengths)
                assert lse is not None
                output.add(tile.queries, out, lse)
                del out, lse
            del block  # Free it before the next receive buffer is allocated.
        return output.result()

    def backward(
        self,
        start: StartTransfer,
        call: Call,
        out: Tensor,
        lse: Tensor,
        d_out: Tensor,
        d_lse: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        dq, dk, dv = map(_GradientAccumulator, (call.q, call.k, call.v))
        in_flight: list[tuple[Transfer, range, list[Tensor]]] = []  # at most one dk and dv

        def differentiate(
            block: Call, work: Sequence[Tile], dk: _GradientAccumulator, dv: _GradientAccumulator
        ) -> None:
            for tile in work:
                rows = as_slice(tile.queries)
                partials = self.kernel.backward(
                    *(_tile_call(block, tile), tile.lengths, out[:, rows], lse[..., rows]),
                    *(d_out[:, rows], None if d_lse is None else d_lse[..., rows]),
                )
                dq.add(tile.queries, partials[0])
                dk.add(tile.keys, partials[1])
                dv.add(tile.keys, partials[2])

        def add_received_gradients() -> None:
            if in_flight:
                transfer, rows, (received_dk, received_dv) = in_flight.pop()
                transfer.wait()
                dk.add(rows, received_dk)
                dv.add(rows, received_dv)

        steps = _steps(self.pattern, self.queries, self.keys, self.axis.rank)
        # Half of the local tiles overlap with the first transfer, and the other half with the last.
        early, late = self._local_halves() if len(steps) > 1 else (steps[0].tiles, ())
        for step, block in _blocks(start, call, steps):
            if step is steps[0]:
                differentiate(block, early, dk, dv)
                continue
            block_gradients = _GradientAccumulator(block.k), _GradientAccumulator(block.v)
            differentiate(block, step.tiles, *block_gradients)
            add_received_gradients()
            buffers = [_buffer(tensor, 1, step.sent) for tensor in (call.k, call.v)]
            sends = [(step.source, gradient.result()) for gradient in block_gradients]
            receives = [(step.target, buffer) for buffer in buffers]
            in_flight.append((start(sends, receives), step.sent, buffers))
            del block, block_gradients, sends
        differentiate(call, late, dk, dv)
        add_received_gradients()
        return dq.result(), dk.result(), dv.result()

    def _local_halves(self) -> list[list[Tile]]:
        """Tile each half of this rank's queries against its own keys."""
        queries, keys = self.queries[self.axis.rank], self.keys[self.axis.rank]
        halves = queries[: len(queries) // 2], queries[len(queries) // 2 :]
        if len(queries) == 1:
            middle = len(queries[0]) // 2
            halves = as_shard([queries[0][:middle]]), as_shard([queries[0][middle:]])
        return [tiles(self.pattern, half, keys, queries) for half in halves]


def _blocks(
    start: StartTransfer, call: Call, steps: Sequence[_Step]
) -> Iterator[tuple[_Step, Call]]:
    """Yield each step with the call on its KV block, while the next block is being received."""
    found = ((name, getattr(call, name), dim) for name, dim in _KEY_DIMS.items())
    tensors = [(name, tensor, dim) for name, tensor, dim in found if tensor is not None]
    block = call
    for step, (source, received, _, target, sent) in pairwise(steps):
        buffers = {name: _buffer(tensor, dim, received) for name, tensor, dim in tensors}
        transfer = start(
            [(target, tensor.narrow(dim, sent.start, len(sent))) for _, tensor, dim in tensors],
            [(source, buffer) for buffer in buffers.values()],
        )
        yield step, block
        transfer.wait()
        block = call._replace(**buffers)
    yield steps[-1], block


@functools.lru_cache(maxsize=16)  # Every layer of a model takes the same steps.
def _steps(
    pattern: Pattern, queries: tuple[Shard, ...], keys: tuple[Shard, ...], rank: int
) -> tuple[_Step, ...]:
    """Plan this rank's steps, starting with its own keys.

    A step is left out only where no rank has work in it. Messages are matched by their order alone,
    and the backward pass interleaves keys with gradients, so all ranks must take the same steps.
    """
    size = len(keys)
    steps = [_Step(rank, range(0), tiles(pattern, queries[rank], keys[rank]), rank, range(0))]
    for distance in range(1, size):
        if not any(tiles(pattern, queries[n], keys[n - distance]) for n in range(size)):
            continue
        source, target = (rank - distance) % size, (rank + distance) % size
        work = tiles(pattern, queries[rank], keys[source])
        received, sent = _key_span(work), _key_span(tiles(pattern, queries[target], keys[rank]))
        first = received.start
        work = [it._replace(keys=range(it.keys.start - first, it.keys.stop - first)) for it in work]
        steps.append(_Step(source, received, work, target, sent))
    return tuple(steps)


def _key_span(work: Sequence[Tile]) -> range:
    if not work:
        return range(0)
    return range(min(tile.keys.start for tile in work), max(tile.keys.stop for tile in work))


def _buffer(like: Tensor, dim: int, rows: range) -> Tensor:
    return like.new_empty((*like.shape[:dim], len(rows), *like.shape[dim + 1 :]))


def _tile_call(block: Call, tile: Tile) -> Call:
    call = block.sliced(as_slice(tile.queries), as_slice(tile.keys))
    mask = None if call.mask is None else call.mask[:, :, :1]  # All queries share one row.
    return call._replace(mask=mask, sinks=None, return_lse=True, **band_options(tile.band))


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ring: Ring, call: Call, *inputs: Tensor | None) -> tuple[Tensor, Tensor]:
        with overlapping(ring.axis) as start:
            out, lse = (result.detach() for result in ring.forward(start, call))
        ctx.set_materialize_grads(False)
        # Tensors are kept only through `save_for_backward`, so that checkpointing can free them.
        ctx.save_for_backward(*(getattr(call, name) for name in _TENSORS), out, lse)
        ctx.ring, ctx.call = ring, call._replace(**dict.fromkeys(_TENSORS))
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        *tensors, out, lse = ctx.saved_tensors
        call = ctx.call._replace(**dict(zip(_TENSORS, tensors, strict=True)))
        d_sinks = None
        if ctx.needs_input_grad[-1]:
            delta = (out.to(lse.dtype) * d_out).sum(-1).mT
            d_sinks = sink_gradient(call.sinks, lse, delta if d_lse is None else delta - d_lse)
        with overlapping(ctx.ring.axis) as start:
            return None, None, *ctx.ring.backward(start, call, out, lse, d_out, d_lse), d_sinks
