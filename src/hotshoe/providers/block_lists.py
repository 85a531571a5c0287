"""A block mask as FlexAttention and FlashAttention 4 take it: a list of tiles for each row.

A tile is the kernel's own unit, and need not be a block. No step here reads a value on the host.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from hotshoe.core import visibility
from hotshoe.core.blocks import Size
from hotshoe.core.call import Call


class Lists(NamedTuple):
    """Counts are (batch, heads, rows), and indices have one more dimension. All are int32.

    A kernel applies its masks in a partial tile, and none in a full one. It skips all others.
    """

    partial_counts: Tensor
    partial_indices: Tensor  # each row's ascend, and those past its count mean nothing
    full_counts: Tensor
    full_indices: Tensor


def lists(call: Call, tile: Size) -> tuple[Lists, Lists | None]:
    """The key tiles of each query tile. With gradients, also the query tiles of each key tile."""
    has_masks = call.key_mask is not None or call.mask is not None
    trains = call.needs_gradients()
    if torch.compiler.is_compiling():
        return _lists(call, tile, has_masks, trains)
    key = "lists", tile, call.longest(), call.band(), has_masks, trains
    return call.block_mask.derived(key, lambda: _lists(call, tile, has_masks, trains))  # type: ignore[no-any-return]


def _lists(call: Call, tile: Size, has_masks: bool, trains: bool) -> tuple[Lists, Lists | None]:
    seen, full = _tiles(call, tile)
    full = torch.zeros_like(full) if has_masks else full
    partial = seen & ~full
    forward = Lists(*_listed(partial), *_listed(full))
    return forward, Lists(*_listed(partial.mT), *_listed(full.mT)) if trains else None


def empty_rows(call: Call) -> Tensor:
    """Which queries the blocks and the band leave without a key. It broadcasts to `lse`."""
    visible, (query_block, key_block) = call.block_mask
    lowest, highest = _key_range(call)
    rows = torch.arange(len(lowest), device=visible.device) // query_block
    before = _counted_before(visible)
    reached = before[:, :, rows, highest // key_block + 1] - before[:, :, rows, lowest // key_block]
    return (reached <= 0) | (lowest > highest)


def _tiles(call: Call, tile: Size) -> tuple[Tensor, Tensor]:
    """The tiles in which the blocks and the band may show a key, and those where they show all."""
    visible, (query_block, key_block) = call.block_mask
    (top, bottom), (left, right) = (
        _ends(length, side, visible.device)
        for length, side in zip(call.longest(), tile, strict=True)
    )
    across, width = _sums(visible, left // key_block, right // key_block)
    counts, height = _sums(across.mT, top // query_block, bottom // query_block)
    lowest, highest = (it[:, None] for it in _key_range(call))
    seen = (counts.mT > 0) & (lowest[top] <= right) & (left <= highest[bottom])
    full = (counts.mT == height[:, None] * width) & (lowest[bottom] <= left)
    # A tile that a sequence's end cuts short needs the kernel's mask too.
    is_whole = (bottom - top == tile[0] - 1)[:, None] & (right - left == tile[1] - 1)
    return seen, full & (right <= highest[top]) & is_whole


def _ends(length: int, side: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The first and the last token of each tile."""
    firsts = torch.arange((length + side - 1) // side, device=device) * side
    return firsts, (firsts + side).clamp(max=length) - 1


def _key_range(call: Call) -> tuple[Tensor, Tensor]:
    """`visibility.key_range` within the sequence. A query with no key may have -1 as its last."""
    (queries, keys), (lowest, highest) = call.longest(), visibility.key_range(call)
    zeros = torch.zeros(queries, dtype=torch.int64, device=call.q.device)
    return (
        zeros if lowest is None else lowest.clamp(min=0),
        zeros + (keys - 1) if highest is None else highest.clamp(min=-1).clamp(max=keys - 1),
    )


def _sums(values: Tensor, firsts: Tensor, lasts: Tensor) -> tuple[Tensor, Tensor]:
    """The sums over these ranges of the last dimension, and the number of terms in each."""
    before = _counted_before(values)
    return before[..., lasts + 1] - before[..., firsts], lasts + 1 - firsts


def _counted_before(values: Tensor) -> Tensor:
    return pad(values.cumsum(-1, dtype=torch.int32), (1, 0))


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    order = chosen.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)
    return chosen.sum(-1).int().contiguous(), order.int().contiguous()
