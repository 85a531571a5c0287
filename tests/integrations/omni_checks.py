"""Run by test_vllm_omni.py, with the real vllm_omni on the path."""

from types import SimpleNamespace

import omni_host
import pytest
import torch
from vllm_omni.diffusion.attention.backends.abstract import AttentionMetadata
from vllm_omni.diffusion.attention.backends.registry import DiffusionAttentionBackendEnum
from vllm_omni.diffusion.attention.selector import _cached_get_backend_cls

import doubles
import hotshoe
import oracle
from comparing import codes, tensors
from hotshoe.integrations.vllm_omni import register

HOLE = torch.tensor([[1] * 9, [1, 1, 0, 0, 0, 1, 1, 1, 1]]).bool()
PAIRS = torch.arange(45).view(1, 1, 5, 9) % 4 > 0
CU_Q, CU_K = torch.tensor([[0, 2, 2, 5], [0, 3, 5, 9]], dtype=torch.int32)
PACK = dict(cu_seqlens_q=CU_Q, cu_seqlens_k=CU_K, max_seqlen_q=3, max_seqlen_k=4)


def served(layer, inputs, metadata, expected):
    with hotshoe.record() as log:
        torch.testing.assert_close(layer(*inputs, metadata), expected.float(), atol=2e-5, rtol=2e-5)
    (receipt,) = log.receipts
    return receipt


def test_registering_again_changes_nothing():
    before = list(DiffusionAttentionBackendEnum)
    register()
    assert list(DiffusionAttentionBackendEnum) == before
    assert DiffusionAttentionBackendEnum["HOTSHOE"].get_class().get_name() == "HOTSHOE"
    assert not any(member.is_overridden() for member in before)


@pytest.mark.parametrize(
    ("metadata", "option"),
    [
        (None, None),
        (AttentionMetadata(extra={"laser_input_scale": 2.0}), None),
        (AttentionMetadata(attn_mask=HOLE), "key_mask"),
        (AttentionMetadata(attn_mask=HOLE.long(), joint_key=torch.ones(2, 3, 2, 16)), "key_mask"),
        (AttentionMetadata(attn_mask=PAIRS), "mask"),
        (AttentionMetadata(attn_mask=torch.linspace(-3, 3, 45).view(1, 1, 5, 9)), "mask"),
    ],
)
def test_it_matches_the_hosts_sdpa_backend(metadata, option, monkeypatch):
    monkeypatch.setenv("HOTSHOE_BACKEND", "cpu")
    layer, inputs = omni_host.layer(), tensors()
    receipt = served(layer, inputs, metadata, layer.sdpa_fallback.forward_xpu(*inputs, metadata))
    assert (receipt.provider, receipt.module) == ("cpu", "blocks.0.attn")
    assert set(receipt.options) - {"softmax_scale"} == {option} - {None}


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask", [None, torch.ones(1, 9).bool(), torch.zeros(1, 1, 5, 9)])
def test_packed_offsets(causal, mask):
    inputs = tensors((1, 5), (1, 9))
    options = dict(causal=causal, softmax_scale=0.4)
    expected, _ = oracle.packed(*(t[0] for t in inputs), CU_Q, CU_K, **options)
    metadata = AttentionMetadata(attn_mask=mask, extra=PACK)
    receipt = served(omni_host.layer(causal=causal), inputs, metadata, expected[None])
    assert ("packed" in receipt.options) == (mask is None)


def test_a_valid_prefix_of_the_keys():
    q, k, v = tensors()
    expected, _ = oracle.dense(q, k[:, :6], v[:, :6], softmax_scale=0.4)
    served(omni_host.layer(), (q, k, v), AttentionMetadata(extra={"valid_kv_length": 6}), expected)


@pytest.mark.skipif(
    not hasattr(AttentionMetadata, "for_cross_kv_mask"), reason="0.30.0 has no such fallback"
)
def test_cross_attention_never_takes_the_hosts_sdpa_fallback():
    layer = omni_host.layer(computation="cross", qkv_layout="BSND", cross_mask_kind="kv")
    expected, _ = oracle.dense(*(inputs := tensors()), key_mask=HOLE, softmax_scale=0.4)
    served(layer, inputs, AttentionMetadata.for_cross_kv_mask(HOLE), expected)


