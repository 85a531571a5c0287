"""FlashAttention 3: its layouts, its builds, and the order within the family."""

import functools
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import doubles
import hotshoe
import oracle
from comparing import assert_matches, codes, tensors
from hotshoe.providers.registry import PROVIDERS
from machines import A100, H100, MUSA, plan_on

OFFSETS = [0, 3, 10], [0, 8, 12]
halves = functools.partial(tensors, dtype=torch.bfloat16)


@pytest.fixture(autouse=True)
def _on_hopper(monkeypatch):
    doubles.pretend(monkeypatch, H100)


@pytest.mark.parametrize(
    ("module", "release", "host"),
    [
        ("flash_attn_interface", doubles.FA3, H100),
        ("flash_attn_interface", "fa3-beta-always-tuple", H100),
        ("flash_attn_interface", "fa3-beta-2025-01", H100),
        ("flash_attn_interface", "fa3-beta-2024", H100),
        ("flash_attn_3.flash_attn_interface", doubles.FA3, A100),
        ("flash_attn_3.interface", "mate-0.2.2", MUSA),
        ("fa3_fwd_interface", "fa3-fwd-0.0.3", H100),
    ],
)
@pytest.mark.parametrize("causal", [False, True])
def test_every_layout(monkeypatch, module, release, host, causal):
    doubles.install(monkeypatch, module, doubles.build(release))
    doubles.pretend(monkeypatch, host)
    assert_matches("fa3", *halves(), causal=causal, lse=False)
    receipt = assert_matches("fa3", *halves((10,), (12,)), *OFFSETS, causal=causal)
    assert receipt.provider == "fa3-standalone"
    assert receipt.build.endswith(f", {module}")


@pytest.mark.parametrize("items", [2, 3, 4])
@pytest.mark.parametrize(
    ("release", "flag"),
    [
        (doubles.FA3, "return_attn_probs"),
        ("sglang-kernel-0.4.10", "return_softmax_lse"),
        (doubles.FA4, "return_lse"),
    ],
)
def test_every_way_to_ask_for_lse(monkeypatch, release, flag, items):
    module = doubles.install_as(monkeypatch, "fa3-standalone", release, extra_items=items - 2)
    assert_matches("fa3", *halves())
    assert module.calls[-1][flag] is True
    assert_matches("fa3", *halves(), lse=False)
    assert module.calls[-1][flag] is False


@pytest.mark.parametrize("release", ["hub-vllm-flash-attn3", doubles.FA4, "sglang-kernel-0.4.10"])
def test_a_fork_gets_sinks_under_its_own_name(monkeypatch, release):
    doubles.install_as(monkeypatch, "fa3-standalone", release)
    assert_matches("fa3", *halves(), sinks=torch.randn(4).bfloat16())


def test_upstream_refuses_sinks_and_points_to_apply_sinks(monkeypatch):
    doubles.install_as(monkeypatch, "fa3-standalone")
    inputs, sinks = halves(), torch.randn(4)
    with pytest.raises(hotshoe.UnsupportedError) as caught:
        hotshoe.attention(*inputs, sinks=sinks, backend="fa3-standalone")
    (reason,) = caught.value.reasons
    assert reason.code == "unsupported-sinks"
    assert "hotshoe.apply_sinks" in reason.fix
    out, _ = hotshoe.apply_sinks(*hotshoe.attention(*inputs, return_lse=True, backend="fa3"), sinks)
    expected, _ = oracle.dense(*inputs, sinks=sinks)
    torch.testing.assert_close(out.double(), expected, atol=2e-2, rtol=0)


def test_mate_behind_torchadas_wrappers(monkeypatch):
    mate, wrapped = doubles.build("mate-0.2.2"), types.ModuleType("wrapped")

    def wrap(function):
        return functools.wraps(function)(
            lambda *inputs, only_qv=False, **it: function(*inputs, **it)
        )

    for name in (doubles.DENSE, doubles.VARLEN):
        setattr(wrapped, name, wrap(getattr(mate, name)))
    doubles.install(monkeypatch, "flash_attn_3.interface", mate)
    doubles.install(monkeypatch, "flash_attn_interface", wrapped)
    doubles.pretend(monkeypatch, MUSA)
    receipt = assert_matches("fa3", *halves(), sinks=torch.randn(4).bfloat16(), gradients=True)
    assert receipt.build.endswith(", flash_attn_interface")
    assert mate.calls[-1]["function"] == doubles.VARLEN, "its dense function has no backward"
    assert_matches("fa3", *halves(), window_size=(-1, 0))
    assert (mate.calls[-1]["causal"], mate.calls[-1]["window_size"]) == (True, (-1, -1))


