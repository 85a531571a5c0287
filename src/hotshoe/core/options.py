"""Checks of the scalar options, each returning the one form that providers see."""

import numbers
import reprlib
from operator import index
from typing import Any

import torch

from hotshoe.core import modes
from hotshoe.core.errors import InputError
from hotshoe.core.request import NO_WINDOW

_FLOAT32_MAX = 3.4e38
_LONGEST = 2**31 - 1  # no sequence is longer, so a wider window is unlimited


def shown(value: object) -> str:
    """A short form of a caller's value, for messages."""
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return reprlib.repr(value)


def checked_flag(name: str, value: Any) -> bool:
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


def checked_scale(value: object) -> float | None:
    return None if value is None else _finite("softmax_scale", value)


def checked_softcap(value: object) -> float:
    return 0.0 if value is None else max(_finite("softcap", value), 0.0)


def checked_window(value: object) -> tuple[int, int]:
    if value is None:
        return NO_WINDOW
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise InputError(f"window_size must be a pair (left, right), got {shown(value)}")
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


def _finite(name: str, value: Any) -> float:
    if isinstance(value, bool) or not _is_scalar(value):
        raise InputError(f"{name} must be a number, got {shown(value)}")
    if isinstance(value, torch.Tensor) and modes.requires_grad(value):
        raise InputError(f"{name} gets no gradient, yet it has requires_grad=True: scale q instead")
    if isinstance(value, torch.Tensor) and modes.varies(value):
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
    if isinstance(value, torch.Tensor):
        return value.ndim == 0 and not value.is_meta and not value.is_complex()
    return isinstance(value, numbers.Real) or type(value).__name__ in ("bool", "bool_")  # NumPy's
