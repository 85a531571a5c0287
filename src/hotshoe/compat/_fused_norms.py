"""The three forms of FlashAttention's `dropout_layer_norm` extension, for layer and RMS norms.

Each takes the arguments of one of its autograd functions, in their order.
"""

import math
from typing import Any

import torch
from torch import Tensor

from hotshoe.compat import _norms
from hotshoe.compat._arguments import check_all, checked_integers
from hotshoe.core.errors import InputError
from hotshoe.core.validation import check_tensor, checked_integer, checked_number, shown

Result = Tensor | Any  # the norm, or a tuple where more is asked for


def plain(
    x0: Tensor, residual: Tensor | None, gamma: Tensor, beta: Tensor | None,
    rowscale: Tensor | None, colscale: Tensor | None, dropout_p: float, epsilon: float,
    residual_in_fp32: bool = False, prenorm: bool = False, is_rms_norm: bool = False,
    return_dmask: bool = False,
) -> Result:  # fmt: skip
    """Normalise `dropout(x0 * rowscale) * colscale + residual`."""
    rows = _rows(x0, gamma, bias=beta, layerscale=colscale)
    x, kept = _norms.dropped(_norms.widened(rows, rowscale), dropout_p)
    x = x if colscale is None else _norms.affine(x, colscale, None)
    x = _norms.added(x, _rows_like("residual", residual, x0, x))
    z = _norms.affine(_norms.normalised(x, epsilon, is_rms_norm), gamma, beta)
    results = [z.to(x0.dtype)]
    if prenorm:
        results.append(x.to(_norms.residual_dtype(x0, residual, residual_in_fp32)))
    if return_dmask:
        results.append(_mask(kept, x0))
    return _one_or_all([it.reshape(x0.shape) for it in results])


def subset(
    x0: Tensor, residual: Tensor | None, gamma: Tensor, beta: Tensor | None,
    colscale: Tensor | None, x0_subset: Tensor | None, out_subset: Tensor | None,
    dropout_p: float, epsilon: float, rowscale_const: float, out_numrows: int,
    residual_in_fp32: bool = False, prenorm: bool = False, is_rms_norm: bool = False,
    return_dmask: bool = False,
) -> Result:  # fmt: skip
    """Run `plain` where x0 and the output hold only some rows of the sum, as with stochastic depth.

    For each row of the sum, a subset gives its row there, counted from 1, or 0 if it has none.
    """
    if x0_subset is None and out_subset is None and rowscale_const == 1 and not out_numrows:
        flags = residual_in_fp32, prenorm, is_rms_norm, return_dmask
        return plain(x0, residual, gamma, beta, None, colscale, dropout_p, epsilon, *flags)
    if x0_subset is None or out_subset is None:
        raise InputError(
            "x0_subset and out_subset go together, and rowscale_const and out_numrows need them"
        )
    rows = _rows(x0, gamma, bias=beta, layerscale=colscale)
    sources = _row_numbers("x0_subset", x0_subset, rows, len(rows))
    targets = _row_numbers(
        "out_subset", out_subset, rows, checked_integer("out_numrows", out_numrows)
    )
    if len(sources) != len(targets):
        raise InputError(f"x0_subset has {len(sources)} entries, and out_subset {len(targets)}")
    scale = checked_number("rowscale_const", rowscale_const)
    x, kept = _norms.dropped(_norms.widened(rows) * scale, dropout_p)
    x = x if colscale is None else _norms.affine(x, colscale, None)
    x = torch.nn.functional.pad(x, (0, 0, 1, 0))[sources]
    x = _norms.added(x, _rows_like("residual", residual, x, x))
    z = _norms.affine(_norms.normalised(x, epsilon, is_rms_norm), gamma, beta)
    z = z.new_zeros(out_numrows + 1, z.shape[1]).index_copy(0, targets, z)[1:]
    results = [z.to(x0.dtype)]
    if prenorm:
        results.append(x.to(_norms.residual_dtype(x0, residual, residual_in_fp32)))
    if return_dmask:
        results.append(_mask(kept, x0))
    return _one_or_all([it.reshape(-1, *x0.shape[1:]) for it in results])


def parallel(
    x0: Tensor, x1: Tensor | None, residual: Tensor | None, gamma0: Tensor, beta0: Tensor | None,
    gamma1: Tensor | None, beta1: Tensor | None, dropout_p: float, epsilon: float,
    residual_in_fp32: bool = False, prenorm: bool = False, is_rms_norm: bool = False,
    return_dmask: bool = False,
) -> Result:  # fmt: skip
    """Give `dropout(x0) + dropout(x1) + residual` two norms, or one and None without `gamma1`."""
    rows = _rows(x0, gamma0, bias0=beta0, weight1=gamma1, bias1=beta1)
    _norms.check_second_norm(gamma1, beta1)
    x, kept0 = _norms.dropped(_norms.widened(rows), dropout_p)
    other, kept1 = _rows_like("x1", x1, x0, x), None
    if other is not None:
        other, kept1 = _norms.dropped(_norms.widened(other), dropout_p)
    x = _norms.added(x, other, _rows_like("residual", residual, x0, x))
    normal = _norms.normalised(x, epsilon, is_rms_norm)
    results = [
        None if gamma is None else _norms.affine(normal, gamma, beta).to(x0.dtype)
        for gamma, beta in ((gamma0, beta0), (gamma1, beta1))
    ]
    if prenorm:
        results.append(x.to(_norms.residual_dtype(x0, residual, residual_in_fp32)))
    if return_dmask:
        results += [_mask(kept0, x0), _mask(kept1, x0)]
    return tuple(None if it is None else it.reshape(x0.shape) for it in results)


def _rows(x0: Tensor, weight: Tensor, **like_weight: Tensor | None) -> Tensor:
    """View x0 as rows of the weight's size, which may span its last dimensions or divide them."""
    _norms.check_floats("x0", x0)
    check_tensor("weight", weight, x0.device)
    _norms.check_optional(weight, **like_weight)
    size = weight.numel()
    spans = [math.prod(x0.shape[start:]) for start in range(x0.ndim)]
    if not size or (x0.shape[-1] % size and not any(it == size for it in spans)):
        raise InputError(
            f"weight has {size} values, which do not fit x0 of shape {tuple(x0.shape)}"
        )
    return x0.reshape(-1, size)


def _rows_like(name: str, tensor: Tensor | None, like: Tensor, rows: Tensor) -> Tensor | None:
    """View a term of the sum as rows. As in the original, its leading dimensions may be merged."""
    if tensor is None:
        return None
    check_tensor(name, tensor, like.device)
    if tensor.numel() != like.numel():
        raise InputError(f"{name} must have the size of {tuple(like.shape)}, got {shown(tensor)}")
    return tensor.reshape(rows.shape)


def _row_numbers(name: str, numbers: Tensor, rows: Tensor, last: int) -> Tensor:
    check_tensor(name, numbers, rows.device)
    numbers = checked_integers(name, numbers.flatten()).long()
    check_all((numbers >= 0) & (numbers <= last), f"{name} must hold numbers from 0 to {last}")
    return numbers


def _mask(kept: Tensor | None, x0: Tensor) -> Tensor:
    return torch.ones_like(x0, dtype=torch.uint8) if kept is None else kept.to(torch.uint8)


def _one_or_all(results: list[Tensor]) -> Result:
    return results[0] if len(results) == 1 else tuple(results)
