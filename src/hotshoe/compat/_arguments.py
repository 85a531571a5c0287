"""Checks and converts the arguments that FlashAttention has and hotshoe's own calls lack."""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from hotshoe import _torch
from hotshoe.core import layout
from hotshoe.core.errors import InputError, Reason, UnsupportedError
from hotshoe.core.layout import Layout
from hotshoe.core.offsets import RawPacking
from hotshoe.core.validation import check_tensor, checked_integer, shown


def refuse_dropout(dropout_p: float) -> None:
    """For the passes that stand alone, whose `rng_state` no provider would understand."""
    if dropout_p:
        message = f"dropout_p is {dropout_p}, in a forward or backward pass that stands alone"
        refuse("unsupported-dropout", message, "call flash_attn_func or flash_attn_varlen_func")


def refuse_tracing() -> None:
    """Stop `torch.jit.trace` in code that reads lengths on the host."""
    if torch.jit.is_tracing():
        message = "this call reads lengths on the host, and a trace would keep these for every call"
        refuse("unsupported-trace", message, "use torch.compile, or call it eagerly")


def refuse(code: str, message: str, fix: str) -> NoReturn:
    reason = Reason(code, message, fix)
    raise UnsupportedError("hotshoe's stand-in for FlashAttention cannot run this call", [reason])


def as_pair(window_size: object) -> object:
    """FlashAttention only indexes its window, so a tensor, an array or any sequence will do."""
    if window_size is None or isinstance(window_size, (tuple, list, str, bytes)):
        return window_size
    if getattr(window_size, "shape", None) == (2,):
        return window_size.tolist()  # type: ignore[attr-defined]
    return list(window_size) if isinstance(window_size, Sequence) else window_size


def unstacked(name: str, stack: Tensor, ndim: int) -> tuple[Tensor, ...]:
    """Split `qkv` or `kv` into one tensor for each letter of its name."""
    check_tensor(name, stack)
    if stack.ndim != ndim or stack.shape[-3] != len(name):
        tokens = "batch, length" if ndim == 5 else "tokens"
        raise InputError(
            f"{name} must be ({tokens}, {len(name)}, heads, head size), got {tuple(stack.shape)}"
        )
    return stack.unbind(-3)


def split_qkv(qkv: Tensor, num_heads_q: int | None) -> tuple[Tensor, ...]:
    """Split (B, L, 3, H, D), or (B, L, `num_heads_q` + 2 * Hkv, D), into q, k and v."""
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


def checked_integers(name: str, value: object, count: int | None = None, ndim: int = 1) -> Tensor:
    """Return `value` if it is an integer tensor with `count` rows, and raise otherwise."""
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
    """Say whether its values can be read without a GPU synchronisation or a graph break."""
    return not torch.compiler.is_compiling() and type(tensor) is Tensor and tensor.is_cpu


def check_all(holds: Tensor, message: str) -> None:
    """Raise unless every value is true. On a GPU or in a graph, the error comes from torch."""
    if not is_readable(holds):
        _torch.assert_async(holds.all(), message)
    elif not holds.all():
        raise InputError(message)


class Pack(NamedTuple):
    """The offsets of a packed call, with filler sequences for the tokens that no sequence uses."""

    offsets: RawPacking
    sequences: int  # the caller's, without the fillers
    stride: int = 1  # Each of the caller's sequences comes after `stride - 1` fillers.


def checked_pack(
    q: Tensor,
    k: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
) -> Pack:
    """Describe a varlen call. A q or k without offsets is (B, L, H, D), and counts as flattened."""
    q_layout, q_tokens = checked_layout("q", q, cu_seqlens_q, max_seqlen_q)
    k_layout, k_tokens = checked_layout("k", k, cu_seqlens_k, max_seqlen_k)
    sequences = q_layout.offsets.shape[0] - 1
    if k_layout.offsets.shape != q_layout.offsets.shape:
        raise InputError(f"q has {sequences} sequences, and k has {k_layout.offsets.shape[0] - 1}")
    stride = 1
    q_end, k_end = q_layout.offsets[-1], k_layout.offsets[-1]
    readable = is_readable(q_layout.offsets) and is_readable(k_layout.offsets)
    if seqused_q is not None or seqused_k is not None or leftpad_k is not None:
        q_used = used_layout("q", q_layout, q_tokens, seqused_q)
        k_used = used_layout("k", k_layout, k_tokens, seqused_k, leftpad_k)
        (q_layout, k_layout, _), stride = layout.with_fillers(q_used, k_used), 3
    elif not readable or (q_end <= q_tokens and k_end <= k_tokens):  # or `checked_call` raises
        if not readable or q_end < q_tokens:
            q_layout, k_layout = layout.with_tail_fillers(q_layout, k_layout, q_tokens)
        if not readable or k_end < k_tokens:
            k_layout, q_layout = layout.with_tail_fillers(k_layout, q_layout, k_tokens)
    offsets = q_layout.offsets, k_layout.offsets, q_layout.longest, k_layout.longest
    return Pack(offsets, sequences, stride)


def checked_layout(
    name: str, tensor: Tensor, cu_seqlens: Tensor | None, max_seqlen: int | None
) -> tuple[Layout, int]:
    """Return the layout of q or of k, and its number of tokens."""
    check_tensor(name, tensor)
    if tensor.ndim != (4 if cu_seqlens is None else 3):
        raise InputError(
            f"{name} must be (tokens, heads, head size) with cu_seqlens_{name}, and "
            f"(batch, length, heads, head size) without, got {tuple(tensor.shape)}"
        )
    if cu_seqlens is None:
        batch, length = tensor.shape[:2]
        return layout.dense(batch, length, tensor.device), batch * length
    if checked_integers(f"cu_seqlens_{name}", cu_seqlens).shape[0] == 0:
        raise InputError(f"cu_seqlens_{name} must start at 0, and it is empty")
    tokens = tensor.shape[0]
    bound = tokens if max_seqlen is None else checked_integer(f"max_seqlen_{name}", max_seqlen)
    return Layout(cu_seqlens, bound), tokens


def used_layout(
    name: str, padded: Layout, tokens: int, seqused: Tensor | None, leftpad: Tensor | None = None
) -> Layout:
    """Narrow each sequence to its used tokens. `seqused` and `leftpad` count from its offset."""
    starts, ends = firsts, lasts = padded.starts().long(), padded.ends().long()
    if seqused is not None:
        ends = firsts + checked_integers(f"seqused_{name}", seqused, len(firsts)).to(firsts.device)
    if leftpad is not None:
        starts = firsts + checked_integers(f"leftpad_{name}", leftpad, len(firsts)).to(
            firsts.device
        )
    fits = (firsts >= 0) & (firsts <= starts) & (starts <= ends) & (ends <= lasts)
    fits &= lasts <= tokens
    if is_readable(fits) and not fits.all():  # Otherwise the offsets' own check catches it.
        n = int(fits.int().argmin())
        raise InputError(
            f"sequence {n} of {name} would use tokens {starts[n]} to {ends[n]}; cu_seqlens_{name} "
            f"gives it {firsts[n]} to {lasts[n]} of {tokens}. Check seqused_{name} and any leftpad"
        )
    return layout.of_spans(starts, ends, tokens)
