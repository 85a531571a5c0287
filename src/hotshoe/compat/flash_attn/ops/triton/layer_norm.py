"""The norms that FlashAttention writes in Triton, in plain torch."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from hotshoe.compat import _norms
from hotshoe.compat._arguments import check_shape
from hotshoe.core import modes
from hotshoe.core.errors import InputError

__all__ = ["RMSNorm", "layer_norm_fn", "layer_norm_linear_fn", "rms_norm_fn"]

_Result = Tensor | Any  # the norm, or a tuple where more is asked for


def layer_norm_fn(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None,
    x1: Tensor | None = None, weight1: Tensor | None = None, bias1: Tensor | None = None,
    eps: float = 1e-6, dropout_p: float = 0.0, rowscale: Tensor | None = None,
    prenorm: bool = False, residual_in_fp32: bool = False, zero_centered_weight: bool = False,
    is_rms_norm: bool = False, return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None, out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> _Result:  # fmt: skip
    """Normalise `dropout(x * rowscale) + dropout(x1) + residual` over its last dimension.

    The results are the norm; a second one, if there is a `weight1`; the sum, with `prenorm`; and
    with `return_dropout_mask` the masks of x and x1, each None if it had no dropout.
    """
    _norms.check_floats("x", x)
    check_shape("weight", weight, x.shape[-1:], x.device)
    _norms.check_optional(weight, bias=bias, weight1=weight1, bias1=bias1)
    _norms.check_optional(x, residual=residual, x1=x1, out=out, residual_out=residual_out)
    _norms.check_second_norm(weight1, bias1)
    if x1 is not None and rowscale is not None:
        raise InputError("rowscale cannot be combined with x1")
    if out is not None and out_dtype not in (None, out.dtype):
        raise InputError(f"out is {out.dtype}, and out_dtype is {out_dtype}")
    is_in_place = out is not None or residual_out is not None  # Either may be x itself.
    total = _norms.widened(x.clone() if is_in_place else x, rowscale)
    (total, kept), kept1 = _norms.dropped(total, dropout_p), None
    if x1 is not None:
        x1, kept1 = _norms.dropped(_norms.widened(x1), dropout_p)
    total = _norms.added(total, x1, residual)
    normal = _norms.normalised(total, eps, is_rms_norm)
    dtype = out.dtype if out is not None else out_dtype or x.dtype
    y = _norms.affine(normal, weight, bias, zero_centered_weight).to(dtype)
    results: list[Tensor | None] = [y if out is None else out.copy_(y)]
    if weight1 is not None:
        results.append(_norms.affine(normal, weight1, bias1, zero_centered_weight).to(dtype))
    if residual_out is not None:
        residual_out.copy_(total)
    elif prenorm:
        residual_out = total.to(_norms.residual_dtype(x, residual, residual_in_fp32))
    if prenorm:
        results.append(residual_out)
    if return_dropout_mask:
        results += [kept, kept1]
    return results[0] if len(results) == 1 else tuple(results)


def rms_norm_fn(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None,
    x1: Tensor | None = None, weight1: Tensor | None = None, bias1: Tensor | None = None,
    eps: float = 1e-6, dropout_p: float = 0.0, rowscale: Tensor | None = None,
    prenorm: bool = False, residual_in_fp32: bool = False, zero_centered_weight: bool = False,
    return_dropout_mask: bool = False, out_dtype: torch.dtype | None = None,
    out: Tensor | None = None, residual_out: Tensor | None = None,
) -> _Result:  # fmt: skip
    """Run `layer_norm_fn` with `is_rms_norm`."""
    return layer_norm_fn(
        x, weight, bias, residual, x1, weight1, bias1, eps, dropout_p, rowscale, prenorm,
        residual_in_fp32, zero_centered_weight, is_rms_norm=True,
        return_dropout_mask=return_dropout_mask, out_dtype=out_dtype, out=out,
        residual_out=residual_out,
    )  # fmt: skip


def layer_norm_linear_fn(
    x: Tensor, norm_weight: Tensor, norm_bias: Tensor | None, linear_weight: Tensor,
    linear_bias: Tensor | None, residual: Tensor | None = None, eps: float = 1e-6,
    prenorm: bool = False, residual_in_fp32: bool = False, is_rms_norm: bool = False,
) -> _Result:  # fmt: skip
    """Apply a linear layer to the norm of `x + residual`, in the dtype of x or of autocast."""
    y, total = layer_norm_fn(
        x, norm_weight, norm_bias, residual, eps=eps, prenorm=True,
        residual_in_fp32=residual_in_fp32, is_rms_norm=is_rms_norm,
    )  # fmt: skip
    y = modes.autocast(y)
    bias = None if linear_bias is None else linear_bias.to(y.dtype)
    out = nn.functional.linear(y, linear_weight.to(y.dtype), bias)
    return (out, total) if prenorm else out


# Some models call the original's autograd functions themselves.
LayerNormFn = SimpleNamespace(apply=layer_norm_fn)
LayerNormLinearFn = SimpleNamespace(apply=layer_norm_linear_fn)


class RMSNorm(nn.Module):
    bias: Tensor | None

    def __init__(
        self, hidden_size: int, eps: float = 1e-5, dropout_p: float = 0.0,
        zero_centered_weight: bool = False, device: Device = None, dtype: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.eps, self.zero_centered_weight = eps, zero_centered_weight
        self.drop = nn.Dropout(dropout_p) if dropout_p else None
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 0.0 if self.zero_centered_weight else 1.0)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> _Result:  # fmt: skip
        dropout_p = self.drop.p if self.drop is not None and self.training else 0.0
        return rms_norm_fn(
            x, self.weight, self.bias, residual, eps=self.eps, dropout_p=dropout_p, prenorm=prenorm,
            residual_in_fp32=residual_in_fp32, zero_centered_weight=self.zero_centered_weight,
        )  # fmt: skip
