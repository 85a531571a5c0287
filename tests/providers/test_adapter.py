"""The shared adapter, through `import:` names."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import doubles
import hotshoe
import oracle
from comparing import assert_backward_from_lse, assert_matches, codes, tensors
from hotshoe.providers import imported
from machines import H100, plan_on

OFFSETS = [0, 3, 3, 10, 12], [0, 6, 8, 12, 12]
SIDES = st.sampled_from([-1, -1, 0, 1, 4, 30])


@pytest.fixture
def varlen_only(monkeypatch):
    return doubles.install(monkeypatch, "vendor", doubles.build(dense=False))


@pytest.mark.parametrize("release", doubles.HABITS)
def test_every_release_gives_the_same_answer(monkeypatch, release):
    backend = doubles.install(monkeypatch, "vendor", doubles.build(release))
    lse = release not in ("fa3-beta-output-only", "cute-inside-fa2-2.8.3", "hub-metal-flash-sdpa")
    assert_matches(backend, *tensors((2, 9), (2, 5)), causal=True, lse=lse)
    receipt = assert_matches(backend, *tensors((12,), (12,)), *OFFSETS, causal=True, lse=lse)
    assert (receipt.provider, receipt.calls) == ("import:vendor", 1)


@settings(max_examples=150)
@given(
    data=st.data(),
    queries=st.integers(1, 7),
    keys=st.integers(1, 7),
    causal=st.booleans(),
    window=st.tuples(SIDES, SIDES),
)
def test_a_key_mask_is_exact_or_refused(varlen_only, data, queries, keys, causal, window):
    row = st.lists(st.booleans(), min_size=keys, max_size=keys)
    key_mask = torch.tensor(data.draw(st.lists(row, min_size=2, max_size=2)))
    q, k, v = tensors((2, queries), (2, keys), size=4)
    k[~key_mask] = v[~key_mask] = torch.nan
    options = dict(key_mask=key_mask, causal=causal, window_size=window)
    try:
        assert_matches(varlen_only, q, k, v, gradients=True, **options)
    except hotshoe.UnsupportedError:
        assert causal or window != (-1, -1)
        assert (key_mask.int().diff() < 0).any(), "left padding is always exact"


@pytest.mark.parametrize(
    ("rows", "queries", "options"),
    [
        (["00111111", "11111111", "00000000"], 8, dict(causal=True)),
        (["00111111", "00000011", "11111111"], 8, dict(causal=True, window_size=(2, 0))),
        (["11111000", "00111100", "11111111"], 8, dict(causal=True)),
        (["10101100", "01001111", "11000000"], 3, dict(causal=True)),
        (["10101101", "01000110", "00000000"], 1, dict(causal=True)),
        (["10101101", "01000110", "00000000"], 5, {}),
    ],
    ids=["left", "left-window", "right", "holes-in-the-past", "decoding", "cross-holes"],
)
def test_the_key_masks_that_models_make_all_run(varlen_only, rows, queries, options):
    key_mask = torch.tensor([[int(digit) for digit in row] for row in rows])
    inputs = tensors((3, queries), (3, 8))
    assert_matches(varlen_only, *inputs, key_mask=key_mask, gradients=True, **options)


@pytest.mark.parametrize(
    ("row", "options"), [("110111", dict(causal=True)), ("111100", dict(window_size=(1, 0)))]
)
def test_a_key_mask_that_packing_would_change_is_refused(varlen_only, row, options):
    key_mask = torch.tensor([[int(digit) for digit in row]])
    with pytest.raises(hotshoe.UnsupportedError) as caught:
        hotshoe.attention(
            *tensors((1, 6), (1, 6)), key_mask=key_mask, backend=varlen_only, **options
        )
    assert codes(caught) == {"unsupported-key-mask"}


@pytest.mark.parametrize("sinks", [None, torch.arange(4.0)])
@pytest.mark.parametrize(
    ("queries", "keys"), [((2, 0), (2, 3)), ((2, 3), (2, 0)), ((0, 3), (0, 3))]
)
def test_calls_with_nothing_to_compute(monkeypatch, queries, keys, sinks):
    backend = doubles.install(monkeypatch, "vendor", doubles.build(doubles.FA4))
    assert_matches(backend, *tensors(queries, keys), sinks=sinks, gradients=True)


def test_any_strides(varlen_only):
    q, k, v = tensors(size=32)
    assert_matches(varlen_only, q[..., ::2], k[..., 1:17], v[:1, :, :, :16].expand(2, -1, -1, -1))


def test_a_dense_only_module_refuses_what_needs_packing(monkeypatch):
    backend = doubles.install(monkeypatch, "vendor", doubles.build(varlen=False))
    assert_matches(backend, *tensors(), causal=True)
    with pytest.raises(hotshoe.UnsupportedError) as caught:
        hotshoe.varlen_attention(*tensors((12,), (12,)), *OFFSETS, backend=backend)
    assert codes(caught) == {"unsupported-packed"}


@pytest.mark.parametrize(
    "options", [dict(causal=True), dict(window_size=(-1, 0)), dict(window_size=(512, 0))]
)
def test_a_module_with_a_window_and_no_causal_flag(monkeypatch, options):
    honest = doubles.build().flash_attn_varlen_func

    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, window_size=(-1, -1)):
        return honest(q, k, v, cu_seqlens_q, cu_seqlens_k, len(q), len(k), window_size=window_size)

    module = doubles.module_of(flash_attn_varlen_func=varlen)
    assert_matches(doubles.install(monkeypatch, "vendor", module), *tensors(), lse=False, **options)


def test_a_modules_own_defaults_never_apply(monkeypatch):
    honest = doubles.build().flash_attn_func

    def gemmas(q, k, v, window_size=(20, 20), softcap=50.0):
        return honest(q, k, v, window_size=window_size, softcap=softcap)

    backend = doubles.install(monkeypatch, "vendor", doubles.module_of(flash_attn_func=gemmas))
    q, k, v = tensors((1, 40), (1, 40), dtype=torch.bfloat16)
    assert_matches(backend, 30 * q, k, v, lse=False)


def test_a_gradient_that_is_lost_only_on_long_calls(monkeypatch):
    module = doubles.build(varlen=False)
    honest = module.flash_attn_func

    def dense(q, k, v):
        with torch.set_grad_enabled(q.shape[1] < 30):
            return honest(q, k, v)

    module.flash_attn_func = dense
    backend = doubles.install(monkeypatch, "vendor", module)
    with pytest.raises(hotshoe.UnsupportedError, match="unsupported-gradients"):
        assert_matches(backend, *tensors((2, 40)), lse=False, gradients=True)


def test_lse_comes_from_the_function_that_has_a_flag_for_it(monkeypatch):
    module = doubles.build(doubles.FA3)
    module.flash_attn_func = doubles.build("fa3-beta-output-only").flash_attn_func
    assert_matches(doubles.install(monkeypatch, "vendor", module), *tensors())


def _plain_torch(q, k, v, causal=False):
    """As people write it: in float32, and with NaN for a row that sees no key."""
    scores = torch.einsum("bihd,bjhd->bhij", q.float(), k.float()) * q.shape[-1] ** -0.5
    if causal:
        visible = torch.ones(q.shape[1], k.shape[1]).tril(k.shape[1] - q.shape[1])
        scores = scores + visible.log()
    out = torch.einsum("bhij,bjhd->bihd", scores.softmax(-1), v.float())
    return out.to(q.dtype), scores.logsumexp(-1)


@pytest.fixture
def plain_torch(monkeypatch):
    return doubles.install(monkeypatch, "vendor", doubles.module_of(flash_attn_func=_plain_torch))


def test_a_modules_nan_in_empty_rows_reaches_no_gradient(plain_torch):
    assert_matches(plain_torch, *tensors((2, 9), (2, 5), kv_heads=4), causal=True, gradients=True)


def test_autocast_ends_at_the_inputs(plain_torch):
    inputs = tensors(kv_heads=4, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        _, lse = hotshoe.attention(*inputs, return_lse=True, backend=plain_torch)
    torch.testing.assert_close(lse, oracle.dense(*inputs)[1].float())


def test_a_second_derivative_is_refused(varlen_only):
    q, k, v = tensors()
    out = hotshoe.attention(q.requires_grad_(), k, v, backend=varlen_only)
    with pytest.raises(hotshoe.UnsupportedError, match="unsupported-second-gradients"):
        torch.autograd.grad(out.sum(), q, create_graph=True)


@pytest.mark.parametrize(
    "options",
    [
        dict(softcap=2.0),
        dict(causal=True, window_size=(2, 0)),
        dict(key_mask=torch.tensor([[1, 0, 1, 1, 0, 1], [0, 0, 0, 1, 1, 0]]).bool()),
    ],
)
def test_a_backward_pass_from_the_callers_lse(monkeypatch, options):
    def backward(
        dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q,
        max_seqlen_k, dropout_p, softmax_scale, causal, window_size, softcap, deterministic,
    ):  # fmt: skip
        doubles.differentiate(
            doubles.FA2, dout, q, k, v, out, softmax_lse, (dq, dk, dv),
            cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
            softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap,
        )  # fmt: skip

    inputs, module = tensors((2, 9), (2, 6)), doubles.build()
    backend = doubles.install(monkeypatch, "vendor", module)
    with pytest.raises(hotshoe.UnsupportedError, match="unsupported-external-backward"):
        assert_backward_from_lse(backend, *inputs, **options)
    module._flash_attn_varlen_backward = backward
    assert_backward_from_lse(doubles.install(monkeypatch, "vendor", module), *inputs, **options)


@pytest.mark.parametrize(
    ("provider", "release", "fields", "code"),
    [
        ("fa2-standalone", "fa2-2.5.9.post1", {}, "unsupported-external-backward"),
        ("fa3-standalone", doubles.FA3, dict(deterministic=True), "unsupported-deterministic"),
    ],
    ids=["padded-lse", "no-deterministic-parameter"],
)
def test_a_backward_pass_that_would_lose_something(monkeypatch, provider, release, fields, code):
    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k): ...

    def backward(
        dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q,
        max_seqlen_k, softmax_scale, causal, window_size,
    ): ...  # fmt: skip

    module = doubles.install_as(monkeypatch, provider, release, dense=False)
    module.flash_attn_varlen_func, module._flash_attn_varlen_backward = varlen, backward
    plan = plan_on(H100, provider, external_backward=True, **fields)
    assert {reason.code for reason in plan.reasons} == {code}


@pytest.fixture(params=["traced", "in an op"])
def either_way(request, monkeypatch):
    """The two ways in which a module's functions get into a compiled graph."""
    dialect = replace(imported.UNKNOWN, traceable=request.param == "traced")
    monkeypatch.setattr(imported, "UNKNOWN", dialect)
    torch.compiler.reset()


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("release", [doubles.FA2, "fa2-2.5.9.post1"])
def test_packs_of_changing_lengths_under_torch_compile(monkeypatch, release):
    backend = doubles.install(monkeypatch, f"vendor{len(release)}", doubles.build(release))
    run = torch.compile(
        lambda *inputs, **given: hotshoe.varlen_attention(*inputs, **given),
        fullgraph=True,
        dynamic=True,
        backend="eager",
    )
    for offsets in (OFFSETS, ([0, 20, 21], [0, 3, 7])):
        inputs = tensors(*(side[-1:] for side in offsets))
        assert_matches(backend, *inputs, *map(torch.tensor, offsets), run=run, window_size=(2, -1))


@pytest.mark.usefixtures("either_way")
def test_one_graph_under_torch_compile(varlen_only):
    compiled = torch.compile(hotshoe.attention, fullgraph=True, backend="aot_eager")
    key_mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]]).bool()
    inputs = tensors((2, 6), (2, 6))
    options = dict(key_mask=key_mask, causal=True)
    assert_matches(varlen_only, *inputs, run=compiled, gradients=True, **options)

    q = inputs[0].requires_grad_()
    _, lse = compiled(*inputs, backend=varlen_only, return_lse=True, **options)
    torch.testing.assert_close(lse.double(), oracle.dense(*inputs, **options)[1], atol=1e-5, rtol=0)
    with pytest.raises(hotshoe.UnsupportedError, match="unsupported-lse-gradients"):
        torch.autograd.grad(lse[1].sum(), q)
    key_mask[1, 1] = False
    with pytest.raises(hotshoe.UnsupportedError, match="unsupported-key-mask"):
        compiled(*inputs, backend=varlen_only, return_lse=True, **options)
