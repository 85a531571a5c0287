"""`torch-efficient` and `torch-cudnn`: two of the kernels behind SDPA, called directly."""

import functools

import torch
from torch import Tensor

from hotshoe.core.capabilities import Capabilities
from hotshoe.core.host import Host
from hotshoe.core.request import NO_WINDOW, Feature, Request
from hotshoe.providers.base import Provider
from hotshoe.providers.builtin import masked
from hotshoe.providers.builtin.masked import Block
from hotshoe.providers.flash import HALVES


class _FusedKernel(masked.MaskedKernel):
    def is_fast(self, request: Request, host: Host) -> bool:
        """It reads every score's mask, where `torch-flex` skips the hidden blocks."""
        return request.mask is None and request.window_size == NO_WINDOW


class EfficientKernel(_FusedKernel):
    build = f"torch {torch.__version__}, memory-efficient"
    capabilities = Capabilities(
        devices=("cuda",),
        dtypes=(*HALVES, "float32"),
        features=masked.FEATURES,
        rules=(masked.exact_mask, masked.repeatable_backward, masked.bfloat16_from_ampere),
        nvidia=("5.0+",),
        head_dim_step=8,
    )

    def launch(self, block: Block, with_lse: bool) -> tuple[Tensor, Tensor | None]:
        q, k, v = masked.with_all_heads(block)[:3]
        out, lse, _, _ = torch.ops.aten._scaled_dot_product_efficient_attention(
            q, k, v, masked.padded_bias(block), with_lse, 0.0, block.is_causal, scale=block.scale
        )
        return out, lse[..., : q.shape[2]] if with_lse else None  # padded to a multiple of 32


class CudnnKernel(_FusedKernel):
    build = f"torch {torch.__version__}, cuDNN"
    capabilities = Capabilities(
        devices=("cuda",),
        dtypes=HALVES,
        features=masked.FEATURES - {Feature.MASK_GRADIENTS},
        max_head_dim=128,
        rules=(masked.exact_mask, masked.repeatable_backward),
        nvidia=("8.0+",),
        rocm=False,
        head_dim_step=8,
    )

    def launch(self, block: Block, with_lse: bool) -> tuple[Tensor, Tensor | None]:
        if block.k.shape[2] == 1:
            block = _with_a_hidden_key(block)
        q, k, v = block[:3]
        bias = masked.padded_bias(block)
        out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            q, k, v, bias, with_lse, 0.0, block.is_causal, False, scale=block.scale
        )
        return out, lse.reshape(q.shape[:3]) if with_lse else None  # it has a trailing 1


def _with_a_hidden_key(block: Block) -> Block:
    """cuDNN has no kernel for a single key."""
    pad = torch.nn.functional.pad
    bias = block.q.new_zeros(1, 1, 1, 1) if block.bias is None else block.bias
    k, v = (pad(tensor, (0, 0, 0, 1)) for tensor in (block.k, block.v))
    return block._replace(k=k, v=v, bias=pad(bias, (0, 1), value=-torch.inf), is_causal=False)


def _provider(name: str, kind: type[_FusedKernel]) -> Provider:
    return Provider(name, kind.capabilities, functools.cache(lambda: kind(name)))


PROVIDERS = (_provider("torch-cudnn", CudnnKernel), _provider("torch-efficient", EfficientKernel))
