"""The attention functions of both generations against the oracle, with their gradients."""

import collections
import inspect
import warnings
from itertools import pairwise
from unittest import mock

import numpy
import pytest
import torch

import doubles
import flash_oracle
import hotshoe
import oracle
from comparing import codes, tensors
from flash_oracle import as_fa2, assert_close, assert_same_gradients, int32
from hotshoe.compat import _calls
from hotshoe.compat import flash_attn_interface as fa3
from hotshoe.compat.flash_attn import bert_padding
from hotshoe.compat.flash_attn import flash_attn_interface as fa2
from hotshoe.core.options import OPTIONS

SLOPES = torch.tensor([[0.5, 0.25, 0.1, 0.02], [0.3, 0.7, 0.0, 0.2], [0.9, 0.05, 0.4, 0.6]])
SHARED = [
    {},
    dict(causal=True),
    dict(window_size=(2, 1), softmax_scale=0.4),
    dict(causal=True, window_size=(3, -1), softcap=1.5),
]
CASES = [
    *((module, options) for module in (fa2, fa3) for options in SHARED),
    (fa2, dict(alibi_slopes=SLOPES[0], causal=True)),
    (fa2, dict(alibi_slopes=SLOPES, softcap=2.0)),
    (fa3, dict(attention_chunk=3)),
    (fa3, dict(attention_chunk=4, causal=True)),
]
CU_Q, CU_K = int32(0, 5, 5, 12), int32(0, 8, 10, 14)  # the last has more queries than keys
each_case = pytest.mark.parametrize(("module", "options"), CASES)


def leaves(*arguments, **options):
    return [tensor.requires_grad_() for tensor in tensors(*arguments, **options)]


def spans(offsets):
    return list(pairwise(offsets.tolist()))


def assert_result(module, result, expected, inputs):
    out, lse, *rest = result
    assert [it.numel() for it in rest] == ([0] if module is fa2 else [])
    assert (out.dtype, lse.dtype) == (inputs[0].dtype, torch.float32)
    assert_close(out, expected[0])
    assert_close(lse, as_fa2(expected[1]) if module is fa2 else expected[1], out.dtype)
    assert_same_gradients(out, expected[0], inputs)


@pytest.mark.parametrize(("module", "release"), [(fa2, doubles.FA2), (fa3, "fa3-fwd-0.0.3")])
def test_signatures_equal_the_recorded_ones(module, release):
    for function in doubles.RELEASES[release]["functions"]:
        ours = inspect.signature(getattr(module, function["function"])).parameters.values()
        written = [it.name + ("" if it.default is it.empty else f"={it.default}") for it in ours]
        assert written == function["params"]


ATTENTION_FUNCTIONS = [
    pytest.param(function, id=f"{generation}-{name}")
    for generation, module in dict(fa2=fa2, fa3=fa3).items()
    for name, function in vars(module).items()
    if name.startswith(("flash_attn_", "_flash_attn_")) and name != "flash_attn_combine"
]


@pytest.mark.parametrize("function", ATTENTION_FUNCTIONS)
def test_every_option_of_the_table_in_a_signature_is_passed_on(function):
    parameters = inspect.signature(function).parameters
    tokens = (3,) if "varlen" in function.__name__ else (1, 3)
    x, qkv = torch.ones(*tokens, 2, 8), torch.ones(*tokens, 3, 2, 8)
    options = dict(
        causal=True, softmax_scale=0.3, window_size=(2, 1), softcap=1.5,
        deterministic=True, return_lse=True, dropout_p=0.25, alibi_slopes=torch.ones(2),
    )  # fmt: skip
    if function.__name__.endswith(("_forward", "_backward")):
        del options["dropout_p"]  # these refuse it
    spellings = dict(
        is_causal="causal", window_size_left="window_size",
        return_attn_probs="return_lse", return_softmax_lse="return_lse",
    )  # fmt: skip
    known = dict(options, is_causal=True, return_attn_probs=True, return_softmax_lse=True)
    known |= dict(window_size_left=2, window_size_right=1, qkv=qkv, kv=qkv[..., 1:, :, :])
    known |= dict.fromkeys(("q", "k", "v", "k_cache", "v_cache"), x)
    if len(tokens) == 1:
        known |= dict.fromkeys(("cu_seqlens", "cu_seqlens_q", "cu_seqlens_k"), int32(0, 3))
    given = {
        n: known.get(n) for n, it in parameters.items() if n in known or it.default is it.empty
    }
    with (
        mock.patch.object(_calls, "checked_call", side_effect=InterruptedError) as received,
        mock.patch.object(_calls, "unmasked_call", wraps=_calls.unmasked_call) as unmasked,
        pytest.raises(InterruptedError),
    ):
        function(**given)
    assert unmasked.call_args.args[3].alibi_slopes is given.get("alibi_slopes")
    expected = {spellings.get(name, name) for name in parameters} & OPTIONS.keys()
    expected -= {"alibi_slopes", *{"dropout_p"} - options.keys()}
    expected |= {"return_lse"} if function.__name__.endswith("_forward") else set()
    assert received.call_args.kwargs == {name: options[name] for name in expected}


