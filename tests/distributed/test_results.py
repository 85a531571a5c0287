"""Real runs on 2, 3 and 4 processes against the float64 oracle in one, forward and backward."""

import os
import random
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import doubles
import hotshoe
import oracle
from cases import Case, assert_close, needs_int8, random_case
from comparing import tensors
from groups import place_in
from hotshoe.distributed import gather, ring_attention, shard, ulysses_attention
from hotshoe.providers.cpu import CpuKernel
from lanes import ROOT
from slices import assert_matches, positions

METHODS = ("ring", "ulysses")
LAYOUTS = ("contiguous", "balanced")
GRID = dict(ring=2, ulysses=2)
SETUPS = [
    *((size, method) for size in (2, 3, 4) for method in METHODS),
    (GRID, "ring"),
    (dict(ulysses=2, ring=2), "ulysses"),
]


def case(queries=(2, 24), keys=(2, 24), heads=4, kv_heads=2, dtype=torch.float32, **options):
    offsets = options.pop("offsets", ())
    return Case(*tensors(queries, keys, heads, kv_heads, dtype=dtype), offsets, options)


def assert_random_calls_match(processes, group, method, seeds):
    for seed in seeds:
        rng = random.Random(seed)
        dtype = rng.choice(
            (torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.half)
        )
        call = random_case(seed, dtype)
        for refused in ("mask", "alibi_slopes"):
            call.options.pop(refused, None)
        if dtype == torch.float64 and "sinks" in call.options:
            call.options["sinks"] = call.options["sinks"].double()
        extra = dict(
            layout=rng.choice(LAYOUTS), backend="reference" if dtype.itemsize > 4 else "cpu"
        )
        if rng.random() < 0.3:
            room = min(call.q.shape[-3], call.k.shape[-3]) // 3
            extra["replicated"] = rng.choice((0, room)), rng.randint(0, room)
        assert_matches(processes, group, method, call, seed=seed, **extra)


@pytest.mark.parametrize(("group", "method"), SETUPS, ids=str)
def test_random_calls_on_uneven_slices(processes, group, method):
    first = 100 * SETUPS.index((group, method))
    assert_random_calls_match(processes, group, method, range(first, first + 30))


@pytest.mark.slow
@pytest.mark.parametrize(("group", "method"), SETUPS, ids=str)
def test_many_more_random_calls(processes, group, method):
    first = 1000 * (1 + SETUPS.index((group, method)))
    assert_random_calls_match(processes, group, method, range(first, first + 150))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("group", [1, dict(tokens=4), dict(ring=1, ulysses=2, data=1)], ids=str)
def test_a_rank_alone_and_other_meshes(processes, group, method):
    assert_matches(processes, group, method, case(causal=True, sinks=torch.randn(4)))


@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (2, 2), (5, 5), (7, 1), (6, 2), (9, 3)])
@pytest.mark.parametrize("group", [3, 4, GRID], ids=str)
def test_heads_that_do_not_divide(processes, group, heads, kv_heads):
    call = case(heads=heads, kv_heads=kv_heads, sinks=torch.randn(heads))
    assert_matches(processes, group, "ulysses", call)


@pytest.mark.parametrize(("group", "method"), SETUPS[-4:], ids=str)
def test_rows_that_see_nothing_and_nan_in_hidden_keys(processes, group, method):
    key_mask = torch.ones(3, 24, dtype=torch.bool)
    key_mask[0], key_mask[1, :13], key_mask[2, 5:19] = False, False, False
    for options in ({}, dict(causal=True), dict(sinks=torch.tensor([0.5, -torch.inf, 9, 0]))):
        call = case((3, 24), (3, 24), key_mask=key_mask, **options)
        call.k[~key_mask] = call.v[~key_mask] = torch.nan
        assert_matches(processes, group, method, call, lengths=[[6] * 4] * 2, backend="cpu")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("group", "method"), SETUPS[-4:], ids=str)
def test_packs_that_cross_ranks_and_text_on_every_rank(processes, group, method, layout):
    offsets = ([0, 3, 3, 29, 30, 40],)
    for options in ({}, dict(causal=True), dict(window_size=(4, 2))):
        pack = case((40,), (40,), offsets=offsets, **options)
        assert_matches(processes, group, method, pack, lengths=[[10] * 4] * 2, layout=layout)
    padded_text = torch.arange(24).expand(2, 24) != torch.tensor([[3], [22]])
    for replicated in ((5, 0), (0, 5), (12, 12)):
        joint = case(key_mask=padded_text, sinks=torch.randn(4))
        assert_matches(processes, group, method, joint, layout=layout, replicated=replicated)


def test_ranks_that_have_work_in_different_steps(processes):
    """The keys of one step and the gradients of another then pass between the same two ranks."""
    for lengths in ([6, 6, 1, 11], [6, 1, 6, 11], [11, 6, 1, 6], [1, 6, 11, 6]):
        assert_matches(processes, 4, "ring", case(window_size=(3, 3)), lengths=[lengths] * 2)


