"""hotshoe's own calls under a watch: each counts once, whatever kernel is behind it."""

import subprocess
import sys
import threading
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from PIL import Image

import hotshoe
from gate_sides import Mixer, Toy, attached
from hotshoe import _torch, distributed
from hotshoe.conformance import first_use
from hotshoe.selection import choice
from watching import imported, seen

Q, K, V = torch.randn(3, 1, 12, 2, 16, generator=torch.Generator().manual_seed(0))


def test_a_watch_adds_the_module_and_leaves_a_record_as_it_was():
    toy = Toy(Mixer(lambda *it: hotshoe.attention(*it, causal=True, backend="cpu")))
    with hotshoe.record() as record, hotshoe.watch() as log:
        toy(0)
        Toy()(0)
    (recorded,) = record.receipts
    assert (recorded.provider, recorded.calls, recorded.module) == ("cpu", 2, None)
    assert log.receipts[0] == replace(recorded, module="denoiser.0", component="denoiser")
    assert seen(log) == [("cpu", 2, "denoiser.0"), ("torch-flash", 2, "denoiser.0")]


def test_each_call_counts_once_across_threads_and_nested_watches():
    def call():
        hotshoe.attention(Q, K, V, backend="cpu")

    with hotshoe.watch() as outer:
        call()
        with hotshoe.watch() as inner:
            call()
            thread = threading.Thread(target=call)
            thread.start()
            thread.join()
        call()
    assert (seen(inner), seen(outer)) == ([("cpu", 2, None)], [("cpu", 4, None)])


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.mark.parametrize("name", ["ring_attention", "ulysses_attention"])
@pytest.mark.parametrize("backend", ["cpu", "torch-flash"])
def test_a_distributed_call_is_seen_and_audited(one_rank, backend, name):
    with hotshoe.record(audit=True) as record, hotshoe.watch(audit=True) as log:
        getattr(distributed, name)(Q, K, V, group=one_rank, causal=True, backend=backend)
    assert seen(log) == [(backend, 1, None)]
    assert log.receipts == record.receipts
    assert 0 < log.receipts[0].error < 1e-5


@pytest.mark.parametrize("backend", ["torch-sdpa", "torch-flash", "import:flash_attn_vendor"])
def test_a_first_use_check_is_not_the_programs_attention(monkeypatch, tmp_path, backend):
    imported(monkeypatch, tmp_path, "flash_attn_vendor")
    first_use.forget()
    choice.forget()
    with hotshoe.watch() as log:
        q = Q.clone().requires_grad_()
        hotshoe.attention(q, K, V, backend=backend).sum().backward()
    assert first_use._verdicts, "no first-use check ran"
    assert seen(log) == [(backend, 1, None)]


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@pytest.mark.parametrize("backend", ["cpu", "torch-sdpa", "torch-flash"])
def test_a_compiled_call_counts_once_beside_a_stock_one(backend, compiler):
    torch.compiler.reset()
    toy = attached(backend)
    toy.denoiser.compile(backend=compiler, fullgraph=True)
    with hotshoe.watch() as log, torch.no_grad():
        Toy()(0)
        toy(0)
        toy(1)
    calls = {"torch-flash": [("torch-flash", 6, "denoiser.0")]}
    both = [("torch-flash", 2, "denoiser.0"), (backend, 4, "denoiser.0")]
    assert seen(log) == calls.get(backend, both)


def test_a_note_says_why_auto_had_only_a_slow_provider():
    with hotshoe.record() as log:
        hotshoe.attention(Q.double(), K.double(), V.double()[..., :8])
    (receipt,) = log.receipts
    assert receipt.provider == "torch-sdpa"
    assert receipt.note.startswith("cpu: ")
    assert "float64" in receipt.note


@pytest.mark.parametrize("name", ["module_call", "keys_after"])
def test_a_private_name_that_torch_dropped_is_a_fault_and_ends_nothing(monkeypatch, name):
    getattr(_torch, name)  # so that the real one comes back afterwards
    monkeypatch.delattr(_torch, name)
    monkeypatch.setitem(_torch._NAMES, name, _torch._NAMES[name]._replace(path="torch:_gone"))
    monkeypatch.setattr("hotshoe.observe.recording._faults", {})
    monkeypatch.setattr("hotshoe.observe.stock.ops._libraries", {})
    images = []
    with (
        pytest.raises(hotshoe.UnexpectedKernelError, match=r"no torch\._gone"),
        hotshoe.watch("torch-flash"),
    ):
        images.append(Toy()(0))
    assert torch.equal(images[0], Toy()(0))
    report = hotshoe.gate.run(Toy(), Toy(), expect="torch-flash", seeds=[0])
    assert report.verdict == "wrong-kernel"


def test_compare_needs_none_of_torchs_private_names(tmp_path):
    for name in ("a.png", "b.png"):
        Image.new("RGB", (8, 8)).save(tmp_path / name)
    code = """
from hotshoe import _torch, gate
_torch._NAMES.update({name: it._replace(path="torch:_gone") for name, it in _torch._NAMES.items()})
assert gate.compare("a.png", "b.png").passed
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