@each_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("lengths", [(5, 9), (7, 3)])
def test_dense(module, options, dtype, lengths):
    inputs = leaves((3, lengths[0]), (3, lengths[1]), dtype=dtype)
    result = module.flash_attn_func(*inputs, return_attn_probs=True, **options)
    assert_result(module, result, flash_oracle.batch(*inputs, **options), inputs)
    assert torch.equal(module.flash_attn_func(*inputs, **options), result[0])


@each_case
@pytest.mark.parametrize("padding", [(0, 0), (17, 0), (2, 3)])
def test_varlen_with_trailing_padding(module, options, padding):
    q, k, v = tensors((12 + padding[0],), (14 + padding[1],))
    q[12:], k[14:], v[14:] = torch.nan, torch.nan, torch.nan
    inputs = [it.requires_grad_() for it in (q, k, v)]
    result = module.flash_attn_varlen_func(
        *inputs, CU_Q, CU_K, 7, 8, return_attn_probs=True, **options
    )
    expected = flash_oracle.spans(*inputs, spans(CU_Q), spans(CU_K), **options)
    assert_result(module, result, expected, inputs)


@pytest.mark.parametrize("backend", ["reference", "torch-sdpa", "import:vendor"])
def test_on_other_providers(backend, monkeypatch):
    doubles.install(monkeypatch, "vendor", doubles.build())
    inputs = leaves((15,), (16,), dtype=torch.float16)
    with hotshoe.use(backend), hotshoe.record() as log:
        out = fa3.flash_attn_varlen_func(*inputs, CU_Q, CU_K, 7, 8, int32(4, 0, 6), causal=True)
    expected, _ = flash_oracle.spans(*inputs, [(0, 4), (5, 5), (5, 11)], spans(CU_K), causal=True)
    assert_close(out, expected)
    assert_same_gradients(out, expected, inputs)
    assert [(it.provider, it.calls) for it in log.receipts] == [(backend, 1)]


def test_stacked_inputs():
    options = dict(causal=True, window_size=(3, 0), softmax_scale=0.3, softcap=2.0)
    flags = dict(return_attn_probs=True, **options)
    qkv = torch.randn(2, 6, 3, 4, 16, requires_grad=True)
    q, kv = qkv[:, :, 0], qkv[:, :, 1:]
    for module in (fa2, fa3):
        result = module.flash_attn_qkvpacked_func(qkv, **flags)
        assert_result(module, result, flash_oracle.batch(*qkv.unbind(2), **options), [qkv])
    flags["alibi_slopes"] = options["alibi_slopes"] = SLOPES[1]
    result = fa2.flash_attn_kvpacked_func(q, kv, **flags)
    assert_result(fa2, result, flash_oracle.batch(*qkv.unbind(2), **options), [qkv])

    qkv = torch.randn(14, 3, 4, 16, requires_grad=True)
    result = fa2.flash_attn_varlen_qkvpacked_func(qkv, CU_K, 8, **flags)
    expected = flash_oracle.spans(*qkv.unbind(1), spans(CU_K), spans(CU_K), **options)
    assert_result(fa2, result, expected, [qkv])
    result = fa2.flash_attn_varlen_kvpacked_func(qkv[:, 0], qkv[:, 1:], CU_Q, CU_K, 7, 8, **flags)
    expected = flash_oracle.spans(*qkv.unbind(1), spans(CU_Q), spans(CU_K), **options)
    assert_result(fa2, result, expected, [qkv])


