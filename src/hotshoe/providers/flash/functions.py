"""One of a module's functions: what its signature offers, and how a call is spelled for it."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from hotshoe import _torch
from hotshoe.core.call import Call
from hotshoe.core.errors import Reason
from hotshoe.core.layout import PACK_ARGUMENTS, Packing
from hotshoe.core.options import NO_WINDOW
from hotshoe.providers.loading import unavailable

_SINKS = ("sinks", "s_aux", "learnable_sink", "sink_ptr")
_SOFTCAP = ("softcap", "logits_soft_cap")
_TABLES = ("block_table", "page_table")
BLOCK_LISTS = ("block_sparse_tensors", "block_sparse_tensors_bwd")
# `return_attn_probs` is last: beside another flag it does nothing, or returns something else.
_LSE = ("return_lse", "return_softmax_lse", "return_attn_probs")
# Arguments that hotshoe never uses, and that some releases demand.
NEUTRAL: Mapping[str, object] = {
    **dict.fromkeys(("seqused_q", "seqused_k", "sequed_q", "sequed_k", "alibi_slopes")),
    "dropout_p": 0.0,
}
# What may be tried on a wrapper that hides its parameters behind **kwargs.
_USUAL = ("softmax_scale", "causal", "window_size", "softcap", "return_attn_probs")
_REQUIRED = inspect.Parameter.empty


def defaults_of(function: Callable[..., Any]) -> dict[str, Any]:
    """A function's parameters in order, with their defaults. "**" stands for any keyword."""
    function = _torch.function_of_op(function)
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # a function of an extension
        return {"**": None}
    return {
        "**" if it.kind is it.VAR_KEYWORD else it.name: (
            None if it.kind is it.VAR_KEYWORD else it.default
        )
        for it in parameters
        if it.kind is not it.VAR_POSITIONAL
    }


def required(defaults: Mapping[str, Any]) -> list[str]:
    return [name for name, default in defaults.items() if default is _REQUIRED]


