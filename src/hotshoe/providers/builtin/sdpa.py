"""`torch-sdpa`: whichever kernel `scaled_dot_product_attention` picks, on any device."""

import functools
from operator import index
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from hotshoe import _torch
from hotshoe.core import modes
from hotshoe.core.call import Call, Forward, Result
from hotshoe.core.capabilities import Capabilities
from hotshoe.core.modes import without_autocast
from hotshoe.core.options import NO_WINDOW, features
from hotshoe.core.padding import Spans
from hotshoe.providers import foreign
from hotshoe.providers.base import Provider
from hotshoe.providers.builtin import blocks, masked
from hotshoe.providers.builtin.blocks import Block, Masking
from hotshoe.providers.builtin.flash import replacement

_USUAL_LENGTH = 128


class SdpaKernel(masked.MaskedKernel):
    build = f"torch {torch.__version__}"
    capabilities = Capabilities(
        devices=None,
        dtypes=("bfloat16", "float16", "float32", "float64"),
        features=features(
            "packed gqa causal window key_mask bool_mask float_mask deterministic "
            "gradients value_dim mask_gradients dropout"
        ),
        rules=(masked.exact_mask, masked.repeatable_backward),
    )

    def launch(self, block: Block, with_lse: bool) -> Result:
        tensors, options = _arguments(block)
        with _torch.without_function_modes():  # or an attached module would take this call too
            return torch.ops.aten.scaled_dot_product_attention.default(*tensors, **options), None

    def fitted(self, masking: Masking, call: Call) -> Masking:
        if call.q.is_cpu:
            return blocks.keeping_nan(masking, call)
        return super().fitted(masking, call) if call.q.is_cuda else masking

    def zeroes_empty_rows(self, call: Call) -> bool:
        return call.q.is_cpu

    def plan(self, call: Call, spans: Spans | None) -> Forward:
        return _MATH.plan(call, spans) if _transforms_math(call) else super().plan(call, spans)

    def needs_op(self, call: Call) -> bool:
        return not _transforms_math(call) and super().needs_op(call)

    def build_for(self, call: Call) -> str:
        unread = call.packing is not None and not modes.has_values(call.q)
        if unread or torch.compiler.is_compiling() or modes.is_transformed():
            return f"{self.build}, {_likely_choice(call)}"
        parts = (part for part in blocks.parts(call) if not foreign.is_empty(part.call))
        chosen = sorted({choice_for(self.block_of(part)) for part in parts})
        return f"{self.build}, {' and '.join(chosen) or 'no kernel'}"

    def build_now(self, traced: str) -> str:
        return f"{self.build}, {traced.partition(', ')[2]}"


class _MathKernel(masked.MaskedKernel):
    """SDPA's own choice goes wrong under `vmap`, where a mask hides that it needs a gradient."""

    def launch(self, block: Block, with_lse: bool) -> Result:
        tensors, options = _arguments(block)
        return _torch.math_attention(*tensors, **options)[0], None

    def fitted(self, masking: Masking, call: Call) -> Masking:
        return masking


_MATH = _MathKernel()


def _transforms_math(call: Call) -> bool:
    """Whether a transform is over SDPA's `math` kernel, which is plain torch and needs no op."""
    return call.packing is None and modes.is_transformed() and _likely_choice(call) == "math"


def _likely_choice(call: Call) -> str:
    """SDPA's choice for blank tensors, where this call's own are traced or wrapped."""
    sizes = [index(n) for t in (call.q, call.k, call.v) for n in t.shape[-2:]]
    gradients = call.needs_gradients()
    facts = (
        _has_bias(call),
        gradients,
        gradients and modes.requires_grad(call.mask),
        call.dropout_p,
    )
    return _choice_for_blanks(call.q.device, call.q.dtype, *facts, *sizes)


@_torch.constant
def _choice_for_blanks(
    device: torch.device,
    dtype: torch.dtype,
    has_bias: bool,
    gradients: bool,
    mask_gradients: bool,
    dropout_p: float,
    *sizes: int,
) -> str:
    """Ask SDPA about empty tensors. `sizes` are the heads and the head size of q, k and v."""

    def blank(heads: int, size: int, trained: bool) -> Tensor:
        shape = (1, heads, _USUAL_LENGTH, size)
        return torch.empty(shape, device=device, dtype=dtype, requires_grad=trained)

    with _torch.without_transforms():
        q, k, v = (blank(sizes[n], sizes[n + 1], gradients) for n in (0, 2, 4))
        bias = blank(1, _USUAL_LENGTH, mask_gradients) if has_bias else None
        return choice_for(Block(q, k, v, bias, False, 1.0, dropout_p))


def _has_bias(call: Call) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true as is_known

    queries, keys = call.q.shape[-3], call.k.shape[-3]
    if call.causal and not (is_known(queries == 1) or is_known(queries == keys)):
        return True
    return call.key_mask is not None or call.mask is not None or call.window_size != NO_WINDOW


def _arguments(block: Block) -> tuple[tuple[Any, ...], dict[str, Any]]:
    # Grouped heads send SDPA to its quadratic kernel, unless a flash kernel can take the call.
    is_half = block.q.dtype in (torch.bfloat16, torch.float16)
    if not (block.q.is_cpu or (block.q.is_cuda and is_half and block.bias is None)):
        block = blocks.ungrouped(block)
    grouped = bool(block.q.shape[1] != block.k.shape[1])
    options = dict(is_causal=block.is_causal, scale=block.scale, enable_gqa=grouped)
    return (block.q, block.k, block.v, block.bias, block.dropout_p), options


def choice_for(block: Block) -> str:
    tensors, options = _arguments(block)
    try:
        with without_autocast(block.q):
            choice = SDPBackend(_torch.sdpa_choice(*tensors, **options))
    except NotImplementedError:  # torch offers no way to ask on this device
        return f"its {block.q.device.type} kernel"
    name = choice.name.lower().removesuffix("_attention")
    if name == "flash" and block.q.is_cuda and replacement():
        return f"flash replaced by {replacement()}"
    return name


PROVIDER = Provider("torch-sdpa", SdpaKernel.capabilities, functools.cache(SdpaKernel))
