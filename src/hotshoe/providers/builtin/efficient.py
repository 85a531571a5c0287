"""`torch-efficient`: the memory-efficient kernel behind SDPA, called directly."""

import functools

import torch

from hotshoe import _torch
from hotshoe.core import layout, visibility
from hotshoe.core.call import Call, Forward, Result
from hotshoe.core.capabilities import Capabilities
from hotshoe.core.host import Host
from hotshoe.core.modes import without_autocast
from hotshoe.core.options import NO_WINDOW, features
from hotshoe.core.padding import Spans
from hotshoe.core.request import Hints, Request
from hotshoe.providers import foreign
from hotshoe.providers.base import Provider
from hotshoe.providers.builtin import blocks, masked
from hotshoe.providers.builtin.blocks import Block
from hotshoe.providers.flash import packs
from hotshoe.providers.flash.dialect import HALVES

_CAUSAL_FROM_BOTTOM_RIGHT = 2  # a `custom_mask_type`
_MOST_SEQUENCES = 65535  # each is one step of a CUDA grid's last axis
_MOST_PADDING = 256  # its LSE pads every sequence to `max_seqlen`, and should not dwarf q


class EfficientKernel(masked.MaskedKernel):
    build = f"torch {torch.__version__}, memory-efficient"
    capabilities = Capabilities(
        devices=("cuda",),
        dtypes=(*HALVES, "float32"),
        features=features(
            "packed gqa causal window key_mask bool_mask float_mask deterministic "
            "gradients value_dim lse mask_gradients dropout"
        ),
        rules=(masked.exact_mask, masked.repeatable_backward, masked.bfloat16_from_ampere),
        nvidia=("5.0+",),
        head_dim_step=8,
    )

    def is_fast(self, request: Request, host: Host, hints: Hints) -> bool:
        return not masked.reads_hidden_scores(request)

    def zeroes_empty_rows(self, call: Call) -> bool:
        return torch.version.hip is None

    def launch(self, block: Block, with_lse: bool) -> Result:
        block = blocks.ungrouped(block)
        out, lse, _, _ = _torch.efficient_attention(
            *block[:3],
            blocks.full_bias(block),
            with_lse,
            block.dropout_p,
            block.is_causal,
            scale=block.scale,
        )
        return out, lse[..., : out.shape[2]] if with_lse else None  # padded to a multiple of 32

    def plan(self, call: Call, spans: Spans | None) -> Forward:
        return _attend_pack if _takes_whole(packs.simplified(call)) else super().plan(call, spans)


def _takes_whole(call: Call) -> bool:
    """Whether the call is a pack that the kernel can take in one launch, by its offsets."""
    if call.packing is None or torch.version.hip is not None:
        return False
    # Its window ends at the diagonal, and torch does not hand it on to the backward pass.
    if call.window_size != NO_WINDOW and (call.band()[1] != 0 or call.needs_gradients()):
        return False
    sequences = len(call.packing.q.offsets) - 1
    launched = 2 * sequences + 1 if _needs_fillers(call) else sequences
    padded_rows = sequences * call.packing.q.longest
    return launched <= _MOST_SEQUENCES and padded_rows <= _MOST_PADDING * len(call.q)


def _needs_fillers(call: Call) -> bool:
    """Its diagonal's offset is unsigned, so a sequence with surplus queries loses its mask."""
    return call.band()[1] == 0 and visibility.may_have_empty_rows(call)


def _attend_pack(call: Call) -> Result:
    call = packs.simplified(call)
    assert call.packing is not None
    empty, packing = visibility.empty_rows(call), call.packing
    if _needs_fillers(call):  # for the first queries of such a sequence, which see no key
        queries = packing.q.lengths()
        seeing = queries.minimum(packing.k.lengths())
        packing = layout.with_fillers(packing.q.narrowed(queries - seeing, seeing), packing.k)
    q, k, v = call[:3]
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = (tensor.repeat_interleave(group, 1) for tensor in (k, v))
    if empty is not None and call.needs_gradients():  # the kernel leaves their dq unwritten
        q = q.masked_fill(empty[:, None, None], 0.0)
    left, right = call.band()
    with without_autocast(q):
        out, lse, *_ = _torch.packed_efficient_attention(
            *(foreign.aligned(tensor)[None] for tensor in (q, k, v)), None,
            *packing.arguments().values(), call.dropout_p,
            _CAUSAL_FROM_BOTTOM_RIGHT if right == 0 else 0,
            call.return_lse or call.needs_gradients(),
            scale=call.scale(), window_size=None if left < 0 else left + 1,
        )  # fmt: skip
    masked.guard_derivatives(out)
    out = out[0] if empty is None else out[0].masked_fill(empty[:, None, None], 0.0)
    if not call.return_lse:
        return out, None
    lse = packs.unpadded_lse(call._replace(packing=packing), lse)
    return out, lse if empty is None else foreign.with_empty_rows(call, lse, empty)


PROVIDER = Provider(
    "torch-efficient", EfficientKernel.capabilities, functools.cache(EfficientKernel)
)
