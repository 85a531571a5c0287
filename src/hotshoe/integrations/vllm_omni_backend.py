"""The classes that vLLM-Omni loads, by this module's path, when HOTSHOE is selected."""

from typing import Any

import torch
from torch import Tensor

from hotshoe.core import visibility
from hotshoe.core.call import checked_call
from hotshoe.core.errors import InputError
from hotshoe.core.layout import PACK_ARGUMENTS
from hotshoe.core.offsets import RawPacking
from hotshoe.integrations import model_masks
from hotshoe.integrations.patches import private_interface
from hotshoe.integrations.refusals import refusal
from hotshoe.integrations.sdpa import split_mask
from hotshoe.integrations.sites import Site
from hotshoe.selection import scope

with private_interface("vllm-omni"):
    from vllm_omni.diffusion.attention.backends.abstract import (
        AttentionBackend,
        AttentionImpl,
        AttentionMetadata,
    )
    from vllm_omni.diffusion.config import get_current_diffusion_config_or_none

    # Without this hook, a provider that fails to load would not stop the server's start-up.
    AttentionBackend.validate_available  # noqa: B018

__all__: list[str] = []


class HotshoeBackend(AttentionBackend):  # type: ignore[misc]
    """Declares all that a hotshoe call can express. A provider that lacks a feature refuses it."""

    @classmethod
    def validate_available(cls) -> None:
        scope.require()

    @staticmethod
    def get_name() -> str:
        return "HOTSHOE"

    @staticmethod
    def get_impl_cls() -> type["HotshoeImpl"]:
        return HotshoeImpl

    @staticmethod
    def get_metadata_cls() -> Any:
        return AttentionMetadata

    @staticmethod
    def get_builder_cls() -> None:
        return None

    @staticmethod
    def get_supported_head_sizes() -> list[int]:
        return []  # an empty list allows any size

    @classmethod
    def supports_attention_mask(cls, attention_spec: object = None) -> bool:
        return True

    supports_cross_kv_mask = supports_cross_pair_mask = supports_attention_mask

    @classmethod
    def supports_cross_head_geometry(cls, q_heads: int, kv_heads: int) -> bool:
        return kv_heads > 0 and q_heads % kv_heads == 0

    @classmethod
    def supports_multi_doc_packed_varlen(cls) -> bool:
        return True

    supports_packed_mask_free = supports_multi_doc_packed_varlen


class HotshoeImpl(AttentionImpl):  # type: ignore[misc]
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        softmax_scale: float,
        causal: bool = False,
        num_kv_heads: int | None = None,
        prefix: str = "",
        qkv_layout: str | None = None,
        backend_kwargs: dict[str, Any] | None = None,
        **extra_impl_args: Any,
    ) -> None:
        config = get_current_diffusion_config_or_none()
        with private_interface("vllm-omni"):
            ring_degree = 1 if config is None else config.parallel_config.ring_degree
        if ring_degree > 1:
            raise refusal(
                "unsupported-ring",
                f"ring_degree is {ring_degree}, and vLLM-Omni's ring runs a kernel of its own",
                "use ulysses_degree in place of ring_degree",
            )
        if qkv_layout not in (None, "BSND", "BSHD"):
            message = f"{prefix or 'a layer'} has qkv_layout={qkv_layout!r}, not 'BSND'"
            raise refusal(
                "unsupported-layout", message, "select another backend for this layer's role"
            )
        if backend_kwargs:
            message = f"the attention config sets {sorted(backend_kwargs)}"
            raise refusal(
                "unsupported-argument", message, "remove these keys from the attention config"
            )
        self.causal = causal
        self.softmax_scale = softmax_scale
        self.deterministic = bool(getattr(config, "fa_deterministic", False))
        self.site = Site(scope.current_backend(), prefix or None)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, attn_metadata: Any = None
    ) -> Tensor:
        """Attend over (B, L, H, D) tensors. The host has joined the `joint_*` fields to them."""
        mask = None if attn_metadata is None else attn_metadata.attn_mask
        extra = {} if attn_metadata is None else attn_metadata.extra
        _refuse_what_changes_the_result(attn_metadata, mask, extra)
        rows, (batch, keys) = query.shape[:2], key.shape[:2]
        if extra.get("attention_mask_mode") == "none":
            mask = None
        if mask is not None and mask.shape == (batch, keys):
            mask = mask.bool()[:, None, None]
        key_mask, mask = split_mask(mask, batch, keys)
        offsets, causal = _offsets(extra), self.causal
        if offsets is None and extra.get("valid_kv_length") is not None:
            valid = (torch.arange(keys, device=key.device) < extra["valid_kv_length"])[None]
            key_mask = valid.expand(batch, -1) if key_mask is None else key_mask & valid
        if offsets is not None and key_mask is None and mask is None:
            query, key, value = (tensor.flatten(0, 1) for tensor in (query, key, value))
        elif offsets is not None:
            mask = _within_documents(query, key, offsets, causal, mask)
            offsets, causal = None, False
        call = checked_call(
            query, key, value, offsets, key_mask=key_mask, mask=mask,
            causal=causal, softmax_scale=self.softmax_scale, deterministic=self.deterministic,
        )  # fmt: skip
        has_only_a_mask = mask is not None and key_mask is None and not causal
        out = model_masks.run(self.site, call) if has_only_a_mask else self.site.run(call)
        return out if offsets is None else out.reshape(*rows, *out.shape[1:])


def _refuse_what_changes_the_result(metadata: Any, mask: Tensor | None, extra: Any) -> None:
    """Other keys of `extra` are hints for other backends, which the host tells us to ignore."""
    if extra.get("kv_cache_dtype") not in (None, "auto", "float"):
        message = f"kv_cache_dtype is {extra['kv_cache_dtype']!r}"
        raise refusal("unsupported-argument", message, "set diffusion_kv_cache_dtype to 'auto'")
    spans = getattr(metadata, "full_attn_spans", None)
    if spans is not None and (mask is None or mask.ndim != 4):
        message = "full_attn_spans comes without the 4-D mask that spells it out"
        raise refusal(
            "unsupported-argument", message, "select another backend for this layer's role"
        )


def _offsets(extra: Any) -> RawPacking | None:
    if extra.get("cu_seqlens_q") is not None:
        q, k, longest_q, longest_k = (extra.get(name) for name in PACK_ARGUMENTS)
        return q, k, longest_q, longest_k
    if any(extra.get(name) is not None for name in PACK_ARGUMENTS):
        raise InputError("the attention metadata describes a pack, yet lacks cu_seqlens_q")
    return None


def _within_documents(
    query: Tensor, key: Tensor, offsets: RawPacking, causal: bool, mask: Tensor | None
) -> Tensor:
    """Fold the offsets into the mask, because a packed call cannot take a mask."""
    if query.shape[0] != 1:
        raise InputError(f"a pack with attn_mask must be a batch of 1, got {query.shape[0]}")
    visible = visibility.visible(checked_call(query[0], key[0], key[0], offsets, causal=causal))
    assert visible is not None
    if mask is None or mask.dtype == torch.bool:
        return visible if mask is None else mask & visible
    return torch.where(visible, mask, -torch.inf)
