"""What the calls accept, and how they refuse the rest."""

import pickle
import re

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import hotshoe
import oracle
from cases import assert_close, random_case

both = pytest.mark.parametrize("backend", ["cpu", "reference"])


def dense(**changed):
    return (
        dict(q=torch.randn(2, 5, 4, 8), k=torch.randn(2, 7, 2, 8), v=torch.randn(2, 7, 2, 6))
        | changed
    )


def packed(**changed):
    tensors = {name: tensor.flatten(0, 1) for name, tensor in dense().items()}
    return tensors | dict(cu_seqlens_q=[0, 4, 10], cu_seqlens_k=[0, 5, 14]) | changed


BAD_DENSE = [
    (dict(q=np.zeros((2, 5, 4, 8))), "q must be a torch.Tensor, got ndarray"),
    (dict(v=None), "v must be a torch.Tensor, got NoneType"),
    (dict(k=torch.zeros(2, 7, 2, 8).to_sparse()), "k must be an ordinary strided tensor"),
    (dict(q=torch.zeros(5, 4, 8)), "q (5, 4, 8)"),
    (dict(k=torch.zeros(1, 7, 2, 8)), "same batch size, got q (2, 5, 4, 8), k (1, 7, 2, 8)"),
    (dict(v=torch.zeros(2, 6, 2, 8)), "same length"),
    (dict(k=torch.zeros(2, 7, 2, 9)), "same head size"),
    (dict(q=torch.zeros(2, 5, 3, 8)), "q's 3 heads must be a multiple of k's 2"),
    (dict(v=torch.zeros(2, 7, 2, 0)), "head size of at least 1"),
    (dict(k=torch.zeros(2, 7, 0, 8), v=torch.zeros(2, 7, 0, 8)), "at least one head"),
    (dict(k=torch.zeros(2, 7, 2, 8).half()), "torch.float32, torch.float16 and torch.float32"),
    ({name: tensor.long() for name, tensor in dense().items()}, "got torch.int64"),
    (dict(k=torch.zeros(2, 7, 2, 8, device="meta")), "k is on meta"),
    (
        dict(key_mask=torch.ones(2, 5, dtype=torch.bool)),
        "key_mask must have shape (batch, keys) = (2, 7), got (2, 5)",
    ),
    (dict(key_mask=torch.ones(2, 7)), "key_mask must hold bools or the integers 0 and 1"),
    (dict(key_mask=torch.full((2, 7), 2)), "key_mask must hold only 0 and 1, got 2"),
    (dict(key_mask=[[1] * 7] * 2), "key_mask must be a torch.Tensor, got list"),
    (dict(mask=torch.ones(2, 5, 7)), "(2, 4, 5, 7), got (2, 5, 7)"),
    (dict(mask=torch.ones(1, 2, 4, 5, 7)), "mask must broadcast"),
    (dict(mask=torch.ones(5, 7, dtype=torch.int64)), "mask must be bool"),
    (dict(sinks=torch.zeros(2)), "sinks must be a float tensor of shape (4,) or (n, 4)"),
    (dict(sinks=torch.zeros(4, dtype=torch.int32)), "got a torch.int32 tensor"),
    (dict(sinks=torch.zeros(4, device="meta")), "sinks is on meta"),
    (dict(window_size=5), "window_size must be a pair (left, right), got 5"),
    (dict(window_size=(1, 2, 3)), "(1, 2, 3)"),
    (dict(window_size=(-2, 0)), "(-2, 0)"),
    (dict(window_size=(1.5, 0)), "window_size must be an integer, got 1.5"),
    (dict(window_size=(True, 0)), "window_size must be an integer, got True"),
    (dict(softmax_scale=float("nan")), "softmax_scale must be finite in float32, got nan"),
    (dict(softmax_scale=float("inf")), "got inf"),
    (dict(softmax_scale=10**400), "softmax_scale must be finite"),
    (dict(softmax_scale="0.5"), "softmax_scale must be a number, got '0.5'"),
    (dict(softmax_scale=torch.ones((), requires_grad=True)), "softmax_scale gets no gradient"),
    (dict(softcap=float("nan")), "softcap must be finite"),
    (dict(causal="no"), "causal must be True or False, got 'no'"),
    (dict(return_lse=None), "return_lse must be True or False"),
    (dict(deterministic=2), "deterministic must be True or False, got 2"),
    (dict(backend=3), "backend must be a name or a list of names, got 3"),
    (dict(backend=[]), "got []"),
    (dict(backend="refrence"), "did you mean 'reference'"),
]
BAD_PACKED = [
    (dict(q=torch.zeros(2, 5, 4, 8)), "(tokens, heads, head size)"),
    (dict(cu_seqlens_q=[1, 4, 10]), "cu_seqlens_q must start at 0, got 1"),
    (dict(cu_seqlens_k=[0, 15, 14]), "cu_seqlens_k must never decrease, got 15 then 14 at index 2"),
    (dict(cu_seqlens_q=[0, 4, 9]), "cu_seqlens_q must end at q's 10 tokens, got 9"),
    (dict(cu_seqlens_k=torch.tensor([0, 5, 2**32 + 14])), "cu_seqlens_k ends at 4294967310"),
    (dict(cu_seqlens_q=[0, 4, 10**30]), "cu_seqlens_q must lie between"),
    (
        dict(cu_seqlens_k=[0, 14]),
        "cu_seqlens_q describes 2 sequences, and cu_seqlens_k describes 1",
    ),
    (dict(cu_seqlens_k=None), "cu_seqlens_k is needed: k has 14 tokens and q has 10"),
    (dict(cu_seqlens_q=[]), "but is empty"),
    (dict(cu_seqlens_q=None), "cu_seqlens_q must be a list of integers"),
    (dict(cu_seqlens_q=[0, 4.0, 10]), "got 4.0"),
    (dict(cu_seqlens_q=torch.tensor([0.0, 4, 10])), "got a torch.float32 tensor"),
    (dict(cu_seqlens_q=torch.tensor([[0, 4, 10]])), "of shape (1, 3)"),
    (
        dict(cu_seqlens_q=torch.zeros(3, dtype=torch.int32, device="meta")),
        "cu_seqlens_q is on meta",
    ),
    (dict(cu_seqlens_q=hotshoe.Offsets([0, 4, 11])), "must end at q's 10 tokens, got 11"),
    (dict(max_seqlen_q=5), "max_seqlen_q is 5, and the longest sequence has 6"),
    (dict(max_seqlen_k=8, cu_seqlens_k=hotshoe.Offsets([0, 5, 14])), "max_seqlen_k is 8"),
    (dict(max_seqlen_k=9.5), "max_seqlen_k must be an integer, got 9.5"),
]


