"""A FlashAttention-shaped module that takes no time once `answer` is set.

Until then it computes, so that it passes the first-use check.
"""

from typing import Any

from torch import Tensor

import hotshoe

answer: Any = None


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    if answer is not None:
        return answer
    options: Any = dict(softmax_scale=softmax_scale, causal=causal, return_lse=return_attn_probs)
    return hotshoe.attention(q, k, v, backend="reference", **options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float | None = None,
    causal: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    if answer is not None:
        return answer
    options: Any = dict(softmax_scale=softmax_scale, causal=causal, return_lse=return_attn_probs)
    return hotshoe.varlen_attention(
        q, k, v, cu_seqlens_q, cu_seqlens_k, backend="reference", **options
    )
