"""FlashAttention 3's functions, with its signatures and conventions, on any hotshoe provider.

`num_splits`, `pack_gqa`, `sm_margin` and `scheduler_metadata` only tune its kernel. They are
accepted, and change nothing. Ring attention packages call the private forward and backward passes.
"""

from typing import Any

import torch
from torch import Tensor

from hotshoe.compat import _calls, _fp8, _kv_cache, _older_fa3
from hotshoe.compat._arguments import check_shape, checked_pack, split_qkv
from hotshoe.compat._calls import Options
from hotshoe.compat._kv_cache import Cache, NewTokens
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
_Forward = tuple[Tensor, Tensor, Tensor, Tensor]


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor,
    softmax_scale: float | None = None, causal: bool = False, qv: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0, softcap: float = 0.0, num_splits: int = 1,
    pack_gqa: bool | None = None, deterministic: bool = False, sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> _Result:  # fmt: skip
    """Compute attention for q (B, Lq, H, D), k (B, Lk, Hkv, D) and v (B, Lk, Hkv, Dv).

    With `return_attn_probs` the result is `(out, lse)`. `lse` is (B, H, Lq), and -inf for a query
    that sees no key. `qv` adds `qv . v` to each score. `attention_chunk` keeps each query within
    its own chunk of that many positions.
    """
    _older_fa3.check_order(
        causal, qv=qv, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale
    )
    wide = _fp8.Widening((q, k, v), (q_descale, k_descale, v_descale), qv=qv)
    options = Options(
        softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap,
        attention_chunk=attention_chunk, has_qv=qv is not None, is_fp8=wide.is_needed,
        deterministic=deterministic, return_lse=return_attn_probs,
    )  # fmt: skip
    out, lse = _calls.attend(_with_qv(wide.q, qv, v), k, v, options)
    out = wide.finished(out)
    return _older_fa3.noted(out) if lse is None else (out, lse)


def flash_attn_qkvpacked_func(
    qkv: Tensor, softmax_scale: float | None = None, causal: bool = False,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0, softcap: float = 0.0, deterministic: bool = False,
    num_heads_q: int | None = None, sm_margin: int = 0, return_attn_probs: bool = False,
) -> _Result:  # fmt: skip
    """Run `flash_attn_func` on qkv (B, L, 3, H, D), or (B, L, `num_heads_q` + 2 * Hkv, D)."""
    q, k, v = split_qkv(qkv, num_heads_q)
    return flash_attn_func(
        q, k, v, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale,
        softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap,
        attention_chunk=attention_chunk,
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
    """Compute attention for packed sequences. q is (Tq, H, D), and `lse` is (H, Tq).

    Only each sequence's first `seqused` tokens count. A q or k without offsets is a padded batch.
    """
    _older_fa3.check_order(causal, seqused_q=seqused_q, seqused_k=seqused_k, qv=qv)
    wide = _fp8.Widening((q, k, v), (q_descale, k_descale, v_descale), cu_seqlens_q, qv=qv)
    options = Options(
        softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap,
        attention_chunk=attention_chunk, has_qv=qv is not None, is_fp8=wide.is_needed,
        deterministic=deterministic, return_lse=return_attn_probs,
    )  # fmt: skip
    offsets = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    pack = checked_pack(q, k, *offsets, seqused_q=seqused_q, seqused_k=seqused_k)
    out, lse = _calls.attend(_with_qv(wide.q, qv, v), k, v, options, pack)
    out = wide.finished(out)
    return _older_fa3.noted(out) if lse is None else (out, lse)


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
    _older_fa3.check_order(causal, qv=qv, v_descale=v_descale)
    descales = q_descale, k_descale, v_descale
    wide = _fp8.Widening(
        (q, k_cache, v_cache), descales, cu_seqlens_q, qv=qv, rotary_cos=rotary_cos
    )
    options = Options(
        softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap,
        attention_chunk=attention_chunk, has_qv=qv is not None, is_fp8=wide.is_needed,
        return_lse=return_softmax_lse,
    )  # fmt: skip
    cache = Cache(
        k_cache, v_cache, lengths=cache_seqlens, rows=cache_batch_idx, leftpad=cache_leftpad,
        table=page_table,
    )  # fmt: skip
    new = NewTokens(
        k=k, v=v, cu_seqlens=cu_seqlens_k_new, cos=rotary_cos, sin=rotary_sin,
        interleaved=rotary_interleaved, rotary_seqlens=rotary_seqlens,
    )  # fmt: skip
    with torch.no_grad():
        q = _with_qv(wide.q, qv, v_cache)
        out, lse = _kv_cache.attend(q, cache, options, new, cu_seqlens_q)
        out = wide.finished(out)
    return out if lse is None else _with_accumulators(out, lse)


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Merge the partial results (n, B, L, H, D) and (n, B, L, H). The merged `lse` is (B, L, H)."""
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
    """Return an empty tensor for `scheduler_metadata`, since each provider plans its own work."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)


def _flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, k_new: Tensor | None = None, v_new: Tensor | None = None,
    qv: Tensor | None = None, out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None, cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None, seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None, max_seqlen_k: int | None = None,
    page_table: Tensor | None = None, kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None, rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None, seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, softmax_scale: float | None = None, causal: bool = False,
    window_size_left: int = -1, window_size_right: int = -1, attention_chunk: int = 0,
    softcap: float = 0.0, rotary_interleaved: bool = True, scheduler_metadata: Tensor | None = None,
    num_splits: int = 1, pack_gqa: bool | None = None, sm_margin: int = 0,
) -> _Forward:  # fmt: skip
    """Run a dense, packed or cached call, and return `out`, `lse` and two empty tensors."""
    _older_fa3.check_order(causal, window_size_left, k_new=k_new, v_descale=v_descale)
    descales = q_descale, k_descale, v_descale
    wide = _fp8.Widening((q, k, v), descales, cu_seqlens_q, qv=qv, rotary_cos=rotary_cos)
    options = Options(
        softmax_scale=softmax_scale, causal=causal, softcap=softcap,
        window_size=(window_size_left, window_size_right), return_lse=True,
        attention_chunk=attention_chunk, has_qv=qv is not None, is_fp8=wide.is_needed,
    )  # fmt: skip
    q = _with_qv(wide.q, qv, v)
    if out_ is not None:
        check_shape("out_", out_, (*q.shape[:-1], v.shape[-1]), q.device)
    if _any_given(k_new, v_new, page_table, kv_batch_idx, rotary_cos, rotary_sin):
        if cu_seqlens_k is not None:
            raise InputError("a KV cache takes its lengths from seqused_k, not from cu_seqlens_k")
        cache = Cache(
            k, v, lengths=seqused_k, rows=kv_batch_idx, leftpad=leftpad_k, table=page_table
        )
        new = NewTokens(
            k=k_new, v=v_new, cu_seqlens=cu_seqlens_k_new, cos=rotary_cos, sin=rotary_sin,
            interleaved=rotary_interleaved, rotary_seqlens=seqlens_rotary,
        )  # fmt: skip
        out, lse = _kv_cache.attend(q, cache, options, new, cu_seqlens_q, seqused_q)
    else:
        pack = None
        used = dict(seqused_q=seqused_q, seqused_k=seqused_k, leftpad_k=leftpad_k)
        if _any_given(cu_seqlens_q, cu_seqlens_k, *used.values()):
            pack = checked_pack(
                q, k, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **used
            )
        out, lse = _calls.attend(q, k, v, options, pack)
    assert lse is not None
    out = wide.finished(out)
    return _with_accumulators(out if out_ is None else out_.copy_(out), lse)


