"""Why a stock call took a slower path, and what to change. Each answer is a receipt's `note`.

torch gives its own reasons only as warnings, under switches that other threads would feel. So
its rules are stated here, from shapes, strides and flags.
"""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from hotshoe.observe.receipts import REASONS_APART
from hotshoe.observe.stock.arguments import Arguments

_SCORES = "builds the whole score matrix"
UNCOMPILED_FLEX = f"flex_attention is not compiled, so it {_SCORES}; call it under torch.compile"
FAST_PATH = (
    f"torch.nn's fused inference path {_SCORES}; for long inputs, pass need_weights=False "
    f"and call torch.backends.mha.set_fastpath_enabled(False)"
)
_WEIGHTS = f"need_weights=True, the default of nn.MultiheadAttention, {_SCORES}; pass False"
_PROCESSOR = (
    f"the module's attention processor {_SCORES}; call disable_attention_slicing(), "
    f"or set_attn_processor(AttnProcessor2_0())"
)
_UNFUSED = (
    f"the module {_SCORES}; set TIMM_FUSED_ATTN=2, which helps only if the module has a fused_attn"
)


def why_not_flash(given: Arguments) -> str:
    """For a call of SDPA that ran its math or its memory-efficient kernel."""
    device = given["q"].device.type
    if device not in ("cpu", "cuda"):
        return f"torch has no fused kernel for this call on {device}, so it {_SCORES}"
    reasons = [*_of_any_device(given), *(_of_cpu if device == "cpu" else _of_cuda)(given)]
    unknown = "no known rule explains it; under sdpa_kernel(SDPBackend.FLASH_ATTENTION), torch does"
    return REASONS_APART.join(reasons) or unknown


def why_eager(host: str, namespace: Mapping[str, Any]) -> str:
    """For a softmax in a host's attention. `namespace` holds the globals of the model's code."""
    if not host.startswith("transformers"):
        return {"torch": _WEIGHTS, "timm": _UNFUSED}.get(host, _PROCESSOR)
    own = (it for it in namespace.values() if isinstance(it, type))
    models = [it for it in own if it.__module__ == namespace.get("__name__")]
    if models and not any(getattr(it, "_supports_sdpa", False) for it in models):
        return (
            f"this model has no SDPA path in transformers, and {_SCORES}; no setting changes that"
        )
    return (
        f"attn_implementation='eager' {_SCORES}; "
        f"load the model with attn_implementation='sdpa', and do not ask for output_attentions"
    )


def _of_any_device(given: Arguments) -> Iterator[str]:
    q, k, v = inputs = given["q"], given["k"], given["v"]
    mask = given.get("mask")
    if not sys.modules["torch"].backends.cuda.flash_sdp_enabled():
        yield (
            "the program has switched the flash kernel off; "
            "allow it in sdpa_kernel(...), or call torch.backends.cuda.enable_flash_sdp(True)"
        )
    if any(it.is_nested for it in inputs):
        yield "the inputs are nested tensors; pad them, or use a varlen call"
        return
    if any(it.ndim != 4 for it in inputs):
        yield (
            f"the inputs have {min(it.ndim for it in inputs if it.ndim != 4)} dimensions, and the "
            f"flash kernel takes 4-D ones; reshape them to (batch, heads, length, head size)"
        )
        return
    if _differ(q.shape[-1], v.shape[-1]):
        yield (
            f"v's head size {v.shape[-1]} is not q's {q.shape[-1]}, which the flash kernel needs; "
            f"pad the smaller with zeros, or use hotshoe.attach"
        )
    if any(_differ(it.stride(-1), 1) for it in inputs):
        yield "an input's last stride is not 1; call contiguous() on it"
    is_grouped = given.get("enable_gqa")
    if any(
        _differ(q.shape[n], it.shape[n]) for it in (k, v) for n in (0, 1)[: 2 - bool(is_grouped)]
    ):
        yield "k and v are broadcast over the batch or the heads; expand() them to q's sizes"
    if mask is not None and mask.requires_grad and q.device.type == "cpu":
        yield (
            "the mask requires a gradient, which the flash kernel cannot give; "
            "detach it, run under torch.no_grad(), or use hotshoe.attach"
        )


def _of_cpu(given: Arguments) -> Iterator[str]:
    if given.get("dropout_p"):
        yield (
            f"dropout_p={given['dropout_p']}: torch's CPU flash kernel has no dropout; "
            f"call model.eval() if it is not training, or use hotshoe.attach"
        )
    if (mask := given.get("mask")) is not None and mask.ndim not in (2, 4):
        yield f"the mask is {mask.ndim}-D, and the flash kernel takes 2-D or 4-D; unsqueeze it"


def _of_cuda(given: Arguments) -> Iterator[str]:
    torch, q, k = sys.modules["torch"], given["q"], given["k"]
    if not torch.backends.cuda.is_flash_attention_available():
        yield "this build of torch has no flash kernel, as on Windows; use cuDNN's, or flash-attn"
    elif torch.version.hip is None and torch.cuda.get_device_capability(q.device) < (8, 0):
        yield "the flash kernel needs compute capability 8.0; it cannot run on this GPU"
    if q.dtype not in (torch.float16, torch.bfloat16):
        yield f"the flash kernel takes no {str(q.dtype)[6:]}; use bfloat16 or float16, or autocast"
    if given.get("mask") is not None:
        yield "the flash kernel takes no mask; use is_causal, unpadded inputs, or hotshoe.attach"
    if q.is_nested or q.ndim != 4:
        return
    if type(q.shape[-1]) is int and q.shape[-1] > 256:
        yield f"the head size {q.shape[-1]} is past the flash kernel's 256; only the model sets it"
    if given.get("causal") and _differ(q.shape[-2], k.shape[-2]):
        yield "is_causal with unequal lengths is not in the flash kernel; use causal_lower_right"


def _differ(a: object, b: object) -> bool:
    """Comparing a symbolic size would add a guard to the code that is being compiled."""
    return type(a) is int and type(b) is int and a != b
