"""The check that every foreign kernel passes before it serves a kind of call."""

import math

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import doubles
import hotshoe
import oracle
from comparing import assert_matches, codes, tensors
from hotshoe.conformance import cases, first_use
from hotshoe.core.options import OPTIONS
from hotshoe.core.request import Request
from hotshoe.providers.registry import PROVIDERS
from machines import H100

EVERYTHING = dict(causal=True, window_size=(512, 0), softcap=50.0, return_lse=True)
CASES = 5  # of a plain check: tiny, on views, long, and decoding from two kinds of cache
ON_A_RADEON = "[AOTriton] Accelerated SDPA only supports MI200/MI300X/Navi31 GPUs"
ONLY_HALVES = "FlashAttention only support fp16 and bf16 data type"
ONLY_AMPERE = "FlashAttention only supports Ampere GPUs or newer."
LIES = {
    "sinks": (dict(ignores=("sinks",)), {"wrong-sinks"}),
    "softcap": (dict(ignores=("softcap",)), {"wrong-softcap"}),
    "window": (dict(ignores=("window_size",)), {"wrong-window"}),
    "scale": (dict(ignores=("softmax_scale",)), {"wrong-softmax-scale"}),
    "base-2 LSE": (dict(lse_base=2), {"wrong-lse"}),
    "transposed LSE": (dict(lse_layout="transposed"), {"wrong-lse"}),
}


@pytest.fixture
def vendor(monkeypatch):
    module = doubles.build(doubles.FA4)
    doubles.install(monkeypatch, "vendor", module)
    return module


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("lie", LIES)
def test_a_lie_is_caught_and_named(monkeypatch, lie, packed, dtype):
    """The caller's own values would hide most: no score nears 50, and no sequence 512."""
    habits, expected = LIES[lie]
    backend = doubles.install(monkeypatch, "vendor", doubles.build(doubles.FA4, **habits))
    options = dict(**EVERYTHING, softmax_scale=0.25, sinks=torch.full((4,), -30.0), backend=backend)
    run = hotshoe.varlen_attention if packed else hotshoe.attention
    inputs = [*tensors((4,), (4,), dtype=dtype), [0, 4]] if packed else tensors(dtype=dtype)
    with pytest.raises(hotshoe.ConformanceError) as caught:
        run(*inputs, **options)
    assert codes(caught) == expected


@pytest.mark.parametrize("habits", [dict(top_left=True), dict(ignores=("causal",))])
def test_wrong_causality_is_caught_on_a_square_call(monkeypatch, habits):
    backend = doubles.install(monkeypatch, "vendor", doubles.build(**habits))
    inputs = tensors((2, 5), (2, 5), dtype=torch.bfloat16)
    with pytest.raises(hotshoe.ConformanceError, match="causal=True") as caught:
        hotshoe.attention(*inputs, causal=True, softcap=1.0, backend=backend)
    assert codes(caught) == {"wrong-causal"}
    assert_matches(backend, *inputs, softcap=1.0)


def _never_causal(given):
    return {**given, "causal": False}


def _zero_is_off(given):
    return {**given, "window_size": tuple(side or None for side in given["window_size"])}


def _window_or_nothing(given):
    return given if given["window_size"] != (None, None) else {**given, "v": -given["v"]}


def _square_is_not_causal(given):
    return _never_causal(given) if given["q"].shape[1] == given["k"].shape[1] else given


@pytest.mark.parametrize(
    ("lie", "options"),
    [
        (_never_causal, dict(window_size=(-1, 0))),
        (_never_causal, dict(window_size=(512, 0))),
        (_zero_is_off, dict(window_size=(2, 0))),
        (_zero_is_off, dict(window_size=(0, 2))),
        (_window_or_nothing, dict(window_size=(512, 512))),
        (
            _window_or_nothing,
            dict(window_size=(512, 0), causal=True, key_mask=torch.ones(2, 5) > 0),
        ),
        (_square_is_not_causal, dict(causal=True)),
    ],
)
def test_every_path_that_lengths_can_pick_is_tried(vendor, lie, options):
    attend = vendor._attend
    vendor._attend = lambda function, given: attend(function, lie(given))
    inputs = tensors((2, 5), (2, 5))
    with pytest.raises(hotshoe.ConformanceError):
        hotshoe.attention(*inputs, backend="import:vendor", **options)
    assert hotshoe.explain(*inputs, backend="import:vendor", **options).provider is None