class Function:
    """A dense or packed function. All but q, k and v go by keyword, since their order varies."""

    def __init__(
        self, function: Callable[..., Any], packed: bool, fixed: Mapping[str, object]
    ) -> None:
        self.run = function
        defaults = defaults_of(function)
        if "**" in defaults and "causal" not in defaults:
            defaults = {**dict.fromkeys((*_USUAL, *PACK_ARGUMENTS)), **defaults}
        self.takes_scale = "softmax_scale" in defaults
        self.takes_causal = "causal" in defaults
        self.takes_window = "window_size" in defaults
        self.takes_deterministic = "deterministic" in defaults
        self.takes_splits = "num_splits" in defaults
        self.takes_lengths = "max_seqlen_q" in defaults or "**" in defaults
        self.takes_dropout = "dropout_p" in defaults
        self.takes_slopes = "alibi_slopes" in defaults
        self._is_for_caches = "cache_seqlens" in defaults  # as `flash_attn_with_kvcache` is
        self._takes_seqused = "seqused_k" in defaults
        self._demands_key_offsets = defaults.get("cu_seqlens_k") is _REQUIRED
        self.sinks, self.softcap, self.lse, self.table = (
            next((name for name in spellings if name in defaults), None)
            for spellings in (_SINKS, _SOFTCAP, _LSE, _TABLES)
        )
        self.lists_class = None  # the class of its `BLOCK_LISTS`, if it takes both
        if defaults.keys() >= {*BLOCK_LISTS}:
            home = getattr(inspect.unwrap(function), "__globals__", {})
            self.lists_class = home.get("BlockSparseTensorsTorch")
        window = defaults.get("window_size")
        window = tuple(window) if isinstance(window, (tuple, list)) else NO_WINDOW
        # In FlashAttention 4, whose default is (None, None), -1 can be a literal offset.
        self.unlimited = None if window == (None, None) else -1
        self.window_tail = window[2:]  # aiter's count of leading tokens that all queries see

        demanded = required(defaults)[3:]
        self.fixed = {**{name: NEUTRAL[name] for name in demanded if name in NEUTRAL}, **fixed}
        # A fork's own default, such as a window of 4096, would pass the first-use check.
        self.demands_window = "window_size" in demanded or not {*window[:2]} <= {None, -1}
        self.demands_softcap = bool(self.softcap and defaults[self.softcap])
        sent = {*self.fixed, *PACK_ARGUMENTS * packed, *_USUAL[:3], self.softcap, "deterministic"}
        needed = [*fixed, *PACK_ARGUMENTS[: 1 if self._is_for_caches else 2] * packed]
        problems = [f"demands {name}" for name in demanded if name not in sent]
        if "**" not in defaults:
            problems += [f"has no parameter {name}" for name in needed if name not in defaults]
        if problems:
            name = getattr(function, "__name__", "its function")
            fix = "wrap it in a function with FlashAttention's parameters, and name that module"
            raise unavailable(Reason("api-changed", f"{name} {' and '.join(problems)}", fix))

    @property
    def lacks(self) -> frozenset[str]:
        """The features that its signature rules out. LSE may be returned even without a flag."""
        offered = {
            "causal": self.takes_causal or self.takes_window,
            "window": self.takes_window,
            "softcap": self.softcap,
            "sinks": self.sinks,
            "dropout": self.takes_dropout,
            "alibi": self.takes_slopes,
            "block_mask": self.lists_class,
        }
        return frozenset(feature for feature, found in offered.items() if not found)

    def serves(self, call: Call) -> bool:
        return (
            (self.takes_scale or call.softmax_scale is None)
            and (self.takes_causal or self.takes_window or not call.causal)
            and (self.takes_window or call.window_size == NO_WINDOW)
            and (self.softcap is not None or call.softcap == 0)
            and (self.sinks is not None or call.sinks is None)
            and (self.takes_dropout or not call.dropout_p)
            and (self.takes_slopes or call.alibi_slopes is None)
            and (self.takes_deterministic or not (call.deterministic and call.needs_gradients()))
        )

    def keywords(self, call: Call, asks_for_splits: bool) -> dict[str, Any]:
        """The keyword arguments for a call that this function `serves`, but for its tensors."""
        keywords: dict[str, Any] = dict(self.fixed)
        if call.packing is not None and self.takes_lengths:
            keywords["max_seqlen_q"], keywords["max_seqlen_k"] = call.longest()
            if self._is_for_caches:
                del keywords["max_seqlen_k"]
        if call.dropout_p:
            keywords["dropout_p"] = call.dropout_p
        if self.takes_scale:
            keywords["softmax_scale"] = call.scale()
        if self.takes_causal:
            keywords["causal"] = call.causal
        causal_as_window = call.causal and not self.takes_causal
        if call.window_size != NO_WINDOW or self.demands_window or causal_as_window:
            left, right = (self.unlimited if side < 0 else side for side in call.band())
            keywords["window_size"] = (left, right, *self.window_tail)
        if self.softcap is not None and (call.softcap > 0 or self.demands_softcap):
            keywords[self.softcap] = call.softcap
        if self.takes_deterministic:
            keywords["deterministic"] = call.deterministic
        if self.takes_splits and (call.deterministic or asks_for_splits):
            keywords["num_splits"] = 1 if call.deterministic else 0  # 0 lets it choose
        # aiter asserts `return_lse` wherever an input requires a gradient.
        insists = self.lse == "return_lse" and call.needs_gradients()
        if self.lse is not None and (call.return_lse or insists):
            keywords[self.lse] = True
        return keywords

    def tensor_keywords(self, call: Call) -> dict[str, Tensor]:
        keywords = {}
        if call.packing is not None and call.is_paged():
            keywords = self._paged_keywords(call.packing)
        elif call.packing is not None:
            q, k, _ = call.packing
            keywords["cu_seqlens_q"] = q.offsets.contiguous()
            is_shared = k.offsets is q.offsets
            keywords["cu_seqlens_k"] = (
                keywords["cu_seqlens_q"] if is_shared else k.offsets.contiguous()
            )
            if k.used is not None:  # only where the dialect allows gaps
                keywords["seqused_k"] = k.used
        if self.sinks is not None and call.sinks is not None:
            keywords[self.sinks] = call.sinks.contiguous()
        if (slopes := call.alibi_slopes) is not None:
            keywords["alibi_slopes"] = (slopes[0] if len(slopes) == 1 else slopes).contiguous()
        return keywords

    def _paged_keywords(self, packing: Packing) -> dict[str, Tensor]:
        q, k, _ = packing
        assert self.table is not None
        assert k.pages is not None
        keywords = {"cu_seqlens_q": q.offsets.contiguous(), self.table: k.pages.contiguous()}
        takes_key_lengths = self._is_for_caches or self._takes_seqused
        if takes_key_lengths:
            name = "cache_seqlens" if self._is_for_caches else "seqused_k"
            keywords[name] = k.lengths().contiguous()
        if not takes_key_lengths or self._demands_key_offsets:
            keywords["cu_seqlens_k"] = pad(k.lengths().cumsum(0, dtype=torch.int32), (1, 0))
        return keywords
