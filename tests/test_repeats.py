"""A call whose signature is known gives what it would give if nothing were kept."""

import contextlib
import gc
import weakref
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import doubles
import hotshoe
import oracle
from hotshoe.selection import choice, dispatch, signatures


@pytest.fixture(params=["cpu", "torch-flash", "import:vendor"])
def backend(request, monkeypatch):
    doubles.install(monkeypatch, "vendor", doubles.build())
    yield request.param
    choice.forget()


def normal(*shape, **options):
    return torch.randn(shape, **options)


def padded(*starts):
    return torch.arange(6) >= torch.tensor(starts)[:, None]


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


# Each gives other arguments. Most are wrong, and close to a right one in all but one respect.
DENSE_CHANGES = [
    *(lambda it=it: dict(causal=it) for it in (True, 1, 1.0, 2, None, "yes")),
    *(lambda it=it: dict(softmax_scale=it) for it in (1, 1.0, True, 0.5, float("nan"), 10**400)),
    *(
        lambda it=it: dict(window_size=it)
        for it in ((1, 1), [1, 1], (True, 1), (1.0, 1), (1,), (-2, 1))
    ),
    *(lambda it=it: dict(return_lse=it) for it in (True, 1, 3)),
    lambda: dict(softmax_scale=torch.rand(())),
    lambda: dict(softmax_scale=torch.tensor(float("inf"))),
    lambda: dict(key_mask=padded(0, 2)),
    lambda: dict(key_mask=padded(4, 1)),
    lambda: dict(key_mask=padded(0, 2).flip(1)),
    lambda: dict(key_mask=torch.rand(2, 6) > 0.5),
    lambda: dict(key_mask=padded(0, 2).long()),
    lambda: dict(key_mask=2 * padded(0, 2).long()),
    lambda: dict(key_mask=padded(0, 2).float()),
    lambda: dict(key_mask=padded(0, 2, 1)),
    lambda: dict(key_mask=True),
    lambda: dict(mask=normal(2, 1, 4, 6)),
    lambda: dict(mask=normal(4, 6)),
    lambda: dict(mask=normal(2, 1, 4, 5)),
    lambda: dict(sinks=normal(4)),
    lambda: dict(sinks=normal(3)),
    lambda: dict(q=normal(2, 4, 4, 16, dtype=torch.float16)),
    lambda: dict(q=normal(2, 4, 4, 16, requires_grad=True)),
    lambda: dict(q=normal(2, 4, 4, 16).transpose(1, 2)),
    lambda: dict(q=normal(513)[1:].view(2, 4, 4, 16)),
    lambda: dict(q=torch._neg_view(normal(2, 4, 4, 16))),
    lambda: dict(q=torch._efficientzerotensor((2, 4, 4, 16))),
    lambda: dict(q=normal(2, 4, 3, 16)),
    lambda: dict(q=normal(2, 4, 4, 16).tolist()),
    lambda: dict(k=normal(2, 6, 2, 16, device="meta")),
    lambda: dict(k=normal(1).expand(2, 6, 2, 16)),
    lambda: dict(k=normal(2, 6, 2, 16).to_sparse()),
    lambda: dict(v=normal(2, 5, 2, 16)),
    lambda: dict(backend="no such thing"),
    lambda: dict(backend=3),
]
PACKED_CHANGES = [
    *(
        lambda it=it: dict(cu_seqlens_q=torch.tensor(it))
        for it in ([0, 7, 8], [0, 0, 8], [0, 9, 8], [1, 3, 8], [0, 3, 7], [0, 2, 3, 8], [0.0, 3, 8])
    ),
    *(
        lambda it=it: dict(cu_seqlens_k=hotshoe.Offsets(it))
        for it in ([0, 1, 8], [0, 8, 8], [0, 8])
    ),
    *(lambda it=it: dict(max_seqlen_q=it) for it in (5, 4, 5.0, True)),
    lambda: dict(cu_seqlens_q=hotshoe.Offsets([0, 6, 8])),
    lambda: dict(causal=True),
    lambda: dict(return_lse=True),
    lambda: dict(window_size=(1, 2)),
]
STATES = [
    contextlib.nullcontext,
    torch.no_grad,
    torch.inference_mode,
    lambda: torch.autocast("cpu", torch.bfloat16),
    lambda: torch.autocast("cpu", torch.float16),
    lambda: hotshoe.use("reference"),
    lambda: mock.patch.dict("os.environ", HOTSHOE_CPU_ISA="generic"),
    lambda: mock.patch.dict("os.environ", HOTSHOE_CPU_ISA="none"),
]


def outcome(function, arguments):
    try:
        with hotshoe.record() as log:
            result = function(**arguments)
    except hotshoe.HotshoeError as error:
        return (), (type(error), str(error))
    results = result if isinstance(result, tuple) else (result,)
    return results, (log.receipts, [it.requires_grad for it in results])


