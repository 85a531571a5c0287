"""MAGI-2 brings a kernel of its own, so vLLM-Omni never asks a backend to run its attention."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hotshoe.core.call import checked_call
from hotshoe.integrations.patches import private_interface, wrap
from hotshoe.integrations.sites import SITE, Site
from hotshoe.partials import apply_sinks
from hotshoe.selection import dispatch, scope

with private_interface("vllm-omni"):
    from vllm_omni.diffusion.config import get_current_diffusion_config_or_none
    from vllm_omni.diffusion.models.magi2 import attention as host


def connect() -> None:
    with private_interface("vllm-omni"):
        wrap(host.Magi2PackedAttentionKernel, "__init__", _choosing_backend)
        wrap(host.Magi2PackedAttentionKernel, "forward", _on_hotshoe)


def _choosing_backend(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def build(kernel: Any, *args: Any, **kwargs: Any) -> None:
        stock(kernel, *args, **kwargs)
        config = get_current_diffusion_config_or_none()
        if (selection := getattr(config, "diffusion_attention_config", None)) is None:
            return
        spec, _ = selection.resolve_with_source(role="self")
        if spec is not None and spec.backend.upper() == "HOTSHOE":
            scope.require()
            setattr(kernel, SITE, Site(scope.current_backend(), "magi2.packed_attention"))

    return build


def _on_hotshoe(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(stock)
    def forward(
        kernel: Any, query: Tensor, key: Tensor, value: Tensor, attn_metadata: Any = None
    ) -> Tensor:
        if attn_metadata is None or not hasattr(kernel, SITE):
            return stock(kernel, query, key, value, attn_metadata)
        extra, group = attn_metadata.extra, host.get_magi2_ulysses_group()
        varlen, sinks = extra["magi2_varlen"], extra.get("magi2_sink")
        if group.world_size == 1:
            return _attend(kernel, (query, key, value), varlen, sinks)
        sizes = [int(size) for size in extra["magi2_split_sizes"]]
        inputs = host.scatter_heads_gather_seqlen((query, key, value), sizes, group)
        own = None if sinks is None else sinks.unflatten(-1, (group.world_size, -1))[:, group.rank]
        out = _attend(kernel, inputs, varlen, own).contiguous()
        return host.scatter_seqlen_gather_heads(out, sizes, group)  # type: ignore[no-any-return]

    return forward


def _attend(kernel: Any, inputs: tuple[Tensor, ...], varlen: Any, sinks: Tensor | None) -> Tensor:
    """`inputs` are packs, and `sinks` is (n, H)."""
    (q, k, v), site = inputs, getattr(kernel, SITE)
    cu_q, cu_k, longest_q, longest_k = varlen.resolved(len(q), len(k))
    offsets = (cu_q.to(q.device, torch.int32), cu_k.to(q.device, torch.int32), longest_q, longest_k)
    sinks = sinks if sinks is not None and sinks.numel() else None
    deterministic = os.environ.get("MAGI2_DETERMINISTIC") == "1"  # its pipeline sets this
    call = checked_call(
        q, k, v, offsets, softcap=kernel.softcap, sinks=sinks, deterministic=deterministic
    )
    if sinks is None or dispatch.is_served_well(call, backend=site.backend):
        return site.run(call)  # type: ignore[no-any-return]
    out, lse = dispatch.run(call._replace(sinks=None, return_lse=True), site.backend, site.path)
    assert lse is not None
    return apply_sinks(out, lse, sinks)[0]
