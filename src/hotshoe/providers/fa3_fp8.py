"""`fa3-fp8`: FlashAttention 3, on inputs that hotshoe scales to fp8."""

import functools
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from hotshoe.core import layout
from hotshoe.core.call import Call, Forward
from hotshoe.core.capabilities import Capabilities
from hotshoe.core.errors import Reason
from hotshoe.core.layout import Layout
from hotshoe.core.options import features
from hotshoe.core.padding import Spans
from hotshoe.providers import fa3, loading, scaling
from hotshoe.providers.base import Provider
from hotshoe.providers.flash.dialect import HALVES
from hotshoe.providers.flash.functions import defaults_of
from hotshoe.providers.flash.kernel import FlashKernel

CAPABILITIES = Capabilities(
    devices=("cuda",),
    dtypes=(*HALVES, "float32"),
    features=features("packed gqa causal window softcap key_mask lse deterministic"),
    max_head_dim=256,
    nvidia=("9.0",),
    rocm=False,
    head_dim_step=16,
).approximate(0.07)
_BITS = 8  # e4m3 ends at 448, and torch's cast may saturate without a word
_DESCALES = ("q_descale", "k_descale", "v_descale")


class Fp8Kernel(FlashKernel):
    """Hidden keys become sequences of their own on the way here, so they reach no other's scale."""

    def plan(self, call: Call, spans: Spans | None) -> Forward:
        if call.key_mask is None:
            return super().plan(call, spans)
        # Read in place, a cache would be a pack with all its other heads between the sequences.
        attend = super().plan(_compact(call), spans)
        return lambda call: attend(_compact(call))

    def bare_call(self, call: Call, spans: Spans | None = None) -> None:
        return None


def _compact(call: Call) -> Call:
    return call._replace(k=call.k.contiguous(), v=call.v.contiguous())


def _in_fp8(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function with the same signature, for inputs that it casts itself."""

    @functools.wraps(function)
    def attend(q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Any:
        of_q, of_k = keywords.get("cu_seqlens_q"), keywords.get("cu_seqlens_k")
        sides = (q, of_q), (k, of_k), (v, of_k)
        inputs, descales = zip(*(_quantised(*it, k.shape[-2]) for it in sides), strict=True)
        result = function(*inputs, **keywords, **dict(zip(_DESCALES, descales, strict=True)))
        out, *rest = result if isinstance(result, (tuple, list)) else (result,)
        return scaling.narrowed(out, q.dtype), *rest  # it is bfloat16

    return attend


def _quantised(tensor: Tensor, offsets: Tensor | None, kv_heads: int) -> tuple[Tensor, Tensor]:
    """The tensor in e4m3, and its descales: one for each sequence and KV head, for q too."""
    peaks = scaling.peaks(tensor).unflatten(-1, (kv_heads, -1))
    of_tokens = scaling.finite(peaks).amax(-1)
    if offsets is None:
        descale = scaling.descale(of_tokens.amax(1), _BITS, tensor.dtype)
        own = descale[:, None]
    else:
        sequence = layout.locate(Layout(offsets, 0), len(tensor))[0]
        largest = of_tokens.new_zeros(len(offsets) - 1, kv_heads)
        largest.scatter_reduce_(0, sequence[:, None].expand_as(of_tokens), of_tokens, "amax")
        descale = scaling.descale(largest, _BITS, tensor.dtype)
        own = descale[sequence]
    factor = 1 / own[..., None] + 0 * peaks  # an infinity becomes a NaN, and not the largest number
    scaled = tensor * factor.flatten(-2)[..., None].to(tensor.dtype)
    return scaled.to(torch.float8_e4m3fn, memory_format=torch.contiguous_format), descale


def _load() -> Fp8Kernel:
    exact = fa3.PROVIDER.load()
    assert isinstance(exact, FlashKernel)
    functions = {
        name: _in_fp8(function)
        for name in (loading.DENSE, loading.VARLEN)
        if callable(function := getattr(exact.module, name, None))
        and defaults_of(function).keys() >= {*_DESCALES}
    }
    if not (functions and exact.dialect.has_fp8):
        message = f"{exact.build} was built without fp8, or takes no q_descale"
        fix = "`pip install fa3-fwd`, or build a recent hopper/ folder with fp8"
        raise loading.unavailable(Reason("not-built", message, fix))
    built = exact.dialect.capabilities
    limits = replace(
        CAPABILITIES, features=CAPABILITIES.features & built.features, rules=built.rules
    )
    dialect = replace(exact.dialect, capabilities=limits, traceable=False)
    return Fp8Kernel(SimpleNamespace(**functions), dialect, f"{exact.build}, fp8")


PROVIDER = Provider("fa3-fp8", CAPABILITIES, loading.once(_load))
