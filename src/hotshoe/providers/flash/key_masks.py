"""`key_mask` on kernels that have only packed sequences.

Each item's hidden keys move to its front and become a filler sequence, which has no queries.
So the queries stay in place, no shape depends on the mask, and torch.compile sees one graph.

Under a band (causal, or a window) that is exact as long as no query's distance to a key in its
reach changes. Left padding never changes one. Right padding moves the last key, so the queries
beyond it are cut from the sequence; with no left limit they see every key, in a second call.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from hotshoe.core import layout, modes
from hotshoe.core.call import Call, Result
from hotshoe.core.errors import Reason, UnsupportedError
from hotshoe.core.options import NO_WINDOW
from hotshoe.providers.flash import packs
from hotshoe.providers.gradients import refuse_if

UNPACKABLE = Reason(
    "unsupported-key-mask",
    "this provider drops hidden keys by packing, which would change what causal or window_size "
    "means for a key_mask with holes at the queries' own positions, or with right padding under "
    "a left window",
    "pad on the left, or name a provider that takes masks: torch-flex, torch-sdpa, cpu",
)


def attend(call: Call, attend_packed: Callable[[Call], Result]) -> Result:
    assert call.key_mask is not None
    key_mask = call.key_mask
    call, _ = hidden_first(call)
    queries = call.q.shape[1]
    left, right = call.band()
    unbanded = call._replace(causal=False, window_size=NO_WINDOW)
    if left < 0 and (right < 0 or queries == 1):
        return packs.unpacked(call, *attend_packed(pack(unbanded)))

    beyond = _queries_beyond(key_mask, queries, left)
    within = queries - beyond
    out, lse = packs.unpacked(call, *attend_packed(pack(call, within, first=True)))
    if left >= 0 or _known_to_be_zero(beyond):
        return out, lse
    late_out, late_lse = packs.unpacked(call, *attend_packed(pack(unbanded, within, first=False)))
    is_late = torch.arange(queries, device=beyond.device) >= within[:, None]
    if lse is not None and late_lse is not None:
        lse = torch.where(is_late[:, None], late_lse, lse)
    return torch.where(is_late[:, :, None, None], late_out, out), lse


def hidden_first(call: Call) -> tuple[Call, Tensor]:
    """The call with its hidden keys zeroed and in front, and where each key came from."""
    assert call.key_mask is not None
    visible, order = call.key_mask.to(torch.uint8).sort(dim=1, stable=True)
    visible = visible.bool()
    items = torch.arange(order.shape[0], device=order.device)[:, None]
    k, v = (torch.where(visible[:, :, None, None], t[items, order], 0.0) for t in (call.k, call.v))
    return call._replace(k=k, v=v, key_mask=visible), order


def pack(call: Call, cut: Tensor | None = None, first: bool = True) -> Call:
    """The result of `hidden_first` as a pack.

    With a `cut`, only each item's queries before it get keys, or if not `first` those after it.
    """
    q, k = packs.layouts(call)
    visible = call.key_mask.sum(1)
    k = k.narrowed(k.longest - visible, visible)
    if cut is not None:
        q = q.narrowed(None, cut) if first else q.narrowed(cut, q.longest - cut)
    return packs.packed(call, layout.with_fillers(q, k))


def _known_to_be_zero(counts: Tensor) -> bool:
    return modes.has_values(counts) and not modes.is_capturing(counts) and not counts.any()


@torch.library.custom_op("hotshoe::queries_beyond", mutates_args=())
def _queries_beyond(key_mask: Tensor, queries: int, left: int) -> Tensor:
    """How many of each item's queries lie past its last visible key. Refuses an inexact mask."""
    keys = key_mask.shape[1]
    seen = key_mask.cumsum(1)
    after_first = ~key_mask & (seen > 0)
    trailing = after_first & (seen == seen[:, -1:])
    if left < 0:
        inexact = (after_first & ~trailing)[:, max(0, keys - queries + 1) :]
    else:
        inexact = after_first[:, max(0, keys - queries - left) :]
    refuse_if(inexact.any(), UnsupportedError("this key_mask cannot be packed", [UNPACKABLE]))
    return trailing.sum(1).clamp(max=queries)


@_queries_beyond.register_fake
def _(key_mask: Tensor, queries: int, left: int) -> Tensor:
    return key_mask.new_empty(key_mask.shape[0], dtype=torch.int64)
