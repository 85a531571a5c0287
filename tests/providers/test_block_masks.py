"""Block masks on the kernels that hotshoe did not write: FlexAttention and FlashAttention 4."""

import random
from unittest import mock

import pytest
import torch
from torch.nn.attention import flex_attention

import doubles
import hotshoe
import oracle
from cases import Case, with_blocks
from comparing import assert_matches, codes, tensors
from hotshoe.conformance import matrix
from hotshoe.core.call import checked_call
from hotshoe.providers import block_lists
from hotshoe.providers.builtin import flex
from hotshoe.providers.registry import PROVIDERS
from machines import A100, ALL, B200, H100, MI300, RTX_5090, plan_on, request_on

FA4 = "fa4-standalone"
CASES = [case for case in matrix.CASES if "block_mask" in case.fields]


def call_in_blocks(size, queries=300, keys=450, leading=(2, 4), dtype=torch.bfloat16):
    """q, k and v, and a map that hides the second row of blocks."""
    visible = torch.rand(*leading, -(-queries // size[0]), -(-keys // size[1])) < 0.6
    visible[..., 1:2, :] = False
    return tensors((2, queries), (2, keys), dtype=dtype), hotshoe.Blocks(visible, size)


@pytest.fixture
def fa4(monkeypatch):
    def install(host=H100, **habits):
        module = doubles.install_as(monkeypatch, FA4, **habits)
        doubles.pretend(monkeypatch, host)
        monkeypatch.setattr(matrix, "detect_host", lambda device: host)
        return module

    return install


def test_the_others_refuse():
    serving = {"cpu", "cpu-int8", "reference", "torch-flex", FA4}
    for name, provider in PROVIDERS.items():
        for host in ALL if name not in serving else ():
            request = request_on(host, block_mask=(256, 256))
            found = {it.code for it in provider.capabilities.unsupported_reasons(request, host)}
            assert "unsupported-block-mask" in found, name


def test_a_module_of_ones_own_refuses_even_with_the_parameters(monkeypatch):
    name = doubles.install(monkeypatch, "vendor", doubles.build(doubles.FA4))
    inputs, blocks = call_in_blocks((128, 128))
    with pytest.raises(hotshoe.UnsupportedError) as caught:
        hotshoe.attention(*inputs, block_mask=blocks, backend=name)
    assert codes(caught) == {"unsupported-block-mask"}


@pytest.mark.parametrize("seed", range(40))
def test_the_lists_cover_every_visible_pair_and_a_full_tile_has_no_other(seed):
    rng = random.Random(seed)
    lengths = ((2, rng.choice((1, 64, 129, 256, 300))) for _ in "qk")
    sides = tuple(rng.choice((-1, -1, 0, 30, 140)) for _ in "lr")
    case = Case(*tensors(*lengths), options=dict(window_size=sides, causal=seed % 3 == 0))
    options, (q, k) = with_blocks(case, seed).options, (case.q.requires_grad_(), case.k)
    identity = torch.eye(k.shape[1])[None, :, None].expand(*k.shape[:3], -1)
    seen = oracle.dense(q.detach() * 0, k, identity, **options)[0].transpose(1, 2) > 0
    call, tile = checked_call(q, k, k, **options), (rng.choice((16, 64)), rng.choice((24, 128)))
    assert torch.equal(block_lists.empty_rows(call).expand(seen.shape[:3]), ~seen.any(-1))
    everything = torch.ones(seen.shape[2:], dtype=torch.bool)
    for lists, is_transposed in zip(block_lists.lists(call, tile), (False, True), strict=True):
        named = doubles.BlockSparseTensorsTorch(*lists, block_size=tile)
        listed, full = (
            doubles._in_listed_blocks(named, it, is_transposed) for it in (everything, ~everything)
        )
        assert not (seen & ~listed).any()
        assert not (full & ~seen).any()


def test_hidden_blocks_and_those_outside_the_band_are_not_listed():
    q = torch.zeros(1, 512, 1, 8)
    visible = torch.tensor([[1, 1], [0, 1]]).bool()
    call = checked_call(q, q, q, causal=True, block_mask=hotshoe.Blocks(visible, 256))
    lists, transposed = block_lists.lists(call, (128, 128))
    assert lists.partial_counts.tolist() == [[[1, 1, 1, 1]]]
    assert lists.partial_indices[0, 0, :, 0].tolist() == [0, 1, 2, 3]
    assert lists.full_counts.tolist() == [[[0, 1, 0, 1]]]
    assert lists.full_indices[0, 0, 1::2, 0].tolist() == [0, 2]
    assert transposed is None


@pytest.mark.parametrize("leading", [(2, 4), (1, 1)])
@pytest.mark.parametrize(
    ("host", "size", "tile"),
    [
        (H100, (64, 64), (64, 64)),
        (H100, (128, 192), (128, 64)),
        (H100, (384, 384), (128, 128)),
        (B200, (256, 256), (256, 128)),
    ],
)
def test_fa4_gets_blocks_that_are_split_into_its_tiles(fa4, host, size, tile, leading):
    module = fa4(host)
    inputs, blocks = call_in_blocks(size, 500, 450, leading)
    options = dict(block_mask=blocks, causal=True, sinks=torch.randn(4))
    receipt = assert_matches(FA4, *inputs, gradients=True, **options)
    assert (receipt.provider, receipt.options["block_mask"]) == (FA4, size)
    given = module.calls[-1]
    assert given["block_sparse_tensors"].block_size == tile
    assert given["block_sparse_tensors_bwd"].block_size == tile


@pytest.mark.parametrize("is_compiled", [False, True])
def test_fa4s_lists_are_kept_with_their_blocks_but_never_by_an_op(fa4, is_compiled):
    module, (inputs, blocks) = fa4(), call_in_blocks((128, 128))
    run = hotshoe.attention
    if is_compiled:
        torch.compiler.reset()
        run = torch.compile(run, fullgraph=True, backend="aot_eager")
    found = []
    for given in (blocks, blocks, hotshoe.Blocks(~blocks.visible, 128), blocks):
        assert_matches(FA4, *inputs, run=run, gradients=True, block_mask=given)
        found.append(module.calls[-1]["block_sparse_tensors_bwd"].full_block_idx)
    assert [it is found[0] for it in found] == [True, not is_compiled, False, not is_compiled]


def test_fa4_passes_verify(fa4):
    fa4()
    found = {(it.feature, matrix.judge(PROVIDERS[FA4], it, "cpu").status) for it in CASES}
    assert {it for it in found if it[1] != "passed"} == {("odd blocks, key_mask", "refused")}


@pytest.mark.parametrize("size", [(64, 64), (1024, 128)])
@pytest.mark.parametrize(
    ("habits", "expected"),
    [
        (dict(ignores=("block_sparse_tensors",)), {"wrong-block-mask"}),
        (
            dict(backward_ignores=("block_sparse_tensors_bwd",)),
            {"wrong-block-mask", "wrong-gradients"},
        ),
    ],
)
def test_a_pass_that_goes_dense_fails_the_first_use_check(fa4, size, habits, expected):
    fa4(**habits)
    q, k, v = tensors(dtype=torch.bfloat16, kv_heads=4)
    blocks = hotshoe.Blocks(torch.tensor(True), size)  # this map would not show it
    with pytest.raises(hotshoe.ConformanceError) as caught:
        hotshoe.attention(q.requires_grad_(), k, v, block_mask=blocks, backend=FA4)
    assert codes(caught) == expected


@pytest.mark.parametrize(
    ("host", "fields", "code"),
    [
        (H100, dict(block_mask=(64, 48)), "unsupported-block-size"),
        (B200, dict(block_mask=(128, 128)), "unsupported-block-size"),
        (H100, dict(key_mask=True), "unsupported-key-mask"),
        (H100, dict(gradients=True, deterministic=True), "unsupported-deterministic"),
        (RTX_5090, dict(gradients=True), "unsupported-block-mask"),
    ],
)
def test_what_fa4_refuses_goes_to_flex(fa4, monkeypatch, host, fields, code):
    fa4(host)
    monkeypatch.setattr(flex, "find_spec", lambda name: True)
    assert plan_on(host, block_mask=(256, 256)).provider == FA4
    plan = plan_on(host, **{"block_mask": (256, 256), **fields})
    assert (plan.provider, [it.code for it in plan.rejected[FA4]]) == ("torch-flex", [code])


@pytest.mark.parametrize("host", [A100, H100, MI300])
def test_auto_takes_flex_without_fa4(monkeypatch, host):
    monkeypatch.setattr(flex, "find_spec", lambda name: True)
    assert plan_on(host, block_mask=(64, 64), gradients=True).provider == "torch-flex"


@pytest.mark.parametrize("release", ["fa4-4.0.0b27", "fa4-4.0.0b8"])
def test_earlier_releases_of_fa4_refuse(fa4, release):
    fa4(release=release)
    found = plan_on(H100, FA4, block_mask=(128, 128)).reasons
    assert [it.code for it in found] == ["unsupported-block-mask"]


def test_the_audit_checks_our_call_and_leaves_a_stock_one_alone(fa4):
    module, (inputs, blocks) = fa4(), call_in_blocks((128, 128))
    with hotshoe.watch(audit=0.01) as log:
        hotshoe.attention(*inputs, block_mask=blocks, backend=FA4)
        lists = module.calls[-1]["block_sparse_tensors"]
        module.flash_attn_func(*inputs, block_sparse_tensors=lists)
    own, stock = sorted(log.receipts, key=lambda it: "block_mask" not in it.options)
    assert 0 < own.error < 0.01
    assert (own.calls, stock.calls, stock.provider, stock.error) == (1, 1, FA4, None)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_audit_leaves_stock_flex_alone():
    q, k, v = torch.randn(3, 1, 2, 256, 16)
    mask = flex_attention.create_block_mask(
        lambda b, h, i, j: i // 128 == j // 128, None, None, 256, 256, "cpu"
    )
    with hotshoe.watch(audit=0.01) as log:
        flex_attention.flex_attention(q, k, v, block_mask=mask)
    assert [(it.provider, it.error) for it in log.receipts] == [("torch-flex", None)]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("size", [(5, 7), (64, 128)])
def test_uncompiled_flex_does_not_go_dense(size):
    """It ignores the lists. On a CPU it has the LSE and the gradients of the GPU's kernel."""
    inputs, blocks = call_in_blocks(size, 150, 200, dtype=torch.float32)
    inputs = [tensor.requires_grad_() for tensor in inputs]
    options = dict(block_mask=blocks, causal=True, key_mask=torch.rand(2, 200) > 0.3)
    with (
        mock.patch.object(flex, "_compiled_for", return_value=flex._flex),
        mock.patch.object(flex_attention, "_validate_device"),
    ):
        call = checked_call(*inputs, return_lse=True, **options)
        found = PROVIDERS["torch-flex"].load().forward(call)
    expected = oracle.dense(*inputs, **options)
    torch.testing.assert_close(found, [it.float() for it in expected])
    gradients = [torch.autograd.grad(it[0].square().sum(), inputs) for it in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "options"), [((64, 128), {}), ((24, 50), dict(window_size=(150, 0), softcap=2.0))]
)
def test_compiled_flex(size, options):
    for queries, keys, leading in ((1, 700, (2, 4)), (300, 450, (2, 4)), (256, 256, (1, 1))):
        inputs, blocks = call_in_blocks(size, queries, keys, leading, torch.float32)
        receipt = assert_matches("torch-flex", *inputs, lse=False, block_mask=blocks, **options)
        assert receipt.provider == "torch-flex"


@pytest.mark.slow
def test_compiled_flex_never_reads_a_hidden_tile():
    q, k, v = tensors((1, 256), (1, 256))
    blocks = hotshoe.Blocks(torch.tensor([True, False]), 128)
    expected = oracle.dense(q, k, v, block_mask=blocks)[0].float()
    v[:, 128:] = torch.nan
    found = hotshoe.attention(q, k, v, block_mask=blocks, backend="torch-flex")
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
def test_flex_inside_a_compiled_function():
    def attend(q, k, v, block_mask, **options):
        blocks = hotshoe.Blocks(block_mask.visible, block_mask.size)
        return hotshoe.attention(q, k, v, block_mask=blocks, **options)

    inputs, blocks = call_in_blocks((64, 64), dtype=torch.float32)
    run = torch.compile(attend, fullgraph=True)
    receipt = assert_matches("torch-flex", *inputs, run=run, lse=False, block_mask=blocks)
    assert receipt.provider == "torch-flex"
