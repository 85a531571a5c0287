"""Exact changes of layout between dense and packed calls, with no shape that depends on values."""

from torch import Tensor

from hotshoe.core import layout
from hotshoe.core.call import Call, Result
from hotshoe.core.layout import Packing
from hotshoe.core.options import NO_WINDOW
from hotshoe.providers import foreign

_MOST_TOKENS = 2**31 - 1


def simplified(call: Call) -> Call:
    """The same call, with its band in the spelling that every provider gets right."""
    if call.window_size == NO_WINDOW:
        return call
    left, right = call.band()
    queries, keys = call.longest()
    # A side that reaches past every key can overflow a kernel's 32-bit sums.
    left, right = -1 if left >= keys else left, -1 if right >= queries else right
    if left < 0 and right <= 0:
        return call._replace(causal=right == 0, window_size=NO_WINDOW)
    return call._replace(window_size=(left, right))


def outruns_keys(call: Call) -> bool:
    """Whether FlashAttention 2 would mask this window wrongly.

    It bounds the right side by the number of keys, where the number of queries is the true bound.
    """
    if call.window_size == NO_WINDOW:
        return False
    queries, keys = call.longest()
    return queries > keys + 1 and not 0 <= call.band()[1] < keys


def with_safe_bounds(call: Call) -> Call:
    """Raise `max_seqlen`, which is only an upper bound, to avoid faults of FlashAttention 2."""
    assert call.packing is not None
    q, k, surplus = call.packing
    queries, keys = q.longest, q.longest if outruns_keys(call) else k.longest
    # For a longest query of 1, FlashAttention 2 takes it that every sequence has exactly one.
    # It then splits long keys, and several builds store the LSE of a split in the wrong row.
    needs_lse = call.return_lse or call.needs_gradients()
    if queries == 1 and (needs_lse or call.queries() != q.offsets.shape[0] - 1):
        queries = 2
    packing = Packing(q._replace(longest=queries), k._replace(longest=keys), surplus)
    return call._replace(packing=packing)


def pitch_in_place(call: Call, stops_at_the_end: bool) -> int | None:
    """How many tokens apart the items of k and v lie, if that lets a pack read them in place.

    A cache has its heads first, so `flatten` would copy it. Yet its items are a whole number of
    tokens apart, and a pack can skip what lies between them. A kernel that reads past the end of
    a sequence may only get the tensor's own elements there, since others could be NaN.
    """
    (batch, keys), steps = call.k.shape[:2], call.k.stride()
    if batch == 1 or keys == 1 or not all(map(foreign.has_aligned_rows, (call.k, call.v))):
        return None
    pitch = steps[0] // steps[1]
    for tensor in (call.k, call.v):
        is_safe = stops_at_the_end or tensor.transpose(1, 2).is_contiguous()
        if not is_safe or tensor.stride(0) != pitch * tensor.stride(1):
            return None
    return pitch if keys < pitch <= _MOST_TOKENS // batch else None


def packed(call: Call, packing: Packing, pitch: int | None = None) -> Call:
    """A dense call as a packed one. `pitch` is from `pitch_in_place`."""
    q, k, v = call.q.flatten(0, 1), as_tokens(call.k, pitch), as_tokens(call.v, pitch)
    return call._replace(q=q, k=k, v=v, packing=packing, key_mask=None)


def as_tokens(tensor: Tensor, pitch: int | None) -> Tensor:
    if pitch is None:
        return tensor.flatten(0, 1)
    batch, keys, heads, size = tensor.shape
    return tensor.as_strided(((batch - 1) * pitch + keys, heads, size), tensor.stride()[1:])


def unpacked(call: Call, out: Tensor, lse: Tensor | None) -> Result:
    """The results of a `packed` call in the shapes of the dense `call`."""
    return layout.as_batch(out, lse, call.q.shape[:2])


def unpadded_lse(call: Call, lse: Tensor) -> Tensor:
    """(H, Tq), from a pack's LSE that is padded to (sequences, H, longest)."""
    assert call.packing is not None
    sequence, position = layout.locate(call.packing.q, call.q.shape[0])
    return lse[sequence, :, position].T.contiguous()
