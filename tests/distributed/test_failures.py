"""What goes wrong on one rank raises on every rank, and names it."""

import itertools
import pickle
import signal
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import doubles
import groups
from comparing import tensors
from groups import raised
from hotshoe import Blocks, InputError, UnavailableError, UnsupportedError
from hotshoe.bench.ranks import Ranks
from hotshoe.child import ChildDiedError
from hotshoe.distributed import GroupError, attend, gather, ring_attention, shard, ulysses_attention
from hotshoe.providers.cpu import CpuKernel
from hotshoe.selection import choice

GRID = dict(ring=2, ulysses=2)


def one_differs(group, common, odd):
    """Rank 2 of the world is the odd one. The group must still work afterwards."""
    options = common | (odd if dist.get_rank() == 2 else {})
    method, inputs = options.pop("method", ring_attention), tensors(**options.pop("inputs", {}))
    inputs[0].requires_grad_(options.pop("requires_grad", False))
    error = raised(method, *inputs, group=group, **options)
    assert ring_attention(*tensors(), group=group).isfinite().all()
    return error


def assert_all(errors, kind, *texts):
    for error in errors:
        assert isinstance(error, kind), repr(error)
        assert all(text in str(error) for text in texts), str(error)


PACK = dict(inputs=dict(queries=(5,), keys=(5,)), cu_seqlens_q=[0, 7, 20])


@pytest.mark.parametrize("group", [4, GRID], ids=str)
@pytest.mark.parametrize(
    ("common", "odd", "said"),
    [
        ({}, dict(causal=True), "causal is True on rank 2, but False on ranks 0, 1, 3"),
        (dict(backend="cpu"), dict(backend="reference"), "the provider is reference on rank 2"),
        ({}, dict(method=ulysses_attention), "the call is ulysses_attention on rank 2"),
        ({}, dict(inputs=dict(heads=2)), "the number of heads is 2 on rank 2"),
        ({}, dict(inputs=dict(dtype=torch.half)), "dtype is float16 on rank 2"),
        ({}, dict(inputs=dict(queries=(1, 5), keys=(1, 5))), "the batch size is 1 on rank 2"),
        ({}, dict(key_mask=torch.ones(2, 9).bool()), "key_mask is given on rank 2"),
        ({}, dict(sinks=torch.ones(4)), "sinks is float32 on rank 2"),
        (dict(sinks=torch.ones(4)), dict(softmax_scale=0.5), "softmax_scale is 0.5 on rank 2"),
        ({}, dict(layout="balanced"), "layout is balanced on rank 2"),
        ({}, dict(replicated=(1, 0)), "replicated is (1, 0) on rank 2"),
        ({}, dict(requires_grad=True), "requires_grad of q, k or v is True on rank 2"),
        (PACK, dict(cu_seqlens_q=[0, 8, 20]), "cu_seqlens_q is (0, 8, 20) on rank 2"),
        ({}, dict(window_size=(1, 2, 3)), "on rank 2: window_size"),
        ({}, dict(replicated=(3, 3)), "on rank 2: replicated=(3, 3) must count"),
        ({}, dict(backend="cpuu"), "on rank 2: "),
        (PACK | dict(cu_seqlens_q=[0, 5]), {}, "must end at the 20 tokens"),
        (dict(layout="zigzag"), {}, "layout must be 'contiguous' or 'balanced'"),
        (dict(cu_seqlens_q=[0, 5]), {}, "q must be (tokens, heads, head size)"),
        (dict(cu_seqlens_k=[0, 5]), {}, "give cu_seqlens_q"),
    ],
)
def test_a_disagreement_or_a_bad_argument(processes, group, common, odd, said):
    assert_all(processes.run(group, one_differs, common, odd), InputError, said)


def with_an_option_that_is_not_served(group, method):
    """softcap plays a new row of the options table, which only rank 2 uses."""
    with mock.patch.object(attend, "SERVED_OPTIONS", attend.SERVED_OPTIONS - {"softcap"}):
        return raised(method, *tensors(), group=group, softcap=float(dist.get_rank() == 2))


