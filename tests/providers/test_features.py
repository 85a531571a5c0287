"""Dropout, ALiBi and pages on the providers that are not ours: served, refused, or caught out."""

import pytest
import torch

import doubles
import hotshoe
import oracle
from comparing import assert_matches, codes, tensors
from counting import Counts
from machines import H100, plan_on

SLOPES = torch.tensor([0.5, 0.25, 0.1, 0.02])
TABLE, LENGTHS = torch.tensor([[4, 1], [0, -1], [4, 2]]), [20, 3, 32]


def paged(backend, table=TABLE, lengths=LENGTHS, **options):
    q, k, v = tensors((3, 2), (5, 16))
    found = hotshoe.paged_attention(q, k, v, table, lengths, backend=backend, **options)
    k, v = (oracle.unpaged(it, table, lengths) for it in (k, v))
    offsets = [0, 2, 4, 6], [0, *torch.tensor(lengths).cumsum(0)]
    return found, oracle.packed(q.flatten(0, 1), k, v, *offsets, **options)[0].view(q.shape)


@pytest.mark.parametrize(
    ("habits", "options", "code"),
    [
        (dict(ignores=("dropout_p",)), dict(dropout_p=0.01), "wrong-dropout"),
        (dict(backward_ignores=("dropout_p",)), dict(dropout_p=0.01), "wrong-gradients"),
        (dict(dropout_mask="same for all heads"), dict(dropout_p=0.1), "wrong-dropout"),
        (dict(dropout_mask="same for all items"), dict(dropout_p=0.1), "wrong-dropout"),
        (dict(dropout_mask="same for all calls"), dict(dropout_p=0.1), "wrong-dropout"),
        (dict(ignores=("alibi_slopes",)), dict(alibi_slopes=SLOPES * 0), "wrong-alibi"),
        ({}, dict(alibi_slopes=SLOPES, causal=True, return_lse=True), "wrong-lse"),
    ],
)
def test_a_kernel_that_gets_an_option_wrong_is_caught(monkeypatch, habits, options, code):
    backend = doubles.install(monkeypatch, "vendor", doubles.build(**habits))
    with pytest.raises(hotshoe.ConformanceError) as caught:
        hotshoe.attention(*(it.requires_grad_() for it in tensors()), backend=backend, **options)
    assert code in codes(caught)


def test_so_is_one_that_ignores_the_block_table(monkeypatch):
    backend = doubles.install(monkeypatch, "vendor", doubles.build(ignores=("block_table",)))
    with pytest.raises(hotshoe.ConformanceError) as caught:
        paged(backend)
    assert codes(caught) == {"wrong-paged"}


@pytest.mark.parametrize("release", [doubles.FA2, doubles.FA4, "vllm-0.35.0"])
@pytest.mark.parametrize("layout", [{}, dict(table=None, lengths=[16, 3, 9])])
def test_each_convention_for_pages_gives_the_same_answer(monkeypatch, release, layout):
    backend = doubles.install(monkeypatch, "vendor", doubles.build(release))
    with hotshoe.record() as log:
        found, expected = paged(backend, causal=True, **layout)
    torch.testing.assert_close(found, expected.float())
    assert [(it.provider, it.options["paged"]) for it in log.receipts] == [(backend, True)]


@pytest.mark.parametrize("release", [doubles.FA2, doubles.FA4, "vllm-0.35.0"])
@pytest.mark.parametrize("table", [TABLE.int(), None])
def test_the_cache_is_not_copied(monkeypatch, release, table):
    module, counts = doubles.build(release), Counts()
    module._attend = counts.around(module._attend)
    backend = doubles.install(monkeypatch, "vendor", module)
    q, k, v = tensors((3, 1), (5, 16))
    hotshoe.paged_attention(q, k, v, table, [16, 3, 9], backend=backend)
    counts.watch(k, v)
    with counts.counting():
        hotshoe.paged_attention(q, k, v, table, [16, 3, 9], backend=backend)
    assert counts.copies == 0
    assert module.calls[-1]["k"].data_ptr() == k.data_ptr()


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("slopes", [SLOPES, torch.stack([SLOPES, SLOPES.flip(0)])])
def test_slopes_reach_the_kernel_for_each_sequence(monkeypatch, dense, slopes):
    backend = doubles.install(monkeypatch, "vendor", doubles.build(dense=dense))
    assert_matches(backend, *tensors(), alibi_slopes=slopes, gradients=True)
    pack = *tensors((7,), (12,)), [0, 5, 7], [0, 3, 12]
    assert_matches(backend, *pack, alibi_slopes=slopes, causal=True, lse=False, gradients=True)


@pytest.mark.parametrize(
    ("provider", "fields", "code"),
    [
        ("fa2-standalone", dict(paged=True, page_size=16), "unsupported-page-size"),
        ("fa2-standalone", dict(paged=True, page_size=512), None),
        ("fa2-standalone", dict(dropout_p=0.1, softcap=5.0), "unsupported-dropout"),
        (
            "fa2-standalone",
            dict(alibi_slopes=True, causal=True, return_lse=True),
            "unsupported-lse",
        ),
        ("fa2-standalone", dict(alibi_slopes=True, causal=True), None),
        ("fa2-standalone", dict(alibi_slopes=True, key_mask=True), "unsupported-alibi"),
        ("fa3-standalone", dict(dropout_p=0.1), "unsupported-dropout"),
        ("fa4-standalone", dict(alibi_slopes=True), "unsupported-alibi"),
        ("fa2-vllm", dict(dropout_p=0.1), "unsupported-dropout"),
        ("fa3-vllm", dict(paged=True, page_size=8), "unsupported-page-size"),
        ("fa3-vllm", dict(paged=True, page_size=16), None),
        ("fa3-vllm", dict(alibi_slopes=True), "unsupported-alibi"),
    ],
)
def test_limits_are_known_before_anything_runs(monkeypatch, provider, fields, code):
    doubles.install_as(monkeypatch, provider)
    assert [it.code for it in plan_on(H100, provider, **fields).reasons] == [code] * bool(code)
