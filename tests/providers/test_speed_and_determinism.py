"""What keeps a GPU call as fast as stock SDPA's, and as repeatable as it is asked to be."""

from dataclasses import replace

import pytest
import torch

import doubles
import hotshoe
from comparing import assert_matches, codes, tensors
from hotshoe.core.request import Hints
from hotshoe.providers.registry import PROVIDERS
from machines import A100, B200, H100, RTX_5090, plan_on, request_on

DECODING = Hints(few_queries=True)


def halves(queries=5, **given):
    return tensors((2, queries), (2, 40), dtype=torch.float16, **given)


@pytest.mark.parametrize(
    ("host", "provider"),
    [
        (replace(H100, torch="2.9.1", cudnn=91002), "torch-cudnn"),
        (replace(H100, torch="2.10.0", cudnn=91002), "torch-flash"),
        (replace(H100, torch="2.11.0+cu130", cudnn=91900), "torch-cudnn"),
        (replace(H100, deprioritizes_cudnn=True), "torch-flash"),
        (B200, "torch-cudnn"),
        (A100, "torch-flash"),
        (RTX_5090, "torch-flash"),
    ],
)
def test_with_torch_alone_auto_takes_what_stock_sdpa_takes(host, provider):
    assert plan_on(host, causal=True, kv_heads=2).provider == provider


@pytest.mark.parametrize("host", [H100, B200])
def test_cudnn_comes_before_fa2_for_dense_calls_with_many_queries(monkeypatch, host):
    doubles.install_as(monkeypatch, "fa2-standalone")
    assert plan_on(host, gradients=True).provider == "torch-cudnn"
    for others in (
        dict(hints=DECODING),
        dict(hints=Hints(allows_cudnn=False)),
        dict(packed=True),
        dict(window_size=(8, 0)),
        dict(deterministic=True, gradients=True),
    ):
        assert plan_on(host, **others).provider == "fa2-standalone"


def test_a_calls_own_length_and_torchs_switch_decide_it(monkeypatch):
    doubles.install_as(monkeypatch, "fa2-standalone")
    doubles.pretend(monkeypatch, H100)
    chosen = [hotshoe.explain(*halves(queries)).provider for queries in (1, 16, 17)]
    assert chosen == ["fa2-standalone", "fa2-standalone", "torch-cudnn"]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        assert assert_matches("auto", *halves(17)).provider == "fa2-standalone"


@pytest.mark.parametrize(
    ("host", "cudnn", "fields", "code"),
    [
        (H100, 91500, dict(gradients=True), "unsupported-gradients"),
        (H100, 91501, dict(gradients=True), None),
        (H100, 91002, dict(head_dim=192), "unsupported-head-dim"),
        (H100, 91100, dict(head_dim=192), None),
        (A100, 92400, dict(head_dim=192), "unsupported-head-dim"),
        (H100, 92200, dict(head_dim=256, value_dim=256), "unsupported-head-dim"),
        (B200, 92300, dict(head_dim=256, value_dim=256, gradients=True), None),
        (H100, 92300, dict(head_dim=160, value_dim=160), None),
        (H100, 92300, dict(head_dim=160, value_dim=160, gradients=True), "unsupported-head-dim"),
        (H100, 8907, {}, "not-installed"),
    ],
)
def test_cudnns_limits_follow_its_version(host, cudnn, fields, code):
    plan = plan_on(replace(host, cudnn=cudnn), "torch-cudnn", **fields)
    assert [reason.code for reason in plan.reasons] == [code] * (code is not None)


def test_vllms_fa4_takes_head_size_512_on_hopper(monkeypatch):
    doubles.install_as(monkeypatch, "fa4-vllm")
    assert plan_on(H100, head_dim=512, value_dim=512).provider == "fa4-vllm"
    for host, size in ((H100, 384), (B200, 512)):
        plan = plan_on(host, "fa4-vllm", head_dim=size, value_dim=size)
        assert {reason.code for reason in plan.reasons} == {"unsupported-head-dim"}


def with_flags(monkeypatch, *disabled):
    flags = {f"FLASHATTENTION_DISABLE_{it}": it in disabled for it in ("SPLIT", "BACKWARD")}
    doubles.install(
        monkeypatch, "flash_attn_config", doubles.module_of(CONFIG={"build_flags": flags})
    )


@pytest.mark.parametrize(
    ("provider", "host", "splits"),
    [
        ("fa3-standalone", H100, 0),
        ("fa3-standalone", A100, 0),
        ("fa4-standalone", B200, 0),
        ("fa4-standalone", H100, 1),
        ("fa3-vllm", H100, 0),
    ],
)
@pytest.mark.parametrize("compiles", [False, True])
def test_decoding_lets_the_kernel_split_the_keys(monkeypatch, provider, host, splits, compiles):
    module = doubles.install_as(monkeypatch, provider)
    with_flags(monkeypatch)
    doubles.pretend(monkeypatch, host)
    torch.compiler.reset()
    run = torch.compile(hotshoe.attention, fullgraph=True, backend="eager", disable=not compiles)
    assert_matches(provider, *halves(1), run=run, causal=True)
    assert (module.calls[-1]["k"].numel(), module.calls[-1]["num_splits"]) == (2560, splits)
    assert_matches(provider, *halves(1), run=run, deterministic=True)
    assert module.calls[-1]["num_splits"] == 1


