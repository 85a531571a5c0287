"""`torch-efficient`: the memory-efficient kernel behind SDPA, called directly."""

import functools

import torch

from hotshoe import _torch
from hotshoe.core import visibility
from hotshoe.core.call import Call, Result
from hotshoe.core.capabilities import Capabilities
from hotshoe.core.host import Host
from hotshoe.core.modes import without_autocast
from hotshoe.core.options import NO_WINDOW, features
from hotshoe.core.request import Hints, Request
from hotshoe.providers import foreign
from hotshoe.providers.base import Provider
from hotshoe.providers.builtin import masked
from hotshoe.providers.builtin.masked import Block
from hotshoe.providers.flash import packs
from hotshoe.providers.flash.dialect import HALVES

_MOST_SEQUENCES = 65535  # each is one step of a CUDA grid's last axis
_MOST_PADDING = 256  # its LSE pads every sequence to `max_seqlen`, and should not dwarf q


class EfficientKernel(masked.MaskedKernel):
    build = f"torch {torch.__version__}, memory-efficient"
    capabilities = Capabilities(
        devices=("cuda",),
        dtypes=(*HALVES, "float32"),
        features=features(
            "packed gqa causal window key_mask bool_mask float_mask deterministic "
            "gradients value_dim lse mask_gradients"
        ),
        rules=(masked.exact_mask, masked.repeatable_backward, masked.bfloat16_from_ampere),
        nvidia=("5.0+",),
        head_dim_step=8,
    )

    def is_fast(self, request: Request, host: Host, hints: Hints) -> bool:
        return not masked.reads_hidden_scores(request)

    def launch(self, block: Block, with_lse: bool) -> Result:
        q, k, v = masked.with_all_heads(block)[:3]
        out, lse, _, _ = _torch.efficient_attention(
            q, k, v, masked.padded_bias(block), with_lse, 0.0, block.is_causal, scale=block.scale
        )
        return out, lse[..., : q.shape[2]] if with_lse else None  # padded to a multiple of 32

    def attend(self, call: Call) -> Result:
        call = packs.simplified(call)
        return _attend_pack(call) if _takes_whole(call) else super().attend(call)


def _takes_whole(call: Call) -> bool:
    """Whether the call is a pack that the kernel can take in one launch, by its offsets."""
    if call.packing is None or call.window_size != NO_WINDOW or torch.version.hip is not None:
        return False
    cu_seqlens_q, cu_seqlens_k = call.packing.q.offsets, call.packing.k.offsets
    # Its diagonal's offset is unsigned, so a sequence with more queries than keys loses its mask.
    if call.causal and cu_seqlens_q is not cu_seqlens_k:
        return False
    sequences = len(cu_seqlens_q) - 1
    padded_rows = sequences * call.packing.q.longest
    return sequences <= _MOST_SEQUENCES and padded_rows <= _MOST_PADDING * len(call.q)


def _attend_pack(call: Call) -> Result:
    assert call.packing is not None
    (cu_seqlens_q, longest_q, _), (cu_seqlens_k, longest_k, _) = call.packing
    q, k, v = call[:3]
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = (tensor.repeat_interleave(group, 1) for tensor in (k, v))
    empty = visibility.empty_rows(call)
    if empty is not None and call.needs_gradients():  # the kernel leaves their dq unwritten
        q = q.masked_fill(empty[:, None, None], 0.0)
    with without_autocast(q):
        out, lse, *_ = _torch.packed_efficient_attention(
            *(foreign.aligned(tensor)[None] for tensor in (q, k, v)), None,
            cu_seqlens_q.contiguous(), cu_seqlens_k.contiguous(), longest_q, longest_k,
            0.0, int(call.causal), call.return_lse or call.needs_gradients(),
            scale=call.scale(),
        )  # fmt: skip
    masked.guard_derivatives(out)
    out = out[0] if empty is None else out[0].masked_fill(empty[:, None, None], 0.0)
    if not call.return_lse:
        return out, None
    lse = packs.unpadded_lse(call, lse)
    return out, lse if empty is None else foreign.with_empty_rows(call, lse, empty)


PROVIDER = Provider(
    "torch-efficient", EfficientKernel.capabilities, functools.cache(EfficientKernel)
)