@pytest.mark.parametrize("packed", [False, True])
def test_so_is_decoding_with_grouped_heads(vendor, packed):
    def mixing_up_heads(function, given):
        q = given["q"]
        decodes = given.get("max_seqlen_q", q.shape[1]) == 1 and q.shape[-2] > given["k"].shape[-2]
        return attend(function, {**given, "q": q.flip(-2) if decodes else q})

    attend, vendor._attend = vendor._attend, mixing_up_heads
    run = hotshoe.varlen_attention if packed else hotshoe.attention
    inputs = [*tensors((2,), (9,)), [0, 1, 2], [0, 4, 9]] if packed else tensors((2, 1))
    with pytest.raises(hotshoe.ConformanceError, match="wrong-gqa"):
        run(*inputs, backend="import:vendor")


@pytest.mark.parametrize("window", [(1, -1), (1, 4), (-1, 4)])
@pytest.mark.parametrize("varlen", [False, True])
def test_so_is_a_window_over_more_queries_than_keys(monkeypatch, window, varlen):
    """The dense function has FlashAttention 2's fault, and the way around it is absent or lies."""
    module = doubles.build(varlen=False)
    if varlen:
        module.flash_attn_varlen_func = doubles.build(top_left=True).flash_attn_varlen_func
    backend = doubles.install(monkeypatch, "vendor", module)
    with pytest.raises(hotshoe.ConformanceError, match="wrong-window"):
        hotshoe.attention(*tensors((2, 12), (2, 3)), window_size=window, backend=backend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("left_out", ["inner", "outer", "both"])
def test_a_softcap_needs_both_of_its_factors(vendor, left_out, dtype):
    def careless(function, given):
        cap, scale = given["softcap"], given["softmax_scale"]
        faults = dict(inner=(cap, scale * cap), outer=(1, scale / cap), both=(1, scale))
        cap, scale = faults[left_out]
        return attend(function, {**given, "softcap": cap, "softmax_scale": scale})

    attend = vendor._attend
    vendor._attend = lambda name, given: (careless if given["softcap"] else attend)(name, given)
    with pytest.raises(hotshoe.ConformanceError, match="wrong-softcap"):
        hotshoe.attention(*tensors(dtype=dtype), softcap=30.0, backend="import:vendor")


def test_a_kernel_that_overwrites_an_input_never_sees_a_real_one(monkeypatch):
    backend = doubles.install(monkeypatch, "vendor", doubles.build(overwrites_k=True))
    q, k, v = tensors()
    before = k.clone()
    with pytest.raises(hotshoe.ConformanceError, match="an input"):
        hotshoe.attention(q, k, v, backend=backend)
    assert torch.equal(k, before)


@pytest.mark.parametrize("backend", ["auto", "fa3", ["fa3-standalone", "reference"]])
def test_no_fallback_hides_a_wrong_answer(monkeypatch, backend):
    module = doubles.install_as(monkeypatch, "fa3-standalone", ignores=("softcap",))
    doubles.pretend(monkeypatch, H100)
    launches = []
    for _ in range(2):
        with pytest.raises(hotshoe.ConformanceError, match=r"fa3-standalone.*softcap"):
            hotshoe.attention(*tensors(dtype=torch.float16), softcap=30.0, backend=backend)
        launches.append(len(module.calls))
    assert launches[0] == launches[1]
    plan = hotshoe.explain(*tensors(dtype=torch.float16), softcap=30.0, backend=backend)
    assert (plan.provider, plan.reasons[-1].code) == (None, "wrong-softcap")


@pytest.mark.parametrize(
    ("release", "options", "code"),
    [
        ("fa3-beta-output-only", dict(return_lse=True), "unsupported-lse"),
        ("hub-metal-flash-sdpa", dict(window_size=(2, 0), causal=True), "unsupported-window"),
        ("vllm-0.35.0", {}, "unsupported-gradients"),
    ],
)
def test_an_honest_refusal_lets_a_list_go_on(monkeypatch, release, options, code):
    backend = doubles.install(monkeypatch, "vendor", doubles.build(release))
    q, k, v = tensors()
    q.requires_grad_(not options)
    assert hotshoe.explain(q, k, v, backend=backend, **options).provider == backend
    with pytest.raises(hotshoe.UnsupportedError) as caught:
        hotshoe.attention(q, k, v, backend=backend, **options)
    assert codes(caught) == {code}
    assert hotshoe.explain(q, k, v, backend=[backend, "cpu"], **options).provider == "cpu"


@pytest.mark.parametrize(
    ("error", "kind", "code"),
    [
        (RuntimeError("no kernel image is available"), "UnavailableError", "gpu-arch-unsupported"),
        (RuntimeError(ON_A_RADEON), "UnavailableError", "gpu-arch-unsupported"),
        (ModuleNotFoundError("No module named 'quack'"), "UnavailableError", "import-failed"),
        (AssertionError("not supported on SM 12.0"), "UnsupportedError", "unsupported-call"),
        (RuntimeError(ONLY_HALVES), "UnsupportedError", "unsupported-call"),
        (RuntimeError(ONLY_AMPERE), "UnavailableError", "gpu-arch-unsupported"),
        (RuntimeError("CUDA error: operation not supported"), "ConformanceError", "wrong-output"),
        (IndexError("out of range"), "ConformanceError", "wrong-output"),
    ],
)
def test_a_kernel_that_raises(vendor, error, kind, code):
    def fail(function, given):
        raise error

    vendor._attend = fail
    with pytest.raises(getattr(hotshoe, kind)) as caught:
        hotshoe.attention(*tensors(), causal=True, backend="import:vendor")
    assert codes(caught) == {code}
    assert caught.value.__cause__ is error


def test_a_feature_that_was_compiled_out_and_listed_nowhere(monkeypatch):
    def without_windows(function, given):
        if given["window_size"] != (-1, -1):
            raise RuntimeError("This flash attention build does not support local attention.")
        return attend(function, given)

    module = doubles.install_as(monkeypatch, "fa3-standalone")
    attend, module._attend = module._attend, without_windows
    doubles.install_as(monkeypatch, "fa2-standalone")
    doubles.pretend(monkeypatch, H100)
    inputs, options = tensors(dtype=torch.float16), dict(window_size=(2, 1), softcap=2.0)
    with pytest.raises(hotshoe.UnsupportedError, match="local attention") as caught:
        hotshoe.attention(*inputs, backend="fa3-standalone", **options)
    assert codes(caught) == {"unsupported-window"}
    assert assert_matches("auto", *inputs, **options).provider == "fa2-standalone"


def test_a_compiler_that_fails_is_no_wrong_answer(vendor):
    def broken_compiler(graph, inputs):
        raise RuntimeError("Failed to find C compiler")

    kernel = torch.compile(lambda q: q + 1, backend=broken_compiler)
    vendor._attend = lambda function, given: kernel(given["q"])
    with pytest.raises(hotshoe.UnavailableError, match="C compiler") as caught:
        hotshoe.attention(*tensors(), backend="import:vendor")
    assert codes(caught) == {"compile-failed"}
    assert assert_matches("import:vendor,cpu", *tensors(), lse=False).provider == "cpu"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("size", [3, 64, 512])
@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (7, 1), (128, 1), (96, 8)])
def test_a_sound_kernel_passes_with_room_to_spare(dtype, size, heads, kv_heads):
    options = dict(softmax_scale=1.0, return_lse=True, gradients=True)
    request = Request("cpu", dtype, heads, kv_heads, size, size, **options)
    kernel = PROVIDERS["torch-flash"].load()
    variants = cases.first_use_cases(kernel, request)
    for variant in variants if heads < 100 else [(cases.reduced(request),)]:
        for measure in first_use.measure(kernel, *variant):
            assert measure.error < measure.tolerance / 2, variant


