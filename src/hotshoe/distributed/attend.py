"""The path of every distributed call: a handshake, an all-to-all, the ring, and an all-to-all back.

Ring attention and Ulysses are the two cases in which one dimension of the mesh has size 1.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from hotshoe import _torch
from hotshoe.core import modes
from hotshoe.core.call import Call
from hotshoe.core.errors import InputError, Reason, UnsupportedError
from hotshoe.core.options import NO_WINDOW, OPTIONS
from hotshoe.core.request import Request
from hotshoe.distributed import ulysses
from hotshoe.distributed.handshake import Handshake, with_backward_handshake
from hotshoe.distributed.local_kernel import LocalKernel
from hotshoe.distributed.mesh import Group, Mesh, mesh_of
from hotshoe.distributed.ring import Ring
from hotshoe.distributed.sharded_call import ShardedCall
from hotshoe.distributed.shards import Shard, as_shard, shards_of, token_count, union
from hotshoe.distributed.tiles import CAUSAL, Pattern
from hotshoe.selection.module_paths import ModulePath
from hotshoe.selection.names import Backend

# Any other row of the options table is refused, because it might not survive sharding and tiling.
SERVED_OPTIONS = {
    *("causal", "softmax_scale", "window_size", "softcap", "sinks"),
    *("key_mask", "mask", "return_lse", "deterministic"),
}
_CODES = {"dropout_p": "unsupported-dropout", "alibi_slopes": "unsupported-alibi"}
_OTHER_CODE = "unsupported-context-parallel"

# Results are `[out]` or `[out, lse]`. Here `lse` is (B, L, H, 1), so that it is sent like `out`.
_Results = Sequence[Tensor]


def attend(
    check: Callable[[], ShardedCall],
    group: Group,
    backend: Backend | None,
    as_ring: bool,
    module: ModulePath | None = None,
) -> Any:
    """Return `out` or `(out, lse)`. `check` runs in the handshake, so all ranks get its errors."""
    if torch.compiler.is_compiling():  # The other ranks' lengths are known only at run time.
        return torch.compiler.disable(attend)(check, group, backend, as_ring, module)
    mesh = mesh_of(group, as_ring)
    uses_ring = mesh.ring.size > 1 or (as_ring and mesh.ulysses.size == 1)
    with Handshake(mesh, "ring_attention" if as_ring else "ulysses_attention") as handshake:
        sharded = check()
        call, replicated = sharded.call, sharded.replicated
        request = call.request()._replace(packed=sharded.cu_seqlens is not None)
        if reasons := [*_transform_reasons(call), *_option_reasons(request)]:
            raise UnsupportedError("hotshoe cannot distribute this call", reasons)
        mesh.check_usable(call.q.device)
        kernel = _choose_kernel(call, request, mesh, uses_ring, backend, module)
        handshake.must_match = {"the provider": kernel.choice.provider, **sharded.must_match()}
        lengths = (tensor.shape[1] - sum(replicated) for tensor in (call.q, call.k))
        handshake.numbers = [*lengths, kernel.may_refuse]
    q_lengths, k_lengths, may_refuse = handshake.gathered
    queries, keys = (shards_of(it, sharded.layout, replicated) for it in (q_lengths, k_lengths))
    pattern = _pattern(sharded, token_count(union(queries)), token_count(union(keys)))
    mesh.connect(call.q.device)

    if any(replicated):
        call = call.sliced(*(_owned_rows(it, mesh.rank, replicated) for it in (queries, keys)))
    results = _compute(call, mesh, kernel, uses_ring, pattern, queries, keys)
    if any(may_refuse):
        with Handshake(mesh, "the end of an attention call"):
            if kernel.refusal is not None:
                raise kernel.refusal
    kernel.leave_receipt()
    if any(replicated):
        results = _with_replicated(results, mesh, replicated, queries)
    if call.needs_gradients():
        results = with_backward_handshake(handshake, results, kernel.choice.kernel.lse_gradient)
    out, *rest = results
    finished = [out, *(lse.squeeze(3).mT.contiguous() for lse in rest)]
    if sharded.cu_seqlens is not None:
        finished = [tensor.squeeze(0) for tensor in finished]
    return tuple(finished) if call.return_lse else finished[0]


def _transform_reasons(call: Call) -> list[Reason]:
    """Messages between ranks carry neither forward-mode tangents nor `torch.func`'s wrappers."""
    if modes.is_transformed() and any(map(modes.has_tangent, call)):
        message = "an input carries a forward-mode tangent, which other ranks would not receive"
        return [Reason("unsupported-forward-gradients", message, "use reverse-mode gradients")]
    if modes.is_transformed() and _torch.transforms_active():
        message = "the call is inside a torch.func transform"
        return [Reason("unsupported-transform", message, "use backward() or torch.autograd.grad")]
    return []


def _option_reasons(request: Request) -> list[Reason]:
    fix = "leave it out, or run the call on one rank"
    return [
        Reason(_CODES.get(name, _OTHER_CODE), f"{name} cannot be split across ranks", fix)
        for name in request.options
        if name in OPTIONS and name not in SERVED_OPTIONS
    ]


