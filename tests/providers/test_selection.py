"""Names, families and `auto`, on described machines."""

import sys

import pytest
import torch

import doubles
import hotshoe
import machines
import support_table
from comparing import assert_matches, codes, tensors
from hotshoe.core.host import Host
from hotshoe.core.request import Hints
from hotshoe.providers.builtin import flex
from hotshoe.providers.registry import FAMILIES, PROVIDERS, auto_order
from hotshoe.selection import names
from hotshoe.selection.resolver import resolve
from machines import A100, APPLE, B200, CPU, H100, MI300, MUSA, RTX_5090, V100, XPU, plan_on

STANDALONE = ("fa2-standalone", "fa3-standalone", "fa4-standalone", "aiter")


def name_of(value):
    return value.device_name if isinstance(value, Host) else None


@pytest.fixture(autouse=True)
def _with_triton(monkeypatch):
    monkeypatch.setattr(flex, "find_spec", lambda name: name)


@pytest.fixture
def standalone(monkeypatch):
    return {name: doubles.install_as(monkeypatch, name) for name in STANDALONE}


@pytest.mark.parametrize(
    ("host", "alone", "with_packages", "with_vllm"),
    [
        (V100, "torch-efficient", "torch-efficient", "torch-efficient"),
        (A100, "torch-flash", "fa2-standalone", "fa2-vllm"),
        (H100, "torch-cudnn", "fa3-standalone", "fa3-vllm"),
        (B200, "torch-cudnn", "fa4-standalone", "fa4-vllm"),
        (RTX_5090, "torch-flash", "fa2-standalone", "fa2-vllm"),
        (MI300, "torch-flash", "aiter", "aiter"),
        (APPLE, "torch-sdpa", "torch-sdpa", "torch-sdpa"),
        (XPU, "torch-sdpa", "torch-sdpa", "torch-sdpa"),
    ],
    ids=name_of,
)
def test_auto_by_generation(monkeypatch, host, alone, with_packages, with_vllm):
    assert plan_on(host).provider == alone
    for name in STANDALONE:
        doubles.install_as(monkeypatch, name)
    assert plan_on(host).provider == with_packages
    doubles.install_as(monkeypatch, "fa3-vllm")
    assert plan_on(host).provider == with_vllm


def test_auto_on_musa(monkeypatch):
    assert plan_on(MUSA).provider == "torch-sdpa"
    doubles.install(monkeypatch, "flash_attn_3.interface", doubles.build("mate-0.2.2"))
    assert plan_on(MUSA, sinks="bfloat16").provider == "fa3-standalone"
    assert plan_on(H100, "fa3-standalone").provider is None


def test_auto_on_a_cpu(standalone):
    assert plan_on(CPU, softcap=1.0).provider == "cpu"
    assert plan_on(CPU, dtype="float64").provider == "torch-flash"
    assert plan_on(CPU, dtype="float64", value_dim=64).provider == "torch-sdpa"
    assert plan_on(CPU, dtype="float64", softcap=1.0).provider == "reference"


@pytest.mark.parametrize("host", [V100, A100, H100, B200, RTX_5090, MI300], ids=name_of)
@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize(
    ("fields", "flex_only"),
    [
        (dict(softcap=30.0), True),
        (dict(sinks="float32", return_lse=True), True),
        (dict(mask="bool"), False),
        (dict(mask="float32", packed=False), True),
        (dict(softmax_scale=-1.0), True),
        (dict(window_size=(8, 0), packed=True), False),
        (dict(key_mask=True, causal=True), False),
        (dict(dtype="float32", kv_heads=2, return_lse=True), False),
        (dict(head_dim=192), False),
    ],
)
def test_torch_alone_has_a_fused_kernel_for_every_option(host, gradients, fields, flex_only):
    provider = plan_on(host, gradients=gradients, **fields).provider
    assert provider in ["torch-flex"] + ["torch-flash", "torch-cudnn", "torch-efficient"] * (
        not flex_only
    )


@pytest.mark.parametrize(
    ("provider", "hosts"),
    [
        ("fa2-standalone", [A100, H100, B200, RTX_5090, MI300]),
        ("fa3-standalone", [A100, H100]),
        ("fa4-standalone", [A100, H100, B200, RTX_5090]),
        ("fa2-vllm", [A100, H100, B200, RTX_5090]),
        ("fa3-vllm", [H100]),
        ("fa4-vllm", [H100, B200]),
        ("aiter", [MI300]),
    ],
)
def test_where_each_runs(monkeypatch, provider, hosts):
    doubles.install_as(monkeypatch, provider)
    for host in machines.ALL:
        plan = plan_on(host, provider)
        assert (plan.provider == provider) == (host in hosts), host
        if host not in hosts and host.device_type == "cuda":
            assert [reason.code for reason in plan.reasons] == ["gpu-arch-unsupported"]
            assert host.device_name in plan.reasons[0].message
            assert isinstance(plan.error(), hotshoe.UnavailableError)


