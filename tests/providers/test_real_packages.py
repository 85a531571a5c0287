"""The adapters against the real packages, as far as each goes without a GPU."""

import importlib
import sys
import types
from pathlib import Path

import pytest
import torch

import doubles
import hotshoe
import real_packages
from comparing import assert_backward_from_lse, assert_matches, codes, tensors
from counting import Counts
from hotshoe.conformance import matrix
from hotshoe.providers.registry import PROVIDERS
from machines import H100, plan_on
from real_layers import fa3_ops, on_the_cpu_too

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unimported_afterwards")]


def refused_in_the_matrix(provider, directions=("forward", "backward")):
    """Every case that is not refused must pass. A double's own NaN handling proves nothing."""
    cases = [case for case in matrix.CASES if case.direction in directions and case.nan != "hidden"]
    outcomes = [matrix.judge(PROVIDERS[provider], case, "cpu") for case in cases]
    assert [it for it in outcomes if it.status not in ("passed", "refused")] == []
    return {outcome.feature for outcome in outcomes if outcome.status == "refused"}


BLOCKS = {case.feature for case in matrix.CASES if "block_mask" in case.fields}
NO_FLASH_ATTENTION_HAS = {
    *BLOCKS,  # before FlashAttention 4
    *("float32", "negative softmax_scale", "bool mask", "float mask", "gradient of mask"),
    *("sinks", "LSE with sinks", "gradient of sinks"),
}
DROPOUT = {"dropout", "dropout, causal key_mask", "packed dropout"}
ALIBI = {"ALiBi, LSE", "packed causal ALiBi", "pages of 256, ALiBi"}


def test_fa2s_python_layer_passes_the_matrix(fa2):
    assert refused_in_the_matrix("fa2-standalone") == {
        *NO_FLASH_ATTENTION_HAS,
        *("head sizes 192 and 128", "pages of 1", "pages of 16, LSE"),
    }
    inputs = tensors(size=20, dtype=torch.bfloat16)  # it pads the head size itself
    receipt = assert_matches("fa2", *inputs, causal=True, gradients=True)
    assert receipt.build == "flash-attn 2.8.3.post2, flash_attn"
    assert_backward_from_lse("fa2", *tensors(dtype=torch.float16), softcap=2.0)


def test_fa2_really_drops_the_lse_gradient_and_hotshoe_raises(fa2):
    q, k, v = tensors(dtype=torch.float16)
    _, lse, _ = sys.modules["flash_attn"].flash_attn_func(
        q.requires_grad_(), k, v, return_attn_probs=True
    )
    assert not torch.autograd.grad(lse.sum(), q)[0].any()
    _, lse = hotshoe.attention(q, k, v, return_lse=True, backend="fa2")
    with pytest.raises(hotshoe.UnsupportedError, match="unsupported-lse-gradients"):
        lse.sum().backward()


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_fa2_compiles_to_one_graph(fa2, compiler):
    run = torch.compile(
        lambda *inputs, **given: hotshoe.attention(*inputs, **given),
        fullgraph=True,
        backend=compiler,
    )
    key_mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]]).bool()
    inputs = tensors((2, 6), (2, 6), dtype=torch.float16)
    assert_matches("fa2", *inputs, run=run, key_mask=key_mask, causal=True, gradients=True)
    torch.compiler.reset()


def test_fa2_serves_the_stand_in_that_has_taken_its_name(own_imports, fa2):
    with pytest.warns(UserWarning, match="imported before"):
        hotshoe.compat.install()
    eager = importlib.import_module("flash_attn").flash_attn_func
    for function in (eager, torch.compile(eager, fullgraph=True, backend="aot_eager")):

        def run(*inputs, backend, return_lse, function=function, **options):
            with hotshoe.use(backend):
                return function(*inputs, **options)

        inputs = tensors(dtype=torch.float16)
        receipt = assert_matches("fa2", *inputs, run=run, lse=False, causal=True, gradients=True)
        assert receipt.build == "flash-attn 2.8.3.post2, flash_attn"
    torch.compiler.reset()