def _longest(given, side):
    return given.get(f"max_seqlen_{side}") or given[side].shape[1]


def _zeroed_values(given, keys):
    v = given["v"].clone()
    start = 0 if v.ndim == 4 else given["cu_seqlens_k"][:-1]
    position = torch.arange(v.shape[-3])
    if v.ndim == 3:
        position = position - start[torch.searchsorted(start, position, right=True) - 1]
    v[..., keys(position), :, :] = 0
    return {**given, "v": v}


def _drops_keys_past_256(given):
    return _zeroed_values(given, lambda key: key >= 256)


def _drops_the_last_of_many_keys(given):
    return _zeroed_values(given, lambda key: (key == _longest(given, "k") - 1) & (key > 256))


def _loses_a_split_in_decoding(given):
    return _zeroed_values(given, lambda key: (key >= 768) & (_longest(given, "q") == 1))


def _misreads_queries_past_256(given):
    q = given["q"].clone()
    q[..., 256:, :, :] = 0
    return {**given, "q": q}


def _ignores_the_strides_of(name):
    def lie(given):
        tensor = given[name]
        return {**given, name: tensor.as_strided(tensor.shape, tensor.contiguous().stride())}

    return lie


def _reads_v_with_the_strides_of_k(given):
    differ = given["k"].stride() != given["v"].stride()
    return {**given, "v": given["v"].flip(-1) if differ else given["v"]}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("options", [{}, dict(causal=True, window_size=(4096, 0))], ids=str)
