"""The rotary position embedding, for the KV cache and for FlashAttention's rotary modules."""

import torch
from torch import Tensor

from hotshoe.compat._arguments import checked_integers, is_readable
from hotshoe.core import layout
from hotshoe.core.errors import InputError
from hotshoe.core.offsets import Offsets
from hotshoe.core.validation import accumulation_dtype, check_tensor, checked_integer


def token_positions(
    x: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None = None, advance: bool = True
) -> Tensor:
    """Return each token's position, where each sequence starts at its entry in `offsets`.

    x is (B, L, ...), or a pack, whose trailing padding gets position 0. Without `advance`, all
    tokens of a sequence get its first position.
    """
    sequences = x.shape[0] if cu_seqlens is None else _sequences_in(cu_seqlens, x.shape[0])
    if isinstance(offsets, Tensor) and offsets.ndim:
        firsts = checked_integers("seqlen_offsets", offsets, sequences).to(x.device)
    else:
        first = checked_integer("seqlen_offsets", offsets)
        firsts = torch.full((sequences,), first, device=x.device)
    if cu_seqlens is None:
        return firsts[:, None] + torch.arange(x.shape[1], device=x.device) * advance
    packed = layout.Layout(cu_seqlens.to(x.device).contiguous(), x.shape[0])
    sequence, index = layout.locate(packed, x.shape[0])
    positions = torch.nn.functional.pad(firsts, (0, 1))[sequence] + index.long() * advance
    return positions.masked_fill(sequence == sequences, 0)


def _sequences_in(cu_seqlens: Tensor, tokens: int) -> int:
    if is_readable(checked_integers("cu_seqlens", cu_seqlens)):
        end = Offsets(cu_seqlens).tokens
        if end > tokens:
            raise InputError(f"cu_seqlens ends at {end}, and there are only {tokens} tokens")
    return len(cu_seqlens) - 1


def rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """Rotate the leading values of each head of x (..., H, D) by the angles at `positions`."""
    check_tensor("cos", cos, x.device)
    check_tensor("sin", sin, x.device)
    if cos.ndim != 2 or sin.shape != cos.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise InputError(
            f"cos and sin must both be (positions, at most half the head size {x.shape[-1]}), "
            f"got {tuple(cos.shape)} and {tuple(sin.shape)}"
        )
    rows, half = cos.shape
    if is_readable(positions) and positions.numel():  # Otherwise index_select checks the range.
        low, high = map(int, positions.aminmax())
        if low < 0 or high >= rows:
            raise InputError(f"cos and sin have {rows} positions, and {low} to {high} are needed")
    wide = accumulation_dtype(x.dtype)
    cos, sin = (
        table.detach().index_select(0, positions.flatten()).to(wide).view(*positions.shape, 1, half)
        for table in (cos, sin)
    )
    axis = -1 if interleaved else -2
    pairs = x[..., : 2 * half].to(wide).unflatten(-1, (half, 2) if interleaved else (2, half))
    real, imaginary = pairs.unbind(axis)
    products = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], axis)
    return torch.cat([products.flatten(-2).to(x.dtype), x[..., 2 * half :]], -1)


def written_into(x: Tensor, result: Tensor) -> Tensor:
    """Overwrite x as FlashAttention does, even if it is a leaf or a view that autograd protects.

    Autograd does not see the write, so the gradient flows only through the returned tensor.
    """
    if not x.requires_grad:
        return x.copy_(result)
    x.data.copy_(result.detach())
    return result if result.requires_grad else x