@pytest.mark.parametrize(
    ("flags", "host", "fields", "code"),
    [
        ("BACKWARD", H100, dict(gradients=True), "unsupported-gradients"),
        ("LOCAL", H100, dict(window_size=(4, 0)), "unsupported-window"),
        ("SOFTCAP", H100, dict(softcap=1.0), "unsupported-softcap"),
        ("FP16", H100, {}, "unsupported-dtype"),
        ("VARLEN", H100, dict(packed=True), "unsupported-packed"),
        ("SM8x", A100, {}, "gpu-arch-unsupported"),
        ("HDIM128 HDIM192 HDIM256", H100, {}, "unsupported-head-dim"),
        ("HDIMDIFF192", H100, dict(head_dim=192), "unsupported-value-dim"),
    ],
)
@pytest.mark.parametrize(
    ("module", "config"),
    [("flash_attn_interface", "flash_attn_config"), ("fa3_fwd_interface", "fa3_fwd_config")],
)
def test_features_compiled_out(monkeypatch, module, config, flags, host, fields, code):
    doubles.install(monkeypatch, module, doubles.build(doubles.FA3))
    for disabled in (False, True):
        listing = types.ModuleType(config)
        prefix = "FLASH_ATTENTION" if "DIFF" in flags else "FLASHATTENTION"
        listing.CONFIG = {
            "build_flags": {f"{prefix}_DISABLE_{it}": disabled for it in flags.split()}
        }
        doubles.install(monkeypatch, config, listing)
        plan = plan_on(host, "fa3-standalone", **fields)
        assert [reason.code for reason in plan.reasons] == [code] * disabled


def test_absent():
    with pytest.raises(hotshoe.UnavailableError, match="fa3_fwd_interface") as caught:
        hotshoe.require("fa3")
    assert codes(caught) == {"not-installed"}


@pytest.fixture
def broken_layout(tmp_path, monkeypatch):
    """It fails differently the second time, as half-loaded extensions do."""
    (tmp_path / "flash_attn_interface.py").write_text(
        "import pathlib, time\n"
        "tries = pathlib.Path(__file__).with_name('tries')\n"
        "again = tries.exists()\n"
        "tries.touch()\n"
        "time.sleep(0.05)\n"
        "raise ImportError('registered twice' if again else 'undefined symbol: _ZN2at4_ops')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)


def test_threads_all_learn_the_first_error(broken_layout):
    with ThreadPoolExecutor(8) as pool:
        tries = [pool.submit(PROVIDERS["fa3-standalone"].load) for _ in range(8)]
    errors = [attempt.exception() for attempt in tries]
    assert {reason.code for error in errors for reason in error.reasons} == {"torch-abi-mismatch"}
    assert all("undefined symbol" in str(error.__cause__) for error in errors)


def test_a_broken_layout_and_a_working_one_do_not_hide_each_other(
    broken_layout, monkeypatch, caplog
):
    config = doubles.module_of(CONFIG={"build_flags": {"FLASHATTENTION_DISABLE_BACKWARD": True}})
    doubles.install(monkeypatch, "fa3_fwd_config", config)
    doubles.install(monkeypatch, "fa3_fwd_interface", doubles.build("fa3-fwd-0.0.3"))
    assert assert_matches("fa3", *halves()).build.endswith("fa3_fwd_interface")
    assert "undefined symbol" in caplog.text
    for fields, expected in (
        (dict(gradients=True), ["unsupported-gradients", "torch-abi-mismatch"]),
        (dict(mask="bool"), ["unsupported-bool-mask"]),  # mending it would not help
    ):
        plan = plan_on(H100, "fa3-standalone", dtype="bfloat16", **fields)
        assert [reason.code for reason in plan.reasons] == expected


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (ValueError("Unsupported FA version: 3"), "not-installed"),
        (AssertionError("Unsupported FA version: 3"), "not-installed"),
        (AssertionError("Torch not compiled with CUDA enabled"), "import-failed"),
        (RuntimeError("Found no NVIDIA driver on your system"), "import-failed"),
    ],
)
def test_standalone_where_vllm_fails_to_say_what_it_has(monkeypatch, error, code):
    def fail(generation):
        raise error

    doubles.install_as(monkeypatch, "fa3-standalone")
    doubles.install_as(monkeypatch, "fa3-vllm").is_fa_version_supported = fail
    plan = plan_on(H100, "fa3")
    assert (plan.provider, [reason.code for reason in plan.reasons]) == ("fa3-standalone", [code])


def test_bundled_first_and_standalone_where_it_cannot_serve(monkeypatch):
    doubles.install_as(monkeypatch, "fa3-standalone")
    bundled = doubles.install_as(monkeypatch, "fa3-vllm")
    assert assert_matches("fa3", *halves()).provider == "fa3-vllm"
    assert assert_matches("fa3", *halves(), gradients=True).provider == "fa3-standalone"

    bundled.is_fa_version_supported = lambda generation: generation == 2
    bundled.fa_version_unsupported_reason = lambda generation: "FA3 is unavailable: no _vllm_fa3_C"
    doubles.install(monkeypatch, bundled.__name__, bundled)
    assert assert_matches("fa3", *halves()).provider == "fa3-standalone"
    assert "_vllm_fa3_C" in str(hotshoe.explain(*halves(), backend="fa3").rejected["fa3-vllm"])


def test_standalone_where_the_bundled_one_will_not_import(tmp_path, monkeypatch):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/vllm_flash_attn.py").write_text("raise ImportError('no CUDA extension')")
    monkeypatch.syspath_prepend(tmp_path)
    doubles.install_as(monkeypatch, "fa3-standalone")
    assert assert_matches("fa3", *halves()).provider == "fa3-standalone"
    del sys.modules["vllm"]