def test_fa2s_own_cute_is_not_fa4(fa2, monkeypatch, tmp_path):
    (tmp_path / "flash_attn-2.8.3.dist-info").mkdir()
    (tmp_path / "flash_attn-2.8.3.dist-info/METADATA").write_text(
        "Name: flash-attn\nVersion: 2.8.3"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert [reason.code for reason in plan_on(H100, "fa4-standalone").reasons] == ["not-installed"]


def test_the_output_only_fa3(monkeypatch):
    monkeypatch.syspath_prepend(real_packages.fa2_source() / "hopper")
    doubles.install(monkeypatch, "flash_attn_3._C", types.ModuleType("_C"))
    importlib.import_module("flash_attn_interface").flash_attn_3_cuda = fa3_ops()
    doubles.pretend(monkeypatch, H100)
    inputs = tensors(dtype=torch.bfloat16)
    assert_matches("fa3", *inputs, lse=False, window_size=(3, 1), softcap=2.0, gradients=True)
    key_mask = torch.rand(2, 9) > 0.4
    assert_matches("fa3", *inputs, lse=False, key_mask=key_mask, gradients=True)
    with pytest.raises(hotshoe.UnsupportedError) as caught:
        hotshoe.attention(*inputs, return_lse=True, backend="fa3-standalone")
    assert codes(caught) == {"unsupported-lse"}


@pytest.mark.skipif(torch.version.cuda is not None, reason="it is broken only beside a CPU torch")
def test_fa3_fwd_as_a_broken_install(fa3_fwd):
    with pytest.raises(hotshoe.UnavailableError, match="fa3_fwd_interface is installed") as caught:
        hotshoe.require("fa3-standalone")
    assert codes(caught) == {"torch-without-cuda", "no-cuda-device"}
    assert "libc10_cuda.so" in str(caught.value.__cause__)


def test_fa3_fwds_python_layer_and_build_flags(fa3_fwd, monkeypatch):
    doubles.install(monkeypatch, "fa3_fwd._C", types.ModuleType("_C"))
    interface = importlib.import_module("fa3_fwd_interface")
    ops = fa3_ops()
    interface.fa3_fwd_cuda = types.SimpleNamespace(
        fwd=ops.fwd, bwd=lambda *a: (ops.bwd(*a), a[5] * 0)[1:]
    )
    on_the_cpu_too(interface)
    doubles.pretend(monkeypatch, H100)
    inputs = tensors((12,), (12,), dtype=torch.bfloat16)
    receipt = assert_matches("fa3", *inputs, [0, 9, 12], [0, 4, 12], causal=True, softcap=2.0)
    assert receipt.build == "fa3-fwd 0.0.3, fa3_fwd_interface"
    plan = plan_on(H100, "fa3-standalone", window_size=(4, 0), gradients=True)
    assert {it.code for it in plan.reasons} == {
        "unsupported-dtype",
        "unsupported-window",
        "unsupported-gradients",
    }

    # With no flag set it is the current FlashAttention 3, whose Python layer is the same.
    config = doubles.module_of(CONFIG={"build_flags": {"FLASHATTENTION_DISABLE_SPLIT": False}})
    doubles.install(monkeypatch, "fa3_fwd_config", config)
    monkeypatch.setattr(matrix, "detect_host", lambda device: H100)
    assert refused_in_the_matrix("fa3-standalone") == NO_FLASH_ATTENTION_HAS | DROPOUT | ALIBI

    # Its fake kernel rejects the `num_splits=0` that decoding needs.
    splits = []
    interface.fa3_fwd_cuda.fwd = lambda *a: (splits.append(a[-3]), ops.fwd(*a))[1]
    run = torch.compile(hotshoe.attention, fullgraph=True, backend="aot_eager", dynamic=False)
    for queries, expected in ((1, 0), (40, 1)):
        assert_matches("fa3", *tensors((2, queries), (2, 50), dtype=torch.bfloat16), run=run)
        assert splits[-1] == expected
    torch.compiler.reset()


@pytest.mark.parametrize("generation", [2, 3, 4])
def test_vllms_python_layer_passes_the_matrix(vllm, generation):
    refused = refused_in_the_matrix(f"fa{generation}-vllm", directions=["forward"])
    lacks = {"float32", "negative softmax_scale", "bool mask", "float mask"}
    lacks |= {*DROPOUT, *BLOCKS, "pages of 1"}
    lacks |= {"sinks", "LSE with sinks", "head sizes 192 and 128"} if generation == 2 else ALIBI
    assert (refused, vllm) == (lacks, {generation})


@pytest.mark.parametrize("generation", [2, 3, 4])
def test_vllms_python_layer_compiles_to_one_graph(vllm, generation):
    run = torch.compile(hotshoe.attention, fullgraph=True)
    assert_matches(f"fa{generation}-vllm", *tensors(dtype=torch.bfloat16), run=run, causal=True)
    assert vllm == {generation}
    torch.compiler.reset()


@pytest.mark.parametrize("kind", ["dense", "decoding", "pack", "padded", "padded decoding"])
def test_a_real_python_layer_launches_once_and_gets_the_callers_keys(real_layer, kind, monkeypatch):
    """The layer's own ops count here too, since it copies arguments that it cannot take."""
    counts, received, compute = Counts(), [], doubles.compute

    def kernel(release, q, k, v, *arguments, **options):
        received.append([it.untyped_storage().data_ptr() for it in (k, v)])
        return compute(release, q, k, v, *arguments, **options)

    monkeypatch.setattr(doubles, "compute", counts.around(kernel))
    function, options = hotshoe.attention, dict(causal=True, backend=real_layer)
    q, k, v = tensors((3, 1 if "decoding" in kind else 24), (3, 24), dtype=torch.bfloat16)
    if kind == "pack":
        q, k, v = (it.flatten(0, 1) for it in (q, k, v))
        function, options["cu_seqlens_q"] = hotshoe.varlen_attention, hotshoe.Offsets([0, 5, 72])
    if "padded" in kind:
        options["key_mask"] = torch.arange(24) >= torch.tensor([[0], [7], [20]])
    function(q, k, v, **options)
    received.clear()
    counts.watch(k, v)
    with hotshoe.record() as log, counts.counting():
        function(q, k, v, **options)
    assert [it.provider for it in log.receipts] == [real_layer]
    assert received == [[it.untyped_storage().data_ptr() for it in (k, v)]]
    assert (counts.copies, counts.syncs) == (0, ["tolist"] * ("padded" in kind))
    assert counts.ops == [] or "padded" in kind  # a direct call has to read its mask


def test_fa4_and_torchs_cuda_ops_on_fake_tensors():
    real_packages.run_on_a_fake_hopper(Path(__file__).with_name("on_fake_hopper.py"))


@pytest.mark.parametrize("generation", [8, 9, 10, 12])
def test_fa4s_own_checks_admit_our_block_lists(generation):
    real_packages.run_on_a_fake_gpu(Path(__file__).with_name("fa4_block_lists.py"), generation)