def _flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None, cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None, sequed_k: Tensor | None = None,  # the original's spelling
    max_seqlen_q: int | None = None, max_seqlen_k: int | None = None,
    dq: Tensor | None = None, dk: Tensor | None = None, dv: Tensor | None = None,
    softmax_scale: float | None = None, is_causal: bool = False,
    window_size_left: int = -1, window_size_right: int = -1, softcap: float = 0.0,
    deterministic: bool = False, sm_margin: int = 0,
) -> Tensor:  # fmt: skip
    """Fill `dq`, `dk` and `dv`, and return each row's `sum(out * dout)`."""
    _older_fa3.check_order(is_causal, window_size_left, sequed_q=sequed_q, dq=dq, dv=dv)
    if any(map(_fp8.is_fp8, (q, k, v))):
        _fp8.refuse_beside_fp8("this is a backward pass in fp8")
    options = Options(
        softmax_scale=softmax_scale, causal=is_causal, softcap=softcap,
        window_size=(window_size_left, window_size_right), deterministic=deterministic,
    )  # fmt: skip
    pack = None
    if _any_given(cu_seqlens_q, cu_seqlens_k, sequed_q, sequed_k):
        offsets = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        pack = checked_pack(q, k, *offsets, seqused_q=sequed_q, seqused_k=sequed_k)
    return _calls.backward(dout, (q, k, v), out, softmax_lse, (dq, dk, dv), options, pack)


def _with_qv(q: Tensor, qv: Tensor | None, v: Tensor) -> Tensor:
    """Append `qv` to q, so that `q . k + qv . v` is one product with the same default scale."""
    check_tensor("q", q)
    check_tensor("v", v)
    if qv is None:
        return q
    check_shape("qv", qv, (*q.shape[:-1], *v.shape[-1:]), q.device)
    return torch.cat([q, qv], -1)


def _with_accumulators(out: Tensor, lse: Tensor) -> _Forward:
    """Add two empty tensors, where FlashAttention returns the accumulators of a split-KV call."""
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def _any_given(*tensors: Tensor | None) -> bool:
    return any(tensor is not None for tensor in tensors)
