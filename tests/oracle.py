"""The contract written out once more, sharing no code with hotshoe. It is differentiable."""

from itertools import pairwise

import torch

NEVER = float("-inf")


def dense(
    q,
    k,
    v,
    *,
    key_mask=None,
    mask=None,
    block_mask=None,
    causal=False,
    softmax_scale=None,
    window_size=None,
    softcap=None,
    sinks=None,
    alibi_slopes=None,
    dropout_p=0.0,
    kept=None,
    dtype=torch.float64,
):
    """`(out, lse)`. With a narrower `dtype` it is plain torch arithmetic in that dtype.

    `kept` is dropout's mask, as (B, H, Lq, Lk).
    """
    batch, queries, heads, head_dim = q.shape
    keys = k.shape[1]
    kv_head = torch.arange(heads) // (heads // k.shape[2])
    q, k, v = q.to(dtype), k.to(dtype)[:, :, kv_head], v.to(dtype)[:, :, kv_head]

    visible = torch.ones(batch, heads, queries, keys, dtype=torch.bool)
    p = torch.arange(queries)[:, None] + keys - queries
    j = torch.arange(keys)
    left, right = window_size or (None, None)
    if causal:
        visible = visible & (j <= p)
    if left not in (None, -1):
        visible = visible & (j >= p - left)
    if right not in (None, -1):
        visible = visible & (j <= p + right)
    if block_mask is not None:
        blocks, (query_block, key_block) = block_mask.visible, block_mask.size
        for axis, size, length in ((2, query_block, queries), (3, key_block, keys)):
            if blocks.shape[axis] != 1:
                blocks = blocks.repeat_interleave(size, axis).narrow(axis, 0, length)
        visible = visible & blocks
    if key_mask is not None:
        visible = visible & key_mask.bool()[:, None, None, :]
        k, v = (torch.where(key_mask.bool()[:, :, None, None], t, 0) for t in (k, v))

    scale = head_dim**-0.5 if softmax_scale is None else softmax_scale
    s = torch.einsum("bihd,bjhd->bhij", q, k) * scale
    if softcap is not None and softcap > 0:
        s = softcap * torch.tanh(s / softcap)
    if alibi_slopes is not None:
        s = s - (alibi_slopes.double()[..., None, None] * (p - j).abs()).to(dtype)
    if mask is not None and mask.dtype == torch.bool:
        visible = visible & mask
    elif mask is not None:
        visible = visible & (mask != NEVER)
        s = s + mask.to(dtype)
    s = torch.where(visible, s, NEVER)

    if sinks is not None:
        columns = sinks.to(dtype).reshape(-1, heads).T
        s = torch.cat([s, columns[None, :, None, :].expand(batch, -1, queries, -1)], -1)
    empty = (s == NEVER).all(-1, keepdim=True)
    s = torch.where(empty, 0, s)
    weights = torch.where(empty, 0, s.softmax(-1))[..., :keys]
    lse = torch.where(empty[..., 0], NEVER, s.logsumexp(-1))
    if dropout_p:
        weights = torch.where(kept, weights / (1 - dropout_p), 0)
    return torch.einsum("bhij,bjhd->bihd", weights, v), lse


def packed(q, k, v, cu_seqlens_q, cu_seqlens_k=None, alibi_slopes=None, kept=None, **options):
    """`kept` is (1, H, Tq, Tk)."""
    cu_seqlens_k = cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
    spans = (pairwise([0, *map(int, offsets)]) for offsets in (cu_seqlens_q, cu_seqlens_k))
    parts = []
    for n, ((a, b), (c, d)) in enumerate(zip(*spans, strict=True)):
        is_shared = alibi_slopes is None or alibi_slopes.numel() == q.shape[1]
        options["alibi_slopes"] = alibi_slopes if is_shared else alibi_slopes[max(n - 1, 0)]
        options["kept"] = None if kept is None else kept[:, :, a:b, c:d]
        parts.append(dense(q[None, a:b], k[None, c:d], v[None, c:d], **options))
    return torch.cat([out[0] for out, _ in parts]), torch.cat([lse[0] for _, lse in parts], -1)


def unpaged(cache, table, lengths):
    """The tokens of all sequences, end to end."""
    size = cache.shape[1]
    tokens = [
        cache[b if table is None else table[b][j // size], j % size]
        for b, length in enumerate(lengths)
        for j in range(length)
    ]
    return torch.stack(tokens) if tokens else cache.new_empty(0, *cache.shape[2:])
