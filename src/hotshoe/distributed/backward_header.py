"""The first node of a call's backward pass, in which the ranks meet as they did in forward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hotshoe.distributed.header import Header
from hotshoe.providers.gradients import dropped_lse_gradient, refuse_create_graph


def with_backward_header(
    forward: Header, results: Sequence[Tensor], lse_gradient: bool = True
) -> Sequence[Tensor]:
    """`results` are `[out]` or `[out, lse]`. Behind it a gradient is None on all ranks or none."""
    meet: Callable[..., Sequence[Tensor]] = _Meeting.apply
    return meet(forward, lse_gradient, *results)


class _Meeting(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Header, lse_gradient: bool, *results: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.header, ctx.lse_gradient = forward, lse_gradient
        ctx.likes = [(it.shape, it.dtype, it.device) for it in results]
        # Checkpointing repeats a forward pass when a saved tensor is first read, and stops at the
        # last one saved. Ranks save different things, so this one makes them repeat the whole call
        # at the same point.
        ctx.save_for_backward(results[0].new_empty(0))
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        _ = ctx.saved_tensors
        forward = ctx.header
        with Header(forward.team, f"the backward pass of {forward.facts['the call']}") as header:
            header.facts["the serial number of the forward call"] = forward.serial
            for gradient in gradients:
                refuse_create_graph(gradient)
            reaches_lse = len(gradients) > 1 and gradients[1] is not None
            if reaches_lse and not ctx.lse_gradient:
                raise dropped_lse_gradient()
            header.own = [reaches_lse]
        filled = list(gradients)
        for n in range(1 + any(header.everyone[0])):
            if filled[n] is None:
                shape, dtype, device = ctx.likes[n]
                filled[n] = torch.zeros(shape, dtype=dtype, device=device)
        return None, None, *filled
