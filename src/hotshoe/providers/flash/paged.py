"""A cache with one page for each sequence, on a function that takes only packs."""

from torch.nn.functional import pad

from hotshoe.core import layout
from hotshoe.core.call import Call
from hotshoe.core.layout import Layout, Packing
from hotshoe.providers.flash import packs
from hotshoe.providers.flash.dialect import Dialect


def as_pack(call: Call, dialect: Dialect) -> Call:
    """The same call on the cache's tokens, with its unused slots between the sequences."""
    assert call.packing is not None
    q, k, _ = call.packing
    sequences, slots = len(k.lengths()), call.k.shape[1]
    call = call._replace(k=call.k[:sequences], v=call.v[:sequences])
    pitch = packs.pitch_in_place(call, dialect.stops_at_the_end)
    tokens = {name: packs.as_tokens(getattr(call, name), pitch) for name in "kv"}
    starts = k.offsets
    if pitch is not None:
        starts = layout.dense(sequences, pitch, starts.device).offsets.clamp(max=len(tokens["k"]))
    if dialect.takes_seqused:
        return call._replace(**tokens, packing=Packing(q, Layout(starts, k.longest, k.used)))
    slopes = call.alibi_slopes
    if slopes is not None and len(slopes) > 1:  # a filler stands before each, and after the last
        slopes = pad(slopes.repeat_interleave(2, 0), (0, 0, 0, 1))
    packing = layout.with_fillers(q, Layout(starts, pitch or slots, k.used))
    return call._replace(**tokens, packing=packing, alibi_slopes=slopes)
