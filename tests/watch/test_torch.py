"""torch's own attention under `hotshoe.watch`: what is seen, why it is slow, and what stays."""

import contextlib
import gc
import json
import os
import random
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import hotshoe
import models
from gate_sides import Attention
from hotshoe.observe import expectation
from hotshoe.observe.stock import slow_paths
from hotshoe.selection import names
from watching import calls_by_kernel, profiled_calls, seen

Q, K, V = torch.randn(3, 2, 4, 12, 16, generator=torch.Generator().manual_seed(0))


def test_a_receipt_describes_the_call():
    with hotshoe.watch() as log:
        for length in (3, 12):
            grouped = (it[:, :2, :length].bfloat16() for it in (K, V))
            sdpa(Q[:, :, :length].bfloat16(), *grouped, is_causal=True, enable_gqa=True)
    build, geometry = f"torch {torch.__version__}, flash", ("cpu", "bfloat16", 4, 2, 16, 16)
    expected = hotshoe.Receipt("torch-flash", build, 2, None, *geometry, {"causal": True}, False)
    assert log.receipts == [expected]
    assert log.to_dict() == {"version": 1, "receipts": [vars(expected)]}
    assert json.loads(json.dumps(log.to_dict())) == log.to_dict()


def without_flash():
    with sdpa_kernel(SDPBackend.MATH):
        return sdpa(Q, K, V)


SLOW = {
    "dropout_p=0.1: torch's CPU flash kernel has no dropout": lambda: sdpa(Q, K, V, dropout_p=0.1),
    "have 3 dimensions": lambda: sdpa(Q[0], K[0], V[0]),
    "have 5 dimensions": lambda: sdpa(Q[None], K[None], V[None]),
    "v's head size 8": lambda: sdpa(Q, K, V[..., :8]),
    "last stride": lambda: sdpa(Q.mT.contiguous().mT, K, V),
    "mask is 3-D": lambda: sdpa(Q, K, V, torch.zeros(4, 12, 12)),
    "requires a gradient": lambda: sdpa(Q, K, V, torch.zeros(12, 12, requires_grad=True)),
    "broadcast over the batch": lambda: sdpa(Q, K[:1], V[:1]),
    "batch or the heads": lambda: sdpa(Q, K[:, :1], V[:, :1]),
    "switched the flash kernel off": without_flash,
}


@pytest.mark.parametrize("cause", SLOW)
def test_math_has_its_one_cause_and_is_audited(cause):
    with hotshoe.watch(audit=True) as log:
        SLOW[cause]()
    (receipt,) = log.receipts
    assert calls_by_kernel(log.receipts) == profiled_calls(SLOW[cause]) == {"torch-math": 1}
    assert cause in receipt.note
    assert "Also" not in receipt.note
    assert receipt.note in str(log)
    assert receipt.error is None if "dropout" in cause else receipt.error < 1e-5


@pytest.mark.parametrize(
    ("cause", "changes"),
    [
        ("takes no float32", dict(dtype=torch.float32)),
        ("takes no mask", dict(mask=torch.zeros(1))),
        ("past the flash kernel's 256", dict(size=512)),
        ("capability 8.0", dict(capability=(7, 5))),
        ("unequal lengths", dict(causal=True)),
    ],
)
def test_the_causes_on_a_gpu(monkeypatch, cause, changes):
    facts = dict(dtype=torch.bfloat16, size=64, capability=(9, 0)) | changes
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: facts["capability"])
    common = dict(device=torch.device("cuda"), dtype=facts["dtype"], ndim=4, is_nested=False)
    q, k = (
        SimpleNamespace(shape=(1, 2, length, facts["size"]), stride=lambda axis: 1, **common)
        for length in (4, 8)
    )
    note = slow_paths.why_not_flash(dict(q=q, k=k, v=k) | changes)
    assert (cause in note, "Also" in note) == (True, False)


def with_gradients(attend):
    q = Q.clone().requires_grad_()
    out = attend(q)
    return out, *torch.autograd.grad(out.square().sum(), q)


def within(context):
    def run(attend):
        with context():
            return [attend(Q)]

    return run


def counting_flops(attend):
    with FlopCounterMode(display=False) as counter:
        return [attend(Q), torch.tensor(counter.get_total_flops())]


