"""The counts in docs/performance.md, for direct calls in a steady state."""

import pytest
import torch

import doubles
import hotshoe
import oracle
from counting import Counts
from hotshoe.conformance import first_use
from hotshoe.providers.builtin import flash
from machines import H100

NOTHING = ([], 0, [])
PACKAGES = ["fa2-standalone", "fa3-standalone", "fa4-standalone", "fa2-vllm", "fa3-vllm"]
TORCHS = ["torch-flash", "torch-cudnn", "torch-efficient"]
STARTS = [0, 3, 20, 32]


@pytest.fixture
def counts():
    return Counts()


@pytest.fixture(params=PACKAGES)
def package(request, monkeypatch, counts):
    doubles.pretend(monkeypatch, H100)
    module = doubles.install_as(monkeypatch, request.param)
    module._attend = counts.around(module._attend)
    return request.param


@pytest.fixture
def on_meta(monkeypatch):
    """torch's GPU kernels take meta tensors, which have no values to check or to read."""
    doubles.pretend(monkeypatch, H100)
    monkeypatch.setattr(first_use, "check", lambda *arguments: None)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(flash.TorchFlashKernel, "needs_op", lambda *arguments: False)
    monkeypatch.setattr(flash.masked.MaskedKernel, "needs_op", lambda *arguments: False)


def inputs(queries, keys, kv_heads=2, device="cpu", is_cache=False):
    q = torch.randn(*queries, 4, 64, dtype=torch.float16, device=device)
    k, v = torch.randn(2, *keys, kv_heads, 64, dtype=torch.float16, device=device)
    if is_cache:
        k, v = (it.transpose(1, 2).contiguous().transpose(1, 2) for it in (k, v))
    return q, k, v


def steady(counts, backend, function, *arguments, **options):
    """The result of a second call, which is counted."""
    function(*arguments, backend=backend, **options)
    counts.watch(*arguments[1:3])
    with hotshoe.record() as log, counts.counting():
        result = function(*arguments, backend=backend, **options)
    assert [(it.provider, it.calls) for it in log.receipts] == [(backend, 1)]
    assert len(counts.kernels) == 1
    return result


