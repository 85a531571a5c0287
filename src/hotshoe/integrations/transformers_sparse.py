"""Attention in which an indexer selects the keys of each query, as in DeepSeek-V3.2."""

import torch
from torch import Tensor

from hotshoe.core.errors import UnsupportedError
from hotshoe.integrations.refusals import refusal


def selected(indices: Tensor, keys: int, mask: Tensor | None) -> Tensor:
    """Hide the keys that `indices`, (B, Lq, n) or (B, H, Lq, n), do not name. -1 names none.

    Some releases of transformers have done that to `mask` already, and others leave it to a kernel.
    """
    places = torch.where((indices >= 0) & (indices < keys), indices, keys).long()
    marks = torch.zeros(*places.shape[:-1], keys + 1, dtype=torch.bool, device=places.device)
    chosen = marks.scatter(-1, places, True)[..., :keys]
    if chosen.ndim == 3:
        chosen = chosen[:, None]
    if mask is None:
        return chosen
    return mask & chosen if mask.dtype == torch.bool else mask.masked_fill(~chosen, -torch.inf)


def blocks_refusal() -> UnsupportedError:
    """An attached model's indexer stays stock, and spells its blocks out as a mask."""
    return refusal(
        "unsupported-argument",
        "the model passes block_indices without the mask that spells them out",
        'load the model with attn_implementation="sdpa", and call hotshoe.attach(model)',
    )
