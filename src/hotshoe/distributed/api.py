"""The public functions: ring and Ulysses attention, and sharding and gathering a tensor."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from hotshoe.api import Result
from hotshoe.core.blocks import Blocks
from hotshoe.core.errors import InputError
from hotshoe.core.offsets import Boundaries
from hotshoe.core.validation import Window, check_tensor, checked_integer, shown
from hotshoe.distributed.attend import attend
from hotshoe.distributed.handshake import Handshake, with_backward_handshake
from hotshoe.distributed.mesh import Group, mesh_of
from hotshoe.distributed.sharded_call import checked_sharded_call, refuse_dtensor
from hotshoe.distributed.shards import ShardLayout, check_layout, even_sizes, shards_of
from hotshoe.distributed.ulysses import all_gather_tokens
from hotshoe.selection.names import Backend


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    layout: ShardLayout = "contiguous",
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
    dropout_p: float = 0.0,
    alibi_slopes: Tensor | None = None,
    block_mask: Blocks | None = None,
    backend: Backend | None = None,
) -> Result:
    """Compute this rank's shard of `attention` by passing keys and values between the ranks.

    Every rank of `group` calls it with its own shard of q, k, v and `key_mask`, of any length, and
    with the same options. A `DeviceMesh` with the dimensions "ring" and "ulysses" combines both
    methods. `layout="balanced"` takes the shards that `shard` cuts for causal attention.
    `replicated=(before, after)` counts tokens at the two ends that every rank holds, such as text.
    With `cu_seqlens_q`, which describes the whole pack, the tensors are (T, H, D).
    """
    check = functools.partial(
        checked_sharded_call, q, k, v, layout, replicated, cu_seqlens_q, cu_seqlens_k,
        key_mask=key_mask, causal=causal, softmax_scale=softmax_scale, window_size=window_size,
        softcap=softcap, sinks=sinks, return_lse=return_lse, deterministic=deterministic,
        dropout_p=dropout_p, alibi_slopes=alibi_slopes, block_mask=block_mask,
    )  # fmt: skip
    return attend(check, group, backend, as_ring=True)


def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    layout: ShardLayout = "contiguous",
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
    dropout_p: float = 0.0,
    alibi_slopes: Tensor | None = None,
    block_mask: Blocks | None = None,
    backend: Backend | None = None,
) -> Result:
    """Compute this rank's shard of `attention` by giving each rank all tokens of some heads.

    The arguments are those of `ring_attention`. The provider needs no LSE, and its own backward
    pass and its own sinks are used.
    """
    check = functools.partial(
        checked_sharded_call, q, k, v, layout, replicated, cu_seqlens_q, cu_seqlens_k,
        key_mask=key_mask, causal=causal, softmax_scale=softmax_scale, window_size=window_size,
        softcap=softcap, sinks=sinks, return_lse=return_lse, deterministic=deterministic,
        dropout_p=dropout_p, alibi_slopes=alibi_slopes, block_mask=block_mask,
    )  # fmt: skip
    return attend(check, group, backend, as_ring=False)


def shard(
    tensor: Tensor, *, dim: int = 1, group: Group = None, layout: ShardLayout = "contiguous"
) -> Tensor:
    """Copy this rank's shard out of a full `tensor`. Shard lengths differ by at most one token.

    Nothing is sent. Shard the positions too, as in `shard(torch.arange(length), dim=0)`.
    """
    mesh = mesh_of(group)
    dim = _checked_dim(tensor, dim)
    check_layout(layout)
    chunks = shards_of(even_sizes(tensor.shape[dim], mesh.size), layout)[mesh.rank]
    return torch.cat([tensor.narrow(dim, it.start, len(it)) for it in chunks or [range(0)]], dim)


def gather(
    tensor: Tensor, *, dim: int = 1, group: Group = None, layout: ShardLayout = "contiguous"
) -> Tensor:
    """Join the ranks' shards into the full tensor, on every rank. Their lengths may differ.

    A shard's gradient is the sum of the gradients that it gets from all ranks' losses.
    """
    if torch.compiler.is_compiling():  # The other ranks' lengths are known only at run time.
        eager: Callable[..., Tensor] = torch.compiler.disable(gather)
        return eager(tensor, dim=dim, group=group, layout=layout)
    mesh = mesh_of(group)
    with Handshake(mesh, "gather") as handshake:
        dim = _checked_dim(tensor, dim)
        check_layout(layout)
        mesh.check_usable(tensor.device)
        tokens_first = tensor.movedim(dim, 0)
        length, *rest = tokens_first.shape
        handshake.must_match = {
            "dim": dim,
            "layout": layout,
            "the size of the other dimensions": rest,
            "dtype": tensor.dtype,
            "the type of device": tensor.device.type,
            "requires_grad": tensor.requires_grad and torch.is_grad_enabled(),
        }
        handshake.numbers = [length]
    mesh.connect(tensor.device)
    flat = tokens_first.reshape(1, length, 1, math.prod(rest))
    (full,) = all_gather_tokens(mesh, shards_of(handshake.gathered[0], layout), [flat])
    if full.requires_grad and torch.is_grad_enabled():
        (full,) = with_backward_handshake(handshake, [full])
    return full.reshape(full.shape[1], *rest).movedim(0, dim).contiguous()


def _checked_dim(tensor: Tensor, dim: int) -> int:
    check_tensor("tensor", tensor)
    refuse_dtensor("tensor", tensor)
    dim = checked_integer("dim", dim)
    if not -tensor.ndim <= dim < tensor.ndim:
        raise InputError(f"dim={dim} is not a dimension of {shown(tensor)}")
    return dim % tensor.ndim
