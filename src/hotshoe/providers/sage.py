"""`sage`: SageAttention 1 or 2, behind two functions of FlashAttention's shape.

Its functions ignore keywords that they do not know, so they get only those that they name. Its
packed function is never called: it centres K over all sequences together, and returns no LSE.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from hotshoe import _torch
from hotshoe.core import modes
from hotshoe.core.call import Call, Result
from hotshoe.core.capabilities import Capabilities
from hotshoe.core.errors import Reason, UnsupportedError
from hotshoe.core.host import best_device, detect_host
from hotshoe.core.options import features
from hotshoe.core.padding import Spans
from hotshoe.core.request import KEY_TILE, Hints, Request
from hotshoe.providers import loading, scaling
from hotshoe.providers.base import Provider
from hotshoe.providers.builtin.blocks import READS_OFFSETS
from hotshoe.providers.flash.dialect import HALVES, Dialect
from hotshoe.providers.flash.functions import defaults_of
from hotshoe.providers.flash.kernel import FlashKernel

CAPABILITIES = Capabilities(
    devices=("cuda",),
    dtypes=(*HALVES, "float32"),
    features=features("packed gqa value_dim causal key_mask lse deterministic"),
    max_head_dim=128,
    nvidia=("8.0+",),
).approximate(0.05)
# Version 1 has no LSE, and `key_mask` would leave it numbers of keys that it gets wrong.
_FIRST = replace(
    CAPABILITIES, features=CAPABILITIES.features - features("key_mask lse"), error=0.02
)

_Function = tuple[str, dict[str, str]]  # its name, and the keywords that it needs on this GPU
_PLAIN: _Function = ("sageattn", {})
_TRITON = "sageattn_qk_int8_pv_fp16_triton"  # only version 2 has it
# What version 2's `sageattn` runs on each GPU. We call it ourselves, since `sageattn` drops
# `smooth_k`. With that on, LSE is corrected in half precision, and fails for grouped heads.
_KERNELS: dict[tuple[int, int] | None, _Function] = {
    (8, 0): ("sageattn_qk_int8_pv_fp16_cuda", {}),
    (8, 6): (_TRITON, {}),
    (8, 9): ("sageattn_qk_int8_pv_fp8_cuda", {}),
    (9, 0): ("sageattn_qk_int8_pv_fp8_cuda_sm90", {}),
    (12, 0): ("sageattn_qk_int8_pv_fp8_cuda", {"qk_quant_gran": "per_warp"}),
    (12, 1): ("sageattn_qk_int8_pv_fp8_cuda", {"qk_quant_gran": "per_warp"}),
}
_KEYWORDS = {"tensor_layout", "is_causal", "sm_scale", "smooth_k"}
_VALUE_BITS = 9  # V is cast to float16, in which 64 weighted values are summed
_MOST_ELEMENTS = 2**31 - 1  # Triton's offsets are int32

_INSTALL = "`pip install sageattention==1.0.6`, or build version 2 from thu-ml/SageAttention"
_RAGGED = Reason(
    "unsupported-key-count",
    f"the keys are no multiple of {KEY_TILE}, and SageAttention 1 would weigh its own padding",
    "install SageAttention 2, or put an exact provider after it, as in backend='sage,auto'",
)
_TOO_LARGE = Reason(
    "unsupported-size",
    "q, k or v has 2**31 elements or more, past which SageAttention's offsets wrap around",
    "split the batch or the heads into several calls",
)


class SageKernel(FlashKernel):
    routes_by_length = False

    def __init__(self, module: ModuleType, version: str | None) -> None:
        self._sage, self._version = module, version
        self._is_first = not hasattr(module, _TRITON)
        limits = _FIRST if self._is_first else _second(module)
        dialect = Dialect(limits, zeroes_empty_rows=True, splits_keys=lambda host: False)
        functions = {loading.DENSE: self._batch, loading.VARLEN: self._pack}
        super().__init__(SimpleNamespace(**functions), dialect, self._build_on(best_device()))

    def build_for(self, call: Call) -> str:
        return self._build_on(str(call.q.device))

    def build_now(self, traced: str) -> str:
        return loading.build_text("sageattention", self._version, traced.rpartition(", ")[2])

    def length_reasons(self, request: Request, hints: Hints) -> tuple[Reason, ...]:
        return (_RAGGED,) if self._is_first and hints.has_ragged_keys else ()

    def value_dependent_reasons(self, request: Request, hints: Hints) -> tuple[Reason, ...]:
        ragged = (_RAGGED,) if self._is_first and not request.causal else ()
        return (*ragged, *super().value_dependent_reasons(request, hints))

    def bare_call(self, call: Call, spans: Spans | None = None) -> Callable[[], object] | None:
        is_aligned = not call.causal or call.q.shape[1] == call.k.shape[1]
        if call.packing is not None or call.key_mask is not None or not is_aligned:
            return None
        return self._bound(call.q, call.k, call.v, call.scale(), call.causal)

    def _build_on(self, device: str) -> str:
        name, _ = _PLAIN if self._is_first else _kernel_on(device)
        return loading.build_text("sageattention", self._version, name)

    def _bound(self, q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> partial[Any]:
        name, more = _PLAIN if self._is_first else _kernel_on(str(q.device))
        usual = dict(tensor_layout="NHD", is_causal=causal, sm_scale=scale, smooth_k=False)
        return partial(getattr(self._sage, name), q, k, v, **usual, **more)

    def _batch(
        self, q: Tensor, k: Tensor, v: Tensor,
        softmax_scale: float, causal: bool, return_lse: bool = False,
    ) -> Result:  # fmt: skip
        """Its causal kernels take only squares, so a call gains or loses its first queries."""
        queries, keys = q.shape[1], k.shape[1]
        is_whole = not self._is_first or keys % KEY_TILE == 0
        causal = causal and not (queries == 1 and is_whole)
        if not (causal or is_whole):
            raise UnsupportedError(f"{self.build} cannot attend to {keys} keys", [_RAGGED])
        if not causal or queries == keys:
            return self._attend(q, k, v, softmax_scale, causal, return_lse)
        q = pad(q, (0, 0, 0, 0, keys - queries, 0))
        out, lse = self._attend(q, k, v, softmax_scale, causal, return_lse)
        lse = None if lse is None else pad(lse, (queries - keys, 0), value=-math.inf)
        return pad(out, (0, 0, 0, 0, queries - keys, 0)), lse

    def _pack(
        self, q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
        softmax_scale: float, causal: bool, return_lse: bool = False,
    ) -> Result:  # fmt: skip
        if modes.is_capturing(q):
            raise UnsupportedError("this pack cannot go into a CUDA graph", [READS_OFFSETS])
        out = q.new_zeros(*q.shape[:2], v.shape[-1])
        lse = q.new_full(q.shape[1::-1], -math.inf, dtype=torch.float32) if return_lse else None
        spans = (pairwise(it) for it in torch.stack([cu_seqlens_q, cu_seqlens_k]).tolist())
        for (first, last), (start, end) in zip(*spans, strict=True):
            if first < last and start < end:
                own = q[None, first:last], k[None, start:end], v[None, start:end]
                own_out, own_lse = self._batch(*own, softmax_scale, causal, return_lse)
                out[first:last] = own_out[0]
                if lse is not None and own_lse is not None:
                    lse[:, first:last] = own_lse[0]
        return out, lse

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, return_lse: bool
    ) -> Result:
        """The kernel gets compact copies, so it can neither overwrite K nor misread a view."""
        width = 64 if max(q.shape[-1], v.shape[-1]) <= 64 else 128
        if any(it.shape[:-1].numel() * width > _MOST_ELEMENTS for it in (q, k)):
            raise UnsupportedError(f"{self.build} cannot index this call", [_TOO_LARGE])
        group = q.shape[2] // k.shape[2]
        mean = k.mean(1, keepdim=True, dtype=torch.float32).to(k.dtype)
        descale = scaling.descale(scaling.finite(scaling.peaks(v)).amax(1), _VALUE_BITS, v.dtype)
        descale = descale[:, None, :, None].to(v.dtype)
        # A NaN does not survive the cast to int8, so it goes round the kernel.
        nans = 0 * (scaling.peaks(q) + scaling.peaks(mean).repeat_interleave(group, 2))
        inputs = q.nan_to_num(0.0, 0.0, 0.0), k / 2 - mean / 2, v / descale
        q_copy, k_copy, v_copy = (_widened(it, width) for it in inputs)
        run = self._bound(
            q_copy, k_copy, v_copy, 2 * scale, causal
        )  # whole, k - mean could overflow
        with torch.cuda.device(q.get_device()):  # version 2 sets the device, and version 1 does not
            out, lse = run(return_lse=True) if return_lse else (run(), None)
        factor = descale.repeat_interleave(group, 2) + nans[..., None].to(v.dtype)
        if lse is not None:
            shift = (q.float() * mean.repeat_interleave(group, 2)).sum(-1)
            lse = lse + (scale * shift + nans).mT
        wide = factor.float() if v.dtype == torch.float16 else factor
        return scaling.narrowed(out[..., : v.shape[-1]] * wide, v.dtype), lse


def _widened(tensor: Tensor, width: int) -> Tensor:
    missing = width - tensor.shape[-1]
    return (pad(tensor, (0, missing)) if missing else tensor).contiguous()


@_torch.constant
def _kernel_on(device: str) -> _Function:
    return _KERNELS.get(detect_host(device).capability, _PLAIN)


def _second(module: ModuleType) -> Capabilities:
    """Version 2 runs on the GPUs for which this release has a function."""
    gpus = (gpu for gpu, (name, _) in _KERNELS.items() if gpu and hasattr(module, name))
    nvidia = tuple(f"{major}.{minor}" for major, minor in gpus)
    return replace(CAPABILITIES, dtypes=HALVES, nvidia=nvidia, rocm=False)


def _load() -> SageKernel:
    module = loading.import_provider("sageattention", _INSTALL)
    is_second = hasattr(module, _TRITON)
    kernels = [it for it in _KERNELS.values() if hasattr(module, it[0])] if is_second else [_PLAIN]
    for name, more in kernels:
        named = defaults_of(getattr(module, name)) if hasattr(module, name) else {}
        if missing := sorted({*_KEYWORDS, *more, *["return_lse"] * is_second} - named.keys()):
            message = f"sageattention has no {name} with a parameter {missing[0]}"
            raise loading.unavailable(Reason("api-changed", message, _INSTALL))
    return SageKernel(module, loading.installed_version("sageattention"))


PROVIDER = Provider("sage", CAPABILITIES, loading.once(_load))
