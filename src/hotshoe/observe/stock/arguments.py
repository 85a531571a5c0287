"""Reads the arguments of other packages' attention functions, which are known by their names.

Describing a call reads only shapes, dtypes and flags. Values would synchronise an accelerator.
"""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from hotshoe.core.options import NO_WINDOW

Arguments = dict[str, Any]  # under the names below

_SPELLINGS = {
    "q": ("query",),
    "k": ("key", "k_cache", "key_cache"),
    "v": ("value", "v_cache", "value_cache"),
    "causal": ("is_causal",),
    "softmax_scale": ("scale", "sm_scale"),
    "dropout_p": ("p_dropout", "p"),
    "mask": ("attn_mask", "attn_bias", "bias"),
    "softcap": ("logits_soft_cap",),
    "sinks": ("s_aux", "learnable_sink", "sink_ptr"),
    "cu_seqlens_q": ("cum_seq_q",),
    "cu_seqlens_k": ("cum_seq_k",),
    "max_seqlen_q": ("max_q", "max_seqlen"),
    "max_seqlen_k": ("max_k",),
    "seqused_k": ("cache_seqlens", "seqlen_k"),
    "block_table": ("page_table",),
    "tensor_layout": ("kv_layout",),
    "out": ("out_", "output"),
}
_NAMES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings}


class Signature:
    """Gives a function's arguments our names for them."""

    def __init__(self, parameters: list[str], defaults: Mapping[str, Any]) -> None:
        self._names = dict(_NAMES)
        if "k_cache" in parameters:  # its k and v are tokens to add to that cache
            self._names |= {"k": "k_new", "v": "v_new"}
        self._positional = [self._names.get(it, it) for it in parameters]
        self.defaults = {self._names.get(name, name): it for name, it in defaults.items()}

    def bound(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments:
        given = dict(zip(self._positional, args, strict=False))
        for name, value in kwargs.items():
            given[self._names.get(name, name)] = value
        return given if "q" in given else _unpacked(given)


class Description(NamedTuple):
    """A `Request` in the making: a call without its lengths. An unknown size is 0."""

    device: Any
    dtype: Any
    heads: int = 0
    kv_heads: int = 0
    head_dim: int = 0
    value_dim: int = 0
    options: tuple[tuple[str, Any], ...] = ()


def described(given: Arguments, heads_first: bool) -> Description:
    get, q = given.get, given["q"]
    if "embed_dim" in given:  # torch.nn's fast path, which projects q, k and v itself
        heads, size = given["num_head"], given["embed_dim"] // given["num_head"]
        return Description(q.device, q.dtype, heads, heads, size, size)
    k, v = get("k"), get("v")
    if k is None and (packed := get("kv")) is not None:
        k = v = packed
    axis = -3 if heads_first else -2
    options: list[tuple[str, Any]] = []
    if get("block_table") is not None:
        options.append(("paged", True))
    elif get("cu_seqlens_q") is not None or get("cu_seqlens") is not None or q.is_nested:
        options.append(("packed", True))
    if get("causal") or get("custom_mask_type"):
        options.append(("causal", True))
    for name in ("softmax_scale", "softcap", "dropout_p"):
        if type(value := get(name)) in (float, int) and value:
            options.append((name, value))
    if (window := window_of(given)) != NO_WINDOW:
        options.append(("window_size", window))
    for name in ("mask", "sinks", "alibi_slopes"):
        if (value := get(name)) is not None:
            options.append((name, name == "alibi_slopes" or getattr(value, "dtype", type(value))))
    if q.requires_grad and sys.modules["torch"].is_grad_enabled():
        options.append(("gradients", True))
    sizes = _size(q, axis), _size(k, axis), _size(q, -1), _size(v, -1)
    return Description(q.device, q.dtype, *sizes, tuple(options))


def lengths_of(given: Arguments, heads_first: bool) -> tuple[int, int]:
    """Bounds on the queries and on the keys of one sequence."""
    axis = -2 if heads_first else -3
    queries, keys = given.get("max_seqlen_q"), given.get("max_seqlen_k")
    return (
        queries if type(queries) is int else _size(given["q"], axis),
        keys if type(keys) is int else _size(given.get("k"), axis),
    )


def window_of(given: Arguments) -> tuple[int, int]:
    window = given.get("window_size")
    if isinstance(window, (tuple, list)):
        left, right = window[:2]
    else:
        left, right = given.get("window_size_left"), given.get("window_size_right")
    return (
        left if type(left) is int and left >= 0 else -1,
        right if type(right) is int and right >= 0 else -1,
    )


def _size(tensor: Any, axis: int) -> int:
    try:
        return tensor.size(axis)  # type: ignore[no-any-return]
    except (AttributeError, IndexError, RuntimeError):  # no tensor, no such axis, or a ragged one
        return 0


def _unpacked(given: Arguments) -> Arguments:
    """Find q among the arguments of a function that has no parameter of that name."""
    if (inputs := given.pop("inp", None)) is not None:  # xformers
        return given | {_NAMES.get(name, name): it for name, it in vars(inputs).items()}
    if (packed := given.get("qkv")) is not None:
        return given | {"q": packed, "kv": packed}
    tensors = (it for it in given.values() if isinstance(it, sys.modules["torch"].Tensor))
    return given | {"q": next(tensors, None)}