def test_fa3_takes_grouped_heads_in_one_tensor():
    qkv = torch.randn(2, 6, 8, 16, requires_grad=True)
    result = fa3.flash_attn_qkvpacked_func(qkv, num_heads_q=4, return_attn_probs=True)
    assert_result(fa3, result, flash_oracle.batch(*qkv.split([4, 2, 2], 2)), [qkv])


@pytest.mark.parametrize("options", [dict(causal=True), dict(attention_chunk=2)])
def test_seqused(options):
    inputs = leaves((13,), (14,))
    used = int32(3, 0, 7), int32(6, 2, 1)
    result = fa3.flash_attn_varlen_func(
        *inputs, CU_Q, CU_K, 7, 8, *used, return_attn_probs=True, **options
    )
    where = [(0, 3), (5, 5), (5, 12)], [(0, 6), (8, 10), (10, 11)]
    assert_result(fa3, result, flash_oracle.spans(*inputs, *where, **options), inputs)

    inputs = leaves((3, 4), (3, 7))  # without offsets, a side is a padded batch
    result = fa3.flash_attn_varlen_func(
        *inputs, None, None, None, None, None, used[1], return_attn_probs=True, **options
    )
    expected = flash_oracle.batch(*inputs, [(0, 6), (0, 2), (0, 1)], **options)
    assert_result(fa3, result, expected, inputs)


def test_qv():
    q, k, _ = leaves((2, 5), (2, 9))
    v, qv = (torch.randn(*shape, 24, requires_grad=True) for shape in ((2, 9, 2), (2, 5, 4)))
    result = fa3.flash_attn_func(q, k, v, qv=qv, causal=True, return_attn_probs=True)
    assert_result(fa3, result, flash_oracle.batch(q, k, v, qv=qv, causal=True), [q, k, v, qv])


def test_the_private_passes_give_ring_attention_its_shares():
    q, k, v = inputs = leaves((2, 5), (2, 10))
    out, lse = flash_oracle.batch(*inputs, softmax_scale=0.3, softcap=2.0)
    d_out = torch.randn_like(q)
    expected = torch.autograd.grad(out, inputs, d_out.double())
    halves = [(k[:, keys], v[:, keys]) for keys in (slice(4), slice(4, None))]
    options = 0.0, 0.3, False, -1, -1, 2.0, None
    with torch.no_grad():
        parts = [fa2._flash_attn_forward(q, *half, *options, False) for half in halves]
    outs, lses, probabilities, states = zip(*parts, strict=True)
    assert (probabilities[0].shape, states[0].shape) == ((0,), (2,))
    merged, total = fa3.flash_attn_combine(torch.stack(outs), torch.stack(lses).mT)
    assert_close(merged, out)
    assert_close(total, lse.mT)

    def with_fa2(*given):
        return fa2._flash_attn_backward(*given, *options, False)[..., :5]

    def with_fa3(*given):
        targets = dict(zip(("dq", "dk", "dv"), given[6:], strict=True))
        return fa3._flash_attn_backward(*given[:6], **targets, softmax_scale=0.3, softcap=2.0)

    for backward in (with_fa2, with_fa3):
        dq, dk, dv = torch.empty(2, *q.shape), torch.empty_like(k), torch.empty_like(v)
        for n, keys in enumerate((slice(4), slice(4, None))):
            sums = backward(d_out, q, *halves[n], merged, total.mT, dq[n], dk[:, keys], dv[:, keys])
            assert_close(sums, (out * d_out).sum(-1).mT)
        for found, truth in zip((dq.sum(0), dk, dv), expected, strict=True):
            assert_close(found, truth, factor=2)