@pytest.mark.parametrize("method", METHODS)
def test_an_empty_batch_and_an_empty_sequence(processes, method):
    for queries, keys in (((0, 9), (0, 9)), ((2, 0), (2, 9)), ((2, 9), (2, 0))):
        assert_matches(processes, 3, method, case(queries, keys))


def test_torchs_kernel_serves_a_ring_forward_and_ulysses_both_ways(processes):
    call = case(causal=True)
    assert_matches(processes, 3, "ring", call, through=(), backend="torch-flash")
    assert_matches(processes, 3, "ulysses", call, through=("out",), backend="torch-flash")


def install_flash_attention(group, name, release):
    def backward(
        dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q,
        max_seqlen_k, softmax_scale, causal, window_size, softcap, deterministic,
    ):  # fmt: skip
        doubles.differentiate(
            release, dout, q, k, v, out, softmax_lse, (dq, dk, dv),
            cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
            softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap,
        )  # fmt: skip

    module = doubles.build(release)
    module._flash_attn_varlen_backward = backward
    return doubles.install(pytest.MonkeyPatch(), name, module)


@pytest.mark.parametrize(
    ("name", "release"), [("like_fa2", doubles.FA2), ("like_fa3", doubles.FA3)]
)
def test_training_on_flash_attention(processes, name, release):
    (backend, *_) = processes.run(4, install_flash_attention, name, release)
    calls = [
        case(sinks=torch.randn(4), softcap=2.0),
        case(keys=(2, 17), causal=True),
        case(keys=(2, 9), window_size=(5, 2)),
        case(key_mask=torch.arange(24) >= torch.tensor([[24], [15]])),
        case((40,), (31,), offsets=([0, 3, 29, 40], [0, 0, 20, 31]), causal=True),
    ]
    for seed, call in enumerate(calls):
        for group, layout in ((3, "balanced"), (4, "contiguous"), (GRID, "balanced")):
            extra = dict(seed=seed, through=("out",), layout=layout, backend=backend)
            assert_matches(processes, group, "ring", call, **extra)


def shard_and_gather(group, whole, dim, layout):
    own = shard(whole, dim=dim, group=group, layout=layout).requires_grad_()
    again = gather(own, dim=dim, group=group, layout=layout)
    (again * whole * (1 + place_in(group))).sum().backward()
    flags = gather(own > 0, dim=dim, group=group, layout=layout)
    return own.detach(), again.detach(), own.grad, flags


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("group", [4, GRID], ids=str)
def test_shard_and_gather(processes, group, layout):
    for dim, lengths in ((1, [4, 4, 4, 4]), (-1, [3, 3, 3, 2]), (0, [1, 1, 0, 0])):
        whole = torch.randn(2, 16, 11)
        found = processes.run(group, shard_and_gather, whole, dim, layout)
        for held, (own, again, gradient, flags) in zip(
            positions(lengths, layout), found, strict=True
        ):
            assert torch.equal(own, whole.index_select(dim, held))
            assert torch.equal(again, whole)
            assert torch.equal(flags, whole > 0)
            assert_close(gradient, (1 + 2 + 3 + 4) * own)


def in_a_layer(group, method, wrapper, whole):
    """The loss of only the first rank uses LSE, and with one head some ranks compute nothing."""

    def layer(x):
        return method(x.sin(), x.cos(), x * x, group=group, causal=True, return_lse=True)

    wrapped = {
        "checkpoint": lambda x: checkpoint(layer, x, use_reentrant=False),
        "reentrant": lambda x: checkpoint(layer, x, use_reentrant=True),
        "compile": lambda x: torch.compile(layer, backend="aot_eager")(x),
        "plain": layer,
    }[wrapper]
    x = shard(whole, group=group).requires_grad_()
    with hotshoe.use("reference"), hotshoe.record() as log:
        out, lse = wrapped(x)
    computes = method is ring_attention or place_in(group) == 0
    assert [(it.provider, it.calls) for it in log.receipts] == [("reference", 1)] * computes
    (out.square().sum() + (lse.sum() if place_in(group) == 0 else 0)).backward()
    return x.grad


@pytest.mark.parametrize("wrapper", ["plain", "checkpoint", "reentrant", "compile"])
@pytest.mark.parametrize("method", [ring_attention, ulysses_attention])
def test_checkpointed_and_compiled_layers(processes, method, wrapper):
    x = torch.randn(2, 12, 1, 8)
    found = processes.run(2, in_a_layer, method, wrapper, x)
    out, lse = oracle.dense(x.requires_grad_().sin(), x.cos(), x * x, causal=True)
    (out.square().sum() + lse[..., :6].sum()).backward()
    assert_close(torch.cat(found, 1), x.grad)


def under_autocast(group, method, inputs):
    own = [shard(t, group=group) for t in inputs]
    with torch.autocast("cpu"), hotshoe.record() as log:
        outs = [method(*own, group=group, deterministic=True, backend="cpu") for _ in range(2)]
    return outs, log.receipts


