"""`torch-flash`: torch's FlashAttention 2 on a GPU, and its own flash kernel on a CPU."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
import torch.nn.attention
from torch import Tensor

from hotshoe import _torch
from hotshoe.core.call import Call, Forward, Gradients, Result
from hotshoe.core.capabilities import Capabilities, unsupported
from hotshoe.core.errors import Reason, UnavailableError
from hotshoe.core.host import Host
from hotshoe.core.options import features
from hotshoe.core.padding import Spans
from hotshoe.core.request import Hints, Request
from hotshoe.providers import fa2
from hotshoe.providers.base import Kernel, Provider
from hotshoe.providers.builtin import blocks, cuda_flash, masked
from hotshoe.providers.builtin.blocks import Block, Masking
from hotshoe.providers.flash.kernel import FlashKernel

_BUILD = f"torch {torch.__version__}, flash"


class _CpuKernel(masked.MaskedKernel):
    build = _BUILD
    capabilities = Capabilities(
        devices=("cpu",),
        dtypes=("bfloat16", "float16", "float32", "float64"),
        features=features(
            "packed gqa causal window key_mask bool_mask float_mask deterministic gradients lse"
        ),
        rules=(masked.exact_mask,),
    )

    def fitted(self, masking: Masking, call: Call) -> Masking:
        return blocks.keeping_nan(masking, call)

    def zeroes_empty_rows(self, call: Call) -> bool:
        return True

    def launch(self, block: Block, with_lse: bool) -> Result:
        bias = None if block.bias is None else block.bias.detach()
        out, lse = _torch.cpu_flash_attention(
            *block[:3], 0.0, block.is_causal, attn_mask=bias, scale=block.scale
        )
        return out, lse


@_torch.constant
def replacement() -> str | None:
    """What `activate_flash_attention_impl` has put behind torch's CUDA flash ops, if anything."""
    current = getattr(torch.nn.attention, "current_flash_attention_impl", None)
    return None if current is None else current()


def _replaced(name: str) -> Reason:
    return Reason(
        "torch-flash-replaced",
        f"activate_flash_attention_impl has replaced torch's kernel with {name} in this process",
        "call torch.nn.attention.restore_flash_attention_impl(), or name that provider itself",
    )


def _takes_tables() -> bool:
    return "block_table" in _torch.schema_of(_torch.flash_attention)


def _gpu_limits(request: Request, host: Host) -> Iterator[Reason]:
    if name := replacement():
        yield _replaced(name)
    if torch.backends.cuda.is_built() and not torch.backends.cuda.is_flash_attention_available():
        message = "this build of torch was compiled without FlashAttention"
        yield Reason("not-installed", message, "let backend='auto' choose")
    if request.page_size and (host.rocm is not None or not _takes_tables()):
        yield unsupported("paged", request, "with a block_table, in this build of torch")
    major, minor = host.capability or (9, 0)
    little_shared_memory = major == 12 or (major == 8 and minor > 0)
    if request.gradients and little_shared_memory and 192 < request.head_dim <= 224:
        condition = f"at head size {request.head_dim} on compute capability {major}.{minor}"
        yield unsupported("gradients", request, condition)


# ROCm's kernel behind the same op takes no `seqused_k`.
_GPU = (
    replace(fa2.DIALECT, takes_seqused=torch.version.hip is None, has_random_ops=True)
    .with_limits(
        features=features(
            "packed gqa causal window key_mask lse deterministic gradients external_backward "
            "dropout paged"
        ),
        head_dim_step=8,
    )
    .with_rules(_gpu_limits, masked.repeatable_backward)
)


def _by_device(request: Request, host: Host) -> Iterator[Reason]:
    if request.device_type == "cpu":
        yield from _CpuKernel.capabilities.unsupported_reasons(request, host)
    elif request.device_type == "cuda":
        yield from _GPU.capabilities.unsupported_reasons(request, host)


class TorchFlashKernel(Kernel):
    build = _BUILD
    capabilities = Capabilities(
        devices=("cpu", "cuda"),
        dtypes=_CpuKernel.capabilities.dtypes,
        features=_CpuKernel.capabilities.features | _GPU.capabilities.features,
        rules=(_by_device,),
    )
    lse_gradient = False

    def __init__(self) -> None:
        self._cpu = _CpuKernel()
        self._gpu = FlashKernel(cuda_flash, _GPU, _BUILD)

    def forward(self, call: Call) -> Result:
        return self._for(call).forward(call)

    def prepare(self, call: Call, spans: Spans | None = None) -> Forward:
        prepared = self._for(call).prepare(call, spans)

        def forward(call: Call) -> Result:
            self._for(call)
            return prepared(call)

        return forward

    def backward(
        self, call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None = None
    ) -> Gradients:
        return self._for(call).backward(call, out, lse, d_out, d_lse)

    def needs_op(self, call: Call) -> bool:
        return self._cpu.needs_op(call) if call.q.is_cpu else super().needs_op(call)

    def bare_call(self, call: Call, spans: Spans | None = None) -> Callable[[], object] | None:
        return self._for(call).bare_call(call, spans)

    def is_fast(self, request: Request, host: Host, hints: Hints) -> bool:
        return request.device_type == "cpu" or self._gpu.is_fast(request, host, hints)

    def uses_spans(self, request: Request) -> bool:
        return request.device_type != "cpu"

    def value_dependent_reasons(self, request: Request, hints: Hints) -> tuple[Reason, ...]:
        is_cpu = request.device_type == "cpu"
        return () if is_cpu else self._gpu.value_dependent_reasons(request, hints)

    def _for(self, call: Call) -> Kernel:
        if call.q.is_cpu:
            return self._cpu
        if name := replacement():  # it can change after the choice was cached
            raise UnavailableError("torch-flash cannot run here", [_replaced(name)])
        return self._gpu


PROVIDER = Provider("torch-flash", TorchFlashKernel.capabilities, functools.cache(TorchFlashKernel))