def assert_close(found, expected):
    torch.testing.assert_close(found.double(), expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("options", [{}, dict(causal=True), dict(window_size=(4, 0))])
@pytest.mark.parametrize(("queries", "is_cache"), [(24, False), (1, False), (1, True)])
def test_a_dense_call_costs_nothing(counts, package, options, queries, is_cache):
    tensors = inputs((3, queries), (3, 24), is_cache=is_cache)
    out = steady(counts, package, hotshoe.attention, *tensors, **options)
    assert counts.extras() == NOTHING
    assert_close(out, oracle.dense(*tensors, **options)[0])


def test_lse_costs_at_most_a_change_of_layout(counts, package):
    tensors = inputs((3, 16), (3, 24))
    _, lse = steady(counts, package, hotshoe.attention, *tensors, causal=True, return_lse=True)
    assert counts.extras() == (["clone"] * package.endswith("vllm"), 0, [])
    assert_close(lse, oracle.dense(*tensors, causal=True)[1])


@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize("key_starts", [STARTS, [0, 9, 30, 50]])
def test_a_pack_with_offsets_costs_nothing(counts, package, key_starts, return_lse):
    tensors = inputs((32,), (key_starts[-1],))
    offsets = hotshoe.Offsets(STARTS), hotshoe.Offsets(key_starts)
    options = dict(causal=True, return_lse=return_lse)
    found = steady(counts, package, hotshoe.varlen_attention, *tensors, *offsets, **options)
    assert counts.extras() == NOTHING
    expected = oracle.packed(*tensors, STARTS, key_starts, causal=True)[0]
    assert_close(found[0] if return_lse else found, expected)


@pytest.mark.parametrize("is_cache", [False, True])
@pytest.mark.parametrize("queries", [1, 24])
def test_left_padding_is_read_once_and_nothing_is_copied(counts, package, queries, is_cache):
    tensors = inputs((3, queries), (3, 24), is_cache=is_cache)
    options = dict(key_mask=torch.arange(24) >= torch.tensor([[0], [7], [23]]), causal=True)
    out = steady(counts, package, hotshoe.attention, *tensors, **options)
    assert (counts.copies, counts.syncs) == (0, ["tolist"])
    assert_close(out, oracle.dense(*tensors, **options)[0])


@pytest.mark.usefixtures("on_meta")
@pytest.mark.parametrize("backend", TORCHS)
class TestTorchsKernels:
    @pytest.mark.parametrize("causal", [False, True])
    def test_a_dense_call_costs_nothing(self, counts, backend, causal):
        tensors = inputs((3, 24), (3, 24), kv_heads=4, device="meta")
        steady(counts, backend, hotshoe.attention, *tensors, causal=causal)
        assert counts.extras() == NOTHING

    def test_grouped_decoding_copies_no_keys(self, counts, backend):
        tensors = inputs((3, 1), (3, 24), device="meta", is_cache=True)
        steady(counts, backend, hotshoe.attention, *tensors, causal=True)
        assert counts.extras() == (["clone"] * (backend == "torch-efficient"), 0, [])

    def test_lse_costs_at_most_a_change_of_layout(self, counts, backend):
        tensors = inputs((3, 24), (3, 24), kv_heads=4, device="meta")
        steady(counts, backend, hotshoe.attention, *tensors, causal=True, return_lse=True)
        assert counts.extras() in (NOTHING, (["clone"], 0, []))


@pytest.mark.usefixtures("on_meta")
@pytest.mark.parametrize("backend", ["torch-cudnn", "torch-efficient"])
def test_a_masked_kernel_copies_no_keys_for_a_key_mask(counts, backend):
    tensors = inputs((3, 1), (3, 24), device="meta", is_cache=True)
    key_mask = torch.ones(3, 24, dtype=torch.bool, device="meta")
    steady(counts, backend, hotshoe.attention, *tensors, key_mask=key_mask)
    assert (counts.copies, counts.syncs) == (0, [])


@pytest.mark.usefixtures("on_meta")
def test_a_float_mask_reaches_the_efficient_kernel_as_it_is(counts):
    tensors = inputs((3, 24), (3, 24), kv_heads=4, device="meta")
    mask = torch.empty(1, 4, 24, 24, dtype=torch.float16, device="meta")
    steady(counts, "torch-efficient", hotshoe.attention, *tensors, mask=mask)
    assert counts.extras() == NOTHING


@pytest.mark.usefixtures("on_meta")
@pytest.mark.parametrize("backend", ["torch-flash", "torch-efficient"])
@pytest.mark.parametrize("options", [{}, dict(causal=True), dict(window_size=(4, 0))])
class TestPacksOnTorchsKernels:
    def test_offsets_cost_nothing(self, counts, backend, options):
        tensors = inputs((32,), (50,), kv_heads=4, device="meta")
        offsets = hotshoe.Offsets(STARTS), hotshoe.Offsets([0, 9, 30, 50])
        steady(counts, backend, hotshoe.varlen_attention, *tensors, *offsets, **options)
        assert counts.extras() == NOTHING

    @pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
    @pytest.mark.parametrize("is_shared", [True, False])
    def test_raw_offsets_keep_their_check(self, counts, backend, options, dtype, is_shared):
        tensors = inputs((32,), (32,), kv_heads=4, device="meta")
        of_q, of_k = torch.empty(2, 4, dtype=dtype, device="meta")
        offsets, limits = (
            (of_q, of_q if is_shared else of_k),
            dict(max_seqlen_q=20, max_seqlen_k=20),
        )
        steady(counts, backend, hotshoe.varlen_attention, *tensors, *offsets, **limits, **options)
        assert "_assert_async" in counts.ops
        assert (counts.copies, counts.syncs) == (0, [])
        # The efficient kernel leaves a row unwritten if it sees no key, which has to be looked for.
        assert len(counts.ops) <= 6 or (backend == "torch-efficient" and not is_shared)


@pytest.mark.filterwarnings("error")
def test_a_padded_call_warns_of_no_fallback_that_it_does_not_take(monkeypatch):
    """With holes in its mask, only `reference` would be left for this call."""
    doubles.pretend(monkeypatch, H100)
    doubles.install_as(monkeypatch, "fa3-standalone")
    key_mask = torch.arange(24) >= torch.tensor([[0], [7], [20]])
    with hotshoe.record() as log:
        hotshoe.attention(*inputs((3, 24), (3, 24)), key_mask=key_mask, causal=True, softcap=30.0)
    assert [it.provider for it in log.receipts] == ["fa3-standalone"]
