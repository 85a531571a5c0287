"""The one path of a distributed call: agree, trade heads, go round the ring, trade back."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from hotshoe import _torch
from hotshoe.core import modes
from hotshoe.core.call import Call
from hotshoe.core.errors import InputError, Reason, UnsupportedError
from hotshoe.core.options import NO_WINDOW
from hotshoe.core.request import Request
from hotshoe.distributed import exchange
from hotshoe.distributed.backward_header import with_backward_header
from hotshoe.distributed.exchange import Trade, head_shares
from hotshoe.distributed.header import Header
from hotshoe.distributed.job import Job
from hotshoe.distributed.layout import Runs, as_slice, count, joined, runs_of, united
from hotshoe.distributed.ring import Ring
from hotshoe.distributed.team import Group, Team, team_of
from hotshoe.distributed.tiles import CAUSAL, Whole
from hotshoe.distributed.worker import Worker
from hotshoe.selection.module_paths import ModulePath
from hotshoe.selection.names import Backend

# Inside this module a result is `[out]` or `[out, lse]`, with LSE laid out like out: (B, L, H, 1).
_Results = Sequence[Tensor]


def attend(
    make_job: Callable[[], Job],
    group: Group,
    backend: Backend | None,
    as_ring: bool,
    module: ModulePath | None = None,
) -> Any:
    """`out` or `(out, lse)`. The job is made in here so that every rank hears of a bad argument."""
    if torch.compiler.is_compiling():  # the lengths of other ranks are known only as it runs
        return torch.compiler.disable(attend)(make_job, group, backend, as_ring, module)
    team = team_of(group, as_ring)
    merges = team.ring.size > 1 or (as_ring and team.ulysses.size == 1)
    with Header(team, "ring_attention" if as_ring else "ulysses_attention") as header:
        job = make_job()
        _refuse_transforms(job.call)
        team.check_serves(job.call.q.device)
        worker = _worker(job, team, merges, backend, module)
        header.facts |= {"the provider": worker.choice.provider, **job.facts}
        own = (tensor.shape[1] - sum(job.replicated) for tensor in job.call[:2])
        header.own = [*own, worker.may_refuse]
    q_lengths, k_lengths, may_refuse = header.everyone
    queries, keys = (runs_of(it, job.layout, job.replicated) for it in (q_lengths, k_lengths))
    whole = _whole(job, count(united(queries)), count(united(keys)))
    team.connect(job.call.q.device)

    call = _without_copies(job, queries[team.rank], keys[team.rank], whole)
    results = _on_the_grid(call, team, worker, merges, whole, queries, keys)
    if any(may_refuse):
        with Header(team, "the end of an attention call"):
            if worker.refusal is not None:
                raise worker.refusal
    worker.leave_receipt()
    if any(job.replicated):
        results = _with_copies(results, team, job.replicated, queries)
    if call.needs_gradients():
        results = with_backward_header(header, results, worker.choice.kernel.lse_gradient)
    out, *rest = results
    finished = [out, *(lse.squeeze(3).mT.contiguous() for lse in rest)]
    if job.cu_seqlens is not None:
        finished = [tensor.squeeze(0) for tensor in finished]
    return tuple(finished) if call.return_lse else finished[0]


def _refuse_transforms(call: Call) -> None:
    """What ranks send each other carries neither tangents nor the levels of `torch.func`."""
    if not modes.is_transformed():
        return
    if any(map(modes.has_tangent, call)):
        message = "an input carries a forward-mode tangent, which other ranks would not receive"
        reason = Reason("unsupported-forward-gradients", message, "use reverse-mode gradients")
    elif _torch.transforms_active():
        message = "it was called under a torch.func transform"
        reason = Reason("unsupported-transform", message, "use backward() or torch.autograd.grad")
    else:
        return
    raise UnsupportedError("hotshoe cannot distribute this call", [reason])


def _worker(
    job: Job, team: Team, merges: bool, backend: Backend | None, module: ModulePath | None
) -> Worker:
    request = job.call.request()._replace(packed=job.cu_seqlens is not None)
    if merges:  # the sinks are a term of the merge, and no business of the provider's
        request = request.without("sinks")._replace(
            return_lse=True, external_backward=request.gradients
        )
    heads, kv_heads = head_shares(request.heads, request.kv_heads, team.ulysses.size)

    def share(rank: int) -> Request:
        rank = rank if heads[rank] else 0
        return request._replace(heads=len(heads[rank]), kv_heads=len(kv_heads[rank]))

    band = job.call.band()  # a part of it may be causal, or hide nothing
    bands = [band, NO_WINDOW, *[CAUSAL] * (band[1] >= 0)] if merges else []
    return Worker(backend, module, share(0), share(team.ulysses.rank), bands)


def _whole(job: Job, queries: int, keys: int) -> Whole:
    cu_seqlens = job.cu_seqlens or ((0, queries), (0, keys))
    for side, offsets, tokens in zip("qk", cu_seqlens, (queries, keys), strict=True):
        if offsets[-1] != tokens:
            raise InputError(
                f"cu_seqlens_{side} describes the whole pack, so it must end at the {tokens} "
                f"tokens that {side} has on all ranks together, got {offsets[-1]}"
            )
    return Whole(*cu_seqlens, job.call.band())


def _on_the_grid(
    call: Call,
    team: Team,
    worker: Worker,
    merges: bool,
    whole: Whole,
    queries: Sequence[Runs],
    keys: Sequence[Runs],
) -> _Results:
    q_rows, k_rows = team.rows(queries), team.rows(keys)
    axis, row = team.ulysses, team.ring.rank
    heads, kv_heads = head_shares(call.q.shape[2], call.k.shape[2], axis.size)
    by_query, by_key = Trade(axis, q_rows[row], heads), Trade(axis, k_rows[row], kv_heads)
    call = _on_own_heads(call, by_query, by_key)
    lse: Tensor | None
    if not heads[axis.rank]:
        out, lse = _nothing(call)
    elif merges:
        ring = Ring(team.ring, worker, whole, (*map(united, q_rows),), (*map(united, k_rows),))
        out, lse = ring.attend(call)
    else:
        spans = zip(pairwise(whole.cu_seqlens_q), pairwise(whole.cu_seqlens_k), strict=True)
        out, lse = worker.forward(call, [(b - a, d - c) for (a, b), (c, d) in spans])
    results = [out, lse.mT.unsqueeze(3)] if call.return_lse and lse is not None else [out]
    del call  # the traded q, k and v make room for the result
    return exchange.to_tokens([by_query] * len(results), results)


def _on_own_heads(call: Call, by_query: Trade, by_key: Trade) -> Call:
    axis, key_mask, mask, sinks = by_query.axis, call.key_mask, call.mask, call.sinks
    if axis.size == 1:
        return call
    q, k, v = exchange.to_heads([by_query, by_key, by_key], call[:3])
    if key_mask is not None:
        to_all = Trade(axis, by_key.tokens, [range(1)] * axis.size)
        key_mask = to_all.to_heads(key_mask[:, :, None, None])[:, :, 0, 0].contiguous()
    if mask is not None:
        by_both = Trade(axis, by_key.tokens, by_query.heads)
        mask = by_both.to_heads(mask.movedim(3, 1)).movedim(1, 3).contiguous()
    if sinks is not None:
        sinks = sinks[as_slice(by_query.heads[axis.rank])].clone()  # kernels want it aligned
    return call._replace(q=q, k=k, v=v, key_mask=key_mask, mask=mask, sinks=sinks)


def _nothing(call: Call) -> tuple[Tensor, Tensor]:
    """For a rank with no head. Its results hang on its inputs, so that it joins in backward."""
    out, lse = call.empty_out(), call.empty_lse()
    for tensor in (*call[:3], call.sinks):
        if tensor is not None:
            out, lse = out + tensor.sum().to(out.dtype), lse + tensor.sum().to(lse.dtype)
    return out, lse


def _owned(replicated: tuple[int, int], runs: Runs, total: int) -> tuple[int, int]:
    """The replicated tokens count once: as part of the first run and of the last."""
    return count(runs, replicated[0]), count(runs) - count(runs, total - replicated[1])


def _without_copies(job: Job, queries: Runs, keys: Runs, whole: Whole) -> Call:
    call = job.call
    if not any(job.replicated):
        return call

    def kept(tensor: Tensor, runs: Runs, total: int) -> Tensor:
        start = job.replicated[0] - _owned(job.replicated, runs, total)[0]
        return tensor[:, start : start + count(runs)]

    of_k = keys, whole.cu_seqlens_k[-1]
    return call._replace(
        q=kept(call.q, queries, whole.cu_seqlens_q[-1]),
        k=kept(call.k, *of_k),
        v=kept(call.v, *of_k),
        key_mask=None if call.key_mask is None else kept(call.key_mask, *of_k),
    )


def _with_copies(
    results: _Results, team: Team, replicated: tuple[int, int], queries: Sequence[Runs]
) -> _Results:
    """The owners of the replicated tokens pass on their results: all ranks get the same bits."""
    total, before = count(united(queries)), replicated[0]
    owned = [_owned(replicated, runs, total) for runs in queries]
    places = [joined([range(first), range(before, before + last)]) for first, last in owned]
    first, last = owned[team.rank]
    parts = [it.split([first, it.shape[1] - first - last, last], 1) for it in results]
    copies = exchange.everywhere(team, places, [torch.cat([a, c], 1) for a, _, c in parts])
    return [
        torch.cat([copy[:, :before], own, copy[:, before:]], 1)
        for copy, (_, own, _) in zip(copies, parts, strict=True)
    ]