@pytest.mark.parametrize("slopes", [None, SLOPES])
def test_fa2s_private_varlen_passes(slopes):
    inputs = leaves((14,), (15,))
    expected = flash_oracle.spans(*inputs, spans(CU_Q), spans(CU_K), slopes, causal=True)
    options = CU_Q, CU_K, 7, 8, 0.0, 0.25, True, -1, -1, 0.0, slopes
    with torch.no_grad():
        out, lse, _, _ = fa2._flash_attn_varlen_forward(*inputs, *options)
    assert_close(out, expected[0])
    assert_close(lse, as_fa2(expected[1]))
    d_out, targets = torch.randn_like(out), [torch.full_like(it, torch.nan) for it in inputs]
    sums = fa2._flash_attn_varlen_backward(d_out, *inputs, out, lse, *targets, *options, False)
    assert sums.shape == (4, 14 + 3 * 128)
    truth = torch.autograd.grad(expected[0], inputs, d_out.double())
    torch.testing.assert_close(targets, list(truth), atol=4e-5, rtol=4e-5)

    rest = dict(leftpad_k=int32(2, 0, 1), seqused_k=int32(7, 1, 4))
    out = fa2._flash_attn_varlen_forward(*inputs, *options, **rest)[0]
    keys = [(2, 7), (8, 9), (11, 14)]
    assert_close(out, flash_oracle.spans(*inputs, spans(CU_Q), keys, slopes, causal=True)[0])


def test_fa3s_private_passes_with_seqused():
    inputs = leaves((3, 4), (3, 7))
    used, room = int32(6, 0, 3), torch.empty(3, 4, 4, 16)
    expected = flash_oracle.batch(*inputs, [(0, 6), (0, 0), (0, 3)], causal=True)
    with torch.no_grad():
        out, lse, _, _ = fa3._flash_attn_forward(*inputs, out_=room, seqused_k=used, causal=True)
    assert out is room
    assert_close(out, expected[0])
    assert_close(lse, expected[1])
    d_out = torch.randn_like(out)
    targets = {f"d{name}": torch.empty_like(it) for name, it in zip("qkv", inputs, strict=True)}
    fa3._flash_attn_backward(d_out, *inputs, out, lse, sequed_k=used, is_causal=True, **targets)
    truth = torch.autograd.grad(expected[0], inputs, d_out.double())
    torch.testing.assert_close(tuple(targets.values()), truth, atol=4e-5, rtol=4e-5)


def test_combine_passes_over_empty_parts_and_fills_out():
    outs, lses = torch.randn(3, 2, 5, 4, 8), torch.randn(3, 2, 5, 4)
    outs[2], lses[2] = torch.nan, -torch.inf
    expected = (outs[:2].double() * lses[:2].double().softmax(0)[..., None]).sum(0)
    assert fa3.flash_attn_combine(outs, lses, out_dtype=torch.float16)[0].dtype == torch.float16
    room = torch.empty(2, 5, 4, 8)
    assert fa3.flash_attn_combine(outs, lses, room)[0] is room
    assert_close(room, expected)


def test_autocast_changes_no_dtype():
    inputs = tensors(dtype=torch.float16)
    for backend in ("cpu", "reference", "torch-sdpa"):
        with torch.autocast("cpu", torch.bfloat16), hotshoe.use(backend), hotshoe.record() as log:
            out = fa2.flash_attn_func(*inputs)
        assert [(it.provider, it.dtype, it.calls) for it in log.receipts] == [
            (backend, "float16", 1)
        ]
        assert out.dtype == torch.float16
        assert_close(out, flash_oracle.batch(*inputs)[0])


def test_dense_and_varlen_compile_to_one_graph():
    def both(q, k, v):
        packed = fa2.flash_attn_varlen_func(q, k, v, CU_Q, CU_K, 7, 8, causal=True)
        return packed + fa3.flash_attn_func(q[None], k[None], v[None])[0]

    inputs = leaves((15,), (16,))
    out = torch.compile(both, fullgraph=True, backend="aot_eager")(*inputs)
    torch.compiler.reset()
    expected = flash_oracle.spans(*inputs, spans(CU_Q), spans(CU_K), causal=True)[0]
    expected = expected + flash_oracle.sequence(*inputs)[0]
    assert_close(out, expected)
    assert_same_gradients(out, expected, inputs)


def test_empty_inputs():
    q, k, v = tensors((0,), (0,))
    for options in ({}, dict(alibi_slopes=SLOPES[0])):
        for offsets in (int32(0), int32(0, 0)):
            out = fa2.flash_attn_varlen_func(q, k, v, offsets, offsets, 0, 0, **options)
            assert out.shape == q.shape