@pytest.mark.parametrize("method", [ring_attention, ulysses_attention])
def test_a_new_option_is_refused_until_it_is_listed(processes, method):
    errors = processes.run(3, with_an_option_that_is_not_served, method)
    assert_all(errors, UnsupportedError, "on rank 2", "softcap cannot be split across ranks")


def with_a_provider(group, absent_on, steps):
    """A FlashAttention 2 without its private backward function."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        if dist.get_rank() != absent_on:
            doubles.install(monkeypatch, "vendor", doubles.build())
        choice.forget()
        return raised(globals()[steps], group, backend="import:vendor")


def infer(group, **options):
    ring_attention(*tensors(), group=group, **options)


def train(group, **options):
    return ring_attention(*(t.requires_grad_() for t in tensors()), group=group, **options)


def use_lse_on_one_rank(group, **options):
    inputs = [t.requires_grad_() for t in tensors()]
    out, lse = ulysses_attention(*inputs, group=group, return_lse=True, **options)
    (lse if dist.get_rank() == 2 else out).sum().backward()


def mask_a_hole_on_one_rank(group, **options):
    key_mask = (torch.arange(9) != 4).expand(2, 9) | (dist.get_rank() != 2)
    ring_attention(*tensors((2, 9)), group=group, key_mask=key_mask, causal=True, **options)


@pytest.mark.parametrize(
    ("absent_on", "steps", "kind", "code", "said"),
    [
        (2, "infer", UnavailableError, "not-installed", "on rank 2: "),
        (None, "train", UnsupportedError, "unsupported-external-backward", "given out and lse"),
        (None, "use_lse_on_one_rank", UnsupportedError, "unsupported-lse-gradients", "on rank 2"),
        (None, "mask_a_hole_on_one_rank", UnsupportedError, "unsupported-key-mask", "on rank 2"),
    ],
)
def test_a_provider_that_is_missing_or_cannot_serve(processes, absent_on, steps, kind, code, said):
    errors = processes.run(3, with_a_provider, absent_on, steps)
    assert_all(errors, kind, said)
    assert all([reason.code for reason in error.reasons] == [code] for error in errors)


def out_of_step(group):
    q, k, v = (t.requires_grad_() for t in tensors())
    is_odd = dist.get_rank() == 2
    outs = [ring_attention(q, k, v, group=group).sum() for _ in range(4)]
    return [
        raised(outs[is_odd].backward),
        raised(outs[2].backward) if is_odd else raised(ring_attention, q, k, v, group=group),
        raised(torch.autograd.grad, outs[3], q, create_graph=is_odd),
        raised(gather, q[: 1 + is_odd], group=group),
    ]


def test_ranks_that_are_out_of_step(processes):
    other_call, no_backward, twice, shapes = zip(*processes.run(3, out_of_step), strict=True)
    assert_all(other_call, InputError, "the serial number of the forward call", "on rank 2, but")
    assert_all(no_backward, InputError, "the backward pass of ring_attention on rank 2")
    assert_all(twice, UnsupportedError, "on rank 2", "unsupported-second-gradients")
    assert_all(shapes, InputError, "other dimensions is [2, 4, 16] on rank 2")


def misuse(group):
    q, k, v = tensors()
    mesh = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("data", "tokens"))
    pair = dist.new_group([0, 1])
    return [
        raised(ring_attention, q, k, v, group=mesh),
        raised(ring_attention, q, k, v, group="world"),
        raised(ring_attention, DTensor.from_local(q, mesh["tokens"], [Shard(1)]), k, v),
        raised(ring_attention, q.to("meta"), k.to("meta"), v.to("meta")),
        raised(shard, q, dim=4),
        raised(ring_attention, q, k, v, group=pair),
    ]


def test_groups_and_tensors_that_cannot_be_used(processes):
    *everywhere, outside = zip(*processes.run(4, misuse), strict=True)
    said = ("pass mesh[name]", "must be a ProcessGroup", "q.to_local()", "cannot send", "dim=4")
    for errors, text in zip(everywhere, said, strict=True):
        assert_all(errors, InputError, text)
    assert outside[:2] == (None, None)
    assert_all(outside[2:], InputError, "is not in the group")


def test_without_a_process_group():
    with pytest.raises(InputError, match="torchrun"):
        ring_attention(*tensors())


def retry(_, method, step, successes):
    """The kernel runs out of memory on every rank, in the middle of the call."""
    inputs = tensors(heads=4, kv_heads=4)
    real, count = getattr(CpuKernel, step), itertools.count()

    def failing(*arguments, **options):
        if next(count) == successes:
            raise torch.OutOfMemoryError
        return real(*arguments, **options)

    def gradient(group):
        q = inputs[0].clone().requires_grad_()
        method(q, *inputs[1:], group=group, backend="cpu").sum().backward()
        return q.grad

    before = gradient(None)
    group = dist.new_group(timeout=timedelta(seconds=20))
    with mock.patch.object(CpuKernel, step, failing):
        error = raised(gradient, group)
    torch.testing.assert_close(gradient(group), before)
    return error


@pytest.mark.parametrize("step", ["compute", "_gradients"])
@pytest.mark.parametrize(
    ("method", "successes"), [(ring_attention, 0), (ring_attention, 2), (ulysses_attention, 0)]
)
def test_the_group_outlives_a_kernels_error_on_every_rank(processes, method, step, successes):
    assert_all(processes.run(4, retry, method, step, successes), torch.OutOfMemoryError)


def lose_a_rank(_, is_killed):
    """The last rank kills its own process in the middle of a ring, or never calls."""
    train(None, backend="cpu")  # loads everything, and lines the ranks up
    group = dist.new_group(timeout=timedelta(seconds=4))
    if dist.get_rank() < 2:
        return raised(lambda: train(group, backend="cpu").sum().backward())
    if is_killed:
        CpuKernel.compute = lambda *_: signal.raise_signal(signal.SIGKILL)
        train(group, backend="cpu")
    return None


def test_a_silent_rank_and_a_killed_rank_are_errors_on_all_others():
    with Ranks(3, timeout=90) as ranks:
        *others, _ = ranks.run(*groups.task(3, lose_a_rank, False))
        assert_all(map(pickle.loads, others), GroupError, "lost touch")
        *others, killed = ranks.start(*groups.task(3, lose_a_rank, True))
        assert isinstance(killed.exception(timeout=60), ChildDiedError)
        assert_all((pickle.loads(it.result(timeout=60)) for it in others), GroupError, "lost touch")


def lose_a_rank_of_a_mesh(_):
    """Rank 0 shares no group with rank 3, which dies in backward, so only the timeout tells it."""
    train(None, backend="cpu").sum().backward()  # loads everything, and lines the ranks up
    axes = [
        dist.new_subgroups_by_enumeration(ranks, timeout=timedelta(seconds=4))[0]
        for ranks in ([[0, 2], [1, 3]], [[0, 1], [2, 3]])
    ]
    mesh = DeviceMesh.from_group(axes, "cpu", [[0, 1], [2, 3]], mesh_dim_names=tuple(GRID))
    if dist.get_rank() == 3:
        CpuKernel.backward = lambda *_: signal.raise_signal(signal.SIGKILL)
    return raised(lambda: train(mesh, backend="cpu").sum().backward())


@pytest.mark.slow
def test_a_rank_of_a_mesh_that_is_killed_in_backward_is_an_error_on_all_others():
    with Ranks(4, timeout=90) as ranks:
        *others, killed = ranks.start(*groups.task(4, lose_a_rank_of_a_mesh))
        assert isinstance(killed.exception(timeout=60), ChildDiedError)
        assert_all((pickle.loads(it.result(timeout=60)) for it in others), GroupError, "lost touch")


@pytest.mark.parametrize("method", [ring_attention, ulysses_attention])
@pytest.mark.parametrize(
    ("option", "code"),
    [
        (dict(dropout_p=0.1), "unsupported-dropout"),
        (dict(alibi_slopes=torch.ones(4)), "unsupported-alibi"),
        (dict(block_mask=Blocks(torch.ones(5, 5, dtype=torch.bool), 4)), "unsupported-block-mask"),
    ],
)
def test_dropout_alibi_and_blocks_are_refused_on_every_rank(processes, method, option, code):
    errors = processes.run(4, one_differs, dict(option, method=method), {})
    assert_all(errors, UnsupportedError, code)
