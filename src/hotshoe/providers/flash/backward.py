"""The private backward functions of FlashAttention 2 and 3, which start from `out` and `lse`."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hotshoe.core.call import Call
from hotshoe.core.layout import PACK_ARGUMENTS
from hotshoe.providers.flash.functions import NEUTRAL, defaults_of, required

_TENSORS = ("dout", "q", "k", "v", "out", "softmax_lse", "dq", "dk", "dv")
# Each must be there under one of its spellings, which drift from release to release.
_OPTIONS = (("softmax_scale",), ("causal", "is_causal"), ("window_size", "window_size_left"))
_KNOWN = {
    *(*_TENSORS, *PACK_ARGUMENTS, *NEUTRAL),
    *(name for spellings in _OPTIONS for name in spellings),
    *("window_size_right", "softcap", "deterministic"),
}


class Backward:
    def __init__(self, function: Callable[..., Any], parameters: list[str]) -> None:
        self._function = function
        self._parameters = [name for name in parameters if name in _KNOWN]

    def __call__(
        self, call: Call, out: Tensor, lse: Tensor, d_out: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        assert call.packing is not None
        dq, dk, dv = (t.new_zeros(t.shape) for t in (call.q, call.k, call.v))
        # A weight is exp(score - lse), so +inf makes an empty row's weights zero in every kernel.
        lse = lse.masked_fill(lse == -torch.inf, torch.inf).contiguous()
        tensors = (d_out, call.q, call.k, call.v, out, lse, dq, dk, dv)
        left, right = call.window_size
        values = {
            **NEUTRAL,
            **dict(zip(_TENSORS, tensors, strict=True)),
            **call.packing.arguments(),
            **dict(softmax_scale=call.scale(), causal=call.causal, is_causal=call.causal),
            **dict(window_size=(left, right), window_size_left=left, window_size_right=right),
            **dict(softcap=call.softcap, deterministic=call.deterministic),
        }
        self._function(**{name: values[name] for name in self._parameters})
        return dq, dk, dv


def find(module: object, forward: Callable[..., Any]) -> Backward | None:
    """The packed backward that goes with `forward`, if every argument of it is understood."""
    home = sys.modules.get(getattr(forward, "__module__", ""))
    shared = [name for name in ("softcap", "deterministic") if name in defaults_of(forward)]
    for name in ("_flash_attn_varlen_backward", "_flash_attn_backward"):
        function = getattr(module, name, None) or getattr(home, name, None)
        if function is None:
            continue
        defaults = defaults_of(function)
        if (
            defaults.keys() >= {*_TENSORS, *PACK_ARGUMENTS, *shared}
            and all(defaults.keys() & spellings for spellings in _OPTIONS)
            and _KNOWN.issuperset(required(defaults))
        ):
            return Backward(function, list(defaults))
    return None
