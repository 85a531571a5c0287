"""Warnings and refusals for packed documents that hotshoe separates and stock attention joins.

A cache does not record where its documents lie, so a later step could not keep them apart.
Such a cache is marked, and the step is refused.
"""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from hotshoe.core.modes import is_capturing
from hotshoe.integrations import refusals
from hotshoe.integrations.refusals import KEEP_STOCK, real_but_the_first, refusal, refuse
from hotshoe.integrations.sites import Documents

_MARK = "_hotshoe_holds_documents"


def holds_documents(cache: Cache | None, length: int | Tensor) -> bool:
    """Say whether the cache is marked. One of `length` 0 has been reset, and loses its mark."""
    if not getattr(cache, _MARK, False):
        return False
    is_unreadable = isinstance(length, Tensor) and torch.compiler.is_compiling()
    if not is_unreadable and length == 0:
        setattr(cache, _MARK, False)
        return False
    return True


def note_separation(documents: Documents, cache: Cache | None) -> None:
    """Mark the cache, and warn once that the result differs from stock attention's."""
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
        "unsupported-packed-cache",
        "the cached keys belong to packed documents, which this step cannot keep apart",
        f"give each document a row of its own, or {KEEP_STOCK}",
    )


def later_tokens(arguments: dict[str, Any]) -> Tensor:
    """Mark the queries that are real tokens and follow one. `arguments` describe the mask."""
    places = torch.arange(arguments["q_length"], device=arguments["device"]) + arguments["q_offset"]
    if (real := arguments.get("attention_mask")) is None:
        return places > 0  # type: ignore[no-any-return]
    return real_but_the_first(real.bool())[:, places.clamp(max=real.shape[1] - 1)]


def refuse_restarts(position_ids: Tensor, is_later: Tensor) -> None:
    """Raise if one of the `later_tokens` begins a document."""
    restarts = ((position_ids == 0).to(is_later.device) & is_later).any()
    if torch.compiler.is_compiling() or is_capturing(restarts):
        refusals.refuse_restarts(restarts)
    elif restarts:
        raise refusal(
            "unsupported-packed-cache",
            "position_ids begin a new document, which a cached step cannot keep from the others",
            f"start a new cache for each document, or {KEEP_STOCK}",
        )
