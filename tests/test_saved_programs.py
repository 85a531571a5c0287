"""Programs from torch.export and torch.jit.trace, away from the call that made them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.export import Dim

import doubles
import hotshoe
import oracle
from cases import assert_close
from comparing import codes, tensors
from hotshoe.compat.flash_attn import flash_attn_with_kvcache

TESTS = Path(__file__).parent
OLD_PROGRAMS = TESTS / "data/exported"  # saved by hotshoe at 95b7fe8, on avx512bf16
PROVIDERS = ("cpu", "reference", "torch-flash", "torch-sdpa", "import:vendor")

RUN_ELSEWHERE = """
import json, sys
{imports}
for program, inputs, results in json.loads(sys.argv[1]):
    with hotshoe.record() as log:
        torch.save(torch.export.load(program).module()(*torch.load(inputs)), results)
    print(json.dumps([(it.provider, it.build, it.module) for it in log.receipts]))
"""
HOTSHOE_FIRST = "import hotshoe; assert 'torch' not in sys.modules; import torch"
LOADER_FIRST = "import torch, torch._export.serde.serialize, hotshoe"


def run_elsewhere(folder, programs, imports=HOTSHOE_FIRST):
    """Each program's results and receipts, from a new process on the `generic` instruction set."""
    jobs = []
    for number, (program, inputs) in enumerate(programs):
        jobs.append([str(program), *(str(folder / f"{it}{number}.pt") for it in ("in", "out"))])
        torch.save(inputs, jobs[-1][1])
    paths = os.pathsep.join(map(str, (folder, TESTS, *sys.path)))
    done = subprocess.run(
        [sys.executable, "-c", RUN_ELSEWHERE.format(imports=imports), json.dumps(jobs)],
        env=os.environ | {"HOTSHOE_CPU_ISA": "generic", "PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    receipts = map(json.loads, done.stdout.splitlines())
    return [(torch.load(job[2]), seen) for job, seen in zip(jobs, receipts, strict=True)]


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class OfThree(Function):
    """torch 2.9 cannot run the shape guards of a program whose inputs have no names."""

    def forward(self, a, b, c):
        return self.function(a, b, c)


def saved(path, module, *inputs, **options):
    torch.export.save(torch.export.export(module, inputs, **options), path)
    return path


def sdpa(q):
    return torch.nn.functional.scaled_dot_product_attention(q, q, q)


@pytest.fixture
def vendor(monkeypatch):
    return doubles.install(monkeypatch, "vendor", doubles.build())


def test_programs_load_in_a_new_process_with_their_providers(tmp_path, vendor):
    def every_provider(q, offsets, key_mask):
        dense = dict(key_mask=key_mask, causal=True)
        return [
            *(hotshoe.attention(*[q[None]] * 3, backend=it, **dense) for it in PROVIDERS),
            *(hotshoe.varlen_attention(q, q, q, offsets, backend=it) for it in PROVIDERS),
        ]

    def inputs(tokens):
        key_mask = (torch.arange(tokens) > 0).long()[None]
        return torch.randn(tokens, 2, 8), torch.tensor([0, 3, tokens]), key_mask

    tokens = Dim("tokens", min=4, max=500)
    sizes = [{0: tokens}, None, {1: tokens}]
    calls = saved(
        tmp_path / "calls.pt2", OfThree(every_provider), *inputs(20), dynamic_shapes=sizes
    )
    model, heads_first = torch.nn.Sequential(Function(sdpa)), torch.randn(1, 2, 5, 8)
    with hotshoe.attach(model, "cpu"):
        attached = saved(tmp_path / "attached.pt2", model, heads_first)
    doubles.write(tmp_path, "vendor")
    q, offsets, key_mask = inputs(9)
    (outs, receipts), (out, attached_receipts) = run_elsewhere(
        tmp_path, [(calls, (q, offsets, key_mask)), (attached, (heads_first,))]
    )
    dense = oracle.dense(*[q[None]] * 3, key_mask=key_mask, causal=True)[0]
    assert_close(outs, [dense] * 5 + [oracle.packed(q, q, q, offsets)[0]] * 5)
    assert [provider for provider, _, _ in receipts] == [*PROVIDERS] * 2
    assert {build for provider, build, _ in receipts if provider == "cpu"} == {"generic"}
    assert_close(out, sdpa(heads_first))
    assert attached_receipts == [["cpu", "generic", "0"]]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 saved them")
def test_programs_of_the_first_release_still_run(tmp_path):
    q, offsets, key_mask = torch.randn(7, 2, 8), torch.tensor([0, 5, 7]), torch.ones(1, 7).long()
    heads_first = torch.randn(1, 2, 5, 8)
    programs = [
        (OLD_PROGRAMS / "calls.pt2", (q, offsets, key_mask)),
        (OLD_PROGRAMS / "attached.pt2", (heads_first,)),
    ]
    (outs, receipts), (out, attached_receipts) = run_elsewhere(tmp_path, programs, LOADER_FIRST)
    packed = oracle.packed(q, q, q, offsets, window_size=(2, 1))[0]
    assert_close(outs, [oracle.dense(*[q[None]] * 3, causal=True)[0][0], *[packed] * 3])
    assert [provider for provider, _, _ in receipts] == [*PROVIDERS[:4]]
    assert_close(out, sdpa(heads_first))
    assert receipts[0] == attached_receipts[0] == ["cpu", "generic", None]


@pytest.mark.parametrize("strict", [False, True])
def test_a_programs_provider_is_loaded_and_checked_where_it_runs(monkeypatch, vendor, strict):
    inputs = tensors()
    module = Function(lambda *inputs: hotshoe.attention(*inputs, softcap=2.0, backend=vendor))
    program = torch.export.export(module, tuple(inputs), strict=strict).module()
    assert_close(program(*inputs), oracle.dense(*inputs, softcap=2.0)[0])
    doubles.install(monkeypatch, "vendor", doubles.build(ignores=("softcap",)))
    with pytest.raises(hotshoe.ConformanceError, match="wrong-softcap"):
        program(*inputs)
    doubles.install(monkeypatch, "other", doubles.build())
    del sys.modules["vendor"]
    with pytest.raises(hotshoe.UnavailableError) as caught:
        program(*inputs)
    assert codes(caught) == {"not-installed"}


@pytest.mark.parametrize("backend", PROVIDERS)
def test_a_program_serves_any_two_lengths(vendor, backend):
    options = dict(causal=True, window_size=(6, 0))
    module = OfThree(lambda *inputs: hotshoe.attention(*inputs, backend=backend, **options))
    queries, keys = Dim("queries", max=99), Dim("keys", max=99)
    sizes = [{1: queries}, {1: keys}, {1: keys}]
    program = torch.export.export(module, tuple(tensors()), dynamic_shapes=sizes)
    run = program.run_decompositions().module()
    for lengths in ((7, 7), (20, 3)):
        inputs = tensors(*((2, length) for length in lengths))
        assert_close(run(*inputs), oracle.dense(*inputs, **options)[0])


def test_every_op_is_defined_for_torchs_loader_with_no_host_library():
    sources = "".join(path.read_text() for path in Path(hotshoe.__file__).parent.rglob("*.py"))
    names = set(re.findall(r'custom_op\("hotshoe::(\w+)"', sources))
    assert {"note", "refuse_restarts", "queries_beyond"} <= names
    code = (
        "import sys, hotshoe; sys.modules.update(transformers=None, diffusers=None)\n"
        "import torch._export.serde.serialize\n"
        "[getattr(torch.ops.hotshoe, name) for name in sys.argv[1:]]"
    )
    subprocess.run([sys.executable, "-c", code, *names], check=True)


def test_a_refused_call_is_not_exported():
    module = Function(lambda q: hotshoe.attention(q, q, q, backend="cpu"))
    with pytest.raises(hotshoe.UnsupportedError, match="unsupported-dtype"):
        torch.export.export(module, (torch.randn(1, 3, 2, 8).double(),))


def tracing(test):
    quiet = pytest.mark.filterwarnings(
        "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning"
    )
    is_gone = not hasattr(torch.jit, "trace")
    return quiet(pytest.mark.skipif(is_gone, reason="torch 2.16 has no torch.jit.trace")(test))


@tracing
@pytest.mark.parametrize("backend", PROVIDERS)
@pytest.mark.parametrize("options", [dict(causal=True), dict(window_size=(6, 1))])
def test_a_trace_keeps_no_length(vendor, backend, options):
    def attend(*inputs):
        return hotshoe.attention(*inputs, backend=backend, **options)

    traced = torch.jit.trace(attend, tensors((2, 5), (2, 5)))
    for queries, keys in ((1, 5), (9, 4), (20, 30)):
        inputs = tensors((2, queries), (2, keys))
        assert_close(traced(*inputs), oracle.dense(*inputs, **options)[0])


@tracing
@pytest.mark.parametrize("backend", PROVIDERS)
def test_nor_the_offsets_of_a_pack(vendor, backend):
    def attend(q, offsets):
        return hotshoe.varlen_attention(q, q, q, offsets, causal=True, backend=backend)

    traced = torch.jit.trace(attend, (torch.randn(6, 2, 8), torch.tensor([0, 3, 6])))
    q, offsets = torch.randn(11, 2, 8), torch.tensor([0, 1, 10, 11])
    assert_close(traced(q, offsets), oracle.packed(q, q, q, offsets, causal=True)[0])
    fixed = hotshoe.Offsets([0, 3, 6])
    with pytest.raises(RuntimeError, match="must end at q's 11 tokens"):
        torch.jit.trace(lambda q: attend(q, fixed), torch.randn(6, 2, 8))(q)


@tracing
def test_nor_does_a_trace_of_sdpa():
    def attend(function):
        return lambda q, k, mask: (function(q, k, k, is_causal=True), function(q, k, k, mask))

    ours = attend(hotshoe.scaled_dot_product_attention)
    stock = attend(torch.nn.functional.scaled_dot_product_attention)
    traced = torch.jit.trace(ours, (*torch.randn(2, 2, 2, 5, 8), torch.ones(2, 1, 1, 5).bool()))
    for queries, keys in ((1, 5), (9, 4), (6, 6)):
        mask = torch.rand(2, 1, queries, keys) > 0.3
        inputs = torch.randn(2, 2, queries, 8), torch.randn(2, 2, keys, 8), mask
        assert_close(traced(*inputs), stock(*inputs))


@tracing
def test_the_stand_ins_cache_call_refuses_to_be_traced():
    def step(q, cache, lengths):
        return flash_attn_with_kvcache(q, cache, cache, cache_seqlens=lengths)

    q, cache, _ = tensors((2, 1), (2, 20))
    with pytest.raises(hotshoe.UnsupportedError, match="unsupported-trace"):
        torch.jit.trace(step, (q, cache, torch.tensor([5, 5], dtype=torch.int32)))
