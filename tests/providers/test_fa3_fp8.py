"""`fa3-fp8`, over a double and over FlashAttention 3's real Python layers."""

import importlib
import types

import pytest
import torch

import doubles
import hotshoe
import real_packages
from comparing import assert_near, codes, tensors
from hotshoe.conformance import matrix
from hotshoe.providers import fa3_fp8
from hotshoe.providers.registry import PROVIDERS
from machines import A100, H100, plan_on
from real_layers import fa3_ops, on_the_cpu_too

NAME, ERROR = "fa3-fp8", fa3_fp8.CAPABILITIES.error
OFFSETS = [0, 70, 70, 71, 150], [0, 90, 100, 101, 160]
pytestmark = pytest.mark.usefixtures("unimported_afterwards")


@pytest.fixture
def fa3(monkeypatch):
    doubles.pretend(monkeypatch, H100)
    monkeypatch.setattr(matrix, "detect_host", lambda device: H100)
    return doubles.install_as(monkeypatch, "fa3-standalone")


def inputs(queries=(2, 80), keys=(2, 130), dtype=torch.bfloat16):
    return tensors(queries, keys, size=64, dtype=dtype)


def attend(*given, **options):
    function = hotshoe.varlen_attention if len(given) > 3 else hotshoe.attention
    with hotshoe.record() as log:
        out = function(*given, backend=NAME, **options)
    assert [(it.provider, it.approximate) for it in log.receipts] == [(NAME, True)]
    return out


