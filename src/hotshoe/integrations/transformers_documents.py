"""Packed documents that hotshoe separates where transformers' `sdpa` and `eager` do not.

A cache does not record where its documents lie, so a later step could not keep them apart.
Such a cache is marked, and the step is refused.
"""

import functools
import threading
import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, masking_utils

from hotshoe.core.modes import is_capturing
from hotshoe.integrations.refusals import refuse, unsupported
from hotshoe.integrations.sites import Documents
from hotshoe.selection.tracing import keep_in_graph

_MARK = "_hotshoe_holds_documents"
_KEEP_STOCK = "attach with separate_documents=False to let them see each other, as stock does"


class _Pending(threading.local):
    cache: Cache | None = None


_pending = _Pending()


def hand_caches_to_masks(implementations: tuple[str, ...]) -> None:
    """transformers does not show a mask function the cache, so note it in the step before."""
    stock = masking_utils._preprocess_mask_arguments

    @functools.wraps(stock)
    def noting(config: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock(config, *args, **kwargs)
        is_finished = result[0]  # then no mask function is called
        if config._attn_implementation in implementations and not is_finished:
            caches = [given for given in (*args, *kwargs.values()) if isinstance(given, Cache)]
            take_cache()
            if caches:
                _pending.cache = caches[0]
        return result

    masking_utils._preprocess_mask_arguments = noting


def take_cache() -> Cache | None:
    """Without a cache nothing is written, since a compiled checkpoint allows no side effect."""
    if (cache := _pending.cache) is not None:
        _pending.cache = None
    return cache


def holds_documents(cache: Cache | None, length: int | Tensor) -> bool:
    """A cache of `length` 0 has been reset, and loses its mark."""
    if not getattr(cache, _MARK, False):
        return False
    is_unreadable = isinstance(length, Tensor) and torch.compiler.is_compiling()
    if not is_unreadable and length == 0:
        setattr(cache, _MARK, False)
        return False
    return True


def note_separation(documents: Documents, cache: Cache | None) -> None:
    if cache is not None:
        setattr(cache, _MARK, True)
    if torch.compiler.is_compiling():
        _warn_while_tracing()
    elif not documents.has_warned:
        _warn()
        documents.has_warned = True


def _warn() -> None:
    warnings.warn(
        "hotshoe: position_ids or cu_seq_lens_q describe packed documents, and hotshoe keeps them "
        "apart. transformers' sdpa and eager attention would let them see each other in this call. "
        "Attach with separate_documents=False to compute what they compute.",
        stacklevel=2,
    )


_warn_once = functools.cache(_warn)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn_while_tracing() -> None:
    _warn_once()


def refuse_step() -> None:
    refuse(
        "packed-cache",
        "the cached keys belong to packed documents, which this step cannot keep apart",
        f"give each document a row of its own, or {_KEEP_STOCK}",
    )


def later_tokens(arguments: dict[str, Any]) -> Tensor:
    """Which queries are real tokens after other real tokens. `arguments` are those of the mask."""
    places = torch.arange(arguments["q_length"], device=arguments["device"]) + arguments["q_offset"]
    if (real := arguments.get("attention_mask")) is None:
        return places > 0  # type: ignore[no-any-return]
    return real_but_the_first(real.bool())[:, places.clamp(max=real.shape[1] - 1)]


def refuse_restarts(position_ids: Tensor, is_later: Tensor) -> None:
    """Raise if one of the `later_tokens` begins a document."""
    restarts = ((position_ids == 0).to(is_later.device) & is_later).any()
    if torch.compiler.is_compiling() or is_capturing(restarts):
        _refuse_compiled_restarts(restarts)
    elif restarts:
        raise unsupported(
            "packed-cache",
            "position_ids begin a new document, which a cached step cannot keep from the others",
            f"start a new cache for each document, or {_KEEP_STOCK}",
        )


def real_but_the_first(real: Tensor) -> Tensor:
    return real & (real.cumsum(1) > 1)


@torch.library.custom_op("hotshoe::refuse_compiled_restarts", mutates_args=())
def _refuse_compiled_restarts(restarts: Tensor) -> None:
    refuse_if(
        restarts,
        "position_ids describe packed documents, which this compiled forward cannot separate",
        f"pass use_cache=False and no attention_mask, or pass cu_seq_lens_q, or {_KEEP_STOCK}",
    )


def refuse_if(condition: Tensor, message: str, fix: str) -> None:
    """Off the CPU this is an assertion on the device, which a CUDA graph can hold."""
    if not condition.is_cpu:
        torch._assert_async(~condition, f"{message}: {fix}")
    elif condition:
        raise unsupported("compiled-mask", message, fix)


keep_in_graph(_refuse_compiled_restarts)
