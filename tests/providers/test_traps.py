"""Twenty ways to get a wrong answer from a bare provider, and what hotshoe does about each."""

import functools
import inspect
import math
import types

import pytest
import torch

import doubles
import hotshoe
import oracle
from comparing import assert_matches, codes, tensors
from hotshoe.core.call import checked_call
from hotshoe.providers.registry import PROVIDERS
from machines import B200, H100, MI300, MUSA, plan_on

OFFSETS = [0, 6, 8, 12], [0, 2, 2, 12]
halves = functools.partial(tensors, dtype=torch.bfloat16)


@pytest.fixture
def install(monkeypatch):
    def install_on(provider, release=None, host=H100, **given):
        doubles.pretend(monkeypatch, host)
        return doubles.install_as(monkeypatch, provider, release, **given)

    return install_on


@pytest.fixture
def imported(monkeypatch):
    return lambda *release, **habits: doubles.install(
        monkeypatch, "vendor", doubles.build(*release, **habits)
    )


def refusal(backend, kind=hotshoe.UnsupportedError, gradients=False, **options):
    q, k, v = halves()
    with pytest.raises(kind) as caught:
        hotshoe.attention(q.requires_grad_(gradients), k, v, backend=backend, **options)
    return codes(caught)


@pytest.mark.parametrize("mark", [math.inf, -math.inf, 0.0])
@pytest.mark.parametrize("sinks", [None, torch.arange(4.0)])
def test_01_empty_rows_have_one_lse(imported, mark, sinks):
    backend = imported(doubles.FA4, empty_lse=mark, empty_out=math.nan)
    assert_matches(backend, *tensors((2, 9), (2, 5)), causal=True, sinks=sinks, gradients=True)
    assert_matches(backend, *tensors((12,), (12,)), *OFFSETS, window_size=(1, 1), sinks=sinks)


def test_01_zero_is_a_legal_lse(imported):
    q, k, v = tensors((2, 2), (2, 1))
    _, lse = hotshoe.attention(0 * q, k, v, causal=True, return_lse=True, backend=imported())
    assert lse[0, 0].tolist() == [-math.inf, 0.0]


@pytest.mark.parametrize("provider", ["fa2-standalone", "fa3-standalone", "fa4-standalone"])
def test_02_the_lse_gradient_is_carried_or_refused(install, provider):
    install(provider)
    assert_matches(provider, *halves(), gradients=True)  # an LSE outside the loss is no obstacle
    q, k, v = halves()
    _, lse = hotshoe.attention(q.requires_grad_(), k, v, return_lse=True, backend=provider)
    if provider == "fa4-standalone":
        gradients = [torch.autograd.grad(it.sum(), q) for it in (lse, oracle.dense(q, k, v)[1])]
        torch.testing.assert_close(*gradients)
    else:
        with pytest.raises(hotshoe.UnsupportedError, match="unsupported-lse-gradients"):
            lse.sum().backward()


@pytest.mark.parametrize("window", [(-1, 0), (2, -1), (-1, 2), (2**31 - 2, 2)])
def test_03_fa4_is_never_sent_minus_one(install, window):
    module = install("fa4-standalone", "fa4-4.0.0b27")
    assert_matches("fa4", *halves(), window_size=window)
    assert all(side is None or 0 <= side < 9 for side in module.calls[-1]["window_size"])


@pytest.mark.parametrize("release", ["fa3-beta-output-only", doubles.FA4, "hub-vllm-flash-attn3"])
def test_04_a_batch_of_two_is_not_a_pair(imported, release):
    assert_matches(imported(release), *tensors((2, 5), (2, 9)), lse=False)


def test_05_only_the_result_tells_the_two_betas_apart(install):
    with_lse = install("fa3-standalone", "fa3-beta-always-tuple")
    assert_matches("fa3-standalone", *halves())
    without = install("fa3-standalone", "fa3-beta-output-only")
    assert inspect.signature(with_lse.flash_attn_func) == inspect.signature(without.flash_attn_func)
    assert refusal("fa3-standalone", return_lse=True) == {"unsupported-lse"}


@pytest.mark.parametrize(("provider", "host"), [("fa3-vllm", H100), ("aiter", MI300)])
def test_06_return_attn_probs_is_used_only_where_it_means_lse(install, provider, host):
    module = install(provider, host=host)
    assert_matches(provider, *halves())
    assert {call["return_attn_probs"] for call in module.calls} == {False}


@pytest.mark.parametrize("release", [doubles.FA2, doubles.FA3, doubles.FA4, "vllm-0.35.0"])
def test_07_options_go_by_keyword(imported, release):
    kernel = hotshoe.selection.names.provider_named(imported(release)).load()
    inputs = tensors((12,), (12,))
    bound = kernel.bare_call(checked_call(*inputs, (*OFFSETS, None, None), softmax_scale=0.5))
    assert len(bound.args) == 3
    assert (bound.keywords["softmax_scale"], bound.keywords["max_seqlen_k"]) == (0.5, 10)
    assert_matches("import:vendor", *inputs, *OFFSETS, softmax_scale=0.5)