def assert_as_if_nothing_were_kept(function, arguments):
    found = outcome(function, arguments)
    with mock.patch.object(dispatch, "signature", return_value=None):
        expected = outcome(function, arguments)
    assert found[1] == expected[1]
    torch.testing.assert_close(found[0], expected[0])


def steps(changes):
    step = st.tuples(st.lists(st.sampled_from(changes), max_size=2), st.sampled_from(STATES))
    return st.lists(step, min_size=3, max_size=8)


def alternate(function, good, backend, steps):
    for changes, state in steps:
        changed = {name: value for change in changes for name, value in change().items()}
        with hotshoe.use(backend), state():
            for arguments in ({}, changed, {}, changed):
                assert_as_if_nothing_were_kept(function, good() | arguments)


@settings(max_examples=30)
@given(steps=steps(DENSE_CHANGES))
def test_good_and_bad_dense_calls_in_turns(backend, steps):
    def good():
        return dict(q=normal(2, 4, 4, 16), k=normal(2, 6, 2, 16), v=normal(2, 6, 2, 16))

    alternate(hotshoe.attention, good, backend, steps)


@settings(max_examples=15)
@given(steps=steps(PACKED_CHANGES))
def test_good_and_bad_packs_in_turns(backend, steps):
    def good():
        return {name: normal(8, 2, 16) for name in "qkv"} | {
            "cu_seqlens_q": torch.tensor([0, 3, 8])
        }

    alternate(hotshoe.varlen_attention, good, backend, steps)


def test_every_change_after_every_other(backend):
    q, (k, v) = normal(2, 4, 4, 16), normal(2, 2, 6, 2, 16)
    for change in DENSE_CHANGES * 2:
        assert_as_if_nothing_were_kept(
            hotshoe.attention, dict(q=q, k=k, v=v, backend=backend) | change()
        )


def test_the_same_tensors_with_new_values_are_read_again(backend):
    q, key_mask = normal(2, 6, 2, 16), padded(0, 0)
    for starts in ((0, 0), (1, 3), (3, 1), (6, 2), (1, 3)):
        q.normal_(), key_mask.copy_(padded(*starts))
        found = hotshoe.attention(q, q, q, key_mask=key_mask, causal=True, backend=backend)
        expected = oracle.dense(q, q, q, key_mask=key_mask, causal=True)[0]
        torch.testing.assert_close(found, expected.float())


@pytest.mark.parametrize("name", ["q", "k", "v", "key_mask", "mask"])
def test_freed_storage_is_noticed_in_a_repeated_call(name):
    arguments = {it: normal(2, 6, 2, 16) for it in "qkv"}
    arguments |= dict(key_mask=padded(0, 1), mask=normal(1, 1, 6, 6))
    for _ in range(2):
        hotshoe.attention(**arguments, backend="cpu")
    freed(arguments[name])
    with pytest.raises(hotshoe.InputError, match=f"^{name} needs .* was it freed"):
        hotshoe.attention(**arguments, backend="cpu")


def test_what_inference_mode_keeps_is_not_used_for_training(backend):
    q, key_mask = normal(2, 6, 2, 16), padded(0, 2)
    with torch.inference_mode():
        hotshoe.attention(q, q, q, key_mask=key_mask, causal=True, backend=backend)
    q.requires_grad_()
    found = hotshoe.attention(q, q, q, key_mask=key_mask, causal=True, backend=backend)
    expected = oracle.dense(q, q, q, key_mask=key_mask, causal=True)[0]
    torch.testing.assert_close(*(torch.autograd.grad(it.sum(), q) for it in (found, expected)))


def test_no_tensor_of_a_call_is_kept(monkeypatch, backend):
    def call():
        q, key_mask, offsets = normal(2, 6, 2, 16), padded(0, 2), torch.tensor([0, 2, 6]).int()
        out = hotshoe.attention(q, q, q, key_mask=key_mask, causal=True, backend=backend)
        hotshoe.attention(q, q, q, window_size=(2, 1), backend=backend)
        hotshoe.varlen_attention(q[0], q[0], q[0], offsets, backend=backend)
        return [weakref.ref(it.untyped_storage()) for it in (q, key_mask, offsets, out)]

    references = call() + call()
    __import__("vendor").calls.clear()
    gc.collect()
    assert signatures.kept
    assert [it() for it in references] == [None] * len(references)


def test_a_known_signature_skips_the_checks_and_their_number_is_bounded():
    keys = normal(1, 3 * signatures.MOST_KEPT, 1, 8)
    with mock.patch.object(dispatch, "checked_call", wraps=dispatch.checked_call) as checks:
        for length in range(1, keys.shape[1]):
            for _ in range(3):
                hotshoe.attention(keys[:, :1], keys[:, :length], keys[:, :length], backend="cpu")
            assert len(signatures.kept) <= signatures.MOST_KEPT
    assert checks.call_count == keys.shape[1] - 1