@pytest.mark.parametrize(
    ("host", "provider", "fields", "code"),
    [
        (A100, "fa4-standalone", dict(gradients=True), "gradients"),
        (B200, "fa4-standalone", dict(head_dim=160, value_dim=160), "head-dim"),
        (RTX_5090, "fa4-standalone", dict(gradients=True, deterministic=True), "deterministic"),
        (RTX_5090, "fa4-standalone", dict(gradients=True, sinks="float32"), "sinks"),
        (H100, "fa4-standalone", dict(gradients=True, head_dim=192, kv_heads=2), "value-dim"),
        (A100, "fa3-standalone", dict(head_dim=192), "value-dim"),
        (H100, "fa3-standalone", dict(head_dim=20, value_dim=20), "head-dim"),
        (H100, "fa3-standalone", dict(dtype="float32"), "dtype"),
        (H100, "fa3-vllm", dict(heads=128, sinks="bfloat16"), "sinks"),
        (H100, "fa2-standalone", dict(mask="bool"), "bool-mask"),
        (H100, "torch-flash", dict(gradients=True, deterministic=True), "deterministic"),
        (V100, "torch-efficient", dict(dtype="bfloat16"), "dtype"),
    ],
    ids=name_of,
)
def test_limits_of_a_call(monkeypatch, standalone, host, provider, fields, code):
    doubles.install_as(monkeypatch, "fa3-vllm")
    error = plan_on(host, provider, **fields).error()
    assert isinstance(error, hotshoe.UnsupportedError)
    assert [reason.code for reason in error.reasons] == [f"unsupported-{code}"]


def test_auto_passes_over_a_provider_that_might_refuse_the_mask(standalone):
    assert plan_on(H100, key_mask=True).provider == "fa3-standalone"
    assert plan_on(H100, "fa3", key_mask=True, causal=True).provider == "fa3-standalone"
    plan = plan_on(H100, key_mask=True, causal=True)
    assert plan.provider == "torch-cudnn"
    assert [reason.code for reason in plan.rejected["fa3-standalone"]] == ["unsupported-key-mask"]


@pytest.mark.parametrize(("host", "stocks"), [(A100, "torch-efficient"), (H100, "torch-cudnn")])
@pytest.mark.parametrize("mask", ["float16", "bool"])
@pytest.mark.parametrize("fields", [{}, dict(causal=True), dict(window_size=(8, 0))])
def test_a_mask_goes_where_stock_sends_it_and_compiles_nothing(host, stocks, mask, fields):
    assert plan_on(host, mask=mask, **fields).provider == stocks


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize(
    ("host", "package"),
    [(A100, "fa2-standalone"), (H100, "fa2-standalone"), (H100, "fa3-standalone")],
)
def test_padded_prefill_runs_on_the_installed_flash_attention(
    monkeypatch, host, package, gradients
):
    doubles.install_as(monkeypatch, package)
    fields = dict(key_mask=True, causal=True, gradients=gradients)
    assert plan_on(host, hints=Hints(is_padded=True), **fields).provider == package
    assert plan_on(host, **fields).provider in ("torch-efficient", "torch-cudnn")


def test_chunked_prefill_goes_to_a_kernel_that_needs_no_mask_for_it():
    assert plan_on(H100, causal=True).provider == "torch-cudnn"
    assert plan_on(H100, hints=Hints(has_past_keys=True), causal=True).provider == "torch-flash"


def test_auto_means_the_same_inside_a_list(standalone):
    assert plan_on(H100, "fa3-vllm,auto", key_mask=True, causal=True).provider == "torch-cudnn"
    assert plan_on(H100, "fa3,auto", softcap=1.0, mask="bool").provider == "torch-flex"
    assert plan_on(H100, "fa3,auto", key_mask=True, causal=True).provider == "fa3-standalone"
    assert plan_on(H100, "torch-cudnn,auto", window_size=(8, 0)).provider == "torch-cudnn"


def test_a_slow_kernel_is_checked_only_if_it_is_used():
    def checked(*names):
        seen = []
        providers = [PROVIDERS[name] for name in (*names, "reference")]
        request = machines.request_on(H100, window_size=(8, 0))
        plan, _ = resolve("auto", request, H100, providers, lambda p, *_: seen.append(p.name))
        assert seen == [plan.provider]
        return plan.provider

    assert checked("torch-cudnn", "torch-efficient", "torch-flex") == "torch-flex"
    assert checked("torch-cudnn", "torch-efficient", "torch-sdpa") == "torch-sdpa"
    assert checked("torch-cudnn", "torch-efficient") == "torch-cudnn"


def test_auto_never_reaches_the_hub_or_an_approximate_provider():
    listed = {name for host in machines.ALL for name in auto_order(host)}
    exact = {name for name, it in PROVIDERS.items() if it.capabilities.error is None}
    assert listed == {name for name in exact if not PROVIDERS[name].remote}
    assert {name for family in FAMILIES.values() for name in family} <= exact


