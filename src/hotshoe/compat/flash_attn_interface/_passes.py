"""FlashAttention 3's private forward and backward passes, which ring attention is built from."""

import torch
from torch import Tensor

from hotshoe.compat import _cache, _calls, _packs
from hotshoe.compat._arguments import check_shape, refuse_descales
from hotshoe.compat._cache_layout import Cache
from hotshoe.compat._calls import Options
from hotshoe.core.errors import InputError
from hotshoe.core.validation import check_tensor

_Forward = tuple[Tensor, Tensor, Tensor, Tensor]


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
    """Every form of the call in one. It returns `out`, `lse` and two empty tensors."""
    refuse_descales(q_descale, k_descale, v_descale)
    options = Options(
        softmax_scale, causal, (window_size_left, window_size_right), softcap, True,
        attention_chunk=attention_chunk, has_qv=qv is not None,
    )  # fmt: skip
    q = with_qv(q, qv, v)
    if out_ is not None:
        check_shape("out_", out_, (*q.shape[:-1], v.shape[-1]), q.device)
    if _any(k_new, v_new, page_table, kv_batch_idx, rotary_cos, rotary_sin):
        if cu_seqlens_k is not None:
            raise InputError("a KV cache takes its lengths from seqused_k, not from cu_seqlens_k")
        cache = Cache(k, v, seqused_k, kv_batch_idx, leftpad_k, page_table)
        new = _cache.NewTokens(
            k_new, v_new, cu_seqlens_k_new,
            rotary_cos, rotary_sin, rotary_interleaved, seqlens_rotary,
        )  # fmt: skip
        out, lse = _cache.attend(_cache.Queries(q, cu_seqlens_q, seqused_q), cache, options, new)
    else:
        offsets, used = (cu_seqlens_q, cu_seqlens_k), (seqused_q, seqused_k, leftpad_k)
        pack = None
        if _any(*offsets, *used):
            pack = _packs.pack(q, k, *offsets, max_seqlen_q, max_seqlen_k, *used)
        out, lse = _calls.attend(q, k, v, options, pack)
    assert lse is not None
    return with_accumulators(out if out_ is None else out_.copy_(out), lse)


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
    window = window_size_left, window_size_right
    options = Options(softmax_scale, is_causal, window, softcap, False, deterministic)
    offsets, used = (cu_seqlens_q, cu_seqlens_k), (sequed_q, sequed_k)
    pack = None
    if _any(*offsets, *used):
        pack = _packs.pack(q, k, *offsets, max_seqlen_q, max_seqlen_k, *used)
    return _calls.differentiate(dout, (q, k, v), out, softmax_lse, (dq, dk, dv), options, pack)


def with_qv(q: Tensor, qv: Tensor | None, v: Tensor) -> Tensor:
    """`q . k + qv . v` is one product over longer heads, and the default scale agrees."""
    check_tensor("q", q)
    check_tensor("v", v)
    if qv is None:
        return q
    check_shape("qv", qv, (*q.shape[:-1], *v.shape[-1:]), q.device)
    return torch.cat([q, qv], -1)


def with_accumulators(out: Tensor, lse: Tensor) -> _Forward:
    """The last two would hold the partial results of a split call."""
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def _any(*tensors: Tensor | None) -> bool:
    return any(tensor is not None for tensor in tensors)