def test_what_cannot_be_honoured_raises():
    q, k, v = tensors()
    with pytest.raises(hotshoe.UnsupportedError, match=r"dropout_p is 0\.1") as caught:
        fa2._flash_attn_forward(q, k, v, 0.1, 1, False, -1, -1, 0, None, False)
    assert codes(caught) == {"unsupported-dropout"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(cu_seqlens_q=int32(0, 5, 5, 13)), "must end at q's 12 tokens, got 13"),
        (dict(cu_seqlens_k=int32(0, 8, 14)), "q has 3 sequences, and k has 2"),
        (dict(cu_seqlens_k=int32(0, 8, 7, 12)), "never decrease"),
        (dict(cu_seqlens_k=CU_K.float()), "cu_seqlens_k must be a 1-D int32 or int64"),
        (dict(max_seqlen_q=6), "max_seqlen_q is 6, and the longest sequence has 7"),
        (dict(max_seqlen_q=6, seqused_k=int32(9, 1, 1)), "sequence 0 of k would use tokens 0 to 9"),
        (dict(seqused_q=int32(1, -1, 1)), "sequence 1 of q"),
        (dict(seqused_q=int32(1, 1)), "one row for each of the 3 sequences"),
        (dict(attention_chunk=-1), "attention_chunk must be at least 0"),
        (dict(qv=torch.ones(12, 4, 3)), r"qv must have shape \(12, 4, 16\)"),
        (dict(v=None), "v must be a torch.Tensor"),
    ],
)
def test_a_malformed_pack_is_named(changes, message):
    given = dict(zip("qkv", tensors((12,), (14,)), strict=True))
    given |= dict(cu_seqlens_q=CU_Q, cu_seqlens_k=CU_K, max_seqlen_q=7, max_seqlen_k=8)
    with pytest.raises(hotshoe.InputError, match=message):
        fa3.flash_attn_varlen_func(**given | changes)


@pytest.mark.parametrize(
    ("function", "arguments", "misplaced"),
    [
        (fa3._flash_attn_forward, [*[None] * 19, 0.25, False, (-1, -1)], "v_descale is 0.25"),
        (fa3._flash_attn_forward, [*[None] * 20, 0.25, False, (4, 0)], "window_size_left is"),
        (fa3._flash_attn_backward, [*[None] * 12, 0.25, False, (4, 0)], "window_size_left is"),
        (fa3.flash_attn_func, [0.25, True, (4, 0)], "qv is"),
        (fa3.flash_attn_func, [0.0, 0.25], "causal is 0.25"),  # FlashAttention 2's order
        (fa3.flash_attn_varlen_func, [CU_Q, CU_K, 7, 8, 0.25, True], "seqused_q is 0.25"),
    ],
)
def test_the_order_of_another_release_is_named(function, arguments, misplaced):
    with (
        hotshoe.record() as log,
        pytest.raises(hotshoe.UnsupportedError, match=misplaced) as caught,
    ):
        function(*tensors(), *arguments)
    assert (codes(caught), log.receipts) == ({"api-changed"}, [])
    assert "--only fa2" in str(caught.value)


def test_taking_one_result_for_the_older_pair_warns():
    q, k, v = tensors()  # Its batch of two unpacks without an error.

    def attend():
        return fa3.flash_attn_func(q, k, v)

    with pytest.warns(UserWarning, match="--only fa2") as caught:  # noqa: PT031
        _out, _lse = attend()
        fa3.flash_attn_func(q, k, v)[0]
    assert [it.filename for it in caught] == [__file__] * 2
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        _out, _lse = fa3.flash_attn_func(q, k, v, return_attn_probs=True)
        fa3.flash_attn_func(q[:1], k[:1], v[:1])[0]
        attend()[:, 0]
        fa2.flash_attn_func(q, k, v)[0]


@pytest.mark.parametrize("module", [fa2, fa3])
@pytest.mark.parametrize("form", [torch.tensor, numpy.array, collections.UserList])
def test_a_window_may_be_anything_that_the_original_can_index(module, form):
    q, k, v = tensors()
    expected = flash_oracle.batch(q, k, v, window_size=(3, 1))[0]
    with hotshoe.use("cpu"), hotshoe.record() as log:
        for function in (module.flash_attn_func, module.flash_attn_with_kvcache):
            assert_close(function(q, k, v, window_size=form([3, 1])), expected)
    assert {(it.provider, it.options["window_size"]) for it in log.receipts} == {("cpu", (3, 1))}
    with pytest.raises(hotshoe.InputError, match="must be a pair"):
        module.flash_attn_func(q, k, v, window_size=form([3, 1, 2]))


