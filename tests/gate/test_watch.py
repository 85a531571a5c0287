"""`observe.Watch` by itself: exactly which receipts a block of code leaves."""

import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from PIL import Image

import hotshoe
from gate_sides import Mixer, Toy
from hotshoe import _torch, distributed
from hotshoe.conformance import first_use
from hotshoe.observe import receipts
from hotshoe.observe.samples import Sampler
from hotshoe.observe.watch import Place, Watch
from hotshoe.selection import choice
from lanes import ROOT

Q, K, V = torch.randn(3, 1, 12, 2, 16, generator=torch.Generator().manual_seed(0))


def seen(watch):
    return [(evidence, it.provider, it.calls, it.module) for evidence, it in watch.seen]


def test_a_call_of_hotshoes_gets_its_whole_receipt_and_its_module():
    toy = Toy(Mixer(lambda *it: hotshoe.attention(*it, causal=True, backend="cpu")))
    with hotshoe.record() as log, Watch() as watch:
        toy(0)
    (recorded,) = log.receipts
    assert (recorded.provider, recorded.calls, recorded.module) == ("cpu", 2, None)
    named = hotshoe.Receipt(**vars(recorded) | {"module": "denoiser.0"})
    assert watch.seen == [("receipts", named)]
    assert receipts.listeners == []


def test_each_call_counts_once_across_threads_and_nested_watches():
    def call():
        hotshoe.attention(Q, K, V, backend="cpu")

    with Watch() as outer:
        call()
        with Watch() as inner:
            call()
            thread = threading.Thread(target=call)
            thread.start()
            thread.join()
        call()
    assert seen(inner) == [("receipts", "cpu", 2, None)]
    assert seen(outer) == [("receipts", "cpu", 4, None)]


def test_the_model_gets_what_the_hook_returns():
    places = []
    with Watch(hook=lambda place, out: places.append(place) or out * 0) as watch:
        image = Toy()(0)
    assert torch.equal(image, torch.full_like(image, 0.5))
    assert places == [Place("denoiser", "denoiser.0")] * 2
    assert seen(watch) == [("the profiler", "torch-flash", 2, "denoiser.0")]


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.mark.parametrize("name", ["ring_attention", "ulysses_attention"])
@pytest.mark.parametrize("backend", ["cpu", "torch-flash"])
def test_a_distributed_call_is_seen_and_sampled(one_rank, backend, name):
    sampler = Sampler(0)
    with hotshoe.record() as log, Watch(sampler=sampler) as watch:
        getattr(distributed, name)(Q, K, V, group=one_rank, causal=True, backend=backend)
    assert seen(watch) == [("receipts", backend, 1, None)]
    assert [it for _, it in watch.seen] == log.receipts
    assert [it.excess < 1 for it in sampler.samples] == [True]


@pytest.mark.parametrize("backend", ["torch-sdpa", "torch-flash", "import:checked_vendor"])
def test_a_first_use_check_is_not_the_programs_attention(monkeypatch, tmp_path, backend):
    (tmp_path / "checked_vendor.py").write_text((ROOT / "tests/hub_kernel.py").read_text())
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "checked_vendor", None)  # so that the import is undone
    del sys.modules["checked_vendor"]
    first_use.forget()
    choice.forget()
    sampler = Sampler(0)
    with Watch(sampler=sampler) as watch:
        hotshoe.attention(Q, K, V, backend=backend)
    assert first_use._verdicts, "no first-use check ran"
    assert seen(watch) == [("receipts", backend, 1, None)]
    assert len(sampler.samples) == 1


@pytest.mark.parametrize("name", ["sdpa", "skip_code"])
def test_watching_names_a_private_name_that_torch_dropped(monkeypatch, name):
    getattr(_torch, name)  # so that the real one comes back afterwards
    monkeypatch.delattr(_torch, name)
    monkeypatch.setitem(_torch._NAMES, name, _torch._NAMES[name]._replace(path="torch:_gone"))
    with pytest.raises(hotshoe.UnavailableError, match=r"no torch\._gone"), Watch():
        pass


def test_compare_needs_none_of_torchs_private_names(tmp_path):
    for name in ("a.png", "b.png"):
        Image.new("RGB", (8, 8)).save(tmp_path / name)
    code = """
from hotshoe import _torch, gate
_torch._NAMES.update({name: it._replace(path="torch:_gone") for name, it in _torch._NAMES.items()})
assert gate.compare("a.png", "b.png").passed
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
