"""A dense batch on a function that takes only packs, with or without `key_mask`.

Each item's visible keys become one sequence, and the keys between them a filler with no queries.
If the host knows that they are one span, K and V are read in place. Otherwise each item's hidden
keys are moved to its front, so that no shape depends on the mask, and torch.compile sees one graph.

Under a band (causal, or a window) that is exact as long as no query's distance to a key in its
reach changes. Left padding never changes one. Right padding moves the last key, so the queries
beyond it are cut from the sequence; with no left limit they see every key, in a second call.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from hotshoe.core import layout, modes, visibility
from hotshoe.core.call import Call, Forward, Result
from hotshoe.core.errors import Reason, UnsupportedError
from hotshoe.core.layout import Layout, Packing
from hotshoe.core.options import NO_WINDOW
from hotshoe.core.padding import Spans
from hotshoe.providers.flash import packs
from hotshoe.providers.flash.dialect import Dialect
from hotshoe.providers.flash.launch import Launch
from hotshoe.providers.gradients import refuse_if

UNPACKABLE = Reason(
    "unsupported-key-mask",
    "this provider drops hidden keys by packing, which would change what causal or window_size "
    "means for a key_mask with holes at the queries' own positions, or with right padding under "
    "a left window",
    "pad on the left, or name a provider that takes masks: torch-flex, torch-sdpa, cpu",
)

MakeLaunch = Callable[[Call], Launch]


class AsPack:
    """Runs dense calls as one pack, whose offsets it keeps."""

    def __init__(
        self, call: Call, packing: Packing, pitch: int | None, make_launch: MakeLaunch
    ) -> None:
        self._packing, self._pitch = packing.to(call.q.device), pitch
        self._launch = make_launch(call._replace(packing=self._packing, key_mask=None))

    def __call__(self, call: Call) -> Result:
        return packs.unpacked(call, *self._launch(packs.packed(call, self._packing, self._pitch)))

    def bound(self, call: Call) -> Callable[[], object]:
        return self._launch.bound(packs.packed(call, self._packing, self._pitch))


class _Keys(NamedTuple):
    """Where the visible keys lie."""

    layout: Layout
    pitch: int | None = None
    lengths: list[int] | None = None  # if the host knows them
    needs_fillers: bool = True


def without_mask(call: Call, dialect: Dialect, make_launch: MakeLaunch) -> AsPack:
    batch, keys = call.k.shape[:2]
    if modes.can_read(call.k) and _pitch(call, dialect) is not None:
        return _all_queries(call, _in_place(call, [(0, keys)] * batch, dialect), make_launch)
    q, k = (layout.dense(batch, tensor.shape[1], tensor.device) for tensor in (call.q, call.k))
    return AsPack(call, Packing(q, k, q.longest - k.longest), None, make_launch)


def with_mask(
    call: Call, spans: Spans | None, dialect: Dialect, make_launch: MakeLaunch
) -> Forward:
    if spans is None or not visibility.survives_packing(call, spans):
        return lambda call: _after_sorting(packs.simplified(call), make_launch)
    queries, keys = call.q.shape[1], _in_place(call, spans, dialect)
    beyond = [min(call.k.shape[1] - end, queries) for _, end in spans]
    if not _has_band(call) or not any(beyond):
        return _all_queries(call, keys, make_launch)
    return _cut_queries(call, keys, torch.tensor(beyond, device="cpu"), True, make_launch)


def _has_band(call: Call) -> bool:
    left, right = call.band()
    return left >= 0 or (right >= 0 and call.q.shape[1] != 1)


def _pitch(call: Call, dialect: Dialect) -> int | None:
    """With gradients K and V are flattened, or theirs would be as large as the gaps."""
    if call.alibi_slopes is not None and not dialect.takes_seqused:
        return None  # fillers would need slopes too
    return None if call.needs_gradients() else packs.pitch_in_place(call, dialect.stops_at_the_end)


def _in_place(call: Call, spans: Spans, dialect: Dialect) -> _Keys:
    """The layout of these spans, on the host."""
    pitch, (batch, keys) = _pitch(call, dialect), call.k.shape[:2]
    step = pitch or keys
    edges = [0, *(n * step + edge for n, span in enumerate(spans) for edge in span)]
    edges.append((batch - 1) * step + keys)
    lengths = [end - start for start, end in spans]
    needs_fillers = not dialect.takes_seqused or call.needs_gradients()
    longest = max([end - start for start, end in pairwise(edges)] if needs_fillers else lengths)
    offsets, used = (
        torch.tensor(it, dtype=torch.int32, device="cpu") for it in (edges[1::2], lengths)
    )
    return _Keys(Layout(offsets, max(longest, 1), used), pitch, lengths, needs_fillers)


def _after_sorting(call: Call, make_launch: MakeLaunch) -> Result:
    key_mask, left = call.key_mask, call.band()[0]
    call, _ = hidden_first(call)
    keys = _Keys(_last_keys(call))
    if not _has_band(call):
        return _all_queries(call, keys, make_launch)(call)
    beyond = _queries_beyond(key_mask, call.q.shape[1], left)
    has_late_queries = left < 0 and not _known_to_be_zero(beyond)
    return _cut_queries(call, keys, beyond, has_late_queries, make_launch)(call)


def _all_queries(call: Call, keys: _Keys, make_launch: MakeLaunch) -> AsPack:
    batch, queries = call.q.shape[:2]
    q, k = layout.dense(batch, queries, keys.layout.offsets.device), keys.layout
    packing = layout.with_fillers(q, k) if keys.needs_fillers else Packing(q, k)
    if keys.lengths is not None:
        packing = packing._replace(surplus=layout.surplus([queries] * batch, keys.lengths))
    return AsPack(call if _has_band(call) else _unbanded(call), packing, keys.pitch, make_launch)


def _cut_queries(
    call: Call, keys: _Keys, beyond: Tensor, has_late_queries: bool, make_launch: MakeLaunch
) -> Forward:
    """`beyond` counts each item's queries that lie past its last visible key."""
    batch, queries = call.q.shape[:2]
    q, within = layout.dense(batch, queries, beyond.device), queries - beyond
    k = keys.layout
    if not keys.needs_fillers:  # the bound has to cover the gaps now
        k = k._replace(longest=(keys.pitch or call.k.shape[1]) + call.k.shape[1])
    early = AsPack(call, layout.with_fillers(q.narrowed(None, within), k), keys.pitch, make_launch)
    if not has_late_queries:
        return early
    packing = layout.with_fillers(q.narrowed(within, beyond), k)
    late = AsPack(_unbanded(call), packing, keys.pitch, make_launch)
    is_late = torch.arange(queries, device=beyond.device) >= within[:, None]
    is_late, is_copied = layout.sent(is_late, call.q.device), keys.pitch is None

    def forward(call: Call) -> Result:
        if is_copied:  # once for both calls, if the items cannot be joined in place
            q, k, v = (tensor.flatten(0, 1).view(tensor.shape) for tensor in call[:3])
            call = call._replace(q=q, k=k, v=v)
        (out, lse), (late_out, late_lse) = early(call), late(call)
        if lse is not None and late_lse is not None:
            lse = torch.where(is_late[:, None], late_lse, lse)
        return torch.where(is_late[:, :, None, None], late_out, out), lse

    return forward


