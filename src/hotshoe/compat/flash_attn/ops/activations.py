"""FlashAttention's activations, and their derivatives. Its GELU is the tanh approximation.

A derivative takes the output's gradient `g`. TorchScript can compile each function.
"""

import torch
from torch import Tensor
from torch.nn import functional

__all__ = [
    "bias_gelu",
    "bias_gelu_back",
    "bias_gelu_impl",
    "fast_gelu_impl",
    "gelu_bwd",
    "gelu_fwd",
    "relu_bwd",
    "sqrelu_bwd",
    "sqrelu_fwd",
    "swiglu",
    "swiglu_bwd",
    "swiglu_fwd",
]


def gelu_fwd(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


def gelu_bwd(g: Tensor, x: Tensor) -> Tensor:
    gradient: Tensor = torch.ops.aten.gelu_backward(_wide(g), _wide(x), approximate="tanh")
    return gradient.to(x.dtype)


def bias_gelu(y: Tensor, bias: Tensor) -> Tensor:
    return gelu_fwd(_wide(y) + bias).to(y.dtype)


def bias_gelu_back(g: Tensor, y: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of y (B, D) and of bias (D,)."""
    gradient = gelu_bwd(g, _wide(y) + bias)
    return gradient.to(y.dtype), gradient.sum(0).to(bias.dtype)


def relu_bwd(g: Tensor, x: Tensor) -> Tensor:
    """As in the original, and unlike in torch, the slope at 0 is 1."""
    return torch.where(x >= 0, g, 0.0).to(x.dtype)


def sqrelu_fwd(x: Tensor) -> Tensor:
    return x.relu().square().to(x.dtype)


def sqrelu_bwd(g: Tensor, x: Tensor) -> Tensor:
    return (2 * _wide(g) * x.relu()).to(x.dtype)


def swiglu_fwd(x: Tensor, y: Tensor) -> Tensor:
    """Return `silu(x) * y`, rounded once."""
    return (functional.silu(_wide(x)) * y).to(torch.promote_types(x.dtype, y.dtype))


def swiglu_bwd(x: Tensor, y: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of x and of y."""
    dtype = torch.promote_types(torch.promote_types(x.dtype, y.dtype), g.dtype)
    gate, silu = _wide(x).sigmoid(), functional.silu(_wide(x))
    return ((gate + silu * (1 - gate)) * y * g).to(dtype), (silu * g).to(dtype)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


# The original's autograd functions. Here autograd differentiates the forward pass itself.
bias_gelu_impl = bias_gelu
fast_gelu_impl = gelu_fwd
swiglu = swiglu_fwd
