"""The rotary embedding under the name of FlashAttention's kernel for it."""

from torch import Tensor

from hotshoe.compat._rotary import rotated, token_positions, written_into
from hotshoe.core.errors import InputError
from hotshoe.core.validation import check_tensor

__all__ = ["apply_rotary"]


def apply_rotary(
    x: Tensor, cos: Tensor, sin: Tensor, seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None, max_seqlen: int | None = None,
    interleaved: bool = False, inplace: bool = False, conjugate: bool = False,
) -> Tensor:  # fmt: skip
    """Rotate x as `layers.rotary.apply_rotary_emb` does, or the other way with `conjugate`."""
    check_tensor("x", x)
    if x.ndim != (4 if cu_seqlens is None else 3):
        raise InputError(
            f"x must be (batch, length, heads, head size), or (tokens, heads, head size) "
            f"with cu_seqlens, got {tuple(x.shape)}"
        )
    positions = token_positions(x, seqlen_offsets, cu_seqlens)
    result = rotated(x, cos, -sin if conjugate else sin, positions, interleaved)
    return written_into(x, result) if inplace else result