@pytest.mark.parametrize(
    "lie",
    [
        *(_drops_keys_past_256, _drops_the_last_of_many_keys, _loses_a_split_in_decoding),
        _misreads_queries_past_256,
        *(*map(_ignores_the_strides_of, "qkv"), _reads_v_with_the_strides_of_k),
    ],
)
def test_a_fault_that_needs_many_keys_or_a_view_is_caught(vendor, lie, options, packed):
    attend = vendor._attend
    vendor._attend = lambda function, given: attend(function, lie(given))
    run = hotshoe.varlen_attention if packed else hotshoe.attention
    half = dict(size=64, dtype=torch.bfloat16)
    inputs = [*tensors((4,), (4,), **half), [0, 4]] if packed else tensors(**half)
    with pytest.raises(hotshoe.ConformanceError, match=r"strided views with \d+ keys"):
        run(*inputs, backend="import:vendor", **options)


def test_so_is_a_gradient_that_is_wrong_for_later_heads_of_many_keys(vendor):
    def lie(function, given):
        v = given["v"].clone()
        v[:, 256:, 1:] = v[:, 256:, 1:].detach()
        return attend(function, {**given, "v": v})

    attend, vendor._attend = vendor._attend, lie
    inputs = [tensor.requires_grad_() for tensor in tensors(heads=32, kv_heads=8)]
    with pytest.raises(hotshoe.ConformanceError, match="d_v is off"):
        hotshoe.attention(*inputs, backend="import:vendor")


def test_so_is_a_fault_of_padded_keys_that_are_read_in_place(vendor):
    """Sorting zeroes the keys in front of each sequence, which would hide this fault."""

    def lie(function, given):
        out, *others = attend(function, given)
        has_fillers = len(given.get("cu_seqlens_k", ())) > 3
        return out + has_fillers * given["v"][0].mean(), *others

    attend, vendor._attend = vendor._attend, lie
    key_mask = torch.ones(2, 9, dtype=torch.bool)
    key_mask[0, :3] = False
    with pytest.raises(hotshoe.ConformanceError):
        hotshoe.attention(*tensors(), key_mask=key_mask, return_lse=True, backend="import:vendor")


