"""Exact changes of layout between dense and packed calls, with no shape that depends on values."""

import torch
from torch import Tensor

from hotshoe.core.call import Call, Packing
from hotshoe.core.request import NO_WINDOW


def simplified(call: Call) -> Call:
    """The same call, with its band in the spelling that every provider gets right."""
    if call.window_size == NO_WINDOW:
        return call
    left, right = call.band()
    queries, keys = _longest(call)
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
    queries, keys = _longest(call)
    return queries > keys + 1 and not 0 <= call.band()[1] < keys


def with_safe_bounds(call: Call) -> Call:
    """`max_seqlen` need only be an upper bound, and a larger one avoids three faults."""
    assert call.packing is not None
    cu_seqlens_q, cu_seqlens_k, queries, keys = call.packing
    if outruns_keys(call):
        keys = queries
    # For a longest query of 1, FlashAttention 2 takes it that every sequence has exactly one.
    # It then splits long keys, and several builds store the LSE of a split in the wrong row.
    needs_lse = call.return_lse or call.needs_gradients()
    if queries == 1 and (needs_lse or call.q.shape[0] != cu_seqlens_q.shape[0] - 1):
        queries = 2
    same = cu_seqlens_q is cu_seqlens_k
    cu_seqlens_q = cu_seqlens_q.contiguous()
    cu_seqlens_k = cu_seqlens_q if same else cu_seqlens_k.contiguous()
    return call._replace(packing=Packing(cu_seqlens_q, cu_seqlens_k, queries, keys))


def _longest(call: Call) -> tuple[int, int]:
    if call.packing is None:
        return call.q.shape[1], call.k.shape[1]
    return call.packing.max_seqlen_q, call.packing.max_seqlen_k


def packed(call: Call, offsets: tuple[Tensor, Tensor] | None = None) -> Call:
    """A dense call as a packed one. By default each item of the batch is one sequence."""
    queries, keys = _longest(call)
    if offsets is None:
        steps = torch.arange(call.q.shape[0] + 1, dtype=torch.int32, device=call.q.device)
        offsets = steps * queries, steps * keys
    q, k, v = (tensor.flatten(0, 1) for tensor in (call.q, call.k, call.v))
    return call._replace(q=q, k=k, v=v, packing=Packing(*offsets, queries, keys), key_mask=None)


def unpacked(call: Call, out: Tensor, lse: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The results of `packed(call)` in the shapes of `call`."""
    rows = call.q.shape[:2]
    if lse is not None:
        lse = lse.reshape(lse.shape[0], *rows).transpose(0, 1).contiguous()
    return out.reshape(*rows, *out.shape[1:]), lse


def places(call: Call) -> tuple[Tensor, Tensor]:
    """For each query of a pack: its sequence, and its position in it."""
    assert call.packing is not None
    offsets = call.packing.cu_seqlens_q
    tokens = torch.arange(call.q.shape[0], dtype=torch.int32, device=call.q.device)
    sequence = torch.searchsorted(offsets, tokens, right=True) - 1
    return sequence, tokens - offsets[sequence]


def unpadded_lse(call: Call, lse: Tensor) -> Tensor:
    """(H, Tq), from a pack's LSE that is padded to (sequences, H, longest)."""
    sequence, position = places(call)
    return lse[sequence, :, position].T.contiguous()


def empty_rows(call: Call) -> Tensor | None:
    """Which queries of a pack see no key, or None where it is plain that there are none."""
    if call.packing is None:
        return None
    right = call.band()[1]
    cu_seqlens_q, cu_seqlens_k = call.packing[:2]
    if cu_seqlens_q is cu_seqlens_k:
        return None
    sequence, position = places(call)
    key_counts = cu_seqlens_k.diff()[sequence]
    if right < 0:
        return key_counts == 0
    return (key_counts == 0) | (position + key_counts - cu_seqlens_q.diff()[sequence] < -right)
