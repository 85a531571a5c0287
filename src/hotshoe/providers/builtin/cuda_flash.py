"""torch's copy of FlashAttention 2, as a FlashAttention-shaped module for the shared adapter.

`deterministic` has no place in the ops. They obey `torch.use_deterministic_algorithms`, and the
provider admits deterministic gradients only while that is on.
"""

import torch
from torch import Tensor

from hotshoe import _torch
from hotshoe.core.options import NO_WINDOW

Window = tuple[int, int]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float,
    causal: bool,
    window_size: Window = NO_WINDOW,
    deterministic: bool = False,
    dropout_p: float = 0.0,
) -> tuple[Tensor, Tensor]:
    sequences = None, None, q.shape[1], k.shape[1]
    return flash_attn_varlen_func(
        q, k, v, *sequences, softmax_scale, causal, window_size, dropout_p=dropout_p
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float,
    causal: bool,
    window_size: Window = NO_WINDOW,
    deterministic: bool = False,
    seqused_k: Tensor | None = None,
    dropout_p: float = 0.0,
    block_table: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    table = {} if block_table is None else {"block_table": block_table}  # older ops have none
    out, lse, *_ = _torch.flash_attention(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, causal, False,
        scale=softmax_scale, seqused_k=seqused_k, **table, **_sides(window_size),
    )  # fmt: skip
    return out, lse


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float,
    causal: bool,
    window_size: Window,
    deterministic: bool = False,
) -> None:
    rng_state = q.new_empty(2, dtype=torch.uint64)  # only dropout reads it
    found = _torch.flash_attention_backward(
        dout, q, k, v, out, softmax_lse, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        0.0, causal, rng_state, rng_state[0], scale=softmax_scale, **_sides(window_size),
    )  # fmt: skip
    for target, gradient in zip((dq, dk, dv), found, strict=True):
        target.copy_(gradient)


def _sides(window_size: Window) -> dict[str, int | None]:
    left, right = (None if side < 0 else side for side in window_size)
    return dict(window_size_left=left, window_size_right=right)