def test_so_is_a_fault_of_packs_whose_q_and_k_share_their_offsets(vendor):
    def lie(function, given):
        is_shared = given["cu_seqlens_q"] is given["cu_seqlens_k"]
        return attend(function, _never_causal(given) if is_shared else given)

    attend, vendor._attend = vendor._attend, lie
    with pytest.raises(hotshoe.ConformanceError, match="wrong-causal"):
        hotshoe.varlen_attention(*tensors((4,), (4,)), [0, 4], causal=True, backend="import:vendor")


def test_tf32_rounds_the_scores_and_so_the_lse(vendor, monkeypatch):
    def truncated(function, given):
        q, k = (
            (given[it].contiguous().view(torch.int32) & -(2**13)).view(torch.float32) for it in "qk"
        )
        return attend(function, {**given, "q": q, "k": k})

    attend, vendor._attend = vendor._attend, truncated
    options = dict(softmax_scale=1.0, return_lse=True, backend="import:vendor")
    with pytest.raises(hotshoe.ConformanceError):
        hotshoe.attention(*tensors(size=64), **options)
    doubles.install(monkeypatch, "vendor", vendor)
    torch.set_float32_matmul_precision("high")
    try:
        assert hotshoe.attention(*tensors(size=64), **options)[1].isfinite().all()
    finally:
        torch.set_float32_matmul_precision("highest")


def test_auto_goes_on_past_a_kernel_that_raised_and_a_name_tries_it_again(monkeypatch):
    def fail(function, given):
        raise RuntimeError("cuDNN Frontend error: No execution plans support the graph.")

    module = doubles.install_as(monkeypatch, "fa3-standalone")
    doubles.install_as(monkeypatch, "fa2-standalone")
    doubles.pretend(monkeypatch, H100)
    working, module._attend = module._attend, fail
    inputs = tensors(dtype=torch.float16)
    with pytest.warns(hotshoe.FallbackWarning, match="fa3-standalone.*No execution plans"):
        assert assert_matches("auto", *inputs, lse=False).provider == "fa2-standalone"
    (reason,) = hotshoe.explain(*inputs).rejected["fa3-standalone"]
    assert reason.code == "first-use-crash"
    with pytest.raises(hotshoe.ConformanceError, match="No execution plans"):
        hotshoe.attention(*inputs, backend="fa3-standalone,auto")
    module._attend = working
    assert assert_matches("fa3", *inputs, lse=False).provider == "fa3-standalone"


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_running_out_of_memory_is_not_remembered(vendor, error):
    def fail(function, given):
        raise error

    working, vendor._attend = vendor._attend, fail
    with pytest.raises(type(error)):
        hotshoe.attention(*tensors(), backend="import:vendor")
    vendor._attend = working
    assert_matches("import:vendor", *tensors(), lse=False)


def test_it_runs_once_for_each_feature_set_and_leaves_no_trace(vendor):
    attend = vendor._attend
    vendor._attend = lambda *arguments: (torch.rand(1), attend(*arguments))[1]
    inputs = tensors(kv_heads=4)
    hotshoe.explain(*inputs, softcap=5.0, backend="import:vendor")
    assert not vendor.calls
    states = []
    with hotshoe.record() as log:
        for softcap in (5.0, 50.0):
            torch.manual_seed(1)
            hotshoe.attention(*inputs, softcap=softcap, backend="import:vendor")
            states.append(torch.get_rng_state())
    assert len(vendor.calls) == CASES + 2
    assert torch.equal(*states)
    assert [(it.provider, it.calls) for it in log.receipts] == [("import:vendor", 1)] * 2
    hotshoe.attention(*inputs, backend="import:vendor")
    hotshoe.attention(*(tensor.half() for tensor in inputs), backend="import:vendor")
    assert len(vendor.calls) == 3 * CASES + 4


