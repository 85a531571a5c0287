"""What the backward passes of all kernels share, and the derivatives that they refuse."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from hotshoe.core.call import Call
from hotshoe.core.errors import Reason, UnsupportedError


def sink_gradient(sinks: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """From `delta = sum(out * d_out) - d_lse`, laid out like `lse`."""
    weight = torch.exp(sinks.to(lse.dtype).unsqueeze(-1) - lse)
    per_row = (weight * delta).masked_fill(lse == -torch.inf, 0.0)
    return -per_row.sum_to_size(len(sinks), 1).squeeze(-1).to(sinks.dtype)


def refuse_tangents(call: Call) -> None:
    inputs = (call.q, call.k, call.v, call.sinks, call.mask)
    if any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in inputs):
        message = "an input carries a forward-mode tangent, which the kernel would drop"
        raise _refusal("forward", message, "use reverse-mode gradients")


def no_second_order() -> UnsupportedError:
    message = "create_graph=True asks for a gradient of the backward pass, which has none"
    return _refusal("second", message, "compute this attention in plain torch")


def dropped_lse_gradient() -> UnsupportedError:
    message = "the loss depends on lse, and this provider's backward pass would drop that gradient"
    fix = "use lse.detach(), or a provider that carries it: fa4-standalone, torch-flex, cpu"
    return _refusal("lse", message, fix)


def _refusal(kind: str, message: str, fix: str) -> UnsupportedError:
    reason = Reason(f"unsupported-{kind}-gradients", message, fix)
    return UnsupportedError("hotshoe cannot differentiate this call", [reason])
