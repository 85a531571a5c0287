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
from hotshoe.integrations import compiled
from hotshoe.integrations.compiled import KEEP_STOCK, real_but_the_first
from hotshoe.integrations.refusals import refuse, unsupported
from hotshoe.integrations.sites import Documents

_MARK = "_hotshoe_holds_documents"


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
        f"give each document a row of its own, or {KEEP_STOCK}",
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
        compiled.refuse_restarts(restarts)
    elif restarts:
        raise unsupported(
            "packed-cache",
            "position_ids begin a new document, which a cached step cannot keep from the others",
            f"start a new cache for each document, or {KEEP_STOCK}",
        )
