"""A float64 oracle for the features that FlashAttention has beyond hotshoe's contract."""

import torch

import oracle
from comparing import TOLERANCES


def sequence(q, k, v, alibi_slopes=None, attention_chunk=0, qv=None, **options):
    """Return `(out, lse)` for q (Lq, H, D), and k and v (Lk, Hkv, D)."""
    queries, heads, size = q.shape
    bias = torch.zeros(heads, queries, len(k), dtype=torch.float64)
    for i in range(queries):
        position = i + len(k) - queries
        for j in range(len(k)):
            if alibi_slopes is not None:
                bias[:, i, j] = -alibi_slopes.double() * abs(position - j)
            if attention_chunk and position - position % attention_chunk != j - j % attention_chunk:
                bias[:, i, j] = oracle.NEVER
    if qv is not None:
        scale = options["softmax_scale"] = (size + qv.shape[-1]) ** -0.5
        values = v.double().repeat_interleave(heads // v.shape[1], 1)
        bias = bias + scale * torch.einsum("ihd,jhd->hij", qv.double(), values)
    out, lse = oracle.dense(q[None], k[None], v[None], mask=bias[None], **options)
    return out[0], lse[0]


def spans(q, k, v, q_spans, k_spans, alibi_slopes=None, qv=None, **options):
    """Attend within these (start, end) spans of flat tensors. Other queries see no key."""
    out = torch.zeros(*q.shape[:2], v.shape[-1], dtype=torch.float64)
    lse = torch.full((q.shape[1], len(q)), oracle.NEVER, dtype=torch.float64)
    for n, ((a, b), (c, d)) in enumerate(zip(q_spans, k_spans, strict=True)):
        slopes = alibi_slopes if alibi_slopes is None or alibi_slopes.ndim == 1 else alibi_slopes[n]
        own = None if qv is None else qv[a:b]
        out[a:b], lse[:, a:b] = sequence(q[a:b], k[c:d], v[c:d], slopes, qv=own, **options)
    return out, lse


def batch(q, k, v, k_spans=None, qv=None, **options):
    """Attend over (B, L, H, D) tensors. `k_spans` count from the start of each row."""
    (size, queries), keys = q.shape[:2], k.shape[1]
    q_spans = [(n * queries, (n + 1) * queries) for n in range(size)]
    k_spans = [
        (n * keys + a, n * keys + b) for n, (a, b) in enumerate(k_spans or [(0, keys)] * size)
    ]
    flat = (it.flatten(0, 1) for it in (q, k, v))
    qv = None if qv is None else qv.flatten(0, 1)
    out, lse = spans(*flat, q_spans, k_spans, qv=qv, **options)
    return out.unflatten(0, (size, queries)), lse.unflatten(1, (size, queries)).transpose(0, 1)


def tables(positions, half, dtype=torch.float32):
    angles = torch.rand(positions, half) * 2 * torch.pi
    return angles.cos().to(dtype), angles.sin().to(dtype)


def turned(x, cos, sin, positions, interleaved):
    """Apply the rotary embedding as a complex product. `positions` has one for each token."""
    half = cos.shape[1]
    first = torch.arange(half) * (2 if interleaved else 1)
    second = first + (1 if interleaved else half)
    result = x.double().clone()
    turn = torch.complex(cos.double(), sin.double())[torch.as_tensor(positions)].unsqueeze(-2)
    product = torch.complex(result[..., first], result[..., second]) * turn
    result[..., first], result[..., second] = product.real, product.imag
    return result


def assert_close(found, expected, dtype=None, factor=1):
    tolerance = factor * TOLERANCES[dtype or found.dtype]
    torch.testing.assert_close(found.double(), expected.double(), atol=tolerance, rtol=tolerance)


def assert_same_gradients(found, expected, inputs):
    d_out = torch.randn_like(found)
    truth = torch.autograd.grad(expected, inputs, d_out.double())
    for ours, theirs in zip(torch.autograd.grad(found, inputs, d_out), truth, strict=True):
        assert_close(ours, theirs, factor=2)


def as_fa2(lse):
    return lse.where(lse != oracle.NEVER, torch.inf)


def int32(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)
