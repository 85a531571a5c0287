"""Checks of the arguments that FlashAttention has and hotshoe's own calls lack."""

from typing import NoReturn

import torch
from torch import Tensor

from hotshoe.core.errors import InputError, Reason, UnsupportedError
from hotshoe.core.validation import check_tensor, shown


def refuse_dropout(dropout_p: float) -> None:
    if dropout_p:
        fix = "pass dropout_p=0.0; in most models, call eval() or set the attention dropout to 0"
        _refuse("dropout", f"dropout_p is {dropout_p}, and hotshoe has no dropout", fix)


def refuse_descales(*descales: Tensor | None) -> None:
    given = [f"{side}_descale" for side, it in zip("qkv", descales, strict=True) if it is not None]
    if given:
        fix = "cast q, k and v to bfloat16, and multiply the descales into them"
        _refuse("fp8", f"it has {', '.join(given)}, and hotshoe has no fp8", fix)


def _refuse(what: str, message: str, fix: str) -> NoReturn:
    reason = Reason(f"unsupported-{what}", message, fix)
    raise UnsupportedError("hotshoe's stand-in for FlashAttention cannot run this call", [reason])


def unstacked(name: str, stack: Tensor, ndim: int) -> tuple[Tensor, ...]:
    """The parts of `qkv` or `kv`: one for each letter of its name."""
    check_tensor(name, stack)
    if stack.ndim != ndim or stack.shape[-3] != len(name):
        tokens = "batch, length" if ndim == 5 else "tokens"
        raise InputError(
            f"{name} must be ({tokens}, {len(name)}, heads, head size), got {tuple(stack.shape)}"
        )
    return stack.unbind(-3)


def split_heads(qkv: Tensor, num_heads_q: int | None) -> tuple[Tensor, ...]:
    """q, k and v from (B, L, 3, H, D), or from (B, L, H + 2 * Hkv, D) with `num_heads_q`."""
    check_tensor("qkv", qkv)
    if qkv.ndim != 4:
        return unstacked("qkv", qkv, 5)
    heads = qkv.shape[2]
    if num_heads_q is None or not 0 < num_heads_q < heads or (heads - num_heads_q) % 2:
        raise InputError(
            f"qkv {tuple(qkv.shape)} must hold num_heads_q query heads, then equally many key "
            f"and value heads, and num_heads_q is {num_heads_q}"
        )
    kv_heads = (heads - num_heads_q) // 2
    return tuple(qkv.split([num_heads_q, kv_heads, kv_heads], 2))


def integers(name: str, value: object, count: int | None = None, ndim: int = 1) -> Tensor:
    """`value`, if it is an integer tensor with `count` rows."""
    if (
        not isinstance(value, Tensor)
        or value.dtype not in (torch.int32, torch.int64)
        or value.ndim != ndim
        or (count is not None and value.shape[0] != count)
    ):
        rows = "" if count is None else f" with one row for each of the {count} sequences"
        raise InputError(
            f"{name} must be a {ndim}-D int32 or int64 tensor{rows}, got {shown(value)}"
        )
    return value


def check_shape(name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    check_tensor(name, tensor, device)
    if tensor.shape != shape:
        raise InputError(f"{name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}")


def is_readable(tensor: Tensor) -> bool:
    """Whether looking at its values neither waits for an accelerator nor breaks a graph."""
    return not torch.compiler.is_compiling() and type(tensor) is Tensor and tensor.is_cpu
