"""Converts between padded batches, (B, L, ...), and packs of their real tokens, (T, ...)."""

import importlib
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hotshoe.core.errors import InputError

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """Return the rows of `input` at `indices`."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows at `indices`, and `input` itself for a residual connection."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Return `first_axis_dim` rows, with `values` at `indices`, and zeros elsewhere."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Return the tokens in either mask, their indices, `cu_seqlens`, `max_seqlen` and `seqused`.

    The indices are into the flattened batch. `seqused` counts only the tokens of `attention_mask`.
    """
    kept = valid = _per_token("attention_mask", attention_mask, hidden_states) != 0
    if unused_mask is not None:
        kept = valid | (_per_token("unused_mask", unused_mask, hidden_states) != 0)
    return *_unpadded(hidden_states, kept, kept.sum(1)), valid.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Return the first four results of `unpad_input`, for rows of several sequences.

    Each row of `attention_mask_in_length` lists their lengths, followed by zeros.
    """
    lengths = _per_token("attention_mask_in_length", attention_mask_in_length, hidden_states)
    size, totals = lengths.shape[1], lengths.sum(1, keepdim=True)
    if (totals > size).any() or (lengths < 0).any():
        raise InputError(
            f"each row of attention_mask_in_length must list lengths that add up to at most {size}"
        )
    kept = torch.arange(size, device=lengths.device) < totals
    return _unpadded(hidden_states, kept, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Reverse `unpad_input`, with zeros for the padding."""
    flat = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return flat.view(batch, seqlen, *flat.shape[1:])


def _per_token(name: str, mask: Tensor, hidden_states: Tensor) -> Tensor:
    if mask.shape != hidden_states.shape[:2]:
        raise InputError(
            f"{name} must have shape (batch, length) = {tuple(hidden_states.shape[:2])}, "
            f"got {tuple(mask.shape)}"
        )
    return mask


def _unpadded(tokens: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero()[:, 0]
    lengths = torch.nn.functional.pad(lengths, (1, 0))
    cu_seqlens = lengths.cumsum(0, dtype=torch.int32)
    return index_first_axis(tokens.flatten(0, 1), indices), indices, cu_seqlens, int(lengths.max())


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Offer einops' functions, which some callers import from the original module."""
        if name not in ("rearrange", "repeat"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("einops"), name)