def test_malformed_stacks_and_slopes_are_named():
    with pytest.raises(hotshoe.InputError, match=r"qkv must be \(batch, length, 3, heads"):
        fa2.flash_attn_qkvpacked_func(torch.ones(2, 5, 2, 4, 8))
    with pytest.raises(hotshoe.InputError, match="num_heads_q is None"):
        fa3.flash_attn_qkvpacked_func(torch.ones(2, 5, 6, 8))
    with pytest.raises(hotshoe.InputError, match=r"alibi_slopes must be .* \(4,\) or \(2, 4\)"):
        fa2.flash_attn_func(*tensors(), alibi_slopes=SLOPES)


def test_unpad_and_pad():
    states = torch.randn(3, 4, 2, 5, requires_grad=True)
    mask = torch.tensor([[0, 1, 1, 1], [0, 0, 0, 0], [1, 0, 1, 0]])
    tokens, indices, offsets, longest, used = bert_padding.unpad_input(states, mask)
    assert torch.equal(tokens, states[mask.bool()])
    assert (indices.tolist(), longest, type(longest)) == ([1, 2, 3, 8, 10], 3, int)
    torch.testing.assert_close((offsets, used), (int32(0, 3, 3, 5), int32(3, 0, 2)))
    padded = bert_padding.pad_input(tokens, indices, 3, 4)
    assert torch.equal(padded, states * mask[..., None, None])
    assert_same_gradients(padded, states.double() * mask[..., None, None], [states])

    _, _, offsets, _, used = bert_padding.unpad_input(states, mask, (mask == 0) & (mask[2] == 0))
    assert (offsets.tolist(), used.tolist()) == ([0, 3, 5, 9], [3, 0, 2])
    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0], [0, 0, 0, 0]])
    _, indices, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(
        states, lengths
    )
    assert (indices.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)
    with pytest.raises(hotshoe.InputError, match="add up to at most 4"):
        bert_padding.unpad_input_for_concatenated_sequences(states, lengths * 2)
    with pytest.raises(hotshoe.InputError, match=r"attention_mask must have shape .* \(3, 4\)"):
        bert_padding.unpad_input(states, mask[:, :3])


@pytest.mark.parametrize("is_packed", [False, True])
def test_dropout_gives_its_mask_in_the_signs_of_the_weights(is_packed):
    q, k, v = leaves((2, 30), (2, 40))
    options = dict(dropout_p=0.25, causal=True, return_attn_probs=True)
    state = torch.get_rng_state()
    with hotshoe.use("cpu"), hotshoe.record() as log:
        if is_packed:
            flat, offsets = (it.flatten(0, 1) for it in (q, k, v)), int32(0, 1, 2)
            sides = offsets * 30, offsets * 40, 30, 40
            out, _, signed = fa2.flash_attn_varlen_func(*flat, *sides, **options)
        else:
            out, _, signed = fa2.flash_attn_func(q, k, v, **options)
    assert signed.shape == (2, 4, 128, 128)
    torch.set_rng_state(state)
    with hotshoe.use("cpu"):  # asking for the weights changes nothing
        assert_close(out.view(q.shape), fa2.flash_attn_func(q, k, v, 0.25, causal=True).double())
    kept = signed[..., :30, :40] > 0
    assert 0.2 < (signed < 0).sum() / (signed != 0).sum() < 0.3
    expected = oracle.dense(q, k, v, causal=True, dropout_p=0.25, kept=kept)[0]
    assert_close(out.view(q.shape), expected)
    assert_same_gradients(out.view(q.shape), expected, [q, k, v])
    assert {it.provider for it in log.receipts} == {"cpu"}


@pytest.mark.parametrize(("backend", "option"), [("cpu", "alibi_slopes"), ("torch-sdpa", "mask")])
def test_alibi_becomes_a_mask_only_where_the_provider_lacks_it(backend, option):
    q, k, v = tensors()
    with hotshoe.use(backend), hotshoe.record() as log:
        out = fa2.flash_attn_func(q, k, v, alibi_slopes=SLOPES[0])
    assert_close(out, flash_oracle.batch(q, k, v, alibi_slopes=SLOPES[0])[0])
    (receipt,) = log.receipts
    assert (receipt.provider, receipt.options.keys() & {"alibi_slopes", "mask"}) == (
        backend,
        {option},
    )