def _choose_kernel(
    call: Call,
    request: Request,
    mesh: Mesh,
    uses_ring: bool,
    backend: Backend | None,
    module: ModulePath | None,
) -> LocalKernel:
    bands = []
    if uses_ring:  # The ring adds the sinks as it merges the tiles, so the provider needs none.
        request = request.without("sinks")._replace(
            return_lse=True, external_backward=request.gradients
        )
        band = call.band()  # A tile of it may also be unmasked, or causal.
        bands = [band, NO_WINDOW, *[CAUSAL] * (band[1] >= 0)]
    heads, kv_heads = ulysses.split_heads(request.heads, request.kv_heads, mesh.ulysses.size)

    def request_of(rank: int) -> Request:
        rank = rank if heads[rank] else 0
        return request._replace(heads=len(heads[rank]), kv_heads=len(kv_heads[rank]))

    return LocalKernel(backend, module, request_of(0), request_of(mesh.ulysses.rank), bands)


def _pattern(sharded: ShardedCall, queries: int, keys: int) -> Pattern:
    cu_seqlens = sharded.cu_seqlens or ((0, queries), (0, keys))
    for side, offsets, tokens in zip("qk", cu_seqlens, (queries, keys), strict=True):
        if offsets[-1] != tokens:
            raise InputError(
                f"cu_seqlens_{side} describes the whole pack, so it must end at the {tokens} "
                f"tokens that {side} has on all ranks together, got {offsets[-1]}"
            )
    return Pattern(*cu_seqlens, sharded.call.band())


def _compute(
    call: Call,
    mesh: Mesh,
    kernel: LocalKernel,
    uses_ring: bool,
    pattern: Pattern,
    queries: Sequence[Shard],
    keys: Sequence[Shard],
) -> _Results:
    q_rows, k_rows = mesh.rows(queries), mesh.rows(keys)
    axis, row = mesh.ulysses, mesh.ring.rank
    heads, kv_heads = ulysses.split_heads(call.q.shape[2], call.k.shape[2], axis.size)
    for_q = ulysses.AllToAll(axis, q_rows[row], heads)
    call = ulysses.call_on_own_heads(call, for_q, ulysses.AllToAll(axis, k_rows[row], kv_heads))
    lse: Tensor | None
    if not heads[axis.rank]:
        out, lse = _empty_results(call)
    elif uses_ring:
        ring = Ring(mesh.ring, kernel, pattern, (*map(union, q_rows),), (*map(union, k_rows),))
        out, lse = ring.attend(call)
    else:
        spans = zip(pairwise(pattern.cu_seqlens_q), pairwise(pattern.cu_seqlens_k), strict=True)
        out, lse = kernel.forward(call, [(b - a, d - c) for (a, b), (c, d) in spans])
    results = [out, lse.mT.unsqueeze(3)] if call.return_lse and lse is not None else [out]
    del call  # Free the resharded q, k and v before the result is allocated.
    return ulysses.scatter_tokens([for_q] * len(results), results)


def _empty_results(call: Call) -> tuple[Tensor, Tensor]:
    """A rank with no head needs results that depend on its inputs, to join the backward pass."""
    out, lse = call.empty_out(), call.empty_lse()
    for tensor in (call.q, call.k, call.v, call.sinks):
        if tensor is not None:
            out, lse = out + tensor.sum().to(out.dtype), lse + tensor.sum().to(lse.dtype)
    return out, lse


def _owned_replicated(
    shards: Sequence[Shard], replicated: tuple[int, int]
) -> list[tuple[int, int]]:
    """Count the replicated tokens at each end that each rank computes. Each token has one owner."""
    before, end = replicated[0], token_count(union(shards)) - replicated[1]
    return [(token_count(it, before), token_count(it) - token_count(it, end)) for it in shards]


def _owned_rows(shards: Sequence[Shard], rank: int, replicated: tuple[int, int]) -> slice:
    """Select the rank's rows, without the replicated tokens that another rank owns."""
    start = replicated[0] - _owned_replicated(shards, replicated)[rank][0]
    return slice(start, start + token_count(shards[rank]))


def _with_replicated(
    results: _Results, mesh: Mesh, replicated: tuple[int, int], queries: Sequence[Shard]
) -> _Results:
    """Fetch the replicated tokens' results from their owners, so all ranks get the same bits."""
    before, owned = replicated[0], _owned_replicated(queries, replicated)
    tokens = [as_shard([range(first), range(before, before + last)]) for first, last in owned]
    first, last = owned[mesh.rank]
    parts = [it.split([first, it.shape[1] - first - last, last], 1) for it in results]
    ends = ulysses.all_gather_tokens(mesh, tokens, [torch.cat([a, c], 1) for a, _, c in parts])
    return [
        torch.cat([both[:, :before], own, both[:, before:]], 1)
        for both, (_, own, _) in zip(ends, parts, strict=True)
    ]
