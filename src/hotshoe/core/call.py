"""A validated call, in the one form that every provider receives."""

import contextlib
from operator import index
from typing import NamedTuple

import torch
from torch import Tensor

from hotshoe.core import modes
from hotshoe.core.request import NO_WINDOW, Hints, Request

_FEW_QUERIES = 16
DTYPE_NAMES = {
    torch.bfloat16: "bfloat16",
    torch.float16: "float16",
    torch.float32: "float32",
    torch.float64: "float64",
    torch.bool: "bool",
}


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of LSE for inputs of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def may_autocast(tensor: Tensor) -> bool:
    """A quick test. torch's own overlooks Apple's GPUs."""
    return torch._C._is_any_autocast_enabled() or tensor.is_mps


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """A call's inputs have been cast already, and float64 ones must stay as they are."""
    if may_autocast(tensor) and not tensor.is_meta:
        return torch.autocast(tensor.device.type, enabled=False)
    return contextlib.nullcontext()


class Packing(NamedTuple):
    """Checked int32 offsets on q's device, and upper bounds on the sequences' lengths."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


class Call(NamedTuple):
    """Tensors are (B, L, H, D), or (T, H, D) when `packing` is set. Strides are arbitrary.

    It has no properties, because torch 2.9 cannot compile those of a NamedTuple.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    packing: Packing | None = None
    key_mask: Tensor | None = None  # bool (B, Lk)
    mask: Tensor | None = None  # bool or float; four dimensions, each full or 1
    sinks: Tensor | None = None  # (H,)
    causal: bool = False
    softmax_scale: float | None = None
    window_size: tuple[int, int] = NO_WINDOW  # -1 is unlimited
    softcap: float = 0.0  # 0 is off
    return_lse: bool = False
    deterministic: bool = False

    def scale(self) -> float:
        if self.softmax_scale is None:
            return float(index(self.q.shape[-1]) ** -0.5)
        return self.softmax_scale

    def band(self) -> tuple[int, int]:
        """The window with causality folded in."""
        left, right = self.window_size
        return left, 0 if self.causal else right

    def needs_gradients(self) -> bool:
        if not torch.is_grad_enabled():
            return False
        if modes.is_transformed():
            return any(map(modes.requires_grad, (self.q, self.k, self.v, self.sinks, self.mask)))
        return (
            self.q.requires_grad
            or self.k.requires_grad
            or self.v.requires_grad
            or (self.sinks is not None and self.sinks.requires_grad)
            or (self.mask is not None and self.mask.requires_grad)
        )

    def has_few_queries(self) -> bool:
        """A length that torch.compile keeps symbolic counts as many, so that it needs no guard."""
        longest = self.q.shape[1] if self.packing is None else self.packing.max_seqlen_q
        if torch.compiler.is_compiling():
            from torch.fx.experimental.symbolic_shapes import statically_known_true

            return statically_known_true(longest <= _FEW_QUERIES)
        return longest <= _FEW_QUERIES

    def hints(self) -> Hints:
        return Hints(self.has_few_queries(), modes.allows_cudnn(), torch.compiler.is_compiling())

    def empty_out(self) -> Tensor:
        shape, value_dim = self.q.shape, self.v.shape[-1]
        if shape[-1] == value_dim:  # the quicker way, which counts in small calls
            return torch.empty_like(self.q, memory_format=torch.contiguous_format)
        return self.q.new_empty((*shape[:-1], value_dim))

    def empty_lse(self) -> Tensor:
        *batch, length, heads, _ = self.q.shape
        return self.q.new_empty((*batch, heads, length), dtype=accumulation_dtype(self.q.dtype))

    def request(self) -> Request:
        q, sinks, mask = self.q, self.sinks, self.mask
        q_shape, v_shape = q.shape, self.v.shape
        gradients = self.needs_gradients()
        # `index` turns the symbolic sizes of torch.compile into constants.
        return Request(
            "cpu" if q.is_cpu else str(q.device),
            DTYPE_NAMES[q.dtype],
            index(q_shape[-2]),
            index(v_shape[-2]),
            index(q_shape[-1]),
            index(v_shape[-1]),
            self.packing is not None,
            self.causal,
            self.softmax_scale,
            self.window_size,
            self.softcap,
            None if sinks is None else DTYPE_NAMES[sinks.dtype],
            self.key_mask is not None,
            None if mask is None else DTYPE_NAMES[mask.dtype],
            self.return_lse,
            self.deterministic,
            gradients,
            gradients and modes.requires_grad(sinks),
            gradients and modes.requires_grad(mask),
            False,
            self.deterministic and modes.demands_determinism(),
        )


class Gradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None = None
    mask: Tensor | None = None
