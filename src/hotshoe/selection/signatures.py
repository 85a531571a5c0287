"""A call's signature: all that its checks, its choice of kernel and its preparation depend on.

That leaves out the values of tensors, and where they lie. A call whose signature has been seen
before skips those three steps. Any other takes them, so bad input always gets its error.
"""

from collections.abc import Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from hotshoe import _torch
from hotshoe.core import modes
from hotshoe.core.blocks import BlockMap
from hotshoe.core.call import NOT_GIVEN
from hotshoe.core.environment import forced_isa
from hotshoe.core.options import NO_DROPOUT, OPTIONS

MOST_KEPT = 512
_TENSOR_TYPES = frozenset({Tensor, nn.Parameter})  # a subclass can behave in any way
_SCALAR_TYPES = frozenset({bool, int, float})
_SIDE_TYPES = frozenset({int, type(None)})
_LEFT_OUT = NOT_GIVEN | {"dropout_p": NO_DROPOUT}  # the very objects that callers get by default
_Value = TypeVar("_Value")

kept: dict[Hashable, Any] = {}  # what has been worked out, by signature. None is never a key


def keep(key: Hashable, value: _Value) -> _Value:
    if len(kept) >= MOST_KEPT:  # as in decoding, where each step has a new length
        kept.clear()
    kept[key] = value
    return value


def signature(
    q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], backend: str, kind: Hashable
) -> Hashable:
    """None if nothing may be kept for this call. The arguments need not have been checked.

    `kind` sets apart calls whose other arguments differ, such as packed and dense ones.
    """
    is_plain = type(q) in _TENSOR_TYPES and type(k) in _TENSOR_TYPES and type(v) in _TENSOR_TYPES
    if not is_plain or modes.is_transformed() or _torch.is_jit_tracing():
        return None
    stream = q.is_cpu or modes.stream_of(q)
    if stream is None:
        return None
    try:
        # This spells out `_of_tensor`, since three more function calls show in a small call's time.
        parts = (
            q.shape, q.stride(), q.dtype, q.is_cpu or q.device, q.layout, q.requires_grad,
            k.shape, k.stride(), k.dtype, k.is_cpu or k.device, k.layout, k.requires_grad,
            v.shape, v.stride(), v.dtype, v.is_cpu or v.device, v.layout, v.requires_grad,
            backend, kind, stream, forced_isa(), torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(), _torch.cudnn_allowed(),
            _torch.deterministic_algorithms() and 1 + modes.warns_of_nondeterminism(),
            modes.may_autocast(q) and _of_autocast(q.device.type),
        )  # fmt: skip
        for name, value in options.items():
            if value is not _LEFT_OUT[name]:
                if (part := _of_option(name, value)) is None:
                    return None
                parts += (name, part)  # type: ignore[assignment]
    except RuntimeError:  # nested and sparse tensors lack a shape or strides
        return None
    return parts


def _of_autocast(device: str) -> Hashable:
    return torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)


def _of_option(name: str, value: Any) -> Hashable:
    """Types count, since True equals 1 and only one of them is a valid scale."""
    kind = type(value)
    if kind in _SCALAR_TYPES:
        return kind.__name__, value
    if kind in _TENSOR_TYPES and OPTIONS[name].tensor:
        return _of_tensor(value)
    if (kind is tuple or kind is list) and _SIDE_TYPES.issuperset(map(type, value)):
        return tuple(value)
    if kind is BlockMap and type(value.visible) is Tensor:
        return _of_tensor(value.visible), value.size
    return None


def _of_tensor(it: Tensor) -> Hashable:
    return it.shape, it.stride(), it.dtype, it.device, it.layout, it.requires_grad