@pytest.mark.parametrize(("changed", "message"), BAD_DENSE)
def test_a_malformed_dense_call_names_the_culprit(changed, message):
    with pytest.raises(hotshoe.InputError, match=re.escape(message)):
        hotshoe.attention(**dense(**changed))


@pytest.mark.parametrize(("changed", "message"), BAD_PACKED)
def test_a_malformed_packed_call_names_the_culprit(changed, message):
    with pytest.raises(hotshoe.InputError, match=re.escape(message)):
        hotshoe.varlen_attention(**packed(**changed))


def test_a_refusal_lists_every_reason_and_survives_pickling():
    q = torch.zeros(1, 2, 1, 1025, dtype=torch.float64)
    with pytest.raises(hotshoe.UnsupportedError, match=r"q has head size 1025.*1024") as caught:
        hotshoe.attention(q, q, q[..., :8], backend="cpu")
    error = pickle.loads(pickle.dumps(caught.value))
    assert [reason.code for reason in error.reasons] == [
        "unsupported-dtype",
        "unsupported-head-dim",
    ]
    assert all(reason.fix and reason.provider == "cpu" for reason in error.reasons)
    assert str(error) == str(caught.value)


def test_the_family_of_errors():
    assert issubclass(hotshoe.InputError, ValueError)
    assert issubclass(hotshoe.UnsupportedError, NotImplementedError)
    assert not issubclass(hotshoe.UnavailableError, ImportError)
    for name in ("Input", "Unsupported", "Unavailable", "Conformance"):
        assert issubclass(getattr(hotshoe, f"{name}Error"), hotshoe.HotshoeError)


@both
def test_numbers_as_configs_and_numpy_hold_them(backend):
    inputs = dense()
    found = hotshoe.attention(
        **inputs,
        causal=np.True_,
        softmax_scale=torch.tensor(0.5),
        window_size=[np.int64(3), 10**30],
        softcap=np.float32(2),
        backend=backend,
    )
    options = dict(causal=True, softmax_scale=0.5, window_size=(3, None), softcap=2)
    assert_close(found, oracle.dense(**inputs, **options)[0])