def _unbanded(call: Call) -> Call:
    return call._replace(causal=False, window_size=NO_WINDOW)


def hidden_first(call: Call) -> tuple[Call, Tensor]:
    """The call with its hidden keys zeroed and in front, and where each key came from."""
    visible, order = call.key_mask.to(torch.uint8).sort(dim=1, stable=True)
    hidden = (visible == 0)[:, :, None, None]
    items = torch.arange(order.shape[0], device=order.device)[:, None]
    k, v = (tensor[items, order].masked_fill_(hidden, 0.0) for tensor in (call.k, call.v))
    return call._replace(k=k, v=v), order


def _last_keys(call: Call) -> Layout:
    """The layout of the visible keys, after `hidden_first`."""
    (batch, keys), visible = call.key_mask.shape, call.key_mask.sum(1)
    return layout.dense(batch, keys, visible.device).narrowed(keys - visible, visible)


def flattened(call: Call) -> Call:
    """A dense call as a pack. With `key_mask` it has no band, and comes from `hidden_first`."""
    q, k = (layout.dense(it.shape[0], it.shape[1], it.device) for it in (call.q, call.k))
    has_mask = call.key_mask is not None
    return packs.packed(
        call, layout.with_fillers(q, _last_keys(call)) if has_mask else Packing(q, k)
    )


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