def test_08_a_parameter_is_not_proof(install, monkeypatch):
    sinks = torch.randn(4).bfloat16()
    install("fa4-vllm", "vllm-0.17.0", ignores=("sinks",))
    assert refusal("fa4-vllm", sinks=sinks) == {"unsupported-sinks"}
    install("fa4-vllm", version="0.20.0", ignores=("sinks",))
    assert refusal("fa4-vllm", hotshoe.ConformanceError, sinks=sinks) == {"wrong-sinks"}

    swallower, honest = types.ModuleType("swallower"), doubles.build()
    swallower.flash_attn_func = lambda q, k, v, **ignored: honest.flash_attn_func(q, k, v)
    backend = doubles.install(monkeypatch, "swallower", swallower)
    assert refusal(backend, hotshoe.ConformanceError, causal=True) == {"wrong-causal"}
    assert refusal(backend, sinks=sinks) == {"unsupported-sinks"}


@pytest.mark.parametrize(
    ("provider", "release", "host"),
    [
        ("fa2-standalone", "fa2-2.6.0", H100),
        ("fa4-standalone", "fa4-4.0.0b8", H100),
        ("aiter", "aiter-0.1.7", MI300),
    ],
)
def test_09_softcap_that_backward_ignores(install, imported, provider, release, host):
    install(provider, release, host)
    assert_matches(provider, *halves(), softcap=1.0)
    assert refusal(provider, softcap=1.0, gradients=True) == {"unsupported-softcap"}
    blamed = refusal(imported(release), hotshoe.ConformanceError, softcap=1.0, gradients=True)
    assert blamed == {"wrong-softcap", "wrong-gradients"}


def test_09_a_window_or_a_sink_that_backward_ignores(monkeypatch, imported):
    sinks = torch.randn(4).bfloat16().requires_grad_()
    assert refusal(imported("hub-vllm-flash-attn3"), sinks=sinks) == {"unsupported-sink-gradients"}
    doubles.install(monkeypatch, "flash_attn_3.interface", doubles.build("mate-0.2.2"))
    doubles.pretend(monkeypatch, MUSA)
    assert refusal("fa3-standalone", window_size=(2, 0), gradients=True) == {"unsupported-window"}
    assert refusal("fa3-standalone", sinks=sinks) == {"unsupported-sink-gradients"}


@pytest.mark.parametrize("generation", [2, 3, 4])
def test_10_vllm_gets_its_version_and_no_gradients(install, generation):
    module = install(f"fa{generation}-vllm")
    assert_matches(f"fa{generation}", *halves(), causal=True)
    assert {call["fa_version"] for call in module.calls} == {generation}
    assert refusal(f"fa{generation}-vllm", gradients=True) == {"unsupported-gradients"}


def test_11_a_sink_counts_once_and_is_never_rounded(install):
    install("fa3-vllm")
    assert_matches("fa3-vllm", *halves(), sinks=torch.randn(4).bfloat16() + 2)
    assert refusal("fa3-vllm", sinks=torch.randn(4)) == {"unsupported-sinks-dtype"}


@pytest.mark.parametrize("backend", ["torch-flash", "torch-sdpa"])
@pytest.mark.parametrize(("queries", "keys"), [(3, 8), (8, 3), (1, 8)])
def test_12_causality_aligns_bottom_right(backend, queries, keys):
    assert_matches(backend, *tensors((2, queries), (2, keys)), causal=True, lse=False)


@pytest.mark.parametrize("window", [(1, -1), (1, 5), (-1, 5)])
def test_13_fa2s_window_with_more_queries_than_keys(install, window):
    module = install("fa2-standalone")
    inputs = halves((2, 12), (2, 3))
    bare = module.flash_attn_func(*inputs, window_size=window)
    assert (bare - oracle.dense(*inputs, window_size=window)[0]).abs().max() > 0.1
    assert_matches("fa2", *inputs, window_size=window, gradients=True)
    assert_matches("fa2", *halves((14,), (5,)), [0, 12, 14], [0, 3, 5], window_size=window)


def test_14_a_window_includes_both_ends_and_causal_wins(imported):
    q = torch.zeros(1, 6, 1, 6)
    weights = hotshoe.attention(
        q, q, torch.eye(6)[None, :, None], window_size=(2, 2), causal=True, backend=imported()
    )
    assert (weights[0, 3, 0] > 0).tolist() == [False, True, True, True, False, False]


