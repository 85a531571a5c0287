"""The Hub providers over doubles of the published kernels. Nothing here loads from a Hub."""

import functools
import json

import pytest
import torch
from packaging.version import Version

import comparing
import doubles
import hotshoe
from hotshoe.core.host import Host
from hotshoe.hub import compatibility, deadline, loading
from hotshoe.hub.builds import Backend, Target
from hotshoe.hub.rules import explain_no_build
from hotshoe.hub.sources import Source
from hotshoe.selection import choice, names

A100, H100, B200 = (Host("cuda", "a GPU", it, "2.13.0") for it in ((8, 0), (9, 0), (10, 0)))
CUDA = "torch-stable-abi29-cu130-x86_64-linux"


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Makes every load yield `outcomes` in turn: a module, or the code of a failure."""

    def serve(*outcomes, host=None, build=CUDA, version="v1", archs=None):
        remaining = list(outcomes)
        (tmp_path / build).mkdir()
        (tmp_path / build / "metadata.json").write_text(json.dumps({"backend": {"archs": archs}}))

        def load(source):
            outcome = remaining.pop(0)
            if isinstance(outcome, str):
                raise hotshoe.UnavailableError("no", [hotshoe.Reason(outcome, "a cause", "a fix")])
            return loading.Loaded(outcome, source.repository, version, "0" * 40, tmp_path / build)

        monkeypatch.setattr(loading, "load", load)
        if host is not None:
            doubles.pretend(monkeypatch, host)

    choice.forget()
    yield serve
    choice.forget()


def refusal(backend, **options):
    q, k, v = comparing.tensors(dtype=torch.bfloat16)
    with pytest.raises(hotshoe.HotshoeError) as caught:
        hotshoe.attention(
            q.requires_grad_(options.pop("grad", False)), k, v, backend=backend, **options
        )
    return comparing.codes(caught)


@pytest.mark.parametrize(
    ("backend", "release"),
    [
        ("fa2-hub", "hub-flash-attn2"),
        ("fa3-hub", "hub-flash-attn3"),
        ("fa3-hub", "hub-flash-attn3-2025"),
        ("fa3-hub-vllm", "hub-vllm-flash-attn3"),
        ("fa4-hub", "hub-flash-attn4"),
    ],
)
def test_each_computes_through_its_real_signatures(serve, backend, release):
    serve(doubles.build(release), host=H100, version="v0")
    inputs = comparing.tensors(dtype=torch.bfloat16)
    receipt = comparing.assert_matches(backend, *inputs, window_size=(-1, 0), gradients=True)
    assert receipt.provider == backend
    packed = comparing.tensors((9,), (12,), dtype=torch.bfloat16)
    receipt = comparing.assert_matches(
        backend, *packed, [0, 2, 9], [0, 7, 12], causal=True, softcap=2.0
    )
    assert receipt.provider == backend


@pytest.mark.parametrize("backend", ["fa3-hub", "hub:kernels-community/flash-attn3@v1"])
def test_fa3_is_never_launched_on_blackwell(serve, backend):
    module = doubles.build("hub-flash-attn3")
    serve(module, host=B200)
    assert refusal(backend) == {"gpu-arch-unsupported"}
    assert not module.calls


@pytest.mark.parametrize(
    ("archs", "runs"),
    [(["8.0", "9.0a"], False), (["10.3"], False), (["9.0+PTX"], True), (["10.0f"], True)],
)
def test_declared_architectures_bind_whatever_the_client(serve, archs, runs):
    serve(doubles.build("hub-flash-attn3"), host=B200, archs=archs)
    assert bool(hotshoe.explain(*comparing.tensors(), backend="hub:a/b@v1").provider) == runs


def test_sinks_of_the_vllm_fork_need_hopper(serve):
    serve(doubles.build("hub-vllm-flash-attn3"), host=A100)
    sinks = torch.zeros(4, dtype=torch.bfloat16)
    assert refusal("fa3-hub-vllm", sinks=sinks) == {"unsupported-sinks"}


def test_the_early_fa4_refuses_the_softcap_gradient_that_it_gets_wrong(serve):
    serve(doubles.build("hub-flash-attn4"), host=H100, build="torch-cuda", version="v0")
    assert refusal("fa4-hub", softcap=2.0, grad=True) == {"unsupported-softcap"}


def test_fa2s_cpu_build_refuses_what_it_would_ignore(serve):
    serve(doubles.build("hub-flash-attn2"), build="torch213-cxx11-cpu-x86_64-linux")
    inputs = comparing.tensors(dtype=torch.bfloat16)
    assert comparing.assert_matches("fa2-hub", *inputs, lse=False).provider == "fa2-hub"
    codes = refusal("fa2-hub", softcap=2.0, return_lse=True)
    assert codes == {"unsupported-softcap", "unsupported-lse"}


def test_a_build_that_fails_in_gqa_training_names_v2_and_serves_the_rest(serve):
    def fail(gradient):  # in the words of torch's stable headers
        raise RuntimeError(
            'torch_call_dispatcher( "aten::sum", "IntList_out", stack.data(), TORCH_ABI_VERSION) '
            "API call failed at /include/torch/csrc/stable/ops.h, line 900"
        )

    def faulty(function):
        @functools.wraps(function)
        def call(q, k, *more, **options):
            result = function(q, k, *more, **options)
            out = result[0] if isinstance(result, tuple) else result
            if out.requires_grad and q.shape[-2] != k.shape[-2]:
                out.register_hook(fail)
            return result

        return call

    module = doubles.build("hub-flash-attn2")
    for name in (doubles.DENSE, doubles.VARLEN):
        setattr(module, name, faulty(getattr(module, name)))
    serve(module, host=H100, version="v3")
    q, k, v = comparing.tensors(dtype=torch.bfloat16)
    assert q.shape[-2] != k.shape[-2]
    with pytest.raises(hotshoe.UnavailableError) as caught:
        hotshoe.attention(q.clone().requires_grad_(), k, v, backend="fa2-hub")
    (reason,) = caught.value.reasons
    assert reason.code == "hub-gqa-backward"
    assert "hub:kernels-community/flash-attn2@v2" in reason.fix
    assert comparing.assert_matches("fa2-hub", q, k, v).provider == "fa2-hub"
    ungrouped = q[:, :, : k.shape[-2]].clone()
    assert (
        comparing.assert_matches("fa2-hub", ungrouped, k, v, gradients=True).provider == "fa2-hub"
    )


def test_a_cuda_build_never_gets_cpu_tensors(serve):
    serve(doubles.build("hub-flash-attn2"))
    assert "unsupported-device" in refusal("fa2-hub")


def test_a_missing_build_raises_as_soon_as_it_is_selected(serve):
    serve("hub-client-too-old")
    layer = torch.nn.TransformerEncoderLayer(16, 2)
    for select in (hotshoe.use, hotshoe.require, lambda name: hotshoe.attach(layer, name)):
        with pytest.raises(hotshoe.UnavailableError, match="hub-client-too-old"):
            select("fa3-hub")


@pytest.mark.parametrize("code", ["hub-unreachable", "hub-not-found", "hub-build-damaged"])
def test_a_failure_that_can_be_mended_before_any_import_is_not_remembered(serve, code):
    serve(code, doubles.build("hub-flash-attn3"), build="torch-cpu")
    with pytest.raises(hotshoe.UnavailableError):
        hotshoe.require("fa3-hub")
    assert hotshoe.require("fa3-hub") == hotshoe.require("fa3-hub") == "fa3-hub"


@pytest.mark.parametrize("host", [Host(), A100, H100, B200])
def test_auto_and_the_families_never_reach_the_hub(host):
    assert {it.remote for it in names.candidates("auto,fa2,fa3,fa4", host)} == {False}


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("FLASH_ATTN_HUB", "fa2-hub"),
        ("flash_varlen_hub", "fa2-hub"),
        ("FLASH_ATTN_3_HUB", "fa3-hub"),
        ("_flash_3_varlen_hub", "fa3-hub"),
        ("flash_4_hub", "fa4-hub"),
        ("kernels-community/vllm-flash-attn3", "fa3-hub-vllm"),
        ("HUB:My_Org/Kernel@V01", "hub:My_Org/Kernel@v1"),
        ("hub:a/b@43F0BD26", "hub:a/b@43f0bd26"),
    ],
)
def test_spellings(spelling, name):
    assert names.parse(spelling) == (name,)


@pytest.mark.parametrize("target", ["a/b", "a/b@main", "b@v1", "../b@v1", "a/b/c@v1", "a--b/c@v1"])
def test_a_malformed_name_shows_the_right_form(target):
    with pytest.raises(hotshoe.InputError, match="hub:org/name@v1"):
        hotshoe.use(f"hub:{target}")


@pytest.mark.parametrize("seconds", ["soon", "0", "nan", "inf"])
def test_a_malformed_time_limit_is_the_callers_error(monkeypatch, seconds):
    monkeypatch.setenv("HOTSHOE_HUB_TIMEOUT", seconds)
    with pytest.raises(hotshoe.InputError, match="HOTSHOE_HUB_TIMEOUT"):
        deadline.timeout()


def test_malformed_local_kernels_are_the_callers_error(monkeypatch):
    monkeypatch.setenv("LOCAL_KERNELS", "/a/path")
    monkeypatch.setattr(loading._Load, "_import_client", lambda self: None)
    with pytest.raises(hotshoe.InputError, match="org/name=path"):
        loading.load(Source("a/b", ("v1",)))


@pytest.mark.parametrize(
    ("client", "code"), [(None, "not-installed"), ("0.12.3", "hub-client-too-old")]
)
def test_a_missing_client_is_installed_within_transformers_range(monkeypatch, client, code):
    versions = {"transformers": Version("5.17.0")} | (
        {"kernels": Version(client)} if client else {}
    )
    monkeypatch.setattr(
        compatibility, "installed_stack", lambda: compatibility.Stack(versions, complete=True)
    )
    with pytest.raises(hotshoe.UnavailableError) as caught:
        loading.load(Source("a/b", ("v1",)))
    assert [(it.code, it.fix) for it in caught.value.reasons] == [
        (code, "pip install kernels==0.16.2")
    ]


@pytest.mark.parametrize(
    ("client", "backend", "build", "codes", "words"),
    [
        ("0.16.1", ("cuda", (13, 0)), "torch-2.13-cuda-13.0-cpython-3.10-abi3-x86_64-linux",
         ["hub-client-too-old"], "is 0.19.1"),
        ("0.16.1", ("rocm", (7, 2)), "torch213-cxx11-rocm71-x86_64-linux",
         ["hub-client-too-old"], "is 0.17.3"),
        ("0.20.0", ("cuda", (12, 8)), CUDA,
         ["hub-variant-missing", "hub-client-unknown"], "the build is for CUDA 13.0"),
    ],
)  # fmt: skip
def test_a_missing_build_names_the_lowest_client_or_flags_an_unknown_one(
    client, backend, build, codes, words
):
    stack = compatibility.Stack({"kernels": Version(client)})
    target = Target((2, 13), Backend(*backend))
    reasons = explain_no_build(Source("a/b", ("v1",)), {"v1": [build]}, target, stack)
    assert [reason.code for reason in reasons] == codes
    assert words in reasons[0].message
