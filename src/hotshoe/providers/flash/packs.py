"""Exact changes of layout between dense and packed calls, with no shape that depends on values."""

from torch import Tensor

from hotshoe.core import layout
from hotshoe.core.call import Call, Result
from hotshoe.core.layout import Layout, Packing
from hotshoe.core.options import NO_WINDOW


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
    (cu_seqlens_q, queries, _), (cu_seqlens_k, keys, _) = call.packing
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
    return call._replace(packing=Packing(Layout(cu_seqlens_q, queries), Layout(cu_seqlens_k, keys)))


def packed(call: Call, packing: Packing | None = None) -> Call:
    """A dense call as a packed one. By default each item of the batch is one sequence."""
    q, k, v = (tensor.flatten(0, 1) for tensor in call[:3])
    return call._replace(
        q=q,
        k=k,
        v=v,
        packing=Packing(*layouts(call)) if packing is None else packing,
        key_mask=None,
    )


def layouts(call: Call) -> tuple[Layout, Layout]:
    """The layouts of a dense call's q and k."""
    batch, device = call.q.shape[0], call.q.device
    return layout.dense(batch, call.q.shape[1], device), layout.dense(
        batch, call.k.shape[1], device
    )


def unpacked(call: Call, out: Tensor, lse: Tensor | None) -> Result:
    """The results of `packed(call)` in the shapes of `call`."""
    rows = call.q.shape[:2]
    if lse is not None:
        lse = lse.reshape(lse.shape[0], *rows).transpose(0, 1).contiguous()
    return out.reshape(*rows, *out.shape[1:]), lse


def unpadded_lse(call: Call, lse: Tensor) -> Tensor:
    """(H, Tq), from a pack's LSE that is padded to (sequences, H, longest)."""
    assert call.packing is not None
    sequence, position = layout.locate(call.packing.q, call.q.shape[0])
    return lse[sequence, :, position].T.contiguous()
