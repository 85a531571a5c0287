"""`cpu`: hotshoe's own kernel. The C++ is in csrc/ and knows nothing of torch."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from hotshoe.core.call import Call, Gradients
from hotshoe.core.capabilities import Capabilities
from hotshoe.core.environment import forced_isa
from hotshoe.core.errors import InputError, Reason, UnavailableError
from hotshoe.core.host import Host
from hotshoe.core.request import Feature, Request
from hotshoe.providers.base import Provider
from hotshoe.providers.opaque import OpaqueKernel, sink_gradient

CAPABILITIES = Capabilities(
    devices=("cpu",),
    dtypes=("bfloat16", "float16", "float32"),
    features=frozenset(Feature) - {Feature.MASK_GRADIENTS},
    max_head_dim=1024,
)
_EXTENSION = "hotshoe._cpu"
_FASTER_THAN_TORCH = ("avx512bf16", "avx512", "avx2")  # measured: docs/performance.md
_REBUILD = (
    "install GCC 11 or Clang 14 or newer, then reinstall hotshoe from its source with "
    "`pip install --force-reinstall --no-deps --no-cache-dir .`"
)


class CpuKernel(OpaqueKernel):
    capabilities = CAPABILITIES

    def __init__(self, isa: str) -> None:
        super().__init__(f"cpu-{isa}")
        self.build = isa
        extension = _extension()
        self.native = extension.Kernel(isa)
        self._native_call = extension.Call

    def compute(self, call: Call) -> tuple[Tensor, Tensor | None]:
        out = call.empty_out()
        lse = call.empty_lse() if call.return_lse else None
        self.native.forward(
            self._native_call(*_arguments(call)),
            to_dlpack(out),
            None if lse is None else to_dlpack(lse),
            torch.get_num_threads(),  # OpenMP's own count follows torch only in the main thread
        )
        return out, lse

    def backward(
        self, call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None = None
    ) -> Gradients:
        dtype = call.q.dtype
        dq = call.q.new_empty(call.q.shape)
        dk, dv = (t.new_zeros(t.shape, dtype=torch.float32) for t in (call.k, call.v))
        delta = call.empty_lse().zero_()  # the kernel adds sum(out * d_out)
        if d_lse is not None:
            delta -= d_lse.detach()
        self.native.backward(
            self._native_call(*_arguments(call)),
            _rows("out", out.to(dtype)),
            _array("lse", lse),
            _rows("d_out", d_out.to(dtype)),
            *map(to_dlpack, (delta, dq, dk, dv)),
            torch.get_num_threads(),
        )
        d_sinks = None if call.sinks is None else sink_gradient(call.sinks, lse, delta)
        return Gradients(dq, dk.to(dtype), dv.to(dtype), d_sinks)

    def is_fast(self, request: Request, host: Host) -> bool:
        return self.build in _FASTER_THAN_TORCH or forced_isa() is not None


def _arguments(call: Call) -> tuple[object, ...]:
    q, k, v, packing, key_mask, mask, sinks = call[:7]
    return (
        _rows("q", q),
        _rows("k", k),
        _rows("v", v),
        None if packing is None else _array("cu_seqlens_q", packing.cu_seqlens_q),
        None if packing is None else _array("cu_seqlens_k", packing.cu_seqlens_k),
        None if key_mask is None else _array("key_mask", key_mask),
        None if mask is None else _array("mask", mask),
        None if sinks is None else _array("sinks", sinks.float()),
        call.scale,
        *call.band,
        call.softcap,
    )


def _rows(name: str, tensor: Tensor) -> object:
    """Any strides are read in place, except within a head."""
    if tensor.stride(-1) != 1:
        _check_storage(name, tensor)
        tensor = tensor.contiguous()
    return _array(name, tensor)


def _array(name: str, tensor: Tensor) -> object:
    _check_storage(name, tensor)
    if tensor.is_neg() or tensor._is_zerotensor():  # lazy: their memory does not hold their values
        tensor = tensor.clone()
    return to_dlpack(tensor)


def _check_storage(name: str, tensor: Tensor) -> None:
    """Sharding libraries shrink storage under a live tensor, and torch does not check."""
    held = tensor.untyped_storage().nbytes()
    reach = tensor.numel()
    if reach and not tensor.is_contiguous():
        reach = 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
    needed = (tensor.storage_offset() + reach) * tensor.itemsize
    if reach and needed > held and not tensor._is_zerotensor():
        raise InputError(
            f"{name} needs {needed} bytes, and its storage holds {held}: was it freed?"
        )


def _extension() -> Any:
    try:
        return importlib.import_module(_EXTENSION)
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == _EXTENSION:
            message = "it was not built: the install found no C++ compiler"
            reason = Reason("not-built", message, _REBUILD)
        else:
            reason = Reason("import-failed", f"it will not load: {error}", _REBUILD)
        raise UnavailableError("hotshoe's CPU kernel is unavailable", [reason]) from error


def instruction_sets() -> tuple[str, ...]:
    """Those that this processor runs, best first."""
    return tuple(_extension().instruction_sets())


def load() -> CpuKernel:
    available, forced = instruction_sets(), forced_isa()
    isa = available[0] if forced is None else forced.lower()
    if isa not in available:
        reason = Reason(
            "cpu-isa-unsupported",
            f"HOTSHOE_CPU_ISA is {forced!r}, and this processor runs {', '.join(available)}",
            "unset HOTSHOE_CPU_ISA, or set it to one of those",
        )
        raise UnavailableError("hotshoe's CPU kernel is unavailable", [reason])
    return _kernel_for(isa)


_kernel_for = functools.cache(CpuKernel)

PROVIDER = Provider("cpu", "hotshoe's own kernel", CAPABILITIES, load, embedded=True)
