"""The rotary embedding, which the cache and `layers.rotary` share."""

import torch
from torch import Tensor

from hotshoe.compat._arguments import integers, is_readable
from hotshoe.core.errors import InputError
from hotshoe.core.offsets import Offsets
from hotshoe.core.validation import accumulation_dtype, check_tensor, checked_integer


def token_positions(
    x: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None = None, advance: bool = True
) -> Tensor:
    """Where each token of x stands, if its sequence begins at its offset.

    x is (B, L, ...), or a pack, whose trailing padding stands at 0.
    """
    sequences = x.shape[0] if cu_seqlens is None else _sequences_in(cu_seqlens, x.shape[0])
    if isinstance(offsets, Tensor) and offsets.ndim:
        firsts = integers("seqlen_offsets", offsets, sequences).to(x.device)
    else:
        first = checked_integer("seqlen_offsets", offsets)
        firsts = torch.full((sequences,), first, device=x.device)
    if cu_seqlens is None:
        return firsts[:, None] + torch.arange(x.shape[1], device=x.device) * advance
    cu_seqlens, token = cu_seqlens.to(x.device), torch.arange(x.shape[0], device=x.device)
    sequence = torch.bucketize(token, cu_seqlens[1:].contiguous(), right=True)
    firsts = torch.nn.functional.pad(firsts, (0, 1))
    positions = firsts[sequence] + (token - cu_seqlens[sequence]) * advance
    return positions.masked_fill(sequence == sequences, 0)


def _sequences_in(cu_seqlens: Tensor, tokens: int) -> int:
    if is_readable(integers("cu_seqlens", cu_seqlens)):
        end = Offsets(cu_seqlens).tokens
        if end > tokens:
            raise InputError(f"cu_seqlens ends at {end}, and there are only {tokens} tokens")
    return len(cu_seqlens) - 1


def rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """x (..., H, D) with the start of each head turned by the tables' rows at `positions`."""
    check_tensor("cos", cos, x.device)
    check_tensor("sin", sin, x.device)
    if cos.ndim != 2 or sin.shape != cos.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise InputError(
            f"cos and sin must both be (positions, at most half the head size {x.shape[-1]}), "
            f"got {tuple(cos.shape)} and {tuple(sin.shape)}"
        )
    rows, half = cos.shape
    if is_readable(positions) and positions.numel():  # elsewhere index_select checks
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
    turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], axis)
    return torch.cat([turned.flatten(-2).to(x.dtype), x[..., 2 * half :]], -1)


def written_into(x: Tensor, result: Tensor) -> Tensor:
    """In place as FlashAttention means it: also for a leaf or a view, which autograd would refuse.

    So the gradient flows only through what is returned.
    """
    if not x.requires_grad:
        return x.copy_(result)
    x.data.copy_(result.detach())
    return result if result.requires_grad else x
