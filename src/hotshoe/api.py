"""The attention calls. docs/contract.md defines what they compute."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hotshoe.core import layout
from hotshoe.core.blocks import Blocks
from hotshoe.core.call import checked_call
from hotshoe.core.errors import InputError
from hotshoe.core.offsets import Boundaries, RawPacking
from hotshoe.core.options import NO_DROPOUT
from hotshoe.core.pages import RawPages
from hotshoe.core.plan import Plan
from hotshoe.core.validation import Window
from hotshoe.selection import dispatch
from hotshoe.selection.names import Backend

Result = Tensor | Any  # `out`, or `(out, lse)` with return_lse=True


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    key_mask: Tensor | None = None,
    mask: Tensor | None = None,
    block_mask: Blocks | None = None,
    causal: bool = False,
    softmax_scale: float | None = None,
    window_size: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    dropout_p: float = NO_DROPOUT,
    alibi_slopes: Tensor | None = None,
    backend: Backend | None = None,
) -> Result:
    """Attention over a batch: q (B, Lq, H, D), k (B, Lk, Hkv, D), v (B, Lk, Hkv, Dv).

    Returns `out` (B, Lq, H, Dv), or `(out, lse)` with `return_lse=True`; `lse` is (B, H, Lq).
    `causal` and `window_size` align the last query with the last key. `key_mask` (B, Lk) and a
    bool `mask` are True where a key is visible; a float `mask` is added to the scores.
    `block_mask` hides whole blocks of scores, which the kernel then skips.
    The provider that `backend` names runs, or the error says why it cannot.
    """
    out, lse = dispatch.attend(
        q, k, v, None, backend, key_mask=key_mask, mask=mask, block_mask=block_mask,
        causal=causal, softmax_scale=softmax_scale, window_size=window_size, softcap=softcap,
        sinks=sinks, return_lse=return_lse, deterministic=deterministic,
        dropout_p=dropout_p, alibi_slopes=alibi_slopes,
    )  # fmt: skip
    return (out, lse) if return_lse else out


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Boundaries,
    cu_seqlens_k: Boundaries | None = None,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    causal: bool = False,
    softmax_scale: float | None = None,
    window_size: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    dropout_p: float = NO_DROPOUT,
    alibi_slopes: Tensor | None = None,
    backend: Backend | None = None,
) -> Result:
    """Attention over sequences laid end to end: q (Tq, H, D), k (Tk, Hkv, D), v (Tk, Hkv, Dv).

    Sequence n holds tokens `cu_seqlens[n]` up to `cu_seqlens[n + 1]`. Returns `out` (Tq, H, Dv),
    or `(out, lse)` with `return_lse=True`; `lse` is (H, Tq). The options are those of `attention`.
    """
    offsets = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    out, lse = dispatch.attend(
        q, k, v, offsets, backend,
        causal=causal, softmax_scale=softmax_scale, window_size=window_size, softcap=softcap,
        sinks=sinks, return_lse=return_lse, deterministic=deterministic,
        dropout_p=dropout_p, alibi_slopes=alibi_slopes,
    )  # fmt: skip
    return (out, lse) if return_lse else out


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor | None,
    seqlens_k: Tensor | Sequence[int],
    *,
    cu_seqlens_q: Boundaries | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    causal: bool = False,
    softmax_scale: float | None = None,
    window_size: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    alibi_slopes: Tensor | None = None,
    backend: Backend | None = None,
) -> Result:
    """Attention over a cache of (pages, page size, Hkv, D), which it reads in place.

    Sequence b has `seqlens_k[b]` keys, in the pages that `block_table[b]` lists. With no table,
    they are in page b. q and the results are as in `attention`, or with `cu_seqlens_q` as in
    `varlen_attention`. There is no backward pass.
    """
    pages = RawPages(block_table, seqlens_k, cu_seqlens_q, max_seqlen_q, max_seqlen_k)
    call = checked_call(
        q, k_cache, v_cache, pages,
        causal=causal, softmax_scale=softmax_scale, window_size=window_size, softcap=softcap,
        sinks=sinks, return_lse=return_lse, deterministic=deterministic, alibi_slopes=alibi_slopes,
    )  # fmt: skip
    out, lse = dispatch.run(call, backend)
    if cu_seqlens_q is None:
        out, lse = layout.as_batch(out, lse, q.shape[:2])
    return (out, lse) if return_lse else out


def explain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Boundaries | None = None,
    cu_seqlens_k: Boundaries | None = None,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    block_table: Tensor | None = None,
    seqlens_k: Tensor | Sequence[int] | None = None,
    key_mask: Tensor | None = None,
    mask: Tensor | None = None,
    block_mask: Blocks | None = None,
    causal: bool = False,
    softmax_scale: float | None = None,
    window_size: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    dropout_p: float = NO_DROPOUT,
    alibi_slopes: Tensor | None = None,
    backend: Backend | None = None,
) -> Plan:
    """Which provider a call would use with these arguments, and why not the others.

    With `seqlens_k` it is a paged call, and k and v are its cache. Nothing runs. Where the call
    would be refused, the plan's `provider` is None.
    """
    offsets: RawPacking | RawPages | None = None
    is_paged = seqlens_k is not None or block_table is not None
    has_masks = any(it is not None for it in (key_mask, mask, block_mask))
    if (is_paged or cu_seqlens_q is not None) and has_masks:
        given = "seqlens_k" if is_paged else "cu_seqlens_q"
        raise InputError(f"masks belong to dense calls, yet {given} is given")
    if is_paged:
        if seqlens_k is None or cu_seqlens_k is not None or dropout_p:
            raise InputError("a paged call needs seqlens_k, and has no cu_seqlens_k or dropout_p")
        offsets = RawPages(block_table, seqlens_k, cu_seqlens_q, max_seqlen_q, max_seqlen_k)
    elif cu_seqlens_q is not None:
        offsets = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    elif any(given is not None for given in (cu_seqlens_k, max_seqlen_q, max_seqlen_k)):
        raise InputError("cu_seqlens_k and max_seqlen belong to packed calls: give cu_seqlens_q")
    call = checked_call(
        q, k, v, offsets, key_mask=key_mask, mask=mask, block_mask=block_mask,
        causal=causal, softmax_scale=softmax_scale, window_size=window_size, softcap=softcap,
        sinks=sinks, return_lse=return_lse, deterministic=deterministic,
        dropout_p=dropout_p, alibi_slopes=alibi_slopes,
    )  # fmt: skip
    return dispatch.explain(call, backend)
