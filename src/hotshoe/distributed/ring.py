"""Ring attention. At step s a rank computes on the keys of the rank s places before it.

Keys come straight from their owner, during the step before, and only those that some query sees.
Their gradients go straight back, so no transfer waits for another and none has to be in fp32.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotshoe.core.call import Call
from hotshoe.distributed.layout import Runs, as_slice, joined
from hotshoe.distributed.sums import Gradient, Merged
from hotshoe.distributed.team import Axis, Start, Transfer, overlapping
from hotshoe.distributed.tiles import Tile, Whole, tiles
from hotshoe.distributed.worker import Worker, under_band
from hotshoe.providers.gradients import sink_gradient

_KEY_DIMS = {"k": 1, "v": 1, "key_mask": 1, "mask": 3}  # what travels, and where its keys lie


class _Step(NamedTuple):
    source: int
    fetched: range  # the rows of the source's keys that come here
    tiles: Sequence[Tile]  # their keys count from the first of those rows
    target: int
    lent: range  # the rows of this rank's keys that go to the target


@dataclass(frozen=True)
class Ring:
    """Its calls are dense; a pack is a batch of one."""

    axis: Axis
    worker: Worker
    whole: Whole
    queries: tuple[Runs, ...]  # of each rank
    keys: tuple[Runs, ...]

    def attend(self, call: Call) -> tuple[Tensor, Tensor]:
        apply: Callable[..., tuple[Tensor, Tensor]] = _Differentiable.apply
        return apply(self, call, call.q, call.k, call.v, call.sinks)

    def forward(self, start: Start, call: Call) -> tuple[Tensor, Tensor]:
        steps = _steps(self.whole, self.queries, self.keys, self.axis.rank)
        merged = Merged(call, sum(len(step.tiles) for step in steps))
        for step, block in _blocks(start, call, steps):
            for tile in step.tiles:
                merged.add(tile.queries, *self.worker.partial(_cut(block, tile), tile.lengths))
            del block  # before the next but one arrives
        return merged.result()

    def backward(
        self,
        start: Start,
        call: Call,
        out: Tensor,
        lse: Tensor,
        d_out: Tensor,
        d_lse: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        dq, dk, dv = map(Gradient, call[:3])

        def differentiate(block: Call, work: Sequence[Tile], dk: Gradient, dv: Gradient) -> None:
            for tile in work:
                rows = as_slice(tile.queries)
                shares = self.worker.gradients(
                    *(_cut(block, tile), tile.lengths, out[:, rows], lse[..., rows]),
                    *(d_out[:, rows], None if d_lse is None else d_lse[..., rows]),
                )
                dq.add(tile.queries, shares[0])
                dk.add(tile.keys, shares[1])
                dv.add(tile.keys, shares[2])

        def collect() -> None:
            if returning:
                transfer, rows, (dk_share, dv_share) = returning.pop()
                transfer.wait()
                dk.add(rows, dk_share)
                dv.add(rows, dv_share)

        steps = _steps(self.whole, self.queries, self.keys, self.axis.rank)
        # Half of this rank's own tiles hide the first transfer, and the other half the last.
        early, late = self._own_halves() if len(steps) > 1 else (steps[0].tiles, ())
        returning: list[tuple[Transfer, range, list[Tensor]]] = []
        for step, block in _blocks(start, call, steps):
            if step is steps[0]:
                differentiate(block, early, dk, dv)
                continue
            theirs = Gradient(block.k), Gradient(block.v)
            differentiate(block, step.tiles, *theirs)
            collect()
            ours = [_room(tensor, 1, step.lent) for tensor in (call.k, call.v)]
            sends = [(step.source, gradient.result()) for gradient in theirs]
            receives = [(step.target, tensor) for tensor in ours]
            returning.append((start(sends, receives), step.lent, ours))
            del block, theirs, sends
        differentiate(call, late, dk, dv)
        collect()
        return dq.result(), dk.result(), dv.result()

    def _own_halves(self) -> tuple[Sequence[Tile], Sequence[Tile]]:
        runs, keys = self.queries[self.axis.rank], self.keys[self.axis.rank]
        halves = runs[: len(runs) // 2], runs[len(runs) // 2 :]
        if len(runs) == 1:
            middle = len(runs[0]) // 2
            halves = joined([runs[0][:middle]]), joined([runs[0][middle:]])
        return tiles(self.whole, halves[0], keys, runs), tiles(self.whole, halves[1], keys, runs)


def _blocks(start: Start, call: Call, steps: Sequence[_Step]) -> Iterator[tuple[_Step, Call]]:
    """Each step with the call on its keys, while those of the next step are on their way."""
    block = call
    for step, coming in pairwise(steps):
        rooms = _rooms(call, coming.fetched)
        transfer = start(
            [(coming.target, part) for part in _of_keys(call, coming.lent).values()],
            [(coming.source, room) for room in rooms.values()],
        )
        yield step, block
        transfer.wait()
        block = call._replace(**rooms)
    yield steps[-1], block


@functools.lru_cache(maxsize=16)  # every layer of a model takes the same steps
def _steps(
    whole: Whole, queries: tuple[Runs, ...], keys: tuple[Runs, ...], rank: int
) -> tuple[_Step, ...]:
    """This rank's own keys first.

    A step is left out only where no rank has work in it. Messages are matched by their order alone,
    and the backward pass interleaves keys with gradients, so all ranks must take the same steps.
    """
    size = len(keys)
    steps = [_Step(rank, range(0), tiles(whole, queries[rank], keys[rank]), rank, range(0))]
    for distance in range(1, size):
        if not any(tiles(whole, queries[n], keys[n - distance]) for n in range(size)):
            continue
        source, target = (rank - distance) % size, (rank + distance) % size
        work = tiles(whole, queries[rank], keys[source])
        fetched, lent = _keys_of(work), _keys_of(tiles(whole, queries[target], keys[rank]))
        work = [tile._replace(keys=_moved(tile.keys, -fetched.start)) for tile in work]
        steps.append(_Step(source, fetched, work, target, lent))
    return tuple(steps)


def _keys_of(work: Sequence[Tile]) -> range:
    if not work:
        return range(0)
    return range(min(tile.keys.start for tile in work), max(tile.keys.stop for tile in work))


def _moved(rows: range, by: int) -> range:
    return range(rows.start + by, rows.stop + by)


def _travelling(call: Call) -> list[tuple[str, Tensor, int]]:
    found = ((name, getattr(call, name), dim) for name, dim in _KEY_DIMS.items())
    return [(name, tensor, dim) for name, tensor, dim in found if tensor is not None]


def _of_keys(call: Call, rows: range) -> dict[str, Any]:
    return {name: it.narrow(dim, rows.start, len(rows)) for name, it, dim in _travelling(call)}


def _rooms(call: Call, rows: range) -> dict[str, Any]:
    return {name: _room(tensor, dim, rows) for name, tensor, dim in _travelling(call)}


def _room(like: Tensor, dim: int, rows: range) -> Tensor:
    return like.new_empty((*like.shape[:dim], len(rows), *like.shape[dim + 1 :]))


def _cut(call: Call, tile: Tile) -> Call:
    return call._replace(
        q=call.q[:, as_slice(tile.queries)],
        sinks=None,
        return_lse=True,
        **_of_keys(call, tile.keys),
        **under_band(tile.band),
    )


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ring: Ring, call: Call, *inputs: Tensor | None) -> tuple[Tensor, Tensor]:
        with overlapping(ring.axis) as start:
            out, lse = (result.detach() for result in ring.forward(start, call))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, call.key_mask, call.mask, out, lse)
        ctx.ring, ctx.options = ring, call.options()
        ctx.options.update(key_mask=None, mask=None, sinks=None)  # so checkpointing can free them
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, key_mask, mask, out, lse = ctx.saved_tensors
        call = Call(q, k, v, **ctx.options)._replace(key_mask=key_mask, mask=mask)
        d_sinks = None
        if ctx.needs_input_grad[-1]:
            delta = (out.to(lse.dtype) * d_out).sum(-1).mT
            d_sinks = sink_gradient(sinks, lse, delta if d_lse is None else delta - d_lse)
        with overlapping(ctx.ring.axis) as start:
            return None, None, *ctx.ring.backward(start, call, out, lse, d_out, d_lse), d_sinks
