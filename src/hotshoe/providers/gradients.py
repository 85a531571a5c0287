"""What the backward passes of all kernels share, and the derivatives that they refuse."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hotshoe import _torch
from hotshoe.core import modes
from hotshoe.core.errors import Reason, UnsupportedError

_CANNOT = "hotshoe cannot differentiate this call"
_USE_REFERENCE = "pass backend='reference', which has them, except for a pack under torch.compile"
_MISSING = {
    "forward": Reason(
        "unsupported-forward-gradients",
        "an input carries a forward-mode tangent, which the kernel would drop",
        _USE_REFERENCE,
    ),
    "second": Reason(
        "unsupported-second-gradients",
        "a gradient of the backward pass was asked for, and the kernel has none",
        _USE_REFERENCE,
    ),
}


def sink_gradient(sinks: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """The gradient of the sinks, from `delta = sum(out * d_out) - d_lse`, laid out like `lse`."""
    weight = torch.exp(sinks.to(lse.dtype).unsqueeze(-1) - lse)
    per_row = (weight * delta).masked_fill(lse == -torch.inf, 0.0)
    return -per_row.sum_to_size(len(sinks), 1).squeeze(-1).to(sinks.dtype)


def no_derivative(kind: str) -> UnsupportedError:
    """The refusal of a "forward" or a "second" derivative."""
    return UnsupportedError(_CANNOT, [_MISSING[kind]])


@torch.library.custom_op("hotshoe::refuse_derivative", mutates_args=())
def _refuse_derivative(like: Tensor, incoming: Tensor, kind: str) -> Tensor:
    raise no_derivative(kind)


@_refuse_derivative.register_fake
def _(like: Tensor, incoming: Tensor, kind: str) -> Tensor:
    return like.new_empty(like.shape)


@_refuse_derivative.register_vmap
def _(info: object, dims: object, like: Tensor, incoming: Tensor, kind: str) -> object:
    return _refuse_derivative(like, incoming, kind), dims[0]  # type: ignore[index]


def refused_derivative(like: Tensor, incoming: Sequence[Tensor | None], kind: str) -> Tensor:
    """Raises at once, or in compiled code when the derivative is computed.

    The op takes an `incoming` gradient, so that a compiler cannot move it to the forward pass.
    """
    if not _torch.is_fake(like):
        raise no_derivative(kind)
    first = next(tensor for tensor in incoming if tensor is not None)
    refused: Tensor = _refuse_derivative(like.detach(), first.detach(), kind)
    return refused


def refuse_tangent(gradient: Tensor | None) -> None:
    """A hook for a result whose backward pass would drop the tangent of its gradient."""
    if _torch.forward_ad_active() and modes.has_tangent(gradient):
        raise no_derivative("forward")


def refuse_create_graph(gradient: Tensor | None) -> None:
    """A hook for a result whose gradients are outside autograd, and would read as constants."""
    refuse_tangent(gradient)
    if torch.is_grad_enabled():
        raise no_derivative("second")


def refuse_second_order(node: torch.autograd.graph.Node) -> None:
    """Make a node of torch's that has no second derivative raise our refusal, with its fix."""

    def refuse(gradient: Tensor) -> None:
        raise no_derivative("second")

    def guard(gradients: Sequence[Tensor | None], incoming: object) -> None:
        for gradient in gradients:
            if gradient is not None and gradient.requires_grad:
                gradient.register_hook(refuse)

    node.register_prehook(lambda incoming: refuse_tangent(incoming[0]))
    node.register_hook(guard)


def dropped_lse_gradient() -> UnsupportedError:
    message = "the loss depends on lse, and this provider's backward pass would drop that gradient"
    fix = "use lse.detach(), or a provider that carries it: fa4-standalone, torch-flex, cpu"
    return UnsupportedError(_CANNOT, [Reason("unsupported-lse-gradients", message, fix)])


def refuse_if(condition: Tensor, error: UnsupportedError) -> None:
    """Raise if `condition` holds. This synchronises; in a CUDA graph the device asserts instead."""
    if modes.is_capturing(condition):
        _torch.assert_async(~condition, str(error))
    elif condition:
        raise error
