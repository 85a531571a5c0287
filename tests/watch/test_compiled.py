"""Compiled code under a watch: the same graphs, and a count or a word on why there is none."""

import contextlib
from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

import hotshoe
import models
from watching import KERNEL, PROLOGUE, calls_by_kernel, imported, seen

Q = torch.randn(1, 2, 16, 16, generator=torch.Generator().manual_seed(0))


def compiled_runs(function, context, inputs, **options):
    """The outputs, what the compiler did, and what the context gave."""
    torch.compiler.reset()
    counters.clear()
    with context as log, torch.no_grad():
        run = torch.compile(function, **options)
        outputs = [run(it) for it in inputs]
    work = counters["stats"]["unique_graphs"], counters["frames"]["total"], counters["graph_break"]
    return outputs, (*work[:2], sum(work[2].values())), log


def watched_as_plain(function, inputs=(Q, Q, Q), **options):
    expected, plain, _ = compiled_runs(function, contextlib.nullcontext(), inputs, **options)
    found, work, log = compiled_runs(function, hotshoe.watch(audit=True), inputs, **options)
    assert all(map(torch.equal, found, expected))
    assert work == plain
    seen(log)
    return [(it.provider, it.calls, it.compiled) for it in log.receipts], log


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_a_fused_kernel_is_counted_and_audited_at_every_run(backend):
    inputs = [Q, Q[:, :, :9].clone(), Q[:, :, :5].clone()]
    found, log = watched_as_plain(lambda q: sdpa(q, q, q), inputs, backend=backend, fullgraph=True)
    assert found == [("torch-flash", 3, False)]
    assert log.receipts[0].error < 1e-5


def test_code_that_was_compiled_before_is_not_compiled_again():
    decoder = models.decoder(implementation="sdpa")
    decoder.model.compile(backend="aot_eager", fullgraph=True)
    decoder.run()
    with torch.compiler.set_stance("fail_on_recompile"), hotshoe.watch() as log:
        decoder.run()
    assert seen(log) == [("torch-flash", 2, None)]
    assert log.receipts[0].component == "LlamaForCausalLM"
    assert "not seen: flex, SDPA's math and eager attention in code that was compiled" in str(log)


@pytest.mark.parametrize(
    ("backend", "expected"),
    [("eager", (3, False)), ("aot_eager", (3, True)), ("inductor", (3, True))],
)
def test_math_that_is_compiled_in_is_counted(backend, expected):
    found, log = watched_as_plain(lambda q: sdpa(q, q, q[..., :8]), backend=backend)
    assert found == [("torch-math", *expected)]
    assert "v's head size 8" in log.receipts[0].note
    assert ("in generated code" in str(log)) == expected[1]


def test_so_is_a_hosts_eager_attention():
    model, tokens = models.decoder().model, torch.arange(8)[None]
    found, _ = watched_as_plain(lambda it: model(it).logits, [tokens] * 3, backend="aot_eager")
    assert found == [("eager", 6, True)]


def test_a_softmax_that_inductor_fuses_is_the_kernel_that_it_became():
    def attention(q):
        return (q @ q.transpose(-2, -1)).div(4.0).softmax(dim=-1) @ q

    found, log = watched_as_plain(attention)
    assert (found, "not counted" in str(log)) == ([("torch-flash", 3, False)], False)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex():
    with hotshoe.watch("flex_attention") as log, torch.no_grad():
        for _ in range(2):
            flex_attention(Q, Q, Q)
    assert seen(log) == [("torch-flex", 2, None)]
    assert "not compiled" in log.receipts[0].note
    _, _, log = compiled_runs(lambda q: flex_attention(q, q + 1, q + 2), hotshoe.watch(), [Q, Q])
    assert [(it.provider, it.calls, it.compiled, it.note) for it in log.receipts] == [
        ("torch-flex", 2, True, None)
    ]


def test_a_python_kernel_that_is_inlined_is_counted(monkeypatch, tmp_path):
    attend = imported(monkeypatch, tmp_path, "flash_attn").flash_attn_func
    found, _ = watched_as_plain(lambda q: attend(q, q, q) + 1, backend="aot_eager", fullgraph=True)
    assert found == [("fa2-standalone", 3, True)]


def test_one_that_only_has_a_kernels_name_is_the_kernel_that_it_calls(monkeypatch, tmp_path):
    code = f"{PROLOGUE}\ndef flash_attn_func(q, k, v): return sdpa(q, k, v)"
    attend = imported(monkeypatch, tmp_path, "flash_attn_shim", code).flash_attn_func
    found, _ = watched_as_plain(lambda q: attend(q, q, q) + 1, backend="aot_eager", fullgraph=True)
    assert found == [("torch-flash", 3, False)]


@pytest.mark.parametrize("stop", ["torch._dynamo.graph_break()", "torch.compiler.disable(abs)(1)"])
def test_one_that_breaks_the_graph_breaks_it_no_more_often(monkeypatch, tmp_path, stop):
    code = KERNEL.replace("    out, lse = _attend(q,", f"    {stop}\n    out, lse = _attend(q,")
    attend = imported(monkeypatch, tmp_path, "flash_attn", code).flash_attn_func
    found, log = watched_as_plain(lambda q: attend(q + 1, q, q) + 1, backend="aot_eager")
    assert calls_by_kernel(log.receipts) == {"fa2-standalone": 3}, found


def test_an_exported_program_is_the_same_and_is_seen():
    model = torch.nn.Sequential(torch.nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True))
    expected = str(torch.export.export(model, (Q[0],)).graph)
    with hotshoe.watch() as log:
        program = torch.export.export(model, (Q[0],))
        assert seen(log) == []
        program.module()(Q[0])
    assert (str(program.graph), calls_by_kernel(log.receipts)) == (expected, {"torch-flash": 1})


@pytest.mark.parametrize(("weights", "expected"), [(True, "eager"), (False, "torch-flash")])
def test_torchs_multi_head_attention_is_one_node_and_is_counted(weights, expected):
    layer = torch.nn.MultiheadAttention(16, 2)
    attend = partial(layer, key=Q[0], value=Q[0] + 1, need_weights=weights)
    found, _ = watched_as_plain(lambda q: attend(q[0])[0], backend="aot_eager")
    assert found == [(expected, 3, weights)]


def test_math_that_comes_out_of_a_cache_is_not_taken_for_flash():
    def stale(graph, inputs):
        """Inductor's cache does this after the same graph was compiled under MATH."""
        return lambda q: ((q @ q.mT / 4).exp() @ q,)

    found, log = watched_as_plain(lambda q: sdpa(q, q, q), backend=stale)
    assert found == [("torch-math", 3, True)]
    assert "cache" in log.receipts[0].note
