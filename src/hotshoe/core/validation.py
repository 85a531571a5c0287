"""From a caller's arguments to a `Call`, or an `InputError` that names the culprit."""

from typing import Any

import torch
from torch import Tensor

from hotshoe.core.call import Call, Packing, accumulation_dtype, may_autocast
from hotshoe.core.errors import InputError
from hotshoe.core.modes import demands_determinism
from hotshoe.core.offsets import Boundaries, checked_packing
from hotshoe.core.options import (
    checked_flag,
    checked_scale,
    checked_softcap,
    checked_window,
    shown,
)

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)

Window = tuple[int | None, int | None] | list[int | None] | list[int]
RawPacking = tuple[Boundaries, Boundaries | None, int | None, int | None]


def checked_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: RawPacking | None = None,
    key_mask: Tensor | None = None,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    causal: bool = False,
    softmax_scale: float | None = None,
    window_size: Window | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
) -> Call:
    """`offsets` holds `cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k` of a packed call."""
    check_tensor("q", q)
    device = q.device
    check_tensor("k", k, device)
    check_tensor("v", v, device)
    if mask is not None:
        check_tensor("mask", mask, device)
    if may_autocast(q):
        q, k, v = _autocast(q), _autocast(k), _autocast(v)
        mask = None if mask is None else _autocast(mask)
    _check_dtypes(q, k, v)
    _check_shapes(q.shape, k.shape, v.shape, packed=offsets is not None)
    packing: Packing | None = None
    if offsets is not None:
        packing = checked_packing(*offsets, q.shape[0], k.shape[0], device)
    return Call(
        q,
        k,
        v,
        packing,
        None if key_mask is None else _checked_key_mask(key_mask, k),
        None if mask is None else _checked_mask(mask, q, k),
        None if sinks is None else checked_sinks(sinks, q),
        checked_flag("causal", causal),
        checked_scale(softmax_scale),
        checked_window(window_size),
        checked_softcap(softcap),
        checked_flag("return_lse", return_lse),
        checked_flag("deterministic", deterministic) or demands_determinism(),
    )


def check_tensor(name: str, value: Any, device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        raise InputError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.is_nested or value.layout != torch.strided:
        kind = "nested" if value.is_nested else value.layout
        raise InputError(f"{name} must be an ordinary strided tensor, got a {kind} one")
    if device is not None and value.device != device:
        raise InputError(f"{name} is on {value.device}, and the other inputs are on {device}")


def checked_sinks(sinks: Tensor, like: Tensor) -> Tensor:
    """One sink per head of `like`. Several carry no value, so they fold into one exactly."""
    check_tensor("sinks", sinks, like.device)
    heads = like.shape[-2]
    if sinks.dtype not in FLOATS or sinks.ndim not in (1, 2) or sinks.shape[-1] != heads:
        raise InputError(
            f"sinks must be a float tensor of shape ({heads},) or (n, {heads}), got {shown(sinks)}"
        )
    if sinks.ndim == 1:
        return sinks
    if sinks.shape[0] == 1:
        return sinks[0]
    return log_sum_exp(sinks.to(accumulation_dtype(like.dtype)))


def log_sum_exp(terms: Tensor) -> Tensor:
    """Over the first dimension. Where every term is -inf the gradient is zero, not NaN."""
    empty = (terms == -torch.inf).all(0)
    return terms.masked_fill(empty, 0.0).logsumexp(0).masked_fill(empty, -torch.inf)


def _autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    if eligible and device != "meta" and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def _check_dtypes(q: Tensor, k: Tensor, v: Tensor) -> None:
    dtype = q.dtype
    if k.dtype != dtype or v.dtype != dtype:
        raise InputError(f"q, k and v must share a dtype, got {dtype}, {k.dtype} and {v.dtype}")
    if dtype not in FLOATS:
        raise InputError(f"q, k and v must be bfloat16, float16, float32 or float64, got {dtype}")


def _check_shapes(q: torch.Size, k: torch.Size, v: torch.Size, packed: bool) -> None:
    ndim = 3 if packed else 4
    if len(q) != ndim or len(k) != ndim or len(v) != ndim:
        problem = (
            "varlen_attention takes q, k and v as (tokens, heads, head size)"
            if packed
            else "attention takes q, k and v as (batch, length, heads, head size)"
        )
    elif not packed and (k[0] != q[0] or v[0] != q[0]):
        problem = "q, k and v must have the same batch size"
    elif k[-3] != v[-3] or k[-2] != v[-2]:
        problem = "k and v must have the same length and number of heads"
    elif q[-1] != k[-1]:
        problem = "q and k must have the same head size"
    elif q[-1] == 0 or v[-1] == 0 or q[-2] == 0 or k[-2] == 0:
        problem = "q, k and v need at least one head, and a head size of at least 1"
    elif q[-2] % k[-2] != 0:
        problem = (
            f"q's {q[-2]} heads must be a multiple of k's {k[-2]} "
            f"(heads come after the length, unlike in SDPA)"
        )
    else:
        return
    raise InputError(f"{problem}, got q {tuple(q)}, k {tuple(k)} and v {tuple(v)}")


def _checked_key_mask(key_mask: Tensor, k: Tensor) -> Tensor:
    check_tensor("key_mask", key_mask, k.device)
    if key_mask.shape != k.shape[:2]:
        raise InputError(
            f"key_mask must have shape (batch, keys) = {tuple(k.shape[:2])}, "
            f"got {tuple(key_mask.shape)}"
        )
    if key_mask.dtype == torch.bool:
        return key_mask
    if key_mask.dtype not in _INTEGERS:
        raise InputError(
            f"key_mask must hold bools or the integers 0 and 1, got {key_mask.dtype}; "
            f"an additive mask goes in mask="
        )
    as_bool: Tensor = _zeros_and_ones_as_bool(key_mask)
    return as_bool


@torch.library.custom_op("hotshoe::checked_key_mask", mutates_args=())
def _zeros_and_ones_as_bool(key_mask: Tensor) -> Tensor:
    """An op, so that compiled code checks the values too: document ids are not a mask."""
    stray = (key_mask != 0) & (key_mask != 1)
    problem = "key_mask must hold only 0 and 1"
    if not key_mask.is_cpu:
        torch._assert_async(~stray.any(), problem)
    elif stray.any():
        raise InputError(f"{problem}, got {key_mask[stray][0].item()}")
    return (key_mask != 0).contiguous()


@_zeros_and_ones_as_bool.register_fake
def _(key_mask: Tensor) -> Tensor:
    return key_mask.new_empty(key_mask.shape, dtype=torch.bool)


@_zeros_and_ones_as_bool.register_vmap
def _(info: object, dims: tuple[int], key_mask: Tensor) -> tuple[Tensor, int]:
    return _zeros_and_ones_as_bool(key_mask), dims[0]


def _checked_mask(mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    if mask.dtype != torch.bool and mask.dtype not in FLOATS:
        raise InputError(f"mask must be bool (True is visible) or float (added), got {mask.dtype}")
    scores = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    padded = (1,) * (4 - mask.ndim) + tuple(mask.shape)
    if len(padded) != 4 or any(
        n != 1 and n != full for n, full in zip(padded, scores, strict=True)
    ):
        raise InputError(
            f"mask must broadcast to (batch, heads, queries, keys) = {scores}, "
            f"got {tuple(mask.shape)}"
        )
    return mask if mask.ndim == 4 else mask.view(padded)
