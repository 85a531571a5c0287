"""Rotary position embeddings. `cos` and `sin` are (positions, half the rotated size).

`interleaved` pairs neighbouring values, as GPT-J does; otherwise the two halves pair up.
"""

from typing import Any

import torch
from torch import Tensor

from hotshoe.compat._arguments import split_qkv, unstacked
from hotshoe.compat._rotary import written_into
from hotshoe.compat.flash_attn.ops.triton.rotary import apply_rotary

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Rotate each pair of values by a right angle."""
    axis = -1 if interleaved else -2
    real, imaginary = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-imaginary, real], axis).flatten(-2)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """Rotate x in its own precision. The tables are (L, half) or (B, L, half): a row a token."""
    size = 2 * cos.shape[-1]
    axis = -1 if interleaved else -2
    cos, sin = (torch.stack([it, it], axis).flatten(-2).unsqueeze(-2) for it in (cos, sin))
    rotary, rest = x.split([size, x.shape[-1] - size], -1)
    return torch.cat([rotary * cos + rotate_half(rotary, interleaved) * sin, rest], -1)


def apply_rotary_emb(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, inplace: bool = False,
    seqlen_offsets: int | Tensor = 0, cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:  # fmt: skip
    """Rotate x (B, L, H, D), or a pack (T, H, D). Each sequence starts at its `seqlen_offsets`."""
    return apply_rotary(
        x, cos, sin, seqlen_offsets, cu_seqlens, interleaved=interleaved, inplace=inplace
    )


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor, cos: Tensor, sin: Tensor, cos_k: Tensor | None = None, sin_k: Tensor | None = None,
    interleaved: bool = False, seqlen_offsets: int | Tensor = 0, num_heads_q: int | None = None,
) -> Tensor:  # fmt: skip
    """Rotate q and k in place, in (B, L, 3, H, D) or in (B, L, `num_heads_q` + 2 * Hkv, D)."""
    q, k, v = split_qkv(qkv, num_heads_q)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = apply_rotary(q, cos, sin, seqlen_offsets, interleaved=interleaved)
    k = apply_rotary(k, cos_k, sin_k, seqlen_offsets, interleaved=interleaved)
    return written_into(qkv, torch.cat([q, k, v], 2).view(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:  # fmt: skip
    """Rotate k in place, in (B, L, 2, Hkv, D)."""
    k, v = unstacked("kv", kv, 5)
    k = apply_rotary(k, cos, sin, seqlen_offsets, interleaved=interleaved)
    return written_into(kv, torch.stack([k, v], 2))


class RotaryEmbedding(torch.nn.Module):
    """Rotates the first `dim` values of each head, with cached tables. `scale_base` enables xPos.

    The private names are the original's, since models read and override them.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self, dim: int, base: float = 10000.0, interleaved: bool = False,
        scale_base: float | None = None, device: torch.device | str | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        decay = None if scale_base is None else (_fractions(self.dim, device) + 0.4) / 1.4
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Tensor | None = None
        self._sin_cached: Tensor | None = None
        self._cos_k_cached: Tensor | None = None
        self._sin_k_cached: Tensor | None = None

    def forward(
        self, qkv: Tensor, kv: Tensor | None = None, seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None, num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
        """Rotate `qkv` in place. With `kv`, `qkv` is q alone, and both are returned."""
        if max_seqlen is None:
            furthest = seqlen_offset.max() if isinstance(seqlen_offset, Tensor) else seqlen_offset
            max_seqlen = int(furthest) + max(it.shape[1] for it in (qkv, kv) if it is not None)
        self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        cos, sin = self._cos_cached, self._sin_cached
        cos_k, sin_k = (
            (cos, sin) if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        )
        assert cos is not None and sin is not None and cos_k is not None and sin_k is not None  # noqa: PT018
        options: dict[str, Any] = dict(interleaved=self.interleaved, seqlen_offsets=seqlen_offset)
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, cos, sin, cos_k, sin_k, num_heads_q=num_heads_q, **options
            )
        q = apply_rotary_emb(qkv, cos, sin, inplace=True, **options)
        return q, apply_rotary_emb_kv_(kv, cos_k, sin_k, **options)

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return torch.pow(self.base, _fractions(self.dim, device)).reciprocal()

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        cached = self._cos_cached
        fits = cached is not None and (cached.device, cached.dtype) == (device, dtype)
        if fits and seqlen <= self._seq_len_cached:
            return
        # Casting the module rounds its buffers, which would move distant positions' angles.
        is_exact = self.inv_freq.dtype == torch.float32
        frequencies = self.inv_freq.to(device) if is_exact else self._compute_inv_freq(device)
        with torch.inference_mode(False):  # The tables must be usable in training afterwards.
            position = torch.arange(seqlen, dtype=torch.float32, device=frequencies.device)[:, None]
            angles = position * frequencies
            tables = torch.stack([angles.cos(), angles.sin()])
            if self.scale is not None and self.scale_base is not None:
                gain = self.scale.to(angles) ** ((position - seqlen // 2) / self.scale_base)
                self._cos_k_cached, self._sin_k_cached = (tables / gain).to(dtype=dtype)
                tables = tables * gain
            self._cos_cached, self._sin_cached = tables.to(dtype=dtype)
        self._seq_len_cached = seqlen


def _fractions(dim: int, device: torch.device | str | None) -> Tensor:
    return torch.arange(0, dim, 2, dtype=torch.float32, device=device) / dim
