"""The kernel that the local Hub publishes: FlashAttention 3's two functions in plain torch."""

from itertools import pairwise
from types import SimpleNamespace

import torch


def _attend(q, k, v, softmax_scale, causal, window_size, softcap):
    """Attends over tensors of shape (..., length, heads, size)."""
    group = q.shape[-2] // k.shape[-2]
    keys, values = (t.float().repeat_interleave(group, -2) for t in (k, v))
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    scores = torch.einsum("...ihd,...jhd->...hij", q.float(), keys) * scale
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    rows, columns = scores.shape[-2:]
    ahead = torch.arange(columns) - torch.arange(rows)[:, None] - (columns - rows)
    left, right = window_size[0], 0 if causal else window_size[1]
    hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
    blind = hidden.all(-1, keepdim=True)
    scores = scores.masked_fill(hidden & ~blind, -torch.inf)
    out = torch.einsum("...hij,...jhd->...ihd", scores.softmax(-1) * ~blind, values)
    return out.to(q.dtype), scores.logsumexp(-1).masked_fill(blind[:, 0], -torch.inf)


def flash_attn_func(
    q, k, v, softmax_scale=None, causal=False, qv=None,
    q_descale=None, k_descale=None, v_descale=None,
    window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None,
    deterministic=False, sm_margin=0, return_attn_probs=False,
):  # fmt: skip
    out, lse = _attend(q, k, v, softmax_scale, causal, window_size, softcap)
    return (out, lse) if return_attn_probs else out


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    seqused_q=None, seqused_k=None, softmax_scale=None, causal=False, qv=None,
    q_descale=None, k_descale=None, v_descale=None,
    window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None,
    deterministic=False, sm_margin=0, return_attn_probs=False,
):  # fmt: skip
    spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    parts = [
        _attend(q[a:b], k[c:d], v[c:d], softmax_scale, causal, window_size, softcap)
        for (a, b), (c, d) in spans
    ]
    out, lse = torch.cat([out for out, _ in parts]), torch.cat([lse for _, lse in parts], -1)
    return (out, lse) if return_attn_probs else out


def _needs_the_real_kernel(*arguments, **options):
    raise NotImplementedError("this kernel has only the public functions")


# diffusers looks these up as it loads the kernel, and calls them only under context parallelism.
flash_attn_interface = SimpleNamespace(
    _flash_attn_forward=_needs_the_real_kernel, _flash_attn_backward=_needs_the_real_kernel
)
