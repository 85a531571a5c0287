"""FlashAttention 2's private forward and backward passes, which ring attention is built from.

They stay plain functions, because such callers read their parameters.
"""

import torch
from torch import Tensor

from hotshoe.compat import _cache, _calls, _packs
from hotshoe.compat._arguments import integers, refuse_dropout
from hotshoe.compat._cache_layout import Cache
from hotshoe.compat._calls import Options
from hotshoe.core.call import Result

_Forward = tuple[Tensor, Tensor, Tensor, Tensor]
_ROW_BLOCK = 128  # the backward pass pads its row sums by this


def _flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, softmax_scale: float, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float, alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> _Forward:  # fmt: skip
    """`out`, `lse`, and the two tensors that matter only with dropout."""
    refuse_dropout(dropout_p)
    window = window_size_left, window_size_right
    options = Options(softmax_scale, causal, window, softcap, True, alibi_slopes=alibi_slopes)
    return _returned(*_calls.attend(q, k, v, options))


def _flash_attn_varlen_forward(
    q: Tensor, k: Tensor, v: Tensor,
    cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float, softmax_scale: float, causal: bool,
    window_size_left: int = -1, window_size_right: int = -1, softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, return_softmax: bool = False,
    block_table: Tensor | None = None, leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None, zero_tensors: bool = False,
) -> _Forward:  # fmt: skip
    """`_flash_attn_forward` for a pack. Unused rows are zero, whatever `zero_tensors` says."""
    refuse_dropout(dropout_p)
    window = window_size_left, window_size_right
    options = Options(softmax_scale, causal, window, softcap, True, alibi_slopes=alibi_slopes)
    offsets = cu_seqlens_q, cu_seqlens_k
    if block_table is not None:
        return _returned(*paged(q, k, v, *offsets, block_table, options, seqused_k, leftpad_k))
    pack = _packs.pack(q, k, *offsets, max_seqlen_q, max_seqlen_k, None, seqused_k, leftpad_k)
    return _returned(*_calls.attend(q, k, v, options, pack))


def _flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor,
    dq: Tensor | None, dk: Tensor | None, dv: Tensor | None,
    dropout_p: float, softmax_scale: float, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float, alibi_slopes: Tensor | None,
    deterministic: bool, rng_state: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Fill `dq`, `dk` and `dv`, and return each row's `sum(out * dout)`."""
    refuse_dropout(dropout_p)
    window = window_size_left, window_size_right
    options = Options(softmax_scale, causal, window, softcap, False, deterministic, alibi_slopes)
    sums = _calls.differentiate(dout, (q, k, v), out, softmax_lse, (dq, dk, dv), options)
    return torch.nn.functional.pad(sums, (0, -sums.shape[-1] % _ROW_BLOCK))


def _flash_attn_varlen_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor,
    dq: Tensor | None, dk: Tensor | None, dv: Tensor | None,
    cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float, softmax_scale: float, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float, alibi_slopes: Tensor | None,
    deterministic: bool, rng_state: Tensor | None = None, zero_tensors: bool = False,
) -> Tensor:  # fmt: skip
    """`_flash_attn_backward` for a pack. Each sequence's row sums are followed by padding."""
    refuse_dropout(dropout_p)
    window = window_size_left, window_size_right
    options = Options(softmax_scale, causal, window, softcap, False, deterministic, alibi_slopes)
    pack = _packs.pack(q, k, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    sums = _calls.differentiate(dout, (q, k, v), out, softmax_lse, (dq, dk, dv), options, pack)
    heads, tokens = sums.shape
    token = torch.arange(tokens, device=sums.device)
    sequence = torch.bucketize(token, cu_seqlens_q[1:].to(sums.device).contiguous(), right=True)
    padded = sums.new_zeros(heads, tokens + _ROW_BLOCK * pack.sequences)
    return padded.index_copy_(1, token + _ROW_BLOCK * sequence, sums)


def paged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    table: Tensor,
    options: Options,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
) -> Result:
    """Of `cu_seqlens_k`, only the lengths count."""
    lengths = integers("cu_seqlens_k", cu_seqlens_k).diff() if seqused_k is None else seqused_k
    cache = Cache(k, v, lengths, None, leftpad_k, table)
    return _cache.attend(_cache.Queries(q, cu_seqlens_q), cache, options, _cache.NewTokens())


def marked(lse: Tensor) -> Tensor:
    """FlashAttention 2 marks a row that sees no key with +inf."""
    return lse.masked_fill(lse == -torch.inf, torch.inf)


def _returned(out: Tensor, lse: Tensor | None) -> _Forward:
    assert lse is not None
    return out, marked(lse), out.new_empty(0), out.new_zeros(2, dtype=torch.int64)