WAYS = {
    "plain": (within(contextlib.nullcontext), 1),
    "inference mode": (within(torch.inference_mode), 1),
    "autocast": (within(partial(torch.autocast, "cpu")), 1),
    "a function mode": (within(partial(torch.device, "cpu")), 1),
    "a dispatch mode": (counting_flops, 1),
    "gradients": (with_gradients, 1),
    "checkpointed": (lambda it: with_gradients(partial(checkpoint, it, use_reentrant=False)), 2),
    "func.grad": (lambda it: [torch.func.grad(lambda q: it(q).square().sum())(Q)], 1),
    "vmap": (lambda it: [torch.vmap(it, randomness="same")(Q[None])], 1),
    "another thread": (lambda it: [*ThreadPoolExecutor(1).map(it, [Q])], 1),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("kernel", "attend"),
    [
        ("torch-flash", lambda q: sdpa(q, K, V, is_causal=True)),
        ("torch-math", lambda q: sdpa(q, K, V[..., :8])),
        ("torch-math", lambda q: sdpa(q, K, V, dropout_p=0.25)),
    ],
)
def test_bits_and_random_state_stay_as_they_were(way, kernel, attend):
    run, calls = WAYS[way]
    torch.manual_seed(0)
    expected, state = run(attend), (torch.get_rng_state(), random.getstate())
    torch.manual_seed(0)
    with hotshoe.watch(audit=True) as log:
        found = run(attend)
    assert all(map(torch.equal, found, expected))
    assert (torch.equal(state[0], torch.get_rng_state()), state[1]) == (True, random.getstate())
    assert {it.provider for it in log.receipts} <= {kernel, "torch-math"}
    assert [it[1:] for it in seen(log)] == [(calls, None)]


def test_meta_tensors_and_calls_that_raise_are_no_calls():
    with hotshoe.watch() as log:
        sdpa(*(it.to("meta") for it in (Q, K, V)))
        with pytest.raises(RuntimeError):
            sdpa(Q, K[..., :8], V)
    assert (seen(log), str(log).splitlines()[0]) == ([], "no known attention kernel ran")


@pytest.mark.parametrize(
    ("mode", "weights", "kernel", "note"),
    [
        (torch.no_grad, False, "torch-math", "set_fastpath_enabled"),
        (torch.enable_grad, True, "eager", "need_weights=True"),
        (torch.enable_grad, False, "torch-flash", ""),
    ],
)
def test_torchs_own_layer(mode, weights, kernel, note):
    model, x = nn.Sequential(nn.MultiheadAttention(16, 2, batch_first=True)).eval(), Q[0]
    with mode():
        expected = model[0](x, x, x, need_weights=weights)[0]
        with hotshoe.watch() as log:
            assert torch.equal(model[0](x, x, x, need_weights=weights)[0], expected)
    (receipt,) = log.receipts
    assert (receipt.provider, receipt.calls, receipt.heads, receipt.head_dim) == (kernel, 1, 2, 8)
    assert note in (receipt.note or "")


def test_an_encoders_fast_path_counts_once_a_layer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model, padding = nn.TransformerEncoder(layer, 2).eval(), torch.arange(12).expand(4, -1) > 8
    with torch.no_grad():
        expected = model(Q[0], src_key_padding_mask=padding)
        with hotshoe.watch(audit=True) as log:
            assert torch.equal(model(Q[0], src_key_padding_mask=padding), expected)
    assert seen(log) == [("torch-math", 1, "layers.0"), ("torch-math", 1, "layers.1")]


def test_a_softmax_in_unknown_code_is_named_and_not_counted():
    class SelfAttention(nn.Module):
        def forward(self, x):
            return (x @ x.mT).softmax(-1) @ x

    with hotshoe.watch() as log:
        nn.Sequential(SelfAttention(), SelfAttention(), nn.Softmax(-1))(Q[0])
    assert seen(log) == []
    assert "a softmax in * (2 modules), which may be attention written by hand" in str(log)


@pytest.mark.parametrize(("implementation", "kernel"), [("sdpa", "torch-flash"), ("eager",) * 2])
def test_a_language_model_folds_into_a_line(implementation, kernel):
    decoder = models.decoder(implementation=implementation, num_hidden_layers=30)
    expected = decoder.run()
    with hotshoe.watch(kernel) as log:
        assert torch.equal(decoder.run(), expected)
    assert seen(log) == [(kernel, 1, f"model.layers.{n}.self_attn") for n in range(30)]
    assert {(it.component, it.heads, it.head_dim) for it in log.receipts} == {
        ("LlamaForCausalLM", 4, 16)
    }
    first, *others = (it for it in str(log).splitlines() if not it.startswith("not seen"))
    assert "30 calls in model.layers.*.self_attn (30 modules)" in first
    assert ["attn_implementation='sdpa'" in it for it in others] == [True] * (kernel == "eager")


def test_a_routers_softmax_is_no_attention_and_a_model_without_sdpa_is_told_so():
    with hotshoe.watch() as log:
        models.decoder("gpt_oss").run()
    assert calls_by_kernel(log.receipts) == {"eager": 2}
    assert "no SDPA path" in log.receipts[0].note


