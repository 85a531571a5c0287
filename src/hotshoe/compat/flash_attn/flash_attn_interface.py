"""FlashAttention 2's attention functions. docs/stand-in.md lists where they differ.

Ring attention packages call the private forward and backward passes, and inspect their parameters.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from hotshoe.compat import _calls, _kv_cache
from hotshoe.compat._arguments import (
    checked_integers,
    checked_pack,
    refuse,
    refuse_dropout,
    unstacked,
)
from hotshoe.compat._calls import Options
from hotshoe.compat._kv_cache import Cache, NewTokens
from hotshoe.compat._probabilities import Attend, with_probabilities
from hotshoe.core import layout
from hotshoe.core.call import Result
from hotshoe.core.validation import check_tensor

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_Result = Tensor | Any  # `out`, or a tuple where the LSE is asked for
_Forward = tuple[Tensor, Tensor, Tensor, Tensor]
_ROW_BLOCK = 128  # FlashAttention's backward pass pads its row sums to blocks of this size.


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:  # fmt: skip
    """Compute attention for q (B, Lq, H, D), and k and v (B, Lk, Hkv, D).

    With `return_attn_probs` the result is `(out, lse, weights)`. `lse` is (B, H, Lq), and +inf for
    a query that sees no key. `weights` is empty without dropout, and negative where it dropped.
    """

    def attend(v: Tensor, dropout_p: float) -> Result:
        options = Options(
            softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap,
            alibi_slopes=alibi_slopes, deterministic=deterministic, return_lse=return_attn_probs,
            dropout_p=dropout_p or 0.0,
        )  # fmt: skip
        return _calls.attend(q, k, v, options)

    return _result(attend, v, dropout_p, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:  # fmt: skip
    """Run `flash_attn_func` on qkv (B, L, 3, H, D)."""
    q, k, v = unstacked("qkv", qkv, 5)
    return flash_attn_func(
        q, k, v, dropout_p=dropout_p, softmax_scale=softmax_scale, causal=causal,
        window_size=window_size, softcap=softcap, alibi_slopes=alibi_slopes,
        deterministic=deterministic, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:  # fmt: skip
    """Run `flash_attn_func` on kv (B, Lk, 2, Hkv, D)."""
    k, v = unstacked("kv", kv, 5)
    return flash_attn_func(
        q, k, v, dropout_p=dropout_p, softmax_scale=softmax_scale, causal=causal,
        window_size=window_size, softcap=softcap, alibi_slopes=alibi_slopes,
        deterministic=deterministic, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor,
    cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> _Result:  # fmt: skip
    """Compute attention for packed sequences. q is (Tq, H, D), and `lse` is (H, Tq).

    Tokens past the last offset are padding. With a `block_table`, k and v are pages.
    """

    def attend(v: Tensor, dropout_p: float) -> Result:
        options = Options(
            softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap,
            alibi_slopes=alibi_slopes, deterministic=deterministic, return_lse=return_attn_probs,
            dropout_p=dropout_p or 0.0,
        )  # fmt: skip
        if block_table is not None:
            return _attend_to_pages(q, k, v, cu_seqlens_q, cu_seqlens_k, block_table, options)
        pack = checked_pack(q, k, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
        return _calls.attend(q, k, v, options, pack)

    has_weights = return_attn_probs and block_table is None
    return _result(attend, v, dropout_p, has_weights, (cu_seqlens_q, cu_seqlens_k))


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:  # fmt: skip
    """Run `flash_attn_varlen_func` on qkv (T, 3, H, D)."""
    q, k, v = unstacked("qkv", qkv, 4)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout_p=dropout_p,
        softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap,
        alibi_slopes=alibi_slopes, deterministic=deterministic, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Tensor, kv: Tensor,
    cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:  # fmt: skip
    """Run `flash_attn_varlen_func` on kv (Tk, 2, Hkv, D)."""
    k, v = unstacked("kv", kv, 4)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=dropout_p,
        softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap,
        alibi_slopes=alibi_slopes, deterministic=deterministic, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None, cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None, block_table: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), softcap: float = 0.0, rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None, num_splits: int = 0, return_softmax_lse: bool = False,
) -> _Result:  # fmt: skip
    """Write k and v into the caches at `cache_seqlens`, then attend to each sequence's cache.

    It returns `out` or `(out, lse)`. As in the original, there is no backward pass.
    """
    options = Options(
        softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap,
        alibi_slopes=alibi_slopes, return_lse=return_softmax_lse,
    )  # fmt: skip
    cache = Cache(
        k_cache, v_cache, lengths=cache_seqlens, rows=cache_batch_idx, leftpad=cache_leftpad,
        table=block_table,
    )  # fmt: skip
    new = NewTokens(k=k, v=v, cos=rotary_cos, sin=rotary_sin, interleaved=rotary_interleaved)
    with torch.no_grad():
        out, lse = _kv_cache.attend(q, cache, options, new)
    return out if lse is None else (out, _fa2_lse(lse))


def _flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, softmax_scale: float, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float, alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> _Forward:  # fmt: skip
    """Return `out`, `lse`, and the two tensors that matter only with dropout."""
    refuse_dropout(dropout_p)
    options = Options(
        softmax_scale=softmax_scale, causal=causal, softcap=softcap, alibi_slopes=alibi_slopes,
        window_size=(window_size_left, window_size_right), return_lse=True,
    )  # fmt: skip
    return _forward_result(*_calls.attend(q, k, v, options))


def _flash_attn_varlen_forward(
    q: Tensor, k: Tensor, v: Tensor,
    cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float, softmax_scale: float, causal: bool,
    window_size_left: int = -1, window_size_right: int = -1, softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, return_softmax: bool = False,
    block_table: Tensor | None = None, leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None, zero_tensors: bool = False,
) -> _Forward:  # fmt: skip
    """Run the forward pass on a pack. Unused rows are zero, whatever `zero_tensors` says."""
    refuse_dropout(dropout_p)
    options = Options(
        softmax_scale=softmax_scale, causal=causal, softcap=softcap, alibi_slopes=alibi_slopes,
        window_size=(window_size_left, window_size_right), return_lse=True,
    )  # fmt: skip
    offsets = cu_seqlens_q, cu_seqlens_k
    used: dict[str, Any] = dict(seqused_k=seqused_k, leftpad_k=leftpad_k)
    if block_table is not None:
        return _forward_result(*_attend_to_pages(q, k, v, *offsets, block_table, options, **used))
    pack = checked_pack(q, k, *offsets, max_seqlen_q, max_seqlen_k, **used)
    return _forward_result(*_calls.attend(q, k, v, options, pack))


def _flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor,
    dq: Tensor | None, dk: Tensor | None, dv: Tensor | None,
    dropout_p: float, softmax_scale: float, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float, alibi_slopes: Tensor | None,
    deterministic: bool, rng_state: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Fill `dq`, `dk` and `dv`, and return each row's `sum(out * dout)`."""
    refuse_dropout(dropout_p)
    options = Options(
        softmax_scale=softmax_scale, causal=causal, softcap=softcap, alibi_slopes=alibi_slopes,
        window_size=(window_size_left, window_size_right), deterministic=deterministic,
    )  # fmt: skip
    delta = _calls.backward(dout, (q, k, v), out, softmax_lse, (dq, dk, dv), options)
    return torch.nn.functional.pad(delta, (0, -delta.shape[-1] % _ROW_BLOCK))