def test_auto_does_not_decode_on_a_kernel_that_cannot(monkeypatch):
    doubles.install_as(monkeypatch, "fa4-standalone")
    assert plan_on(B200, hints=DECODING).provider == "fa4-standalone"
    assert plan_on(H100).provider == "fa4-standalone"
    assert plan_on(H100, hints=DECODING).provider == "torch-flash"
    doubles.install_as(monkeypatch, "fa3-standalone")
    assert plan_on(H100, hints=DECODING).provider == "fa3-standalone"
    assert plan_on(H100, hints=DECODING, deterministic=True).provider == "torch-flash"
    with_flags(monkeypatch, "SPLIT")
    assert plan_on(H100, hints=DECODING).provider == "torch-flash"


@pytest.mark.parametrize(
    "provider", ["fa2-vllm", "fa3-vllm", "fa4-vllm", "fa4-standalone", "import:vendor"]
)
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_provider_that_cannot_be_traced_compiles_to_one_graph(monkeypatch, provider, compiler):
    if provider.startswith("import:"):
        doubles.install(monkeypatch, "vendor", module := doubles.build())
    else:
        module = doubles.install_as(monkeypatch, provider)
    module._attend = torch.compiler.disable(module._attend)
    doubles.pretend(monkeypatch, H100)
    torch.compiler.reset()
    run = torch.compile(hotshoe.attention, fullgraph=True, backend=compiler)
    trains = not provider.endswith("vllm")
    receipt = assert_matches(provider, *halves(20), run=run, causal=True, gradients=trains)
    assert (receipt.provider, receipt.calls) == (provider, 1)


def test_auto_does_not_repeat_a_forward_pass_that_stock_would_compile(monkeypatch):
    doubles.install_as(monkeypatch, "fa4-standalone")
    compiled = Hints(is_compiled=True)
    assert plan_on(B200, hints=compiled, gradients=True, causal=True).provider == "torch-cudnn"
    for others in (
        dict(hints=compiled),
        dict(gradients=True),
        dict(hints=compiled, gradients=True, packed=True),
    ):
        assert plan_on(B200, **others).provider == "fa4-standalone"


def test_builds_of_fa3_that_ignore_deterministic_refuse_it(monkeypatch):
    asked = dict(deterministic=True, gradients=True)
    doubles.install_as(monkeypatch, "fa3-standalone")
    (reason,) = plan_on(H100, "fa3-standalone", **asked).reasons
    assert reason.code == "unsupported-deterministic"
    with_flags(monkeypatch)
    assert plan_on(H100, "fa3-standalone", **asked).provider == "fa3-standalone"

    def refusals(provider, **fields):
        found = PROVIDERS[provider].capabilities.unsupported_reasons(
            request_on(H100, **fields), H100
        )
        return [reason.code for reason in found]

    assert refusals("fa3-hub", **asked) == []
    assert refusals("fa3-hub-vllm", **asked) == ["unsupported-deterministic"]
    assert refusals("fa3-hub-vllm", head_dim=192) == []
    assert refusals("fa3-hub-vllm", head_dim=192, gradients=True) == ["unsupported-value-dim"]


@pytest.fixture
def deterministic_algorithms():
    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("compiles", [False, True])
def test_torchs_switch_for_determinism_is_obeyed(monkeypatch, deterministic_algorithms, compiles):
    module = doubles.build()
    backend = doubles.install(monkeypatch, "vendor", module)
    torch.compiler.reset()
    run = torch.compile(hotshoe.attention, fullgraph=True, backend="eager", disable=not compiles)
    for is_on in (False, True, False):
        deterministic_algorithms(is_on)
        receipt = assert_matches(backend, *tensors(), run=run, gradients=True)
        assert module.calls[-1]["deterministic"] is is_on
        assert receipt.options.get("deterministic", False) is is_on


def test_a_provider_that_cannot_obey_it_says_so(monkeypatch, deterministic_algorithms):
    doubles.install_as(monkeypatch, "fa3-standalone")
    doubles.pretend(monkeypatch, H100)
    inputs = [tensor.requires_grad_() for tensor in halves(20)]
    deterministic_algorithms(True)
    with pytest.raises(hotshoe.UnsupportedError, match="use_deterministic_algorithms") as caught:
        hotshoe.attention(*inputs, backend="fa3-standalone")
    assert codes(caught) == {"unsupported-deterministic"}
    assert hotshoe.explain(*inputs).provider == "torch-flash"
    assert hotshoe.explain(*inputs, backend="torch-cudnn").provider is None
    deterministic_algorithms(True, warn_only=True)
    with pytest.warns(UserWarning, match="may not be deterministic"):
        assert assert_matches("auto", *inputs, gradients=True).provider == "fa3-standalone"