@pytest.mark.parametrize(
    "context",
    [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")],
    ids=["inference", "autocast", "default-device"],
)
def test_the_callers_modes_do_not_reach_it(context):
    inputs = tensors()
    with context(), hotshoe.record() as log:
        out = hotshoe.attention(*inputs, causal=True, backend="torch-flash")
    assert [(it.provider, it.calls) for it in log.receipts] == [("torch-flash", 1)]
    expected, _ = oracle.dense(*inputs, causal=True)
    torch.testing.assert_close(out.double(), expected, atol=3e-2, rtol=0)


def test_it_runs_for_real_under_fake_tensors(monkeypatch):
    backend = doubles.install(monkeypatch, "vendor", doubles.build(top_left=True))
    with FakeTensorMode(), pytest.raises(hotshoe.ConformanceError, match="off by"):
        hotshoe.attention(*tensors(), causal=True, backend=backend)


@pytest.mark.parametrize("how", ["checkpoint", "func.grad"])
def test_first_use_while_gradients_are_being_arranged(how):
    q, k, v = tensors()

    def loss(q):
        return hotshoe.attention(q, k, v, backend="torch-flash").square().sum()

    with hotshoe.record() as log:
        if how == "checkpoint":
            total = checkpoint(loss, q.requires_grad_(), use_reentrant=False)
            (found,) = torch.autograd.grad(total, q)
        else:
            found = torch.func.grad(loss)(q)
    assert [it.provider for it in log.receipts] == ["torch-flash"]
    (expected,) = torch.autograd.grad(oracle.dense(q.requires_grad_(), k, v)[0].square().sum(), q)
    torch.testing.assert_close(found, expected)


def test_under_torch_compile_the_error_keeps_its_type(monkeypatch):
    backend = doubles.install(monkeypatch, "liar", doubles.build(lse_base=math.e * 2))
    compiled = torch.compile(
        lambda *inputs: hotshoe.attention(*inputs, return_lse=True, backend=backend),
        fullgraph=True,
        backend="aot_eager",
    )
    with pytest.raises(hotshoe.ConformanceError, match="wrong-lse"):
        compiled(*tensors())


def test_an_unchecked_call_during_capture_asks_for_a_warm_up(monkeypatch, vendor):
    doubles.pretend(monkeypatch, H100)
    hotshoe.attention(*tensors(), softcap=1.0, backend="import:vendor")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    hotshoe.attention(*tensors(), softcap=2.0, backend="import:vendor")
    with pytest.raises(hotshoe.UnsupportedError, match="warm up"):
        hotshoe.attention(*tensors(), causal=True, backend="import:vendor,reference")


@pytest.mark.parametrize("name", OPTIONS)
def test_every_option_of_the_table_reaches_a_case(name):
    given = {None: "any value", "dtype": "float32", "presence": True, "size": (4, 5)}
    given = given[OPTIONS[name].tensor]
    call = cases.sample_call(cases.plain_request("cpu", **{name: given}))
    assert call.request().options == {name: given}


def test_a_tensor_option_without_sample_values_fails_and_the_kernel_is_not_blamed(
    monkeypatch, vendor
):
    monkeypatch.delitem(cases._SAMPLES, "sinks")
    with pytest.raises(LookupError, match="sinks has no sample values"):
        hotshoe.attention(*tensors(), sinks=torch.zeros(4), backend="import:vendor,reference")
    assert not vendor.calls


def test_a_number_without_a_sample_value_fails_and_the_kernel_is_not_blamed(monkeypatch, vendor):
    monkeypatch.setitem(OPTIONS, "softcap", OPTIONS["softcap"]._replace(sample=None))
    with pytest.raises(LookupError, match="softcap has no sample value"):
        hotshoe.attention(*tensors(), softcap=30, backend="import:vendor,reference")
    assert not vendor.calls
