"""`torch-cudnn`: the cuDNN kernel behind SDPA, called directly."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from hotshoe import _torch
from hotshoe.core.capabilities import Capabilities, unsupported
from hotshoe.core.errors import Reason
from hotshoe.core.host import Host
from hotshoe.core.options import ANOTHER_PROVIDER, features
from hotshoe.core.request import Hints, Request
from hotshoe.providers import loading
from hotshoe.providers.base import Provider
from hotshoe.providers.builtin import blocks, masked
from hotshoe.providers.builtin.blocks import Block
from hotshoe.providers.flash.dialect import HALVES

_LARGEST_BATCH = 65535


def _is_at_least(host: Host, version: int) -> bool:
    return host.cudnn is None or host.cudnn >= version


def _is_hopper_or_blackwell(host: Host) -> bool:
    return host.capability is not None and host.capability[0] in (9, 10)


def is_stocks_first_choice(host: Host) -> bool:
    """Whether SDPA tries cuDNN before its flash kernel, where it is about twice as fast."""
    is_trusted = _is_at_least(host, 91501) or loading.is_older(host.torch, "2.10.0.dev0")
    return _is_hopper_or_blackwell(host) and is_trusted and not host.deprioritizes_cudnn


def _by_version(request: Request, host: Host) -> Iterator[Reason]:
    if not _is_at_least(host, 90000):
        yield Reason(
            "not-installed", "this provider needs cuDNN 9 or newer", "let backend='auto' choose"
        )
        return
    if request.gradients and not _is_at_least(host, 91501):
        fault = "before cuDNN 9.15.1, whose backward pass fails at lengths not divisible by 128"
        yield unsupported("gradients", request, fault)
    sizes = request.head_dim, request.value_dim
    is_deepseeks = sizes == (192, 128) and _is_at_least(host, 91100)
    is_wide = _is_at_least(host, 92201) and (sizes == (256, 256) or not request.gradients)
    if max(sizes) > 128 and not (_is_hopper_or_blackwell(host) and (is_deepseeks or is_wide)):
        message = (
            f"q and v have head sizes {sizes[0]} and {sizes[1]}, and cuDNN takes up to 128; on "
            f"9.0 and 10.x also 192 and 128 from cuDNN 9.11, and 256 after cuDNN 9.22"
        )
        yield Reason("unsupported-head-dim", message, ANOTHER_PROVIDER)


def _unrepeatable(request: Request, host: Host) -> Iterator[Reason]:
    if request.deterministic and request.gradients:
        yield unsupported("deterministic", request, "with gradients")


def _coarse_dropout(request: Request, host: Host) -> Iterator[Reason]:
    if request.dropout_p * 16 % 1:  # it would round the rate, and not the gain
        yield unsupported("dropout", request, "unless it is a multiple of 1/16")


class CudnnKernel(masked.MaskedKernel):
    build = f"torch {torch.__version__}, cuDNN"
    capabilities = Capabilities(
        devices=("cuda",),
        dtypes=HALVES,
        features=features(
            "packed gqa causal window key_mask bool_mask float_mask deterministic "
            "gradients value_dim lse dropout"
        ),
        max_head_dim=256,
        rules=(masked.exact_mask, _unrepeatable, _by_version, _coarse_dropout),
        nvidia=("8.0+",),
        rocm=False,
        head_dim_step=8,
    )

    def is_fast(self, request: Request, host: Host, hints: Hints) -> bool:
        """cuDNN builds a plan for each new length: at each decoding step and for each sequence."""
        replans = hints.few_queries or request.packed
        # Stock SDPA passes over it too, if it is switched off or torch demands determinism.
        is_allowed = hints.allows_cudnn and not request.deterministic_algorithms
        # Causality with padding or past keys is a full mask here, and FlashAttention needs none.
        has_past_keys = hints.has_past_keys and request.mask is None and not request.key_mask
        writes_causality = has_past_keys or (hints.is_padded and request.causal)
        wastes = masked.reads_hidden_scores(request) or writes_causality
        return is_allowed and not replans and not wastes

    def launch(self, block: Block, with_lse: bool) -> tuple[Tensor, Tensor | None]:
        if _needs_another_key(block):
            block = _with_a_hidden_key(block)
        q, k, v, bias = *block[:3], blocks.full_bias(block)
        if len(q) > _LARGEST_BATCH:
            return self._launch_in_halves(block._replace(bias=bias), with_lse)
        out, lse, *_ = _torch.cudnn_attention(
            q, k, v, bias, with_lse, block.dropout_p, block.is_causal, False, scale=block.scale
        )
        return out, lse.reshape(q.shape[:3]) if with_lse else None  # it has a trailing 1

    def _launch_in_halves(self, block: Block, with_lse: bool) -> tuple[Tensor, Tensor | None]:
        results = []
        for half in (slice(len(block.q) // 2), slice(len(block.q) // 2, None)):
            q, k, v, bias = (None if tensor is None else tensor[half] for tensor in block[:4])
            results.append(self.launch(block._replace(q=q, k=k, v=v, bias=bias), with_lse))  # type: ignore[arg-type]
        outs, lses = zip(*results, strict=True)
        return torch.cat(outs), torch.cat(lses) if with_lse else None


def _needs_another_key(block: Block) -> bool:
    """cuDNN has no kernel for a single key.

    And under a mask, its backward pass gives NaN for a row whose LSE is below -88 if the last tile
    of 128 keys is exactly half full (pytorch/pytorch#196678).
    """
    keys = block.k.shape[2]
    trains = torch.is_grad_enabled() and block.q.requires_grad
    return keys == 1 or (trains and block.bias is not None and keys % 128 == 64)


def _with_a_hidden_key(block: Block) -> Block:
    bias = block.q.new_zeros(1, 1, 1, 1) if block.bias is None else block.bias
    bias = pad(bias.expand(-1, -1, -1, block.k.shape[2]), (0, 1), value=-torch.inf)
    k, v = (pad(tensor, (0, 0, 0, 1)) for tensor in (block.k, block.v))
    return block._replace(k=k, v=v, bias=blocks.aligned_bias(bias, k.shape[2]), is_causal=False)


PROVIDER = Provider("torch-cudnn", CudnnKernel.capabilities, functools.cache(CudnnKernel))
