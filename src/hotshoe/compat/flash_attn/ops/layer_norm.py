"""FlashAttention's fused dropout, residual sum and layer norm, in plain torch."""

from types import SimpleNamespace

import torch
from torch import Tensor, nn
from torch.types import Device

from hotshoe.compat import _fused_norms
from hotshoe.compat._fused_norms import Result

__all__ = [
    "DropoutAddLayerNorm",
    "dropout_add_layer_norm",
    "dropout_add_layer_norm_parallel_residual",
    "dropout_add_layer_norm_subset",
    "layer_norm",
]

# Some models call the original's autograd functions themselves.
DropoutAddLayerNormFn = SimpleNamespace(apply=_fused_norms.plain)
DropoutAddLayerNormSubsetFn = SimpleNamespace(apply=_fused_norms.subset)
DropoutAddLayerNormParallelResidualFn = SimpleNamespace(apply=_fused_norms.parallel)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    return dropout_add_layer_norm(x, None, weight, bias, 0.0, epsilon)


def dropout_add_layer_norm(
    x0: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None,
    dropout_p: float, epsilon: float, rowscale: Tensor | None = None,
    layerscale: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Result:  # fmt: skip
    """Return the layer norm of `dropout(x0 * rowscale) * layerscale + residual`.

    `prenorm` adds that sum to the result, in the residual's dtype. The mask, if asked for, is last.
    """
    return _fused_norms.plain(
        x0, residual, weight, bias, rowscale, layerscale, dropout_p, epsilon,
        residual_in_fp32, prenorm, is_rms_norm=False, return_dmask=return_dropout_mask,
    )  # fmt: skip


def dropout_add_layer_norm_subset(
    x0: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None,
    dropout_p: float, epsilon: float, layerscale: Tensor | None = None,
    x0_subset: Tensor | None = None, out_subset: Tensor | None = None, rowscale_const: float = 1.0,
    out_numrows: int = 0, prenorm: bool = False, residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Result:  # fmt: skip
    """For each row of the sum, the subsets give its row in x0 and in the output, from 1, or 0."""
    return _fused_norms.subset(
        x0, residual, weight, bias, layerscale, x0_subset, out_subset, dropout_p, epsilon,
        rowscale_const, out_numrows, residual_in_fp32, prenorm, is_rms_norm=False,
        return_dmask=return_dropout_mask,
    )  # fmt: skip


def dropout_add_layer_norm_parallel_residual(
    x0: Tensor, x1: Tensor | None, residual: Tensor | None, weight0: Tensor, bias0: Tensor | None,
    weight1: Tensor | None, bias1: Tensor | None, dropout_p: float, epsilon: float,
    prenorm: bool = False, residual_in_fp32: bool = False, return_dropout_mask: bool = False,
) -> Result:  # fmt: skip
    """Return two layer norms of `dropout(x0) + dropout(x1) + residual`, one for each weight."""
    return _fused_norms.parallel(
        x0, x1, residual, weight0, bias0, weight1, bias1, dropout_p, epsilon,
        residual_in_fp32, prenorm, is_rms_norm=False, return_dmask=return_dropout_mask,
    )  # fmt: skip


class DropoutAddLayerNorm(nn.Module):
    def __init__(
        self, hidden_size: int, prenorm: bool = False, p: float = 0.0, eps: float = 1e-5,
        residual_in_fp32: bool = False, device: Device = None, dtype: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.prenorm, self.p, self.eps, self.residual_in_fp32 = prenorm, p, eps, residual_in_fp32
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x0: Tensor, residual: Tensor | None = None) -> Result:
        return dropout_add_layer_norm(
            x0, residual, self.weight, self.bias, self.p if self.training else 0.0, self.eps,
            prenorm=self.prenorm, residual_in_fp32=self.residual_in_fp32,
        )  # fmt: skip
