"""Dropout, a residual sum and a norm, which every one of FlashAttention's fused norms is made of.

As in its kernels, the sum is formed and normalised in float32, and each result is rounded once.
"""

import torch
from torch import Tensor
from torch.nn import functional

from hotshoe.compat._arguments import check_shape
from hotshoe.core.errors import InputError
from hotshoe.core.validation import (
    FLOATS,
    accumulation_dtype,
    check_tensor,
    checked_number,
    checked_probability,
    shown,
)


def check_floats(name: str, x: Tensor) -> None:
    check_tensor(name, x)
    if x.dtype not in FLOATS or x.ndim == 0:
        raise InputError(f"{name} must be a float tensor of at least one dimension, got {shown(x)}")


def check_optional(like: Tensor, **tensors: Tensor | None) -> None:
    """Check that each tensor that is given has the shape and the device of `like`."""
    for name, tensor in tensors.items():
        if tensor is not None:
            check_shape(name, tensor, like.shape, like.device)


def widened(x: Tensor, rowscale: Tensor | None = None) -> Tensor:
    """Return x in float32 or wider, with each row multiplied by its entry of `rowscale`."""
    x = x.to(accumulation_dtype(x.dtype))
    if rowscale is None:
        return x
    check_tensor("rowscale", rowscale, x.device)
    if rowscale.numel() != (rows := x.shape[:-1].numel()):
        raise InputError(
            f"rowscale must have one value for each of {rows} rows, got {shown(rowscale)}"
        )
    return x * rowscale.reshape(*x.shape[:-1], 1).to(x.dtype)


def dropped(x: Tensor, dropout_p: float) -> tuple[Tensor, Tensor | None]:
    """Return x after dropout, and the mask of what was kept. Without dropout there is no mask."""
    if not (p := checked_probability("dropout_p", dropout_p)):
        return x, None
    kept = torch.rand(x.shape, dtype=x.dtype, device=x.device) >= p
    return torch.where(kept, x / (1 - p), 0.0), kept


def added(x: Tensor, *others: Tensor | None) -> Tensor:
    for other in others:
        if other is not None:
            x = x + other.to(x.dtype)
    return x


def residual_dtype(x: Tensor, residual: Tensor | None, residual_in_fp32: bool) -> torch.dtype:
    if residual is not None:
        return residual.dtype
    return accumulation_dtype(x.dtype) if residual_in_fp32 else x.dtype


def normalised(x: Tensor, eps: float, is_rms_norm: bool) -> Tensor:
    if (eps := checked_number("epsilon", eps)) < 0:
        raise InputError(f"epsilon must be at least 0, got {eps}")
    if is_rms_norm:
        return functional.rms_norm(x, x.shape[-1:], eps=eps)
    return functional.layer_norm(x, x.shape[-1:], eps=eps)


def affine(x: Tensor, weight: Tensor, bias: Tensor | None, zero_centered: bool = False) -> Tensor:
    scale = weight.flatten().to(x.dtype)
    return added(
        x * (scale + 1 if zero_centered else scale), None if bias is None else bias.flatten()
    )


def check_second_norm(weight1: Tensor | None, bias1: Tensor | None) -> None:
    if weight1 is None and bias1 is not None:
        raise InputError("bias1 is for a second norm, which needs weight1")