def test_15_lse_layouts(imported):
    assert_matches(imported("fa2-2.5.9.post1"), *tensors((12,), (12,)), *OFFSETS, causal=True)
    backend = imported(lse_layout="transposed")
    with pytest.raises(hotshoe.ConformanceError, match="wrong-lse"):  # as many tokens as heads
        hotshoe.varlen_attention(*tensors((4,), (4,)), [0, 4], return_lse=True, backend=backend)


def test_16_the_cpu_op_sees_no_odd_stride_and_no_zero_length():
    assert_matches("torch-flash", *(tensor[..., ::2] for tensor in tensors(size=32)))
    assert_matches("torch-flash", *tensors((2, 0), (2, 3)))
    assert_matches("torch-flash", *tensors((2, 3), (2, 0)))
    assert refusal("torch-flash", causal=True, softmax_scale=-1.0) == {
        "unsupported-nonpositive-scale"
    }


def test_17_importable_is_not_runnable(install):
    module = install("fa3-standalone", host=B200)
    assert refusal("fa3-standalone", hotshoe.UnavailableError) == {"gpu-arch-unsupported"}
    assert not module.calls


def test_17_a_name_is_not_an_identity(install, monkeypatch):
    def why(provider):
        return [reason.code for reason in plan_on(H100, provider).reasons]

    old_copy = doubles.build("cute-inside-fa2-2.8.3")
    old_copy.__version__ = "0.1.0"
    doubles.install(monkeypatch, "flash_attn.cute", old_copy)
    assert why("fa4-standalone") == ["not-installed"]
    install("fa4-standalone")
    assert (why("fa4-standalone"), why("fa2-standalone")) == ([], ["not-installed"])
    doubles.install(monkeypatch, "flash_attn.cute", old_copy)
    assert why("fa4-standalone") == ["namespace-collision"]
    doubles.install(monkeypatch, "aiter", types.ModuleType("aiter"))
    assert "not-installed" in why("aiter")


@pytest.mark.parametrize(("provider", "host"), [("fa2-standalone", H100), ("aiter", MI300)])
def test_17_an_installed_package_without_its_functions_is_broken(install, provider, host):
    install(provider, host=host, dense=False, varlen=False)
    assert [reason.code for reason in plan_on(host, provider).reasons] == ["import-failed"]


@pytest.mark.parametrize(
    ("provider", "home"),
    [
        ("fa2-standalone", "flash_attn_interface"),
        ("fa2-standalone", "flash_attn.cute.interface"),
        ("fa3-standalone", "flash_attn.flash_attn_interface"),
        ("fa4-standalone", "fa3_fwd_interface"),
    ],
)
def test_17_a_shim_does_not_pass_for_another_generation(install, provider, home):
    install(provider).flash_attn_varlen_func.__module__ = home
    assert refusal(provider, hotshoe.UnavailableError) == {"namespace-collision"}


def test_18_max_seqlen_is_never_too_small(install):
    module = install("fa2-standalone")
    with pytest.raises(hotshoe.InputError, match="max_seqlen_q"):
        hotshoe.varlen_attention(*halves((12,), (12,)), *OFFSETS, max_seqlen_q=5, backend="fa2")
    assert not module.calls
    assert_matches("fa2", *halves((2,), (12,)), [0, 1, 1, 2], [0, 4, 6, 12])  # nor 1, with a gap


def test_18_nor_is_it_1_where_the_lse_counts(install):
    module = install("fa2-standalone")
    for options, longest in ((dict(lse=False), 1), ({}, 2), (dict(lse=False, gradients=True), 2)):
        assert_matches("fa2", *halves((2,), (12,)), [0, 1, 2], [0, 4, 12], **options)
        assert module.calls[-1]["max_seqlen_q"] == longest


def test_19_deterministic_turns_splitting_off(install):
    module = install("fa3-vllm")
    for deterministic, splits in ((False, 0), (True, 1)):
        assert_matches("fa3", *halves(), deterministic=deterministic)
        assert module.calls[-1]["num_splits"] == splits
    module = install("fa2-standalone")
    assert_matches("fa2-standalone", *halves(), deterministic=True, gradients=True)
    assert module.calls[-1]["deterministic"] is True


def test_20_torchs_flash_op_was_replaced(monkeypatch):
    assert plan_on(H100, "torch-flash").provider == "torch-flash"
    monkeypatch.setattr(torch.nn.attention, "current_flash_attention_impl", lambda: "FA3")
    assert [reason.code for reason in plan_on(H100, "torch-flash").reasons] == [
        "torch-flash-replaced"
    ]
    call = checked_call(*(tensor.to("meta") for tensor in halves()))
    with pytest.raises(hotshoe.UnavailableError, match="FA3"):  # after the choice was cached
        PROVIDERS["torch-flash"].load().forward(call)
    assert_matches("torch-flash", *halves())  # the CPU's kernel is not concerned
