"""What every kernel that we did not write needs around it to keep hotshoe's contract."""

import functools
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from hotshoe import _torch
from hotshoe.core import modes
from hotshoe.core.call import Call, Forward, Result
from hotshoe.core.capabilities import unsupported
from hotshoe.core.errors import UnsupportedError
from hotshoe.core.padding import Spans
from hotshoe.core.validation import accumulation_dtype
from hotshoe.providers import reference
from hotshoe.providers.base import Kernel
from hotshoe.providers.gradients import dropped_lse_gradient, refuse_create_graph, refuse_if

# Calls with nothing to compute crash several kernels, so they never reach one.
FOR_EMPTY_CALLS = reference.PROVIDER.load()


class ForeignKernel(Kernel):
    lse_gradient = False
    guards_own_gradients = False  # whether `plan` refuses second and forward derivatives

    @abstractmethod
    def plan(self, call: Call, spans: Spans | None) -> Forward:
        """`prepare` for a call that has queries and keys, without the guards of its gradients."""

    def forward(self, call: Call) -> Result:
        return self.prepare(call)(call)

    def prepare(self, call: Call, spans: Spans | None = None) -> Forward:
        if is_empty(call):
            return FOR_EMPTY_CALLS.forward
        attend = self.plan(call, spans)
        if call.dropout_p and torch.compiler.is_compiling():
            attend = functools.partial(_unlike_its_twin, attend)
        if not call.needs_gradients():
            return attend
        return lambda call: self._guarded(call, *attend(call))

    def _guarded(self, call: Call, out: Tensor, lse: Tensor | None) -> Result:
        compiling = torch.compiler.is_compiling()
        if not modes.requires_grad(out):
            reason = unsupported("gradients", call.request())
            raise UnsupportedError(f"{self.build} has no backward pass", [reason])
        if lse is not None and not self.lse_gradient:
            guard: Any = _CompiledLseGuard if compiling else _LseGuard
            out, lse = guard.apply(out, lse.detach())
        if not compiling and not self.guards_own_gradients:
            for result in (out, lse) if self.lse_gradient and lse is not None else (out,):
                result.register_hook(refuse_create_graph)
        return out, lse


def _unlike_its_twin(attend: Forward, call: Call) -> Result:
    """torch.compile merges two equal calls even if they are random, but not two draws."""
    always = torch.rand((), device=call.q.device) < 2
    return attend(call._replace(q=torch.where(always, call.q, 0.0)))


def is_empty(call: Call) -> bool:
    return call.q.numel() == 0 or call.k.numel() == 0


def aligned(tensor: Tensor) -> Tensor:
    """Kernels read 16 bytes at a time along the last dimension, and few check that they may."""
    # torch's own kernels return garbage for a tensor of zeros that has no memory.
    starts_aligned = torch.compiler.is_compiling() or (
        tensor.storage_offset() % 8 == 0 and not _torch.is_zero_tensor(tensor)
    )
    if starts_aligned and (has_aligned_rows(tensor) or _is_plainly_contiguous(tensor)):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def has_aligned_rows(tensor: Tensor) -> bool:
    fits = tensor.stride(-1) == 1
    for step in tensor.stride()[:-1]:
        fits = fits and step != 0 and step % 8 == 0
    return fits


def _is_plainly_contiguous(tensor: Tensor) -> bool:
    return tensor.stride(-1) == 1 and tensor.is_contiguous()


def without_hidden_nan(call: Call) -> Call:
    """On a CPU, zero the keys that `key_mask` hides if any might not be finite.

    A kernel that takes a mask gives them a weight of 0, and 0 times NaN is NaN. Elsewhere they stay
    as they are, as in stock SDPA: a look would synchronise, and zeroing would copy K and V.
    """
    if call.key_mask is None or not call.k.is_cpu:
        return call
    if modes.can_read(call.k) and (call.k.detach().sum() + call.v.detach().sum()).isfinite():
        return call
    k, v = (torch.where(call.key_mask[:, :, None, None], it, 0.0) for it in (call.k, call.v))
    return call._replace(k=k, v=v)


def with_empty_rows(call: Call, lse: Tensor, empty: Tensor) -> Tensor:
    """Providers mark a row that sees no key with +inf, -inf, 0 or the sink, and 0 is a legal LSE.

    So `empty`, which broadcasts to `lse`, comes from lengths and masks and never from values.
    """
    lse = lse.to(accumulation_dtype(call.q.dtype))
    if call.sinks is None:
        return lse.masked_fill(empty, -torch.inf)
    return torch.where(empty, call.sinks.to(lse.dtype).unsqueeze(-1), lse)


class _LseGuard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        return out.detach(), lse.detach()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor | None) -> tuple[Tensor, None]:
        if d_lse is not None:
            raise dropped_lse_gradient()
        return d_out, None


class _CompiledLseGuard(torch.autograd.Function):
    """Compiled code receives zeros for an unused LSE, so it has to look at the values."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        return out.clone(), lse.clone()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor, None]:
        return _unless_lse_gradient(d_out, d_lse), None


@torch.library.custom_op("hotshoe::unless_lse_gradient", mutates_args=())
def _unless_lse_gradient(d_out: Tensor, d_lse: Tensor) -> Tensor:
    refuse_if(d_lse.any(), dropped_lse_gradient())
    return d_out.clone(memory_format=torch.contiguous_format)


@_unless_lse_gradient.register_fake
def _(d_out: Tensor, d_lse: Tensor) -> Tensor:
    return d_out.new_empty(d_out.shape)