def test_a_flash_attention_shaped_provider_compiled_and_deterministic(monkeypatch):
    backend = doubles.install(monkeypatch, "vendor", doubles.build(dense=False))
    monkeypatch.setenv("HOTSHOE_BACKEND", backend)
    layer = torch.compile(omni_host.layer(deterministic=True), backend="aot_eager", fullgraph=True)
    inputs = tensors(heads=2, kv_heads=1)  # under Ulysses, fewer than the layer was told
    expected, _ = oracle.dense(*inputs, key_mask=HOLE, softmax_scale=0.4)
    receipt = served(layer, inputs, AttentionMetadata(attn_mask=HOLE), expected)
    assert (receipt.provider, receipt.options["deterministic"]) == (backend, True)


def test_a_provider_that_does_not_load_stops_the_layer_being_built(monkeypatch):
    _cached_get_backend_cls.cache_clear()
    monkeypatch.setenv("HOTSHOE_BACKEND", "fa3")
    with pytest.raises(hotshoe.UnavailableError):
        omni_host.layer()


@pytest.mark.parametrize(
    ("arguments", "code"),
    [(dict(ring_degree=2), "unsupported-ring"), (dict(qkv_layout="BNSD"), "unsupported-layout")],
)
def test_what_would_bypass_or_mislead_the_backend_is_refused_at_start_up(arguments, code):
    with pytest.raises(hotshoe.UnsupportedError) as caught:
        omni_host.layer(**arguments)
    assert codes(caught) == {code}


@pytest.mark.parametrize(
    "metadata",
    [
        AttentionMetadata(full_attn_spans=[[(0, 2)]]),
        AttentionMetadata(extra={"kv_cache_dtype": "fp8"}),
        AttentionMetadata(extra={"cu_seqlens_k": CU_K}),
    ],
)
def test_metadata_that_cannot_be_honoured_is_refused(metadata):
    with pytest.raises(hotshoe.HotshoeError):
        omni_host.layer().attention.forward(*tensors(), metadata)


def magi2_layer(backend="HOTSHOE", softcap=-1.0):
    from vllm_omni.diffusion.models.magi2 import attention as magi2

    with omni_host.configured(backend):
        kernel = magi2.Magi2PackedAttentionKernel(softcap)
    layer = omni_host.layer(
        backend, qkv_layout="THD", skip_sequence_parallel=True, custom_attention=kernel
    )
    return magi2, layer


def magi2_metadata(magi2, sink, sizes=(9,)):
    varlen = magi2.VarlenHandler(CU_K, CU_K, 9, 9)
    extra = dict(magi2_varlen=varlen, magi2_split_sizes=list(sizes), magi2_sink=sink)
    return AttentionMetadata(extra=extra)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("provider", ["cpu", "flash"])
@pytest.mark.parametrize(("softcap", "sinks"), [(-1.0, None), (-1.0, 0), (-1.0, 1), (2.0, 3)])
def test_magi2_matches_the_hosts_reference(softcap, sinks, provider, is_compiled, monkeypatch):
    if provider == "flash":
        provider = doubles.install(monkeypatch, "flash", doubles.build(doubles.FA3))
    monkeypatch.setenv("HOTSHOE_BACKEND", provider)
    magi2, layer = magi2_layer(softcap=softcap)
    inputs, sink = tensors((9,), (9,)), None if sinks is None else torch.randn(sinks, 4)
    expected = magi2.torch_varlen_attention_with_sink(
        *inputs, cu_seqlens_q=CU_K, cu_seqlens_k=CU_K, softcap=softcap, sink=sink
    )
    torch.compiler.reset()
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if is_compiled else layer
    with hotshoe.record() as log:
        torch.testing.assert_close(run(*inputs, magi2_metadata(magi2, sink)), expected)
    assert [(it.provider, it.module) for it in log.receipts] == [
        (provider, "magi2.packed_attention")
    ]


def test_magi2_under_ulysses_takes_its_ranks_sinks(monkeypatch):
    magi2, layer = magi2_layer()
    _, stock = magi2_layer("TORCH_SDPA")
    group = SimpleNamespace(world_size=2, rank=1)
    monkeypatch.setattr(magi2, "get_magi2_ulysses_group", lambda: group)
    monkeypatch.setattr(
        magi2, "scatter_heads_gather_seqlen", lambda all, *_: [t[:, 2:] for t in all]
    )
    monkeypatch.setattr(magi2, "scatter_seqlen_gather_heads", lambda out, *_: -out)
    arguments = (*tensors((9,), (9,), kv_heads=4), magi2_metadata(magi2, torch.randn(2, 4), (4, 5)))
    with hotshoe.record() as log:
        torch.testing.assert_close(layer(*arguments), stock(*arguments))
    assert [it.calls for it in log.receipts] == [1]