def test_auto_imports_nothing_for_a_call_that_it_cannot_serve(tmp_path, monkeypatch):
    (tmp_path / "flash_attn.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    assert plan_on(H100, dtype="float32").provider == "torch-efficient"


def test_a_family_is_never_redirected(monkeypatch):
    doubles.install_as(monkeypatch, "fa3-standalone")
    for family in ("fa2", "fa4"):
        plan = plan_on(H100, family)
        assert plan.provider is None
        assert list(plan.rejected) == [f"{family}-vllm", f"{family}-standalone"]
    assert plan_on(H100, "fa4,fa3,fa2").provider == "fa3-standalone"


def test_auto_warns_once_of_a_broken_install(tmp_path, monkeypatch):
    (tmp_path / "flash_attn_interface.py").write_text(
        "raise ImportError('undefined symbol: _ZN2at')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    doubles.install_as(monkeypatch, "fa2-standalone")
    doubles.pretend(monkeypatch, H100)
    inputs = tensors(dtype=torch.float16)
    with pytest.warns(hotshoe.FallbackWarning, match=r"fa3-standalone.*torch-abi-mismatch"):
        assert assert_matches("auto", *inputs).provider == "fa2-standalone"
    assert_matches("auto", *inputs, causal=True)  # a second warning would be an error


@pytest.mark.parametrize(
    ("host", "code"), [(B200, "gpu-arch-unsupported"), (CPU, "no-cuda-device")], ids=name_of
)
def test_require_refuses_what_loads_and_cannot_run(monkeypatch, standalone, host, code):
    doubles.pretend(monkeypatch, H100)
    assert hotshoe.require("fa3") == "fa3-standalone"
    doubles.pretend(monkeypatch, host)
    with pytest.raises(hotshoe.UnavailableError) as caught:
        hotshoe.require("fa3-standalone")
    assert codes(caught) == {code}
    assert hotshoe.require("fa3,torch-flash") == "torch-flash"


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("flash_attention_3", ("fa3",)),
        ("_flash_3", ("fa3",)),
        ("_flash_3_hub", ("fa3-hub",)),
        ("FLASH_ATTN_3_HUB", ("fa3-hub",)),
        ("FLASH_ATTN_HUB", ("fa2-hub",)),
        ("FLASH_ATTN", ("fa3", "fa2")),
        ("TORCH_SDPA", ("torch-sdpa",)),
        (" Flash_Attention_2 , FA2, sdpa", ("fa2", "torch-sdpa")),
        ("IMPORT: My_Fork.ops", ("import:My_Fork.ops",)),
    ],
)
def test_names_as_users_write_them(written, meant):
    assert names.parse(written) == meant


def test_every_alias_means_something():
    for alias in names.ALIASES:
        assert names.candidates(alias, H100)


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("fa3-standalon", "did you mean 'fa3-standalone'"),
        ("flash_atention_4", "did you mean 'fa4'"),
        ("import:", "module's name"),
        ("import:../kernel.py", "module's name"),
        ("imprt:kernel", "import:..."),
    ],
)
def test_an_unknown_name(written, message):
    with pytest.raises(hotshoe.InputError, match=message):
        hotshoe.attention(*tensors(), backend=written)


@pytest.mark.parametrize(
    ("source", "code"),
    [
        (None, "not-installed"),
        ("import its_missing_extension", "import-failed"),
        ("raise RuntimeError('version skew')", "import-failed"),
        (
            "raise OSError('libcudart.so.12: cannot open shared object file')",
            "cuda-runtime-missing",
        ),
        (
            "def __getattr__(name): raise ImportError if 'attn' in name else AttributeError",
            "import-failed",
        ),
        ("attention = 1", "api-changed"),
        ("def flash_attn_func(q, k, v, workspace): ...", "api-changed"),
        ("def flash_attn_varlen_func(q, k, v, indptr=None): ...", "api-changed"),
    ],
)
def test_absent_is_told_from_broken(tmp_path, monkeypatch, source, code):
    if source:
        (tmp_path / "a_fork.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(hotshoe.UnavailableError) as caught:
        hotshoe.attention(*tensors(), backend="import:a_fork")
    sys.modules.pop("a_fork", None)
    assert codes(caught) == {code}
    assert (caught.value.__cause__ is None) == (code == "api-changed")


def test_the_tables_in_the_docs_are_current():
    written = support_table.PAGE.read_text(encoding="utf-8")
    assert written == support_table.current_page(), "run `python tests/support_table.py`"


@pytest.mark.skipif(torch.accelerator.is_available(), reason="it is about a machine with no GPU")
def test_a_machine_without_a_gpu_is_told_that_first_and_to_install_nothing():
    q = torch.ones(1, 4, 2, 64, dtype=torch.bfloat16)
    for ask in (lambda: hotshoe.attention(q, q, q, backend="fa3"), lambda: hotshoe.require("fa3")):
        with pytest.raises(hotshoe.UnavailableError) as caught:
            ask()
        assert caught.value.reasons[0].code == "no-cuda-device"
        assert not any("install" in reason.fix for reason in caught.value.reasons)
