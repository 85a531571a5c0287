"""The collectives of tensor parallelism, each with the one that carries its gradient back.

A tensor that is whole on every rank has its whole gradient on every rank.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hotshoe.core.errors import InputError

Group = Any  # a ProcessGroup, which a torch without distributed support lacks
_Collective = Callable[[Tensor, Group], Tensor]


def spread(x: Tensor, group: Group, sequence_parallel: bool) -> Tensor:
    """Give every rank the whole of x. With `sequence_parallel`, each holds some of its rows."""
    pair = (_gather, _scatter_sum) if sequence_parallel else (_keep, _sum)
    return _paired(x, group, *pair)


def summed(x: Tensor, group: Group, sequence_parallel: bool) -> Tensor:
    """Add up x over the ranks. With `sequence_parallel`, each keeps its own rows of the sum."""
    pair = (_scatter_sum, _gather) if sequence_parallel else (_sum, _keep)
    return _paired(x, group, *pair)


def own_share(name: str, features: int, group: Group, multiple_of: int) -> int:
    """This rank's number of features. The first ranks take what does not divide evenly."""
    if multiple_of < 1 or features % multiple_of:
        raise InputError(f"{name} is {features}, which is not a multiple of {multiple_of}")
    own = range(dist.get_rank(group), features // multiple_of, dist.get_world_size(group))
    return len(own) * multiple_of


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, there: _Collective, back: _Collective) -> Tensor:
        ctx.group, ctx.back = group, back
        return there(x, group)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.back(gradient, ctx.group), None, None, None


_paired: Callable[..., Tensor] = _Paired.apply


def _keep(x: Tensor, group: Group) -> Tensor:
    return x.view_as(x)


def _sum(x: Tensor, group: Group) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _gather(x: Tensor, group: Group) -> Tensor:
    parts = [x.new_empty(x.shape) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, x.contiguous(), group=group)
    return torch.cat(parts)


def _scatter_sum(x: Tensor, group: Group) -> Tensor:
    ranks = dist.get_world_size(group)
    if len(x) % ranks:
        raise InputError(f"sequence parallelism cannot split {len(x)} rows over {ranks} ranks")
    parts = [it.clone(memory_format=torch.contiguous_format) for it in x.tensor_split(ranks)]
    own = torch.empty_like(parts[0])
    dist.reduce_scatter(own, parts, group=group)
    return own