def test_a_pipelines_calls_are_named_by_component():
    pipeline = models.qwen_image()
    with hotshoe.watch() as log:
        pipeline.run()
    assert calls_by_kernel(log.receipts) == profiled_calls(pipeline.run)
    assert [(it.component, it.module, it.calls) for it in log.receipts] == [
        ("transformer", "transformer.transformer_blocks.0.attn", 4),
        ("transformer", "transformer.transformer_blocks.1.attn", 4),
        ("vae", "vae.decoder.mid_block.attentions.0", 1),
    ]


def test_a_processor_that_attends_by_hand_is_eager():
    unet = models.conditional_unet()
    unet.model.set_default_attn_processor()
    with hotshoe.watch() as log:
        unet.run()
    assert calls_by_kernel(log.receipts) == {"eager": 2}
    assert "AttnProcessor2_0" in log.receipts[0].note


@pytest.mark.parametrize(
    ("expect", "fault"),
    [
        ("torch-sdpa", None),
        ("SDPA", None),
        (["_native_flash", "torch-math"], None),
        ("torch-flash", "torch-flash was expected, and torch-math ran"),
        (("fa3", "flash_attention_2"), "fa3 or fa2 was expected, and torch-flash and torch-math"),
    ],
)
def test_expectations(expect, fault):
    raises = pytest.raises(hotshoe.UnexpectedKernelError, match=fault)
    with raises if fault else contextlib.nullcontext(), hotshoe.watch(expect) as log:
        sdpa(Q, K, V)
        without_flash()
    assert calls_by_kernel(log.receipts) == {"torch-flash": 1, "torch-math": 1}


def test_no_call_meets_no_expectation_and_the_blocks_own_error_comes_first():
    with pytest.raises(hotshoe.UnexpectedKernelError, match="no known"), hotshoe.watch("cpu"):
        pass
    with pytest.raises(KeyError), hotshoe.watch("cpu"):
        raise KeyError


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (dict(expect="eagre"), "did you mean 'eager'"),
        (dict(expect="auto"), "allows a fallback"),
        (dict(expect=""), "unknown backend"),
        (dict(expect=[]), "at least one"),
        (dict(expect=3), "must be a name"),
        (dict(audit="yes"), "largest error"),
        (dict(audit=-1), "largest error"),
        (dict(audit=float("nan")), "largest error"),
    ],
)
def test_bad_arguments_are_refused_before_the_block(options, words):
    with pytest.raises(hotshoe.InputError, match=words), hotshoe.watch(**options):
        pytest.fail("it ran")


def test_the_names_that_need_no_torch_are_canonical():
    assert [names.parse(it)[0] for it in expectation.USUAL_NAMES] == [*expectation.USUAL_NAMES]


def test_nothing_is_left_behind():
    def state():
        return dict(os.environ), list(sys.meta_path)

    before, model, q = state(), Attention(), Q.clone()
    kept = weakref.ref(model), weakref.ref(q)
    with hotshoe.watch(audit=True) as log:
        model(q)
        del model, q
        gc.collect()
        assert [it() for it in kept] == [None, None]
    sdpa(Q, K, V)
    assert (state(), seen(log)) == (before, [("torch-flash", 1, None)])


def test_memory_does_not_grow_with_the_calls():
    def calls(first):
        for n in range(first, first + 1000):
            keys = torch.ones(1, 1, n, 8)
            sdpa(keys[:, :, :1], keys, keys, scale=1 / n)

    with hotshoe.watch(audit=True) as log:
        calls(1)
        tracemalloc.start()
        calls(1001)
        gc.collect()
        grown = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert calls_by_kernel(log.receipts) == {"torch-flash": 2000}
    assert (len(log.receipts), grown < 30_000) == (33, True), grown


class Plain(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_is_seen():
    scripted = torch.jit.trace(Plain(), Q)
    with hotshoe.watch("torch-flash") as log:
        scripted(Q)
    assert seen(log) == [("torch-flash", 1, None)]


def test_a_schedule_of_dropout_makes_a_bounded_number_of_kinds():
    with hotshoe.watch() as log:
        for step in range(1, 200):
            sdpa(Q, K, V, dropout_p=step / 400)
    assert (len(log.receipts), sum(it.calls for it in log.receipts)) == (33, 199)


@pytest.mark.parametrize(
    ("shape", "axis", "is_named"),
    [
        ((1, 2, 5, 7), -1, True),
        ((2, 5, 5), 2, True),
        ((1, 2, 5, 5), 1, False),
        ((1, 5, 9), -1, False),
    ],
)
def test_a_softmax_of_any_name_is_remarked_on_by_its_shape(shape, axis, is_named):
    with hotshoe.watch() as log:
        torch.ones(shape).softmax(axis)
    assert ("not counted" in str(log)) == is_named
