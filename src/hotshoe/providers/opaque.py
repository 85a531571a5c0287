"""Kernels that bring their own backward pass, and join autograd through hotshoe's ops."""

from abc import abstractmethod

import torch
from torch import Tensor
from torch.autograd import profiler

from hotshoe.core import modes
from hotshoe.core.call import Call
from hotshoe.providers import ops
from hotshoe.providers.base import Kernel


class OpaqueKernel(Kernel):
    """Subclasses supply `compute` and `backward_for_op`, with contiguous results."""

    def __init__(self, provider: str) -> None:
        self._provider = provider

    @abstractmethod
    def compute(self, call: Call) -> tuple[Tensor, Tensor | None]:
        """`out`, and `lse` if it is asked for, from real tensors and outside autograd."""

    def forward(self, call: Call) -> tuple[Tensor, Tensor | None]:
        if not torch.compiler.is_compiling() and _is_unobserved(call):
            return self.compute(call)
        return ops.attention(call, self._provider)

    def needs_op(self, call: Call) -> bool:
        return False  # `forward` takes the op wherever it is needed

    def forward_for_op(self, call: Call) -> tuple[Tensor, Tensor]:
        out, lse = self.compute(call._replace(return_lse=True))
        assert lse is not None
        return out, lse


def _is_unobserved(call: Call) -> bool:
    """Whether nothing in torch needs to see the op, which costs more than a small call."""
    return (
        type(call.q) is type(call.k) is type(call.v) is Tensor
        and (call.mask is None or type(call.mask) is Tensor)
        and (call.key_mask is None or type(call.key_mask) is Tensor)
        and (call.sinks is None or type(call.sinks) is Tensor)
        and not modes.is_transformed()
        and not call.needs_gradients()
        and not call.q.is_meta
        and not profiler._is_profiler_enabled
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._is_tracing()
    )