def passed_in_the_matrix():
    cases = [it for it in matrix.CASES if it.direction == "forward"]
    outcomes = [matrix.judge(PROVIDERS[NAME], case, "cpu") for case in cases]
    assert [it for it in outcomes if it.status not in ("passed", "refused")] == []
    return {it.feature for it in outcomes if it.status == "passed"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_it_takes_the_usual_dtypes_within_its_stated_error(fa3, dtype):
    receipt = assert_near(NAME, *inputs(dtype=dtype), within=ERROR, lse=True, causal=True)
    assert receipt.build == "flash_attn_3 3.0.0, flash_attn_interface, fp8"
    assert {it["q"].dtype for it in fa3.calls} == {torch.float8_e4m3fn}
    assert_near(NAME, *inputs((150,), (160,), dtype), *OFFSETS, within=ERROR, lse=True)


def test_it_passes_the_matrix(fa3):
    assert passed_in_the_matrix() >= {
        *("float32", "head size 256", "softcap", "two-sided window", "causal key_mask"),
        *("packed causal GQA, LSE", "hidden NaN, key_mask", "hidden NaN, packed", "visible NaN"),
    }


@pytest.mark.parametrize("size", [16, 32, 96, 128])
@pytest.mark.parametrize("heads", [(1, 1), (6, 2)], ids=str)
def test_its_rounding_passes_the_first_use_check(fa3, heads, size):
    q, k, v = tensors((2, 40), (2, 40), *heads, size, torch.bfloat16)
    attend(q, k, v, return_lse=True)
    attend(q, k, v, causal=True, softcap=20.0)


@pytest.mark.parametrize("ignored", ["q_descale", "k_descale", "v_descale"])
def test_a_build_that_ignores_a_descale_fails_its_check(fa3, monkeypatch, ignored):
    doubles.install_as(monkeypatch, "fa3-standalone", ignores=(ignored,))
    with pytest.raises(hotshoe.ConformanceError):
        attend(*inputs())


@pytest.mark.parametrize("gain", [1e-12, 1e-3, 1e3, 1e30])
def test_values_past_the_range_of_fp8_keep_their_precision(fa3, gain):
    q, k, v = inputs()
    qk = min(gain, 1e12)
    assert_near(NAME, q * qk, k / qk, v * gain, within=ERROR)


def test_zeros_give_zeros_and_an_infinity_is_not_saturated(fa3):
    q, k, v = inputs()
    assert not attend(q * 0, k * 0, v * 0).any()
    q[0, 3, 1, 0] = torch.inf
    spoilt = attend(q, k, v).isnan().any(-1)
    assert spoilt.nonzero().tolist() == [[0, 3, 1]]


@pytest.mark.parametrize("junk", [1e30, torch.nan])
def test_one_sequence_never_changes_anothers_rounding(fa3, junk):
    q, k, v = inputs((150,), (160,))
    expected = attend(q, k, v, *OFFSETS)[:70]
    q[70:], k[90:], v[90:] = junk, junk, junk
    assert torch.equal(attend(q, k, v, *OFFSETS)[:70], expected)
    q, k, v = inputs()
    expected = attend(q, k, v)[0]
    q[1], k[1], v[1] = junk, junk, junk
    assert torch.equal(attend(q, k, v)[0], expected)


@pytest.mark.parametrize("hidden", [slice(30), slice(100, None), slice(0, None, 3)], ids=str)
@pytest.mark.parametrize("junk", [1e30, torch.nan])
def test_a_hidden_key_never_changes_anothers_rounding(fa3, junk, hidden):
    q, k, v = inputs()
    k, v = (it.transpose(1, 2).contiguous().transpose(1, 2) for it in (k, v))  # as in a cache
    key_mask = torch.ones(2, 130).bool()
    key_mask[:, hidden] = False
    assert_near(NAME, q, k, v, within=ERROR, key_mask=key_mask)
    expected = attend(q, k, v, key_mask=key_mask)
    k[:, hidden], v[:, hidden] = junk, junk
    assert torch.equal(attend(q, k, v, key_mask=key_mask), expected)
    assert fa3.calls[-1]["k"].numel() == k.numel()


def test_it_compiles_to_one_graph(fa3):
    run = torch.compile(hotshoe.attention, fullgraph=True, backend="aot_eager")
    assert_near(NAME, *inputs(), within=ERROR, run=run, causal=True)
    torch.compiler.reset()


def test_it_runs_only_when_named_and_only_on_hopper(fa3):
    assert [plan_on(H100, it).provider for it in ("fa3", "auto")] == ["fa3-standalone"] * 2
    assert [it.code for it in plan_on(A100, NAME).reasons] == ["gpu-arch-unsupported"]
    plan = hotshoe.explain(*inputs(), backend=NAME)
    assert (plan.stated_error, hotshoe.explain(*inputs()).stated_error) == (ERROR, None)
    assert "approximate, with a stated error of 7.0%" in str(plan)


@pytest.mark.parametrize("release", [doubles.FA3, "fa3-beta-2024"])
def test_a_build_without_fp8_is_unavailable(fa3, monkeypatch, release):
    doubles.install_as(monkeypatch, "fa3-standalone", release)
    flags = {"FLASHATTENTION_DISABLE_FP8": release == doubles.FA3}
    doubles.install(
        monkeypatch, "flash_attn_config", doubles.module_of(CONFIG={"build_flags": flags})
    )
    with pytest.raises(hotshoe.UnavailableError) as caught:
        attend(*inputs())
    assert codes(caught) == {"not-built"}


@pytest.mark.slow
@pytest.mark.parametrize("real_layer", ["fa3-standalone"], indirect=True)
def test_fa3_fwds_python_layer(real_layer, monkeypatch):
    monkeypatch.setattr(matrix, "detect_host", lambda device: H100)
    passed = passed_in_the_matrix()
    assert passed >= {"float16", "softcap", "causal key_mask", "packed causal GQA, LSE"}
    assert "causal window" not in passed  # it was built without windows
    receipt = assert_near(NAME, *inputs((150,), (160,)), *OFFSETS, within=ERROR, lse=True)
    assert receipt.build == "fa3-fwd 0.0.3, fa3_fwd_interface, fp8"


@pytest.mark.slow
def test_the_python_layer_in_hopper(monkeypatch):
    monkeypatch.syspath_prepend(real_packages.fa2_source() / "hopper")
    doubles.install(monkeypatch, "flash_attn_3._C", types.ModuleType("_C"))
    interface = importlib.import_module("flash_attn_interface")
    interface.flash_attn_3_cuda = fa3_ops()
    on_the_cpu_too(interface)
    doubles.pretend(monkeypatch, H100)
    assert_near(NAME, *inputs(), within=ERROR, window_size=(50, 1), softcap=2.0)
    assert_near(NAME, *inputs(), within=ERROR, key_mask=torch.rand(2, 130) > 0.4)


def test_values_at_the_end_of_float16_stay_finite(fa3):
    q, k, v = inputs(dtype=torch.float16)
    assert (attend(q, k, v * 0 + 64000).float() / 64000 - 1).abs().max() < ERROR
