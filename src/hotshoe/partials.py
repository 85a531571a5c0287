"""Exact operations on partial results, each an `out` with its `lse`."""

from collections.abc import Iterable

import torch
from torch import Tensor

from hotshoe.core.errors import InputError
from hotshoe.core.validation import (
    FLOATS,
    accumulation_dtype,
    check_tensor,
    checked_sinks,
    log_sum_exp,
    shown,
)


def merge(outs: Iterable[Tensor], lses: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """Join results over disjoint sets of keys, dense or packed, into the result over all keys.

    Give sinks to one part only, or apply them afterwards.
    """
    outs, lses = _listed("outs", outs, 5), _listed("lses", lses, 4)
    if not outs or len(outs) != len(lses):
        raise InputError(
            f"merge needs one or more outs and as many lses, got {len(outs)} and {len(lses)}"
        )
    for number, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        _check_pair(f"outs[{number}]", out, f"lses[{number}]", lse)
        first = outs[0]
        if out.shape != first.shape or out.dtype != first.dtype or out.device != first.device:
            raise InputError(
                f"outs[{number}] is {shown(out)} on {out.device}, "
                f"and outs[0] is {shown(first)} on {first.device}"
            )
    parts = [_normalised(lse, outs[0]) for lse in lses]
    total = log_sum_exp(torch.stack(parts))
    merged = _share(outs[0], parts[0], total)
    for out, lse in zip(outs[1:], parts[1:], strict=True):
        merged = merged + _share(out, lse, total)
    return merged.to(outs[0].dtype), total


def apply_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """Add sinks, (H,) or (n, H), to a result that was computed without them."""
    _check_pair("out", out, "lse", lse)
    lse = _normalised(lse, out)
    sink_per_row = checked_sinks("sinks", sinks, out).to(lse.dtype).unsqueeze(-1).expand_as(lse)
    total = log_sum_exp(torch.stack([lse, sink_per_row]))
    return _share(out, lse, total).to(out.dtype), total


def _share(out: Tensor, lse: Tensor, total: Tensor) -> Tensor:
    """One part's contribution to the whole. Its empty rows add nothing, whatever they hold."""
    lse, total = lse.mT.unsqueeze(-1), total.mT.unsqueeze(-1)
    weight = torch.exp(lse - total.masked_fill(total == -torch.inf, 0.0))
    return out.masked_fill(lse == -torch.inf, 0.0) * weight


def _normalised(lse: Tensor, out: Tensor) -> Tensor:
    # Bare FlashAttention 2 marks an empty row with +inf.
    return lse.to(accumulation_dtype(out.dtype)).masked_fill(lse == torch.inf, -torch.inf)


def _listed(name: str, parts: Iterable[Tensor], stacked_ndim: int) -> list[Tensor]:
    # With fewer dimensions a tensor could be one dense result, or a stack of packed ones.
    is_ambiguous = isinstance(parts, Tensor) and parts.ndim != stacked_ndim
    if is_ambiguous or not isinstance(parts, Iterable):
        raise InputError(f"{name} must be a list of tensors, got {shown(parts)}")
    return list(parts)


def _check_pair(out_name: str, out: Tensor, lse_name: str, lse: Tensor) -> None:
    check_tensor(out_name, out)
    check_tensor(lse_name, lse, out.device)
    if out.dtype not in FLOATS or out.ndim not in (3, 4):
        raise InputError(f"{out_name} must be float, (B, L, H, D) or (T, H, D), got {shown(out)}")
    *batch, length, heads, _ = out.shape
    if lse.dtype not in FLOATS or tuple(lse.shape) != (*batch, heads, length):
        raise InputError(
            f"{lse_name} must be float with shape {(*batch, heads, length)} to match "
            f"{out_name} {tuple(out.shape)}, got {shown(lse)}"
        )
