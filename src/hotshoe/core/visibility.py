"""Which keys a query sees. Every mask that hotshoe builds comes from here.

Within a sequence, the last query is aligned with the last key. A query sees the keys in the call's
band around that position, unless `key_mask`, `mask` or `block_mask` hides them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from hotshoe.core import layout
from hotshoe.core.call import Call
from hotshoe.core.padding import Spans

_ALL = slice(None)


def positions(call: Call, first: int | None = None) -> Tensor:
    """The index of the key that each query of a dense call is aligned with.

    `first` is that of the first query. By default the last query is aligned with the last key.
    """
    queries = call.q.shape[1]
    first = call.k.shape[1] - queries if first is None else first
    return torch.arange(first, first + queries, device=call.q.device)


def key_range(call: Call, first: int | None = None) -> tuple[Tensor | None, Tensor | None]:
    """Each query's first and last key, before any mask. In a dense call, None means no limit."""
    left, right = call.band()
    if call.packing is None:
        if left < 0 and right < 0:
            return None, None
        aligned = positions(call, first)
        return None if left < 0 else aligned - left, None if right < 0 else aligned + right
    q, k, _ = call.packing
    sequence, position = layout.locate(q, call.queries())
    start, end = k.starts()[sequence].long(), k.ends()[sequence].long()
    if left < 0 and right < 0:
        return start, end - 1
    aligned = end - q.lengths()[sequence] + position
    return (
        start if left < 0 else start.maximum(aligned - left),
        end - 1 if right < 0 else (end - 1).minimum(aligned + right),
    )


def visible(
    call: Call, rows: slice | Sequence[int] = _ALL, first: int | None = None
) -> Tensor | None:
    """True where a query sees a key, or None if all queries see all keys.

    It is (batch, heads, queries, keys), each full or 1, and a pack counts as a batch of one.
    `rows` picks some of the queries. `first` is as in `positions`.
    """
    conditions = []
    lowest, highest = key_range(call, first)
    if lowest is not None or highest is not None:
        keys = torch.arange(call.k.shape[-3], device=call.q.device)
        conditions += [] if lowest is None else [keys >= lowest[rows][None, None, :, None]]
        conditions += [] if highest is None else [keys <= highest[rows][None, None, :, None]]
    if call.key_mask is not None:
        conditions.append(call.key_mask[:, None, None])
    if call.mask is not None:
        mask = mask_rows(call.mask, rows)
        conditions.append(mask if mask.dtype == torch.bool else mask != -torch.inf)
    if call.block_mask is not None:
        conditions.append(_in_visible_blocks(call, rows))
    seen = None
    for condition in conditions:
        seen = condition if seen is None else seen & condition
    return seen


def _in_visible_blocks(call: Call, rows: slice | Sequence[int]) -> Tensor:
    blocks, (query_block, key_block) = call.block_mask
    queries, keys = (torch.arange(it.shape[1], device=it.device) for it in call[:2])
    return blocks[:, :, queries[rows] // query_block][..., keys // key_block]  # type: ignore[no-any-return]


def alibi_bias(call: Call, rows: slice | Sequence[int] = _ALL) -> Tensor:
    """What `alibi_slopes` add to some queries' scores in a dense call, shaped like a mask."""
    keys = torch.arange(call.k.shape[1], device=call.q.device)
    distances = (positions(call)[rows][:, None] - keys).abs()
    return -call.alibi_slopes[:, :, None, None] * distances  # type: ignore[no-any-return]


def mask_rows(mask: Tensor, rows: slice | Sequence[int]) -> Tensor:
    """Some queries' part of a mask that may be the same for all of them."""
    return mask if mask.shape[2] == 1 else mask[:, :, rows]


def may_have_empty_rows(call: Call) -> bool:
    """False if the host knows that every query sees a key, before any mask."""
    surplus: int | None
    if call.packing is None:
        surplus = call.q.shape[1] - call.k.shape[1]
    else:
        q, k, surplus = call.packing
        surplus = 0 if q.offsets is k.offsets else surplus
    return surplus is None or 0 <= call.band()[1] < surplus


def empty_rows(call: Call) -> Tensor | None:
    """Which queries of a pack see no key. None if the host knows that there are none."""
    if call.packing is None or not may_have_empty_rows(call):
        return None
    lowest, highest = key_range(call)
    assert lowest is not None
    assert highest is not None
    return lowest > highest


def survives_packing(call: Call, spans: Spans) -> bool:
    """Whether the queries would see the same keys if each item were cut down to its span.

    Right padding moves the last key, and with it a window's left side.
    """
    keys = call.k.shape[1]
    return not 0 <= call.band()[0] < keys or all(end == keys for _, end in spans)
