"""Checks of a caller's values. Each returns the form that providers see, or raises `InputError`.

The options table names these functions. Each is called with the option's name, its value, q and k.
"""

import math
import numbers
import reprlib
from operator import index
from typing import Any

import torch
from torch import Tensor

from hotshoe import _torch
from hotshoe.core import modes
from hotshoe.core.errors import InputError, Reason, UnsupportedError
from hotshoe.core.options import NO_WINDOW

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_FLOAT32_MAX = 3.4e38
_LONGEST = 2**31 - 1  # no sequence is longer, so a wider window is unlimited

Window = tuple[int | None, int | None] | list[int | None] | list[int]


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of LSE for inputs of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def shown(value: object) -> str:
    """A short form of a caller's value, for messages."""
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return reprlib.repr(value)


def checked_flag(name: str, value: Any, *inputs: Tensor) -> bool:
    if value is True or value is False:
        return bool(value)
    if isinstance(value, torch.SymBool) or (_is_scalar(value) and value in (0, 1)):
        return bool(value)
    raise InputError(f"{name} must be True or False, got {shown(value)}")


def checked_integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not _is_scalar(value):
        raise InputError(f"{name} must be an integer, got {shown(value)}")
    if isinstance(value, (int, torch.SymInt)):
        return value  # type: ignore[return-value]  # a length stays symbolic
    try:
        return index(value)
    except TypeError:
        raise InputError(f"{name} must be an integer, got {shown(value)}") from None


def checked_softcap(name: str, value: object, *inputs: Tensor) -> float:
    return 0.0 if value is None else max(checked_number(name, value), 0.0)


def checked_probability(name: str, value: object, *inputs: Tensor) -> float:
    if not 0 <= (number := checked_number(name, value)) < 1:
        raise InputError(f"{name} must be at least 0 and below 1, got {shown(number)}")
    return number


def checked_window(name: str, value: object, *inputs: Tensor) -> tuple[int, int]:
    if value is None:
        return NO_WINDOW
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise InputError(f"{name} must be a pair (left, right), got {shown(value)}")
    return _window_side(value[0], value), _window_side(value[1], value)


def _window_side(side: object, window: object) -> int:
    if side is None:
        return -1
    reach = index(checked_integer("each side of window_size", side))
    if reach < -1:
        raise InputError(
            f"each side of window_size must be at least 0, or -1 or None for no limit, "
            f"got {shown(window)}"
        )
    return reach if reach < _LONGEST else -1


def checked_number(name: str, value: Any, *inputs: Tensor) -> float:
    if isinstance(value, bool) or not _is_scalar(value):
        raise InputError(f"{name} must be a number, got {shown(value)}")
    if isinstance(value, Tensor) and modes.requires_grad(value):
        raise InputError(f"{name} gets no gradient, yet it has requires_grad=True: scale q instead")
    if isinstance(value, Tensor) and modes.varies(value):
        raise InputError(f"{name} must be constant under jvp and vmap: scale q instead")
    number = value if isinstance(value, int) else float(value)  # a huge int overflows float()
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        number = guard_scalar(number)
    if not -_FLOAT32_MAX <= number <= _FLOAT32_MAX:
        raise InputError(f"{name} must be finite in float32, got {shown(number)}")
    return float(number)


def _is_scalar(value: object) -> bool:
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        return True
    if isinstance(value, Tensor):
        return value.ndim == 0 and not value.is_meta and not value.is_complex()
    return isinstance(value, numbers.Real) or type(value).__name__ in ("bool", "bool_")  # NumPy's


