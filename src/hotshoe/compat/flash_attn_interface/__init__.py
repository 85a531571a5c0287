"""FlashAttention 3's functions, with its signatures and conventions, on any hotshoe provider.

`num_splits`, `pack_gqa`, `sm_margin` and `scheduler_metadata` only tune its kernel. They are
accepted, and change nothing.
"""

from typing import Any

import torch
from torch import Tensor

from hotshoe.compat import _cache, _calls, _packs
from hotshoe.compat._arguments import check_shape, refuse_descales, split_heads
from hotshoe.compat._cache_layout import Cache
from hotshoe.compat._calls import Options
from hotshoe.compat.flash_attn_interface._passes import _flash_attn_backward as _flash_attn_backward
from hotshoe.compat.flash_attn_interface._passes import _flash_attn_forward as _flash_attn_forward
from hotshoe.compat.flash_attn_interface._passes import with_accumulators, with_qv
from hotshoe.core.errors import InputError
from hotshoe.core.validation import check_tensor
from hotshoe.partials import merge

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

_Result = Tensor | Any  # `out`, or a tuple where the LSE is asked for


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor,
    softmax_scale: float | None = None, causal: bool = False, qv: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0, softcap: float = 0.0, num_splits: int = 1,
    pack_gqa: bool | None = None, deterministic: bool = False, sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> _Result:  # fmt: skip
    """q is (B, Lq, H, D), k is (B, Lk, Hkv, D) and v is (B, Lk, Hkv, Dv).

    With `return_attn_probs` the result is `(out, lse)`. `lse` is (B, H, Lq), and -inf for a query
    that sees no key. `qv` adds `qv . v` to each score. `attention_chunk` keeps each query within
    its own chunk of that many positions.
    """
    refuse_descales(q_descale, k_descale, v_descale)
    options = Options(
        softmax_scale, causal, window_size, softcap, return_attn_probs, deterministic,
        attention_chunk=attention_chunk, has_qv=qv is not None,
    )  # fmt: skip
    out, lse = _calls.attend(with_qv(q, qv, v), k, v, options)
    return out if lse is None else (out, lse)


def flash_attn_qkvpacked_func(
    qkv: Tensor, softmax_scale: float | None = None, causal: bool = False,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0, softcap: float = 0.0, deterministic: bool = False,
    num_heads_q: int | None = None, sm_margin: int = 0, return_attn_probs: bool = False,
) -> _Result:  # fmt: skip
    """`flash_attn_func` for qkv (B, L, 3, H, D), or (B, L, `num_heads_q` + 2 * Hkv, D)."""
    q, k, v = split_heads(qkv, num_heads_q)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale,
        window_size, attention_chunk, softcap,
        deterministic=deterministic, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor,
    cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None, max_seqlen_k: int | None,
    seqused_q: Tensor | None = None, seqused_k: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, qv: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0, softcap: float = 0.0, num_splits: int = 1,
    pack_gqa: bool | None = None, deterministic: bool = False, sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> _Result:  # fmt: skip
    """`flash_attn_func` for sequences laid end to end: q is (Tq, H, D), and `lse` is (H, Tq).

    Of each sequence, only the first `seqused` tokens count. A side without offsets is dense.
    """
    refuse_descales(q_descale, k_descale, v_descale)
    options = Options(
        softmax_scale, causal, window_size, softcap, return_attn_probs, deterministic,
        attention_chunk=attention_chunk, has_qv=qv is not None,
    )  # fmt: skip
    pack = _packs.pack(
        q, k, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k
    )
    out, lse = _calls.attend(with_qv(q, qv, v), k, v, options, pack)
    return out if lse is None else (out, lse)


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    qv: Tensor | None = None, rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None, cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None, page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None, cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None, rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0,
    rotary_interleaved: bool = True, scheduler_metadata: Tensor | None = None, num_splits: int = 0,
    pack_gqa: bool | None = None, sm_margin: int = 0, return_softmax_lse: bool = False,
) -> _Result:  # fmt: skip
    """Write k and v into the caches at `cache_seqlens`, then attend to each sequence's cache.

    It returns `out`, or `out`, `lse` and two empty tensors. As in the original, there is no
    backward pass.
    """
    refuse_descales(q_descale, k_descale, v_descale)
    options = Options(
        softmax_scale, causal, window_size, softcap, return_softmax_lse,
        attention_chunk=attention_chunk, has_qv=qv is not None,
    )  # fmt: skip
    cache = Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, page_table)
    new = _cache.NewTokens(
        k, v, cu_seqlens_k_new, rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens
    )
    with torch.no_grad():
        queries = _cache.Queries(with_qv(q, qv, v_cache), cu_seqlens_q)
        out, lse = _cache.attend(queries, cache, options, new)
    return out if lse is None else with_accumulators(out, lse)


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`hotshoe.merge` for stacks (n, B, L, H, D) and (n, B, L, H). Its `lse` is (B, L, H)."""
    check_tensor("out_partial", out_partial)
    if out_partial.ndim != 5:
        raise InputError(
            f"out_partial must be (parts, batch, length, heads, head size), "
            f"got {tuple(out_partial.shape)}"
        )
    check_shape("lse_partial", lse_partial, out_partial.shape[:-1], out_partial.device)
    merged, lse = merge(out_partial, lse_partial.mT)
    if out is None:
        return merged.to(out_dtype or merged.dtype), lse.mT
    check_shape("out", out, merged.shape, merged.device)
    return out.copy_(merged), lse.mT


def get_scheduler_metadata(
    batch_size: int, max_seqlen_q: int, max_seqlen_k: int, num_heads_q: int, num_heads_kv: int,
    headdim: int, cache_seqlens: Tensor, qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None, cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None, cache_leftpad: Tensor | None = None,
    page_size: int | None = None, max_seqlen_k_new: int = 0, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), attention_chunk: int = 0, has_softcap: bool = False,
    num_splits: int = 0, pack_gqa: bool | None = None, sm_margin: int = 0,
) -> Tensor:  # fmt: skip
    """An empty tensor to pass as `scheduler_metadata`: each provider plans its own work."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)