def _flash_attn_varlen_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor,
    dq: Tensor | None, dk: Tensor | None, dv: Tensor | None,
    cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float, softmax_scale: float, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float, alibi_slopes: Tensor | None,
    deterministic: bool, rng_state: Tensor | None = None, zero_tensors: bool = False,
) -> Tensor:  # fmt: skip
    """Run the backward pass on a pack. Each sequence's row sums are followed by padding."""
    refuse_dropout(dropout_p)
    options = Options(
        softmax_scale=softmax_scale, causal=causal, softcap=softcap, alibi_slopes=alibi_slopes,
        window_size=(window_size_left, window_size_right), deterministic=deterministic,
    )  # fmt: skip
    pack = checked_pack(q, k, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    delta = _calls.backward(dout, (q, k, v), out, softmax_lse, (dq, dk, dv), options, pack)
    heads, tokens = delta.shape
    q_layout = layout.Layout(cu_seqlens_q.to(delta.device).contiguous(), max_seqlen_q)
    sequence, _ = layout.locate(q_layout, tokens)
    columns = torch.arange(tokens, device=delta.device) + _ROW_BLOCK * sequence
    padded = delta.new_zeros(heads, tokens + _ROW_BLOCK * pack.sequences)
    return padded.index_copy_(1, columns, delta)


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def _get_block_size_n(
    device: torch.device, head_dim: int, is_dropout: bool, is_causal: bool
) -> NoReturn:
    """FlashAttention's tests import it, to normalise dropout's weights a block at a time."""
    message = "_get_block_size_n describes FlashAttention's own kernel, which is not running"
    refuse("unsupported-call", message, "use dropout's weights as they are: they are normalised")


def _attend_to_pages(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, table: Tensor,
    options: Options, *, seqused_k: Tensor | None = None, leftpad_k: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Run a varlen call on a paged cache, for which `cu_seqlens_k` gives only the lengths."""
    if seqused_k is None:
        seqused_k = checked_integers("cu_seqlens_k", cu_seqlens_k).diff()
    cache = Cache(k, v, lengths=seqused_k, leftpad=leftpad_k, table=table)
    return _kv_cache.attend(q, cache, options, NewTokens(), cu_seqlens_q)


def _fa2_lse(lse: Tensor) -> Tensor:
    """FlashAttention 2 marks a row that sees no key with +inf, where hotshoe has -inf."""
    return lse.masked_fill(lse == -torch.inf, torch.inf)


def _result(
    attend: Attend, v: Tensor, dropout_p: float, has_weights: bool,
    offsets: tuple[Tensor, Tensor] | None = None,
) -> _Result:  # fmt: skip
    if dropout_p and has_weights:
        check_tensor("v", v)
        (out, lse), weights = with_probabilities(attend, v, dropout_p, offsets)
    else:
        (out, lse), weights = attend(v, dropout_p), None
    if lse is None:
        return out
    return out, _fa2_lse(lse), out.new_empty(0) if weights is None else weights


def _forward_result(out: Tensor, lse: Tensor | None) -> _Forward:
    assert lse is not None
    return out, _fa2_lse(lse), out.new_empty(0), out.new_zeros(2, dtype=torch.int64)
