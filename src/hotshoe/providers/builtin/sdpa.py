"""`torch-sdpa`: whichever kernel `scaled_dot_product_attention` picks, on any device."""

import functools
from operator import index
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from hotshoe.core.call import Call, without_autocast
from hotshoe.core.capabilities import Capabilities
from hotshoe.core.request import NO_WINDOW, Feature
from hotshoe.providers import foreign
from hotshoe.providers.base import Provider
from hotshoe.providers.builtin import masked
from hotshoe.providers.builtin.flash import replacement
from hotshoe.providers.builtin.masked import Block


class SdpaKernel(masked.MaskedKernel):
    build = f"torch {torch.__version__}"
    capabilities = Capabilities(
        devices=None,
        dtypes=("bfloat16", "float16", "float32", "float64"),
        features=masked.FEATURES - {Feature.LSE},
        rules=(masked.exact_mask, masked.repeatable_backward),
    )

    def launch(self, block: Block, with_lse: bool) -> tuple[Tensor, Tensor | None]:
        tensors, options = _arguments(block)
        with torch._C.DisableTorchFunction():  # or an attached module would take this call too
            return torch.ops.aten.scaled_dot_product_attention.default(*tensors, **options), None

    def build_for(self, call: Call) -> str:
        unread = call.packing is not None and not masked.has_readable_offsets(call)
        if unread or torch.compiler.is_compiling():
            from hotshoe.providers.builtin import traced  # it imports torch's compiler

            sizes = [index(n) for t in (call.q, call.k, call.v) for n in t.shape[-2:]]
            trains_mask = (
                call.needs_gradients() and call.mask is not None and call.mask.requires_grad
            )
            facts = (_has_bias(call), call.needs_gradients(), trains_mask)
            choice = traced.sdpa_choice(call.q.device, call.q.dtype, *facts, *sizes)
            return f"{self.build}, {choice}"
        parts = (part for part in masked.parts(call) if not foreign.is_empty(part.call))
        chosen = sorted({choice_for(masked.block_of(part)) for part in parts})
        return f"{self.build}, {' and '.join(chosen) or 'no kernel'}"


def _has_bias(call: Call) -> bool:
    if call.causal and 1 != call.q.shape[-3] != call.k.shape[-3]:
        return True
    return call.key_mask is not None or call.mask is not None or call.window_size != NO_WINDOW


def _arguments(block: Block) -> tuple[tuple[Any, ...], dict[str, Any]]:
    block = masked.keeping_nan(block)
    # Grouped heads send SDPA to its quadratic kernel, unless a flash kernel can take the call.
    is_half = block.q.dtype in (torch.bfloat16, torch.float16)
    if not (block.q.is_cpu or (block.q.is_cuda and is_half and block.bias is None)):
        block = masked.with_all_heads(block)
    grouped = bool(block.q.shape[1] != block.k.shape[1])
    options = dict(is_causal=block.is_causal, scale=block.scale, enable_gqa=grouped)
    return (block.q, block.k, block.v, block.bias), options


def choice_for(block: Block) -> str:
    tensors, options = _arguments(block)
    try:
        with without_autocast(block.q):
            choice = SDPBackend(torch._fused_sdp_choice(*tensors, **options))
    except NotImplementedError:  # torch offers no way to ask on this device
        return f"its {block.q.device.type} kernel"
    name = choice.name.lower().removesuffix("_attention")
    if name == "flash" and block.q.is_cuda and replacement():
        return f"flash replaced by {replacement()}"
    return name


PROVIDER = Provider(
    "torch-sdpa", SdpaKernel.capabilities, functools.cache(lambda: SdpaKernel("torch-sdpa"))
)
