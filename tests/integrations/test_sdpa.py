"""`hotshoe.scaled_dot_product_attention` against torch's, in float64."""

import inspect

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

import hotshoe


def assert_same(q, k, v, mask=None, **options):
    inputs = [t.requires_grad_() for t in (q, k, v)]
    with hotshoe.record() as log:
        out = hotshoe.scaled_dot_product_attention(*inputs, mask, **options, backend="cpu")
    wide = mask if mask is None or mask.dtype == torch.bool else mask.double()
    if mask is not None and options.pop("is_causal", False):  # not every torch kernel takes both
        lower = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril()
        wide = wide & lower if mask.dtype == torch.bool else torch.where(lower, wide, -torch.inf)
    expected = torch_sdpa(*(t.double() for t in inputs), wide, **options).float()
    torch.testing.assert_close(out, expected, atol=2e-5, rtol=2e-5)
    d_out = torch.randn_like(out)
    found, truth = (torch.autograd.grad(result, inputs, d_out) for result in (out, expected))
    torch.testing.assert_close(found, truth, atol=1e-4, rtol=1e-4)
    assert {receipt.provider for receipt in log.receipts} == {"cpu"}
    return log.receipts


def test_the_signature_is_torchs():
    ours = inspect.signature(hotshoe.scaled_dot_product_attention).parameters
    theirs = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    assert list(ours) == [*(argument.name for argument in theirs), "backend"]
    assert all(ours[a.name].default == a.default_value for a in theirs if a.has_default_value())


@settings(max_examples=150)
@given(
    leading=st.sampled_from([(), (4,), (2, 4), (3, 2, 4)]),
    queries=st.integers(1, 9),
    keys=st.integers(1, 9),
    causal=st.booleans(),
    grouped=st.booleans(),
    scale=st.sampled_from([None, 0.7]),
    dtype=st.sampled_from([None, torch.bool, torch.float32]),
    data=st.data(),
)
def test_it_means_what_torchs_means(leading, queries, keys, causal, grouped, scale, dtype, data):
    torch.manual_seed(0)
    grouped = grouped and bool(leading)
    kv_leading = (*leading[:-1], 2) if grouped else leading
    q, k, v = (
        torch.randn(*leading, queries, 8),
        *(torch.randn(*kv_leading, keys, n) for n in (8, 6)),
    )
    mask = None
    if dtype is not None:
        full = (*leading, queries, keys)[data.draw(st.integers(0, len(leading))) :]
        mask = torch.randn([data.draw(st.sampled_from([1, size])) for size in full])
        mask = mask > -0.5 if dtype == torch.bool else mask
    assert_same(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=grouped)


@pytest.mark.parametrize(
    ("q", "k", "v", "grouped"),
    [
        ((2, 4), (1, 4), (1, 4), False),
        ((1, 1), (2, 4), (2, 4), False),
        ((2, 4), (2, 1), (4,), False),
        ((3, 1, 4), (2, 4), (), False),
        ((2, 6), (2, 2), (2, 3), True),
    ],
)
def test_batches_and_heads_broadcast(q, k, v, grouped):
    tensors = torch.randn(*q, 5, 8), torch.randn(*k, 7, 8), torch.randn(*v, 7, 8)
    assert_same(*tensors, enable_gqa=grouped)


@pytest.mark.parametrize("backend", ["cpu", "reference", "torch-sdpa"])
@pytest.mark.parametrize(
    "made",
    [
        lambda: torch.randn(2, 3, 5, 8),
        lambda: torch.randn(2, 5, 3, 8).transpose(1, 2),
        lambda: torch.randn(5, 2, 3, 8).permute(1, 2, 0, 3),
        lambda: torch.randn(2, 5, 3, 3, 8).permute(2, 0, 3, 1, 4)[0],
        lambda: torch.randn(2, 3, 5, 24)[..., :8],
        lambda: torch.randn(1, 3, 5, 8).expand(2, -1, -1, -1),
        lambda: torch.randn(6, 5, 8),
        lambda: torch.randn(5, 6, 8).transpose(0, 1),
        lambda: torch.randn(2, 2, 3, 5, 8),
    ],
    ids="bhld blhd lbhd fused sliced shared 3d 3d-transposed 5d".split(),  # noqa: SIM905
)
def test_the_output_can_be_viewed_as_torchs_can(made, backend):
    q = made()
    with hotshoe.record() as log:
        out = hotshoe.scaled_dot_product_attention(q, q, q, backend=backend)
    torch.testing.assert_close(out, torch_sdpa(q, q, q), check_stride=True)
    assert [(receipt.provider, receipt.calls) for receipt in log.receipts] == [(backend, 1)]


def test_only_a_mask_that_is_the_same_for_every_query_becomes_a_key_mask():
    q, k, v = torch.randn(3, 2, 4, 5, 8).unbind()
    keys = torch.rand(2, 1, 1, 5) < 0.7
    for mask, option in [
        (keys, "key_mask"),
        (keys.expand(2, 4, 5, 5), "key_mask"),
        (torch.rand(2, 1, 5, 5) < 0.7, "mask"),
    ]:
        (receipt,) = assert_same(q, k, v, mask)
        assert set(receipt.options) == {option, "gradients"}


@pytest.mark.parametrize(("bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 3)])
def test_torchs_causal_biases(bias, diagonal):
    q, k, v = torch.randn(2, 4, 4, 8), torch.randn(2, 4, 7, 8), torch.randn(2, 4, 7, 8)
    expected = torch_sdpa(q, k, v, torch.ones(4, 7, dtype=torch.bool).tril(diagonal))
    with hotshoe.record() as log:
        found = hotshoe.scaled_dot_product_attention(q, k, v, bias(4, 7), backend="cpu")
    assert [(receipt.provider, receipt.calls) for receipt in log.receipts] == [("cpu", 1)]
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(query=torch.zeros(8)), r"query must be \(\.\.\., length"),
        (dict(key=None), "key must be a torch.Tensor"),
        (dict(query=torch.zeros(2, 8, 5, 8)), "enable_gqa=True"),
        (dict(query=torch.zeros(2, 6, 5, 8), enable_gqa=True), "divide the query's"),
        (dict(query=torch.zeros(3, 4, 5, 8)), "batch dimensions must broadcast"),
        (dict(attn_mask=torch.zeros(3, 3)), "mask must broadcast"),
        (dict(attn_mask=torch.zeros(2, 2, 4, 5, 5)), "mask must broadcast"),
        (dict(attn_mask=torch.zeros(5, 5, dtype=torch.int64)), "mask must be bool"),
        (dict(is_causal="yes"), "is_causal must be True or False"),
    ],
)
def test_bad_input_is_named(changes, message):
    arguments = dict.fromkeys(["query", "key", "value"], torch.zeros(2, 4, 5, 8)) | changes
    with pytest.raises(hotshoe.InputError, match=message):
        hotshoe.scaled_dot_product_attention(**arguments)
