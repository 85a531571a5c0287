"""The two distributed calls."""

import functools

from torch import Tensor

from hotshoe.api import Result
from hotshoe.core.offsets import Boundaries
from hotshoe.core.validation import Window
from hotshoe.distributed.attend import attend
from hotshoe.distributed.job import checked_job
from hotshoe.distributed.layout import Layout
from hotshoe.distributed.team import Group
from hotshoe.selection.names import Backend


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    layout: Layout = "contiguous",
    replicated: tuple[int, int] | None = None,
    cu_seqlens_q: Boundaries | None = None,
    cu_seqlens_k: Boundaries | None = None,
    key_mask: Tensor | None = None,
    causal: bool = False,
    softmax_scale: float | None = None,
    window_size: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: Backend | None = None,
) -> Result:
    """This rank's slice of `attention` on the whole sequence. Keys travel, and queries stay.

    Every rank of `group` calls it with its own slice of q, k, v and `key_mask`, of any length, and
    with the same options. A `DeviceMesh` with the dimensions "ring" and "ulysses" combines both
    methods. `layout="balanced"` takes the slices that `shard` cuts for causal attention.
    `replicated=(before, after)` counts tokens at the two ends that every rank holds, such as text.
    With `cu_seqlens_q`, which describes the whole pack, the tensors are (T, H, D).
    """
    job = functools.partial(
        checked_job, q, k, v, layout, replicated, cu_seqlens_q, cu_seqlens_k, key_mask=key_mask,
        causal=causal, softmax_scale=softmax_scale, window_size=window_size, softcap=softcap,
        sinks=sinks, return_lse=return_lse, deterministic=deterministic,
    )  # fmt: skip
    return attend(job, group, backend, as_ring=True)


def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    layout: Layout = "contiguous",
    replicated: tuple[int, int] | None = None,
    cu_seqlens_q: Boundaries | None = None,
    cu_seqlens_k: Boundaries | None = None,
    key_mask: Tensor | None = None,
    causal: bool = False,
    softmax_scale: float | None = None,
    window_size: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: Backend | None = None,
) -> Result:
    """This rank's slice of `attention` on the whole sequence. Each rank computes some heads.

    The arguments are those of `ring_attention`. The provider needs no LSE, and its own backward
    pass and its own sinks are used.
    """
    job = functools.partial(
        checked_job, q, k, v, layout, replicated, cu_seqlens_q, cu_seqlens_k, key_mask=key_mask,
        causal=causal, softmax_scale=softmax_scale, window_size=window_size, softcap=softcap,
        sinks=sinks, return_lse=return_lse, deterministic=deterministic,
    )  # fmt: skip
    return attend(job, group, backend, as_ring=False)
