"""From a whole sequence to a rank's slice of it, and back."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from hotshoe.core.errors import InputError
from hotshoe.core.validation import check_tensor, checked_integer, shown
from hotshoe.distributed.backward_header import with_backward_header
from hotshoe.distributed.exchange import everywhere
from hotshoe.distributed.header import Header
from hotshoe.distributed.job import check_local
from hotshoe.distributed.layout import Layout, check_layout, even_sizes, runs_of
from hotshoe.distributed.team import Group, team_of


def shard(
    tensor: Tensor, *, dim: int = 1, group: Group = None, layout: Layout = "contiguous"
) -> Tensor:
    """A copy of this rank's slice of a whole `tensor`. Lengths differ by at most one token.

    Nothing is sent. Shard the positions too, as in `shard(torch.arange(length), dim=0)`.
    """
    team = team_of(group)
    dim = _checked_dim(tensor, dim)
    check_layout(layout)
    runs = runs_of(even_sizes(tensor.shape[dim], team.size), layout)[team.rank]
    return torch.cat([tensor.narrow(dim, run.start, len(run)) for run in runs or [range(0)]], dim)


def gather(
    tensor: Tensor, *, dim: int = 1, group: Group = None, layout: Layout = "contiguous"
) -> Tensor:
    """The whole of which `tensor` is this rank's slice, on every rank. Lengths may differ.

    A slice's gradient is the sum of those that the ranks' losses give it.
    """
    if torch.compiler.is_compiling():  # the lengths of other ranks are known only as it runs
        eager: Callable[..., Tensor] = torch.compiler.disable(gather)
        return eager(tensor, dim=dim, group=group, layout=layout)
    team = team_of(group)
    with Header(team, "gather") as header:
        dim = _checked_dim(tensor, dim)
        check_layout(layout)
        team.check_serves(tensor.device)
        tokens_first = tensor.movedim(dim, 0)
        length, *rest = tokens_first.shape
        header.facts |= {
            "dim": dim,
            "layout": layout,
            "the size of the other dimensions": rest,
            "dtype": tensor.dtype,
            "the type of device": tensor.device.type,
            "requires_grad": tensor.requires_grad and torch.is_grad_enabled(),
        }
        header.own = [length]
    team.connect(tensor.device)
    flat = tokens_first.reshape(1, length, 1, math.prod(rest))
    (whole,) = everywhere(team, runs_of(header.everyone[0], layout), [flat])
    if whole.requires_grad and torch.is_grad_enabled():
        (whole,) = with_backward_header(header, [whole])
    return whole.reshape(whole.shape[1], *rest).movedim(0, dim).contiguous()


def _checked_dim(tensor: Tensor, dim: int) -> int:
    check_tensor("tensor", tensor)
    check_local("tensor", tensor)
    dim = checked_integer("dim", dim)
    if not -tensor.ndim <= dim < tensor.ndim:
        raise InputError(f"dim={dim} is not a dimension of {shown(tensor)}")
    return dim % tensor.ndim