def check_tensor(name: str, value: Any, device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        raise InputError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.is_nested or value.layout != torch.strided:
        kind = "nested" if value.is_nested else value.layout
        raise InputError(f"{name} must be an ordinary strided tensor, got a {kind} one")
    if device is not None and value.device != device:
        raise InputError(f"{name} is on {value.device}, and the other inputs are on {device}")


def checked_sinks(name: str, sinks: Tensor, q: Tensor, *inputs: Tensor) -> Tensor:
    """One sink for each head of q. A sink has no value, so several fold into one exactly."""
    check_tensor(name, sinks, q.device)
    heads = q.shape[-2]
    if sinks.dtype not in FLOATS or sinks.ndim not in (1, 2) or sinks.shape[-1] != heads:
        raise InputError(
            f"sinks must be a float tensor of shape ({heads},) or (n, {heads}), got {shown(sinks)}"
        )
    if sinks.ndim == 1:
        return sinks
    if sinks.shape[0] == 1:
        return sinks[0]
    return log_sum_exp(sinks.to(accumulation_dtype(q.dtype)))


def checked_slopes(name: str, slopes: Tensor, q: Tensor, *inputs: Tensor) -> Tensor:
    """(1, H) or (sequences, H). It is always a new tensor, so that every call is checked."""
    check_tensor(name, slopes, q.device)
    heads = q.shape[-2]
    if slopes.dtype not in FLOATS or slopes.ndim not in (1, 2) or slopes.shape[-1] != heads:
        raise InputError(
            f"{name} must be a float tensor of shape ({heads},) or (sequences, {heads}), "
            f"got {shown(slopes)}"
        )
    if (torch.is_grad_enabled() and modes.requires_grad(slopes)) or modes.has_tangent(slopes):
        fix = f"pass {name}.detach(), or build the bias from them and pass it as mask"
        reason = Reason("unsupported-alibi-gradients", f"{name} gets no gradient", fix)
        raise UnsupportedError("no provider can compute this call", [reason])
    slopes = slopes.detach().to(accumulation_dtype(q.dtype)).reshape(-1, heads)
    return _finite(slopes) if modes.is_plain(slopes) else _finite_when_run(slopes)


def _finite(slopes: Tensor) -> Tensor:
    if not slopes.is_cpu:
        _torch.assert_async(slopes.isfinite().all(), "alibi_slopes must be finite")
        return slopes
    for slope in slopes.flatten().tolist():
        if not math.isfinite(slope):
            raise InputError(f"alibi_slopes must be finite, got {slope}")
    return slopes


@torch.library.custom_op("hotshoe::checked_slopes", mutates_args=())
def _finite_when_run(slopes: Tensor) -> Tensor:
    return _finite(slopes).clone(memory_format=torch.contiguous_format)


@_finite_when_run.register_fake
def _(slopes: Tensor) -> Tensor:
    return slopes.new_empty(slopes.shape)


@_finite_when_run.register_vmap
def _(info: object, dims: tuple[int], slopes: Tensor) -> tuple[Tensor, int]:
    return _finite_when_run(slopes), dims[0]


def log_sum_exp(terms: Tensor) -> Tensor:
    """`logsumexp` over the first dimension, with a zero gradient where every term is -inf."""
    empty = (terms == -torch.inf).all(0)
    return terms.masked_fill(empty, 0.0).logsumexp(0).masked_fill(empty, -torch.inf)


def checked_key_mask(name: str, key_mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    check_tensor(name, key_mask, k.device)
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
        _torch.assert_async(~stray.any(), problem)
    elif stray.any():
        raise InputError(f"{problem}, got {key_mask[stray][0].item()}")
    return (key_mask != 0).contiguous()


@_zeros_and_ones_as_bool.register_fake
def _(key_mask: Tensor) -> Tensor:
    return key_mask.new_empty(key_mask.shape, dtype=torch.bool)


@_zeros_and_ones_as_bool.register_vmap
def _(info: object, dims: tuple[int], key_mask: Tensor) -> tuple[Tensor, int]:
    return _zeros_and_ones_as_bool(key_mask), dims[0]


def checked_mask(name: str, mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    check_tensor(name, mask, q.device)
    mask = modes.autocast(mask)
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
