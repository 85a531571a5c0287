"""Kernels that bring their own backward pass, and join autograd through hotshoe's ops."""

from abc import abstractmethod

import torch
from torch import Tensor

from hotshoe import _torch
from hotshoe.core import modes
from hotshoe.core.blocks import BlockMap
from hotshoe.core.call import Call, Forward, Result
from hotshoe.core.layout import Packing
from hotshoe.core.padding import Spans
from hotshoe.providers import ops
from hotshoe.providers.base import Kernel

# A field of any other type, such as a fake tensor, sends the call through the op.
_PLAIN_TYPES = {Tensor, torch.nn.Parameter, Packing, BlockMap, type(None), bool, int, float, tuple}


class OpaqueKernel(Kernel):
    """Subclasses supply `compute` and `backward_for_op`, with contiguous results."""

    def __init__(self, provider: str) -> None:
        self._provider = provider

    @abstractmethod
    def compute(self, call: Call) -> Result:
        """Run the kernel on real tensors, outside autograd."""

    def repeater(self, call: Call) -> Forward:
        """`compute` for calls with this one's signature."""
        return self.compute

    def forward(self, call: Call) -> Result:
        if torch.compiler.is_compiling() or not _is_plain(call) or _is_observed():
            return ops.attention(call, self._provider)
        return self.compute(call)

    def prepare(self, call: Call, spans: Spans | None = None) -> Forward:
        if not _is_plain(call):
            return self.forward
        compute = self.repeater(call)
        return lambda call: ops.attention(call, self._provider) if _is_observed() else compute(call)

    def needs_op(self, call: Call) -> bool:
        return False  # `forward` takes the op wherever it is needed

    def forward_for_op(self, call: Call) -> tuple[Tensor, Tensor]:
        out, lse = self.compute(call._replace(return_lse=True))
        assert lse is not None
        return out, lse

    def unrounded_out(self, call: Call) -> Tensor:
        """A half-precision call's `out` in float32, for the gradient of its mask.

        The rounding of `out` would reach that gradient in full, and outweigh all other errors.
        """
        q, k, v = (tensor.float() for tensor in call[:3])
        return self.compute(call._replace(q=q, k=k, v=v, return_lse=False))[0]


def _is_plain(call: Call) -> bool:
    """Whether torch can do without the op, which takes longer than a small call."""
    return (
        _PLAIN_TYPES.issuperset(map(type, call))
        and not modes.is_transformed()
        and not (torch.is_grad_enabled() and call.requires_grad())
        and not call.q.is_meta
        and not _torch.is_jit_tracing()
    )


def _is_observed() -> bool:
    return _torch.is_profiling() or _torch.dispatch_mode_count() > 0
