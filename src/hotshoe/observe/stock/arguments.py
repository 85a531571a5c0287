"""Reads the arguments of other packages' attention functions, which are known by their names.

Describing a call reads only shapes, dtypes and flags. Values would synchronise an accelerator.
It runs on cold caches, between a model's matrix products, so each step here costs a microsecond.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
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
_USUAL = frozenset({"q", "k", "v", "causal", "softmax_scale", "dropout_p", "mask"})
_NUMBERS = (float, int)


class Signature:
    """Gives a function's arguments our names for them."""

    def __init__(self, parameters: list[str], defaults: Mapping[str, Any]) -> None:
        self._names = dict(_NAMES)
        if "k_cache" in parameters:  # its k and v are tokens to add to that cache
            self._names |= {"k": "k_new", "v": "v_new"}
        self._positional = [self._names.get(it, it) for it in parameters]
        self.defaults = {self._names.get(name, name): it for name, it in defaults.items()}

    def bound(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments:
        given = dict(zip(self._positional, args))  # noqa: B905  a keyword would double its cost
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


def described(given: Arguments, heads_first: bool) -> tuple[tuple[Any, ...], int, int]:
    """The fields of a `Description`, and bounds on the queries and the keys of one sequence."""
    get, q = given.get, given["q"]
    if "embed_dim" in given:  # torch.nn's fast path, which projects q, k and v itself
        heads, size = given["num_head"], given["embed_dim"] // given["num_head"]
        return (q.device, q.dtype, heads, heads, size, size, ()), 0, 0
    k, v = get("k"), get("v")
    if k is None and (packed := get("kv")) is not None:
        k = v = packed
    of_q, of_k, of_v = _sizes(q), _sizes(k), _sizes(v)
    heads, length = (-3, -2) if heads_first else (-2, -3)
    queries, keys = of_q[length], of_k[length]
    options: list[tuple[str, Any]] = []
    if not _USUAL.issuperset(given):
        queries = most if type(most := get("max_seqlen_q")) is int else queries
        keys = most if type(most := get("max_seqlen_k")) is int else keys
        options += _rarer_options(given)
    if not (queries and of_q[heads]) and q.is_nested:
        options.append(("packed", True))
    if get("causal"):
        options.append(("causal", True))
    if type(scale := get("softmax_scale")) in _NUMBERS and scale:
        options.append(("softmax_scale", scale))
    if type(dropout := get("dropout_p")) in _NUMBERS and dropout:
        options.append(("dropout_p", dropout))
    if (mask := get("mask")) is not None:
        options.append(("mask", getattr(mask, "dtype", type(mask))))
    if q.requires_grad and sys.modules["torch"].is_grad_enabled():
        options.append(("gradients", True))
    fields = (q.device, q.dtype, of_q[heads], of_k[heads], of_q[-1], of_v[-1], tuple(options))
    return fields, queries, keys


def keys_in_use(given: Arguments, room: int) -> int:
    """A cache may have room for more keys than it holds. Only the CPU's can be read for free."""
    used = given.get("seqused_k")
    if getattr(used, "is_cpu", False) and used.numel():  # type: ignore[union-attr]
        return int(used.max())  # type: ignore[union-attr]
    return used if type(used) is int else room


def _rarer_options(given: Arguments) -> Iterator[tuple[str, Any]]:
    get = given.get
    if get("block_table") is not None:
        yield "paged", True
    elif get("cu_seqlens_q") is not None or get("cu_seqlens") is not None:
        yield "packed", True
    if get("custom_mask_type"):
        yield "causal", True
    if type(softcap := get("softcap")) in _NUMBERS and softcap:
        yield "softcap", softcap
    if (window := window_of(given)) != NO_WINDOW:
        yield "window_size", window
    if (sinks := get("sinks")) is not None:
        yield "sinks", getattr(sinks, "dtype", type(sinks))
    if get("alibi_slopes") is not None:
        yield "alibi_slopes", True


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


def _sizes(tensor: Any) -> Sequence[int]:
    """At least three sizes, of which those that are unknown are 0."""
    try:
        shape = tensor.shape
    except (AttributeError, RuntimeError):  # no tensor, or a ragged one
        return 0, 0, 0
    if len(shape) > 2 and type(shape[-2]) is type(shape[-3]) is int:
        return shape  # type: ignore[no-any-return]
    return [it if type(it) is int else 0 for it in (0, 0, 0, *shape)]


def _unpacked(given: Arguments) -> Arguments:
    """Find q among the arguments of a function that has no parameter of that name."""
    if (inputs := given.pop("inp", None)) is not None:  # xformers
        return given | {_NAMES.get(name, name): it for name, it in vars(inputs).items()}
    if (packed := given.get("qkv")) is not None:
        return given | {"q": packed, "kv": packed}
    tensors = (it for it in given.values() if isinstance(it, sys.modules["torch"].Tensor))
    return given | {"q": next(tensors, None)}
