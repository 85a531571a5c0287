"""Dropout: its values under the mask that it drew, and that mask's rate and independence."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import doubles
import hotshoe
import oracle
from cases import (
    DTYPES,
    ENGINES,
    INSTRUCTION_SETS,
    Case,
    assert_accurate_with_dropout,
    engine,
    gradients,
    random_case,
    threads,
    with_dropout,
)
from hotshoe.selection import choice


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", range(16))
def test_it_matches_the_oracle_under_its_own_mask(seed, dtype):
    assert_accurate_with_dropout(with_dropout(random_case(seed, dtype), seed))


def mask_of(p, batch=4, heads=4, queries=256, keys=256):
    q, k = torch.zeros(batch, queries, heads, 8), torch.zeros(batch, keys, 2, 8)
    v = torch.eye(keys)[:, None].expand(batch, keys, 2, keys)
    return hotshoe.attention(q, k, v, dropout_p=p) != 0


def assert_chance(events, chance):
    deviation = math.sqrt(chance * (1 - chance) / events.numel())
    assert abs(events.double().mean() - chance) < 4.5 * deviation


@pytest.mark.parametrize("name", ENGINES[:2])
@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.97])
def test_the_rate_holds_and_neighbours_are_independent(name, p):
    with engine(name):
        kept, next_call = mask_of(p), mask_of(p)
    differ = 2 * p * (1 - p)
    assert_chance(~kept, p)
    assert_chance(kept != next_call, differ)
    for axis in range(4):
        for step in (1, 2, 16, 96)[: 2 if kept.shape[axis] < 200 else 4]:
            pairs = kept.unfold(axis, 2 * step, 2 * step)
            assert_chance(pairs[..., :step] != pairs[..., step:], differ)
    # A hash that only combines a row's bits with a key's fails on the corners of a rectangle.
    corners = kept[:, ::2, :, ::2] ^ kept[:, 1::2, :, ::2] ^ kept[:, ::2, :, 1::2]
    assert_chance(corners ^ kept[:, 1::2, :, 1::2], 2 * differ * (1 - differ))
    for axis in (1, 3):  # the counts in a row and in a column spread as a binomial's
        assert kept.sum(axis).double().var() == pytest.approx(256 * p * (1 - p), rel=0.15)


def test_one_seed_gives_one_mask_on_every_instruction_set_and_path():
    masks = []
    for name in INSTRUCTION_SETS:
        for queries in (1, 40):  # decoding, and tiles
            torch.manual_seed(3)
            with engine(name):
                masks.append(mask_of(0.3, queries=queries)[:, :1])
    assert all(torch.equal(masks[0], it) for it in masks)


@pytest.mark.parametrize("mask_shape", [(3, 4, 700, 300), (4, 700, 300), (3, 1, 1, 300), (700, 1)])
def test_the_bits_do_not_depend_on_the_threads(mask_shape):
    q, (k, v) = torch.randn(3, 700, 4, 16), torch.randn(2, 3, 300, 2, 16)
    options = dict(dropout_p=0.2, alibi_slopes=torch.rand(4) / 9, window_size=(150, 420))
    case, found = Case(q, k, v, options=dict(options, mask=torch.randn(mask_shape))), []
    for count in (1, 2, 5):
        with threads(count), hotshoe.use("cpu"):
            found.append((*case.run(), *gradients(case, case.run)))
    torch.testing.assert_close(found[1:], [found[0]] * 2, atol=0, rtol=0)


@pytest.fixture(params=["cpu", "reference", "torch-sdpa", "import:vendor"])
def backend(request, monkeypatch):
    doubles.install(monkeypatch, "vendor", doubles.build())
    yield request.param
    choice.forget()
    torch.compiler.reset()


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


WAYS = {
    "eager": lambda f: f,
    "compiled": compiled,
    "inductor": lambda f: torch.compile(f, fullgraph=True),
    "checkpoint": lambda f: lambda *given: checkpoint(f, *given, use_reentrant=False),
    "reentrant": lambda f: lambda *given: checkpoint(f, *given, use_reentrant=True),
    "compiled checkpoint": lambda f: compiled(lambda *it: checkpoint(f, *it, use_reentrant=False)),
}


@pytest.mark.parametrize("way", WAYS)
def test_twin_calls_differ_and_backward_sees_the_masks_of_forward(backend, way):
    if way == "inductor" and backend != "cpu":
        pytest.skip("it takes seconds, and merges calls as aot_eager does")

    def twins(q, k, v):
        return torch.stack(
            [hotshoe.attention(q, k, v, dropout_p=0.4, backend=backend) for _ in "ab"]
        )

    q, k = torch.randn(2, 2, 16, 2, 16).unbind()
    inputs = [it.requires_grad_() for it in (q, k, torch.eye(16)[:, None].repeat(2, 1, 2, 1))]
    run = WAYS[way](twins)
    with hotshoe.record() as log:
        out = run(*inputs)
    assert {(it.provider, it.options["dropout_p"]) for it in log.receipts} == {(backend, 0.4)}
    assert not torch.equal(*out)
    assert not torch.equal(out, run(*inputs))
    masks = (out != 0).transpose(2, 3)
    exact = torch.stack([oracle.dense(*inputs, dropout_p=0.4, kept=it)[0] for it in masks])
    d_out = torch.randn_like(out)
    expected = torch.autograd.grad(exact, inputs, d_out.double())
    out.backward(d_out)
    torch.testing.assert_close((out, *(it.grad for it in inputs)), (exact.float(), *expected))


def test_manual_seed_repeats_it_from_the_first_call_on(backend):
    q, found = torch.randn(2, 16, 2, 16), []
    for _ in range(3):
        torch.manual_seed(5)
        found.append(hotshoe.attention(q, q, q, dropout_p=0.4, backend=backend))
    assert all(torch.equal(found[0], it) for it in found)


def test_no_dropout_draws_nothing(backend):
    q, before = torch.ones(2, 16, 2, 16), torch.get_rng_state()
    hotshoe.attention(q, q, q, dropout_p=0, backend=backend)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_follows_its_randomness(randomness):
    def attend(q):
        return hotshoe.attention(q, q, q, dropout_p=0.5, backend="cpu")

    out = torch.vmap(attend, randomness=randomness)(
        torch.randn(2, 9, 2, 8).expand(2, -1, -1, -1, -1)
    )
    assert torch.equal(*out) == (randomness == "same")


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_each_sample_gets_the_gradient_of_its_own_mask(name):
    def total(v):
        out = hotshoe.attention(q, q, v, dropout_p=0.5, backend=name)
        return out.sum(), out

    q, v = torch.randn(1, 8, 1, 8), torch.eye(8)[None, None, :, None].expand(3, 1, 8, 1, 8)
    dv, out = torch.vmap(torch.func.grad(total, has_aux=True), randomness="different")(v)
    assert not torch.equal(out[0], out[1])
    torch.testing.assert_close(dv[:, 0, :, 0, 0], out.sum((1, 2, 3)))
    dv, out = torch.func.jacrev(total, has_aux=True)(v[0])
    torch.testing.assert_close(dv[0, :, 0, 0], out.sum((0, 1, 2)))


@pytest.mark.parametrize("p", [-0.1, 1, 1.0, 2.5, math.nan, math.inf, True, "0.1"])
def test_a_bad_rate_is_named(p):
    q = torch.ones(1, 2, 1, 8)
    with pytest.raises(hotshoe.InputError, match=f"^dropout_p must .*got '?{p}"):
        hotshoe.attention(q, q, q, dropout_p=p)
