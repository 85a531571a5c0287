"""Sees attention that is written by hand, by its softmax.

In a library that we know, a softmax in an attention module or function is a call of `eager`.
Anywhere else one that looks like attention's might be something else, and is only remarked on.
"""

import functools
import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from hotshoe.observe import places, recording
from hotshoe.observe.kernels import EAGER
from hotshoe.observe.receipts import DISPATCHER
from hotshoe.observe.stock import calls, slow_paths
from hotshoe.observe.stock.arguments import Description

OP = "aten::_softmax"
# The last two hold the code that comes with a model from the Hub.
HOSTS = ("transformers", "diffusers", "timm", "transformers_modules", "diffusers_modules")
IN_TORCH = "multi_head_attention_forward"
_ATTENTION = re.compile(r"attention|attn|mhs?a\b", re.IGNORECASE)
_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads")
_HEAD_SIZES = ("head_dim", "attention_head_size", "key_value_proj_dim", "head_size", "dim_per_head")


def is_attention(function: str, module_class: str) -> bool:
    """Deformable attention takes a softmax over sampling points, and has no keys."""
    names = f"{function} {module_class}"
    return bool(_ATTENTION.search(names)) and "deform" not in names.lower()


def around_softmax(run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    weights = run(*args, **kwargs)
    if recording.thread.tally.open is not None or weights.ndim < 3 or not recording.watchers:
        return weights
    if args[1] not in (-1, weights.ndim - 1):  # such as a softmax over channels
        return weights
    try:
        return _after(weights, sys._getframe(1).f_back) if calls.is_real(weights) else weights
    except Exception as fault:
        recording.note_fault(fault)
        return weights


def _after(weights: Any, frame: FrameType | None) -> Any:
    while frame is not None and _only_passes_on(frame):
        frame = frame.f_back
    if frame is None or (place := places.of_stock_call(frame)) is None:
        return weights
    module = next((it.f_locals["self"] for it in places.module_calls(frame)), None)
    function, name = frame.f_code.co_name, str(frame.f_globals.get("__name__"))
    is_named, is_square = _is_attention(function, type(module).__name__), _is_square(weights)
    host = name.partition(".")[0]
    is_known = host in HOSTS or (host, function) == ("torch", IN_TORCH)
    if not (is_known and (is_named or (is_square and weights.ndim == 4))):
        is_likely = is_named or is_square or (weights.ndim == 4 and not is_known)
        if is_likely and not recording.thread.tally.is_in_graph:
            recording.remark("softmax", str(place) or f"{function}()")
        return weights
    call, note = _described(weights, module), note_for(name)
    kind = calls.kind_for(EAGER, build_of(host), call, place, note, DISPATCHER, weights.is_cuda)
    calls.count(kind)
    return recording.inspected(kind.receipt, lambda: None, weights)


_is_attention = functools.lru_cache(maxsize=1024)(is_attention)


@functools.cache
def build_of(host: str) -> str:
    return f"{host} {getattr(sys.modules.get(host), '__version__', 'from the Hub')}"


@functools.cache
def note_for(module_name: str) -> str:
    namespace = getattr(sys.modules.get(module_name), "__dict__", {})
    return slow_paths.why_eager(module_name.partition(".")[0], namespace)


def _is_square(weights: Any) -> bool:
    return bool(not weights.is_nested and weights.shape[-1] == weights.shape[-2] > 1)


def _only_passes_on(frame: FrameType) -> bool:
    """Such as `functional.softmax`, the frames of an `nn.Softmax`, and torch's modes."""
    name = frame.f_globals.get("__name__", "")
    if name.startswith(("torch.nn.", "torch.overrides", "torch._ops", "torch._tensor")):
        return frame.f_code.co_name != IN_TORCH
    return frame.f_code.co_name in ("__torch_function__", "__torch_dispatch__")


def _described(weights: Any, module: Any) -> Description:
    """The scores show no head size, so ask the module. Their dtype is often wider than its own."""
    state = getattr(module, "__dict__", {})
    heads = weights.size(1) if weights.ndim == 4 else _first_number(state, _HEADS)
    size, group = _first_number(state, _HEAD_SIZES), state.get("num_key_value_groups") or 1
    dtype = _dtype_of(module) or weights.dtype
    return Description(weights.device, dtype, heads, heads // group, size, size)


def _dtype_of(module: Any) -> Any:
    parameters = () if module is None else module.parameters()
    return next((it.dtype for it in parameters if it.is_floating_point()), None)


def _first_number(state: dict[str, Any], names: tuple[str, ...]) -> int:
    return next((state[name] for name in names if type(state.get(name)) is int), 0)
