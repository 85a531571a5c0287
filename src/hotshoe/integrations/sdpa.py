"""Translate a call of torch's `scaled_dot_product_attention` into a call of hotshoe."""

import math
from typing import Any

import torch
from torch import Tensor

from hotshoe.core.call import Call, checked_call
from hotshoe.core.errors import InputError
from hotshoe.core.validation import check_tensor, checked_flag
from hotshoe.integrations import model_masks
from hotshoe.integrations.sites import UNATTACHED, Site, innermost_site_mode
from hotshoe.selection.names import Backend, spelled


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    backend: Backend | None = None,
) -> Tensor:
    """Compute what torch's function of this name does, on the provider that `backend` names.

    Tensors are (..., H, L, D), and `is_causal` aligns the first query with the first key.
    Inside an attached module, the default backend is that module's.
    """
    arguments = (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if backend is not None:
        return sdpa_at(Site(spelled(backend)), *arguments)
    inside = innermost_site_mode()
    if inside is None or inside.site is None:
        return sdpa_at(UNATTACHED, *arguments)
    with inside.serving():
        return sdpa_at(inside.site, *arguments)


def sdpa_at(
    site: Site,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Run an SDPA call on the site's backend, with the site's path in the receipt."""
    is_causal = checked_flag("is_causal", is_causal)
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, tensor)
        if tensor.ndim < 2:
            raise InputError(f"{name} must be (..., length, head size), got {tuple(tensor.shape)}")
    ndim = max(query.ndim, key.ndim, value.ndim)
    q, k, v, batch = _one_batch_dimension(query, key, value, checked_flag("enable_gqa", enable_gqa))
    bottom_right = False
    if (
        attn_mask is not None and type(attn_mask).__name__ == "CausalBias"
    ):  # a tensor without values
        if is_causal:
            raise InputError("attn_mask is a CausalBias, so is_causal must be False")
        bottom_right = attn_mask.variant.name == "LOWER_RIGHT"  # type: ignore[attr-defined]
        attn_mask, is_causal = None, not bottom_right
    if attn_mask is not None:
        if type(attn_mask).__name__ == "LazyMask":  # transformers_masks.LazyMask
            attn_mask = attn_mask.as_tensor()  # type: ignore[attr-defined]
        check_tensor("attn_mask", attn_mask, q.device)
        if len(batch) > 1 and attn_mask.ndim > 3:
            attn_mask = _folded(attn_mask, batch, "attn_mask")
    key_mask, mask = split_mask(attn_mask, q.shape[0], k.shape[2])
    inputs = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    options: dict[str, Any] = dict(
        key_mask=key_mask, mask=mask, softmax_scale=scale, dropout_p=dropout_p
    )
    if is_causal and (torch.jit.is_tracing() or q.shape[2] != k.shape[2]):
        out = run_top_left(site, checked_call(*inputs, **options)).transpose(1, 2)
    elif mask is not None and not is_causal:
        out = model_masks.run(site, checked_call(*inputs, **options)).transpose(1, 2)
    else:
        out = site.attend(*inputs, causal=is_causal or bottom_right, **options).transpose(1, 2)
    if ndim == 4:
        return _laid_out_like(q, out)
    return out.reshape((*batch, *out.shape[1:])[-ndim:]).contiguous()


def _laid_out_like(q: Tensor, out: Tensor) -> Tensor:
    """torch's kernels keep the query's order in memory, and callers rely on it with `view`."""
    batch, head, row, _ = q.stride()
    if head >= row:
        return out.contiguous()
    if row > batch > 0:  # from (L, B, H, D)
        return out.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3)
    return out.transpose(1, 2).contiguous().transpose(1, 2)


def split_mask(mask: Tensor | None, batch: int, keys: int) -> tuple[Tensor | None, Tensor | None]:
    """Return `(key_mask, mask)`. A bool mask whose strides show equal rows is a key mask."""
    if mask is None or mask.dtype != torch.bool or mask.ndim > 4 or mask.numel() == 0:
        return None, mask
    if torch.jit.is_tracing():  # the next call's mask may have another layout
        return None, mask
    full = mask[(None,) * (4 - mask.ndim)]
    repeated = all(full.shape[axis] == 1 or full.stride(axis) == 0 for axis in (1, 2))
    if repeated and (full.shape[0] == 1 or full.shape[0] == batch) and full.shape[3] == keys:
        return full[:, 0, 0].expand(batch, keys), None
    return None, mask


def run_top_left(site: Site, call: Call) -> Tensor:
    """Run a causal call in which query i sees keys 0 to i, whatever the two lengths are."""
    queries, keys = call.q.shape[1], call.k.shape[1]
    is_traced = torch.jit.is_tracing()  # lengths are then tensors, and no branch may read them
    if not is_traced and queries == keys:
        return site.run(call._replace(causal=True))
    shared = torch.minimum(queries, keys) if is_traced else min(queries, keys)  # type: ignore[arg-type]
    square = site.run(call.sliced(slice(shared), slice(shared))._replace(causal=True))
    if not is_traced and queries < keys:
        return square
    return torch.cat([square, site.run(call.sliced(slice(shared, None), slice(None)))], 1)


def _one_batch_dimension(
    q: Tensor, k: Tensor, v: Tensor, grouped: bool
) -> tuple[Tensor, Tensor, Tensor, tuple[int, ...]]:
    """Broadcast as SDPA does. Return (B, H, L, D) tensors, and the dimensions folded into B."""
    usual = q.ndim == k.ndim == v.ndim == 4 and q.shape[0] == k.shape[0] == v.shape[0]
    if usual and q.shape[1] == k.shape[1] == v.shape[1]:
        return q, k, v, (q.shape[0],)
    shapes = (q.shape, k.shape, v.shape)
    q, k, v = (t[(None,) * (4 - t.ndim)] for t in (q, k, v))
    counts = [t.shape[-3] for t in (q, k, v)]
    heads = counts[0] if grouped else max(counts)
    if any(n == 0 or (heads % n if grouped else n != 1 and n != heads) for n in counts):
        rule = "divide the query's" if grouped else "be equal or 1 (or pass enable_gqa=True)"
        raise InputError(f"the numbers of heads must {rule}, got {_described(shapes)}")
    kv_heads = counts[1] if counts[1] == counts[2] else math.lcm(*counts[1:])
    k, v = (
        t if t.shape[-3] == kv_heads else t.repeat_interleave(kv_heads // t.shape[-3], -3)
        for t in (k, v)
    )
    q = q.expand(*q.shape[:-3], heads, -1, -1)
    try:
        batch = tuple(torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3]))
    except RuntimeError:
        raise InputError(f"the batch dimensions must broadcast, got {_described(shapes)}") from None
    return _folded(q, batch, "query"), _folded(k, batch, "key"), _folded(v, batch, "value"), batch


def _folded(tensor: Tensor, batch: tuple[int, ...], name: str) -> Tensor:
    try:
        return tensor.expand(*batch, -1, -1, -1).flatten(0, -4)
    except RuntimeError:
        raise InputError(
            f"{name} must broadcast over the batch dimensions {batch}, got {tuple(tensor.shape)}"
        ) from None


def _described(shapes: tuple[torch.Size, ...]) -> str:
    return "query {}, key {} and value {}".format(*map(tuple, shapes))
