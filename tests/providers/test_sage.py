"""`sage`, over doubles with SageAttention's traps, and over its real Triton kernels."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import doubles
import hotshoe
import machines
import quantising
import real_packages
from comparing import assert_near, codes
from hotshoe.conformance import matrix
from hotshoe.providers import loading
from hotshoe.providers import sage as provider
from hotshoe.selection import names
from sage_traps import *  # noqa: F403
from sage_traps import attend, inputs, near, quick_cases


def install(monkeypatch, version, host=machines.RTX_3090):
    doubles.install(monkeypatch, "sageattention", module := quantising.sage(version))
    doubles.pretend(monkeypatch, host)
    monkeypatch.setattr(matrix, "detect_host", lambda device: host)
    release = {"sageattention": "1.0.6" if version == 1 else "2.2.0"}
    monkeypatch.setattr(loading, "installed_version", release.get)
    return module


@pytest.fixture(params=[1, 2])
def sage(request, monkeypatch):
    return install(monkeypatch, request.param)


@pytest.mark.parametrize(
    ("version", "host", "build"),
    [
        (1, machines.MI300, "1.0.6, sageattn"),
        (1, machines.B200, "1.0.6, sageattn"),
        (2, machines.A100, "2.2.0, sageattn_qk_int8_pv_fp16_cuda"),
        (2, machines.RTX_3090, "2.2.0, sageattn_qk_int8_pv_fp16_triton"),
        (2, machines.H100, "2.2.0, sageattn_qk_int8_pv_fp8_cuda_sm90"),
        (2, machines.RTX_5090, "2.2.0, sageattn_qk_int8_pv_fp8_cuda"),
    ],
)
def test_the_build_names_the_kernel_that_ran(monkeypatch, version, host, build):
    module = install(monkeypatch, version, host)
    error = hotshoe.explain(*inputs(), backend="sage").stated_error
    compiled = torch.compile(hotshoe.attention, fullgraph=True, backend="aot_eager")
    for run in (None, compiled):
        receipt = assert_near("sage", *inputs(), within=error, run=run)
        assert receipt.build == f"sageattention {build}"
    assert set(module.calls) == {build.partition(", ")[2]}
    torch.compiler.reset()


@pytest.mark.parametrize(("version", "host"), [(1, machines.V100), (2, machines.B200)])
def test_another_gpu_is_refused_before_any_launch(monkeypatch, version, host):
    module = install(monkeypatch, version, host)
    with pytest.raises(hotshoe.UnavailableError) as caught:
        attend(*inputs())
    assert (codes(caught), module.calls) == ({"gpu-arch-unsupported"}, [])


@pytest.mark.parametrize(("version", "host"), [(1, machines.A100), (2, machines.H100)])
def test_it_passes_the_matrix(monkeypatch, version, host):
    install(monkeypatch, version, host)
    outcomes = [matrix.judge(provider.PROVIDER, case, "cpu") for case in quick_cases()]
    assert [it for it in outcomes if it.status not in ("passed", "refused")] == []
    passed = {it.feature for it in outcomes if it.status == "passed"}
    assert passed >= {"plain", "causal", "packed", "packed decoding, a gap", "hidden NaN, packed"}
    assert ({"causal key_mask", "LSE of empty rows"} <= passed) == (version == 2)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_list_goes_on_where_version_1_would_be_wrong(monkeypatch, is_compiled):
    install(monkeypatch, 1)
    run = hotshoe.attention
    if is_compiled:
        run = torch.compile(run, fullgraph=True, dynamic=False, backend="aot_eager")
    with hotshoe.record() as log:
        for keys in (77, 128, 77):
            run(*inputs(keys=(1, keys)), backend="sage,reference")
    assert [(it.provider, it.calls) for it in log.receipts] == [("reference", 2), ("sage", 1)]
    plan = hotshoe.explain(*inputs(keys=(1, 77)), backend="sage")
    assert [it.code for it in plan.reasons] == ["unsupported-key-count"]
    torch.compiler.reset()


def test_a_symbolic_number_of_keys_is_refused_as_the_call_runs(monkeypatch):
    install(monkeypatch, 1)
    run = torch.compile(hotshoe.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    near(*inputs(), run=run)
    with pytest.raises(hotshoe.UnsupportedError, match="unsupported-key-count"):
        run(*inputs(keys=(1, 77)), backend="sage")
    torch.compiler.reset()


def test_the_check_would_catch_the_padding_of_version_1(monkeypatch):
    install(monkeypatch, 1)
    monkeypatch.setattr(provider, "KEY_TILE", 1)
    monkeypatch.setattr(provider.SageKernel, "length_reasons", lambda *_: ())
    with pytest.raises(hotshoe.ConformanceError):
        attend(*inputs())


@pytest.mark.parametrize("gain", [1e-12, 1e12])
def test_bfloat16_values_past_the_range_of_float16(sage, gain):
    q, k, v = (it.bfloat16() for it in inputs())
    near(q, k, v * gain)


def test_views_are_made_compact_and_huge_calls_refused(sage, monkeypatch):
    launched, bound = [], provider.SageKernel._bound

    def noted(self, *given):
        launched.extend(it.is_contiguous() for it in given[:3])
        return bound(self, *given)

    monkeypatch.setattr(provider.SageKernel, "_bound", noted)
    near(*torch.randn(1, 128, 3, 4, 64).half().unbind(2))
    assert set(launched) == {True}
    huge = torch.empty(1, 2**23, 4, 64, dtype=torch.float16, device="meta")
    with pytest.raises(hotshoe.UnsupportedError, match="unsupported-size"):
        provider.PROVIDER.load()._batch(huge, huge, huge, 1.0, False)


def test_the_current_device_is_set_and_put_back(sage, monkeypatch):
    attend(*inputs())

    @contextlib.contextmanager
    def device(index):
        sage.calls[:] = ["enter"]
        yield
        sage.calls.append("leave")

    monkeypatch.setattr(torch.cuda, "device", device)
    attend(*inputs())
    assert sage.calls[::2] == ["enter", "leave"]


def test_a_function_that_would_swallow_a_keyword_is_not_called(monkeypatch):
    module = install(monkeypatch, 1)
    module.sageattn = lambda q, k, v, tensor_layout="HND", is_causal=False, **kwargs: q
    with pytest.raises(hotshoe.UnavailableError, match="parameter sm_scale") as caught:
        attend(*inputs())
    assert codes(caught) == {"api-changed"}


def test_the_hosts_names():
    assert {names.parse(it) for it in ("SAGE_ATTN", "sage_varlen", "SageAttention")} == {("sage",)}
    for other_kernel in ("SAGE_ATTN_3", "sage_hub", "_sage_qk_int8_pv_fp16_cuda"):
        with pytest.raises(hotshoe.InputError, match="unknown backend"):
            names.parse(other_kernel)


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_the_real_kernels_in_tritons_interpreter(version):
    environment = real_packages.sage_in_the_interpreter()
    if version == 2:
        if not (source := os.environ.get("SAGEATTENTION_SOURCE")):
            pytest.skip("PyPI lacks version 2: set SAGEATTENTION_SOURCE to a checkout of it")
        environment["PYTHONPATH"] = os.pathsep.join([source, environment["PYTHONPATH"]])
    tests = Path(__file__).with_name("on_interpreted_sage.py")
    subprocess.run([sys.executable, "-m", "pytest", "-q", tests], check=True, env=environment)