@pytest.mark.parametrize("method", [ring_attention, ulysses_attention])
def test_autocast_repeated_bits_and_one_receipt_a_call(processes, method):
    inputs = tensors((2, 30), (2, 30), heads=6, kv_heads=3)
    found = processes.run(3, under_autocast, method, inputs)
    for (first, second), (receipt,) in found:
        assert torch.equal(first, second)
        assert (receipt.provider, receipt.dtype, receipt.calls) == ("cpu", "bfloat16", 2)
    assert_close(torch.cat([outs[0] for outs, _ in found], 1), oracle.dense(*inputs)[0], 2e-2)


def watched(group, method, kv_heads, options):
    """What a call on 4 x 16 tokens, 8 heads of 16, does: in forward, and then in backward."""
    events, post, compute = [], dist.batch_isend_irecv, CpuKernel.compute

    def posting(messages):
        events.append(("sent", sum(it.tensor.nbytes for it in messages if it.op is dist.isend)))
        works = post(messages)
        return [mock.Mock(wait=lambda: events.append(("waited", all(w.wait() for w in works))))]

    def computing(kernel, call):
        events.append(("computed", call.q.shape[1] * call.k.shape[1]))
        return compute(kernel, call)

    q, k, v = tensors((1, 16), (1, 16), 8, kv_heads, dtype=torch.bfloat16)
    with (
        mock.patch.object(dist, "batch_isend_irecv", posting),
        mock.patch.object(CpuKernel, "compute", computing),
    ):
        out = method(q.requires_grad_(), k, v, group=group, backend="cpu", **options)
        forward, events = events, []
        out.sum().backward()
    return forward, events


def total(kind, events):
    return sum(amount for name, amount in events if name == kind)


Q = 16 * 8 * 16 * 2  # bytes in a rank's q


@pytest.mark.parametrize(
    ("group", "method", "kv_heads", "options", "forward", "backward"),
    [
        (4, ring_attention, 8, {}, 3 * 2 * Q, 2),
        (4, ring_attention, 2, {}, 3 * 2 * Q / 4, 2),
        (4, ring_attention, 8, dict(causal=True, layout="balanced"), 0.75 * 3 * 2 * Q, 2),
        (4, ring_attention, 8, dict(causal=True), 0.5 * 3 * 2 * Q, 2),
        (4, ring_attention, 8, dict(window_size=(4, 0)), 0.75 * 4 / 16 * 2 * Q, 2),
        (4, ulysses_attention, 8, {}, 3 / 4 * (2 * Q + 2 * Q), 1),
        (4, ulysses_attention, 4, {}, 3 / 4 * (2 * Q + 2 * Q / 2), 1),
        (4, ulysses_attention, 1, {}, 3 / 4 * (2 * Q + 2 * Q / 2), 1),
        (GRID, ring_attention, 8, {}, 1 / 2 * (2 * Q + 2 * Q) + 2 * Q, 1.5),
    ],
)
def test_the_bytes_that_the_manual_gives(
    processes, group, method, kv_heads, options, forward, backward
):
    found = processes.run(group, watched, method, kv_heads, options)
    means = [sum(total("sent", events[n]) for events in found) / 4 for n in (0, 1)]
    assert means == [forward, backward * forward]


def test_a_ring_computes_during_each_transfer_and_skips_hidden_blocks(processes):
    for events, _ in processes.run(4, watched, ring_attention, 8, {}):
        assert [name for name, _ in events] == ["sent", "computed", "waited"] * 3 + ["computed"]
    for layout, blocks in (("contiguous", [1, 2, 3, 4]), ("balanced", [2.5] * 4)):
        found = processes.run(4, watched, ring_attention, 8, dict(causal=True, layout=layout))
        assert [total("computed", events) / 16**2 for events, _ in found] == blocks


def test_the_example_runs_under_torchrun():
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [sys.executable, *launch, "--nproc-per-node", "2", ROOT / "examples" / "ring.py"]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(command, capture_output=True, text=True, env=loopback, timeout=300)
    assert done.returncode == 0, done.stderr
    assert ": 1 call; bfloat16" in done.stdout
    assert float(done.stdout.split()[-1]) < 2e-2


def _in_int8(group, method, inputs):
    attention = getattr(hotshoe.distributed, f"{method}_attention")
    own = [it.split([250, 6], 1)[place_in(group)] for it in inputs]
    with hotshoe.record() as log:
        out = attention(*own, group=group, backend="cpu-int8")
    with pytest.raises(hotshoe.UnsupportedError, match="approximate provider has no backward"):
        attention(*(it.requires_grad_() for it in own), group=group, backend="cpu-int8")
    return out, [(it.provider, it.calls, it.approximate) for it in log.receipts]


@needs_int8
@pytest.mark.parametrize("method", METHODS)
def test_an_approximate_provider_is_served_and_one_quantised_tile_marks_the_call(processes, method):
    inputs = tensors((1, 256), (1, 256), size=64)
    outs, receipts = zip(*processes.run(2, _in_int8, method, inputs), strict=True)
    exact = oracle.dense(*inputs)[0]
    assert 1e-3 < (torch.cat(outs, 1) - exact).norm() / exact.norm() < 0.025
    # In a ring, the second rank's 6 queries are too few to quantise.
    assert receipts == ([("cpu-int8", 1, True)], [("cpu-int8", 1, method == "ulysses")])