@both
@pytest.mark.parametrize(
    "form",
    [
        tuple,
        torch.tensor,
        lambda offsets: torch.tensor(offsets, dtype=torch.int32).repeat_interleave(2)[::2],
        lambda offsets: list(np.array(offsets)),
        hotshoe.Offsets,
    ],
)
def test_every_form_of_offsets(backend, form):
    inputs = packed()
    offsets = {name: form(inputs[name]) for name in ("cu_seqlens_q", "cu_seqlens_k")}
    limits = dict(max_seqlen_q=torch.tensor(6), max_seqlen_k=10**12)
    found = hotshoe.varlen_attention(**inputs | offsets, **limits, backend=backend)
    assert_close(found, oracle.packed(**inputs)[0])


@both
def test_an_overwritten_buffer_is_read_anew_and_offsets_keep_their_copy(backend):
    q, buffer = torch.randn(10, 2, 8), torch.tensor([0, 3, 10], dtype=torch.int32)
    offsets = hotshoe.Offsets(buffer)
    first = hotshoe.varlen_attention(q, q, q, buffer, backend=backend)
    buffer.numpy()[1] = 8
    offsets.cu_seqlens.zero_()
    second = hotshoe.varlen_attention(q, q, q, buffer, backend=backend)
    assert_close(second, oracle.packed(q, q, q, [0, 8, 10])[0])
    assert torch.equal(hotshoe.varlen_attention(q, q, q, offsets, backend=backend), first)
    assert (len(offsets), offsets.tokens, offsets.max_seqlen) == (2, 10, 7)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_offsets_that_began_in_inference_mode_serve_training(device):
    q = torch.randn(10, 2, 8, device=device, requires_grad=True)
    with hotshoe.use("reference"):
        with torch.inference_mode():
            offsets = hotshoe.Offsets([0, 3, 10])
            hotshoe.varlen_attention(q, q, q, offsets)
        hotshoe.varlen_attention(q, q, q, offsets).sum().backward()
    assert q.grad.shape == q.shape


@both
def test_inputs_are_never_modified(backend):
    for seed in range(30):
        case = random_case(seed, torch.float32)
        tensors = [case.q, case.k, case.v, *filter(torch.is_tensor, case.options.values())]
        before = [tensor.clone() for tensor in tensors]
        with hotshoe.use(backend):
            case.run()
        assert all(map(torch.equal, tensors, before))


@both
def test_autocast_casts_as_sdpa_does(backend):
    inputs = dense(mask=torch.randn(5, 7))
    inputs["k"] = inputs["k"].half()
    with torch.autocast("cpu"):
        out, lse = hotshoe.attention(**inputs, return_lse=True, backend=backend)
    cast = {name: tensor.bfloat16() for name, tensor in inputs.items()}
    assert (out.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
    assert torch.equal(out, hotshoe.attention(**cast, backend=backend))
    with torch.autocast("cpu"):
        wide = {name: tensor.double() for name, tensor in inputs.items()}
        assert hotshoe.attention(**wide, backend="reference").dtype == torch.float64


def test_autocast_casts_on_apples_gpus_too():
    with FakeTensorMode(), torch.autocast("mps", torch.float16):
        q = torch.empty(1, 4, 2, 8, device="mps")
        assert "float16 on mps" in str(hotshoe.explain(q, q, q))


@both
def test_fake_tensors_give_shapes(backend):
    with FakeTensorMode():
        out, lse = hotshoe.attention(**dense(), return_lse=True, backend=backend)
        inputs = packed(cu_seqlens_q=torch.tensor([0, 4, 10]))
        packed_out = hotshoe.varlen_attention(**inputs, backend=backend)
    assert (out.shape, lse.shape, packed_out.shape) == ((2, 5, 4, 6), (2, 4, 5), (10, 4, 6))


@both
def test_parameters_inference_mode_and_vmap(backend):
    q, k, v = dense().values()
    expected, _ = oracle.dense(q, k, v)
    with hotshoe.use(backend):
        with torch.inference_mode():
            assert_close(hotshoe.attention(torch.nn.Parameter(q), k.clone(), v), expected)
        assert_close(
            torch.vmap(hotshoe.attention)(q[:, None], k[:, None], v[:, None])[:, 0], expected
        )
