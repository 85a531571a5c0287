"""FlashAttention 2's attention functions. docs/stand-in.md lists where they differ."""

from typing import Any

import torch
from torch import Tensor

from hotshoe.compat import _cache, _calls, _packs
from hotshoe.compat._arguments import refuse_dropout, unstacked
from hotshoe.compat._cache_layout import Cache
from hotshoe.compat._calls import Options
from hotshoe.compat.flash_attn._passes import (
    _flash_attn_backward,
    _flash_attn_forward,
    _flash_attn_varlen_backward,
    _flash_attn_varlen_forward,
    marked,
    paged,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward

_Result = Tensor | Any  # `out`, or a tuple where the LSE is asked for


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:  # fmt: skip
    """q is (B, Lq, H, D), and k and v are (B, Lk, Hkv, D).

    With `return_attn_probs` the result is `(out, lse, an empty tensor)`. `lse` is (B, H, Lq),
    and +inf for a query that sees no key.
    """
    refuse_dropout(dropout_p)
    options = Options(
        softmax_scale, causal, window_size, softcap, return_attn_probs, deterministic, alibi_slopes
    )
    return _returned(*_calls.attend(q, k, v, options))


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:  # fmt: skip
    """`flash_attn_func` for qkv (B, L, 3, H, D)."""
    q, k, v = unstacked("qkv", qkv, 5)
    return flash_attn_func(
        q, k, v,
        dropout_p, softmax_scale, causal, window_size, softcap,
        alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:  # fmt: skip
    """`flash_attn_func` for kv (B, Lk, 2, Hkv, D)."""
    k, v = unstacked("kv", kv, 5)
    return flash_attn_func(
        q, k, v,
        dropout_p, softmax_scale, causal, window_size, softcap,
        alibi_slopes, deterministic, return_attn_probs,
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
    """`flash_attn_func` for sequences laid end to end: q is (Tq, H, D), and `lse` is (H, Tq).

    Tokens past the last offset are padding. With a `block_table`, k and v are pages.
    """
    refuse_dropout(dropout_p)
    options = Options(
        softmax_scale, causal, window_size, softcap, return_attn_probs, deterministic, alibi_slopes
    )
    if block_table is not None:
        return _returned(*paged(q, k, v, cu_seqlens_q, cu_seqlens_k, block_table, options))
    pack = _packs.pack(q, k, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _returned(*_calls.attend(q, k, v, options, pack))


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:  # fmt: skip
    """`flash_attn_varlen_func` for qkv (T, 3, H, D)."""
    q, k, v = unstacked("qkv", qkv, 4)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p, softmax_scale, causal, window_size, softcap,
        alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Tensor, kv: Tensor,
    cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:  # fmt: skip
    """`flash_attn_varlen_func` for kv (Tk, 2, Hkv, D)."""
    k, v = unstacked("kv", kv, 4)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size, softcap,
        alibi_slopes, deterministic, return_attn_probs,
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
        softmax_scale, causal, window_size, softcap, return_softmax_lse, alibi_slopes=alibi_slopes
    )
    cache = Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    new = _cache.NewTokens(k, v, None, rotary_cos, rotary_sin, rotary_interleaved)
    with torch.no_grad():
        out, lse = _cache.attend(_cache.Queries(q), cache, options, new)
    return out if lse is None else (out, marked(lse))


def _returned(out: Tensor, lse: Tensor | None) -> _Result:
    return out if lse is None else (out, marked(lse), out.new_empty(0))
