"""FlashAttention's linear layers and MLPs, in plain torch, with their tensor parallelism."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.types import Device
from torch.utils.checkpoint import checkpoint

from hotshoe.compat._tensor_parallel import Group, own_share, spread, summed
from hotshoe.compat.flash_attn.ops.activations import gelu_fwd, sqrelu_fwd
from hotshoe.core import modes
from hotshoe.core.errors import InputError
from hotshoe.core.validation import check_tensor, shown

__all__ = [
    "ColumnParallelLinear",
    "FusedDense",
    "FusedMLP",
    "ParallelFusedMLP",
    "RowParallelLinear",
    "fused_dense_func",
    "fused_mlp_func",
]

_Result = Tensor | tuple[Tensor, Tensor]  # with `return_residual`, the output and the input
_ACTIVATIONS = {"gelu_approx": gelu_fwd, "relu": torch.relu, "sqrelu": sqrelu_fwd}
_HEURISTICS = ("auto", -1, 0, 1, 2, 3, 4)  # They only choose among the original's kernels.


def fused_dense_func(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, return_residual: bool = False,
    process_group: Group = None, sequence_parallel: bool = True,
) -> _Result:  # fmt: skip
    """Apply a linear layer. With a `process_group`, each rank has some of its output features."""
    x, whole = _inputs(x, process_group, sequence_parallel)
    out = functional.linear(whole, weight, bias)
    return (out, x) if return_residual else out


def fused_mlp_func(
    x: Tensor, weight1: Tensor, weight2: Tensor, bias1: Tensor | None = None,
    bias2: Tensor | None = None, activation: str = "gelu_approx", save_pre_act: bool = True,
    return_residual: bool = False, checkpoint_lvl: int = 0, heuristic: int | str = 0,
    process_group: Group = None, sequence_parallel: bool = True,
) -> _Result:  # fmt: skip
    """Apply two linear layers with an activation between them.

    The backward pass recomputes the activation at `checkpoint_lvl` 1, and the first layer too at 2
    or without `save_pre_act`. With a `process_group`, the caller adds up the ranks' outputs.
    """
    _check_settings(activation, checkpoint_lvl, heuristic)
    x, whole = _inputs(x, process_group, sequence_parallel)

    def second_half(hidden: Tensor) -> Tensor:
        return functional.linear(_ACTIVATIONS[activation](hidden), weight2, bias2)

    def both_halves(whole: Tensor) -> Tensor:
        return second_half(functional.linear(whole, weight1, bias1))

    level = checkpoint_lvl if save_pre_act else 2
    if level == 0 or not torch.is_grad_enabled() or modes.is_transformed():
        out = both_halves(whole)
    elif level == 1:
        out = checkpoint(second_half, functional.linear(whole, weight1, bias1), use_reentrant=False)
    else:
        out = checkpoint(both_halves, whole, use_reentrant=False)
    return (out, x) if return_residual else out


class FusedDense(nn.Linear):
    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, return_residual: bool = False,
        device: Device = None, dtype: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        super().__init__(in_features, out_features, bias, device, dtype)
        self.return_residual = return_residual

    def forward(self, x: Tensor, process_group: Group = None) -> _Result:  # type: ignore[override]
        return fused_dense_func(x, self.weight, self.bias, self.return_residual, process_group)


class ColumnParallelLinear(nn.Linear):
    """Each rank holds some of the output features."""

    def __init__(
        self, in_features: int, out_features: int, process_group: Group, bias: bool = True,
        sequence_parallel: bool = True, multiple_of: int = 1, device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        own = own_share("out_features", out_features, process_group, multiple_of)
        super().__init__(in_features, own, bias, device, dtype)
        self.process_group, self.sequence_parallel = process_group, sequence_parallel

    def forward(self, x: Tensor) -> Tensor:
        _, whole = _inputs(x, self.process_group, self.sequence_parallel)
        return functional.linear(whole, self.weight, self.bias)


class RowParallelLinear(nn.Linear):
    """Each rank holds some of the input features. The first rank has the bias."""

    def __init__(
        self, in_features: int, out_features: int, process_group: Group, bias: bool = True,
        sequence_parallel: bool = True, multiple_of: int = 1, device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        own = own_share("in_features", in_features, process_group, multiple_of)
        has_bias = bias and dist.get_rank(process_group) == 0
        super().__init__(own, out_features, has_bias, device, dtype)
        self.process_group, self.sequence_parallel = process_group, sequence_parallel

    def forward(self, x: Tensor) -> Tensor:
        return summed(super().forward(x), self.process_group, self.sequence_parallel)


class FusedMLP(nn.Module):
    def __init__(
        self, in_features: int, hidden_features: int | None = None, out_features: int | None = None,
        bias1: bool = True, bias2: bool = True, activation: str = "gelu_approx",
        return_residual: bool = False, checkpoint_lvl: int = 0, heuristic: int | str = "auto",
        device: Device = None, dtype: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        _check_settings(activation, checkpoint_lvl, heuristic)
        super().__init__()
        self.activation, self.checkpoint_lvl, self.heuristic = activation, checkpoint_lvl, heuristic
        self.return_residual = return_residual
        hidden = hidden_features or 4 * in_features
        self.fc1 = nn.Linear(in_features, hidden, bias1, device, dtype)
        self.fc2 = nn.Linear(hidden, out_features or in_features, bias2, device, dtype)

    def forward(self, x: Tensor, process_group: Group = None) -> _Result:
        out, x = _run_mlp(self, x, process_group, sequence_parallel=True)
        return (out, x) if self.return_residual else out


class ParallelFusedMLP(nn.Module):
    """Each rank holds some of the hidden features."""

    def __init__(
        self, in_features: int, hidden_features: int | None = None, out_features: int | None = None,
        activation: str = "gelu_approx", process_group: Group = None, bias1: bool = True,
        bias2: bool = True, sequence_parallel: bool = True, checkpoint_lvl: int = 0,
        heuristic: int | str = "auto", device: Device = None, dtype: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        _check_settings(activation, checkpoint_lvl, heuristic)
        if process_group is None:
            raise InputError("ParallelFusedMLP needs a process_group; without one, use FusedMLP")
        super().__init__()
        self.activation, self.checkpoint_lvl, self.heuristic = activation, checkpoint_lvl, heuristic
        self.process_group, self.sequence_parallel = process_group, sequence_parallel
        hidden, out = hidden_features or 4 * in_features, out_features or in_features
        shared = sequence_parallel, 1, device, dtype
        self.fc1 = ColumnParallelLinear(in_features, hidden, process_group, bias1, *shared)
        self.fc2 = RowParallelLinear(hidden, out, process_group, bias2, *shared)

    def forward(self, x: Tensor) -> Tensor:
        return _run_mlp(self, x, self.process_group, self.sequence_parallel)[0]


def _run_mlp(
    mlp: FusedMLP | ParallelFusedMLP, x: Tensor, group: Group, sequence_parallel: bool
) -> tuple[Tensor, Tensor]:
    out, x = fused_mlp_func(
        x, mlp.fc1.weight, mlp.fc2.weight, mlp.fc1.bias, mlp.fc2.bias, mlp.activation,
        return_residual=True, checkpoint_lvl=mlp.checkpoint_lvl, heuristic=mlp.heuristic,
        process_group=group, sequence_parallel=sequence_parallel,
    )  # fmt: skip
    return out if group is None else summed(out, group, sequence_parallel), x


def _inputs(x: Tensor, group: Group, sequence_parallel: bool) -> tuple[Tensor, Tensor]:
    """Return this rank's x, and the whole of it. The original casts its residual on a GPU alone."""
    check_tensor("x", x)
    x = modes.autocast(x) if x.is_cuda else x
    return x, x if group is None else spread(x, group, sequence_parallel)


def _check_settings(activation: str, checkpoint_lvl: int, heuristic: int | str) -> None:
    for name, value, choices in (
        ("activation", activation, tuple(_ACTIVATIONS)),
        ("checkpoint_lvl", checkpoint_lvl, (0, 1, 2)),
        ("heuristic", heuristic, _HEURISTICS),
    ):
        if value not in choices:
            raise InputError(f"{name} must be one of {choices}, got {shown(value)}")
