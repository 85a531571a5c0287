"""A watch, the audit and the gate never take a quantised call for an exact one."""

import sys

import pytest
import torch
from torch import nn

import doubles
import hotshoe
import quantising
from cases import needs_int8
from gate_sides import detail, statuses
from hotshoe import gate
from hotshoe.core import stand_in
from hotshoe.observe.audit import is_wrong
from hotshoe.providers.cpu_int8 import Int8Kernel
from machines import H100
from watching import PROLOGUE, imported, watched

Q, K, V = torch.randn(3, 1, 192, 2, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
SAGE = """
import quantising
def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, smooth_k=True):
    return quantising.int8_attention(q, k, v, softmax_scale=sm_scale)[0].to(q.dtype)
"""


def marks(log):
    return [(it.provider, it.calls, it.approximate) for it in log.receipts]


@pytest.fixture
def fa3(monkeypatch):
    doubles.pretend(monkeypatch, H100)
    yield doubles.install_as(monkeypatch, "fa3-standalone")
    monkeypatch.undo()
    hotshoe.selection.choice.forget()


@pytest.mark.parametrize("whose", ["stock", "hotshoe's"])
def test_fp8_on_fa3_is_fa3_fp8_and_never_fa3(fa3, whose):
    def attend():
        if whose == "stock":
            return fa3.flash_attn_func(*(it.to(quantising.E4M3) for it in (Q, K, V)))
        return hotshoe.attention(Q, K, V, backend="fa3-fp8")

    with hotshoe.watch("fa3-fp8", audit=True) as log:
        attend()
    assert marks(log) == [("fa3-fp8", 1, True)]
    assert not is_wrong(log.receipts[0])
    for name in ("fa3", "fa3-standalone"):
        with pytest.raises(hotshoe.UnexpectedKernelError, match="fa3-fp8"), hotshoe.watch(name):
            attend()
    with pytest.raises(hotshoe.UnexpectedKernelError), hotshoe.watch("fa3-fp8") as log:
        fa3.flash_attn_func(Q, K, V)
    assert marks(log) == [("fa3-standalone", 1, False)]


def test_an_fp8_cache_makes_another_kernel_approximate_and_leaves_its_family(monkeypatch, tmp_path):
    module = imported(monkeypatch, tmp_path, "flash_attn", "def flash_attn_func(q, k, v): return q")
    cache = K.to(quantising.E4M3)
    with pytest.raises(hotshoe.UnexpectedKernelError) as caught, hotshoe.watch("fa2") as log:
        module.flash_attn_func(Q, cache, cache)
    assert marks(log) == [("fa2-standalone", 1, True)]
    assert "fa2-standalone (approximate) ran" in str(caught.value)


def test_stock_sage_and_ours_are_each_one_approximate_call(fa3, monkeypatch, tmp_path):
    module = imported(monkeypatch, tmp_path, "sageattention", SAGE)
    with hotshoe.watch("SAGE_ATTN", audit=True) as log:
        module.sageattn(Q, K, V, tensor_layout="NHD")
        hotshoe.attention(Q, K, V, backend="sage", deterministic=True)
    assert marks(log) == [("sage", 1, True)] * 2
    assert len({it.build for it in log.receipts}) == 1
    assert [0.005 < it.error < 0.03 and not is_wrong(it) for it in log.receipts] == [True] * 2


@needs_int8
def test_the_audit_allows_rounding_only_where_the_call_was_quantised(monkeypatch):
    def spoilt(self, call, *_):
        return lambda call: (hotshoe.providers.cpu.load().compute(call)[0] * 1.05, None)

    for queries in (192, 1):
        hotshoe.attention(Q[:, :queries], K, V, backend="cpu-int8")
    hotshoe.selection.signatures.kept.clear()
    monkeypatch.setattr(Int8Kernel, "prepare", spoilt)
    with hotshoe.record(audit=True) as log:
        for queries in (192, 1):
            hotshoe.attention(Q[:, :queries], K, V, backend="cpu-int8")
    assert [(it.approximate, is_wrong(it)) for it in log.receipts] == [(True, False), (False, True)]
    with pytest.raises(hotshoe.ConformanceError, match="quantise badly"), hotshoe.record(0.03):
        hotshoe.attention(Q, K, V, backend="cpu-int8")
    hotshoe.selection.choice.forget()


@needs_int8
def test_the_command_marks_it_and_does_not_take_it_for_cpu(tmp_path):
    code = f"{PROLOGUE}import hotshoe\nq = torch.randn(1, 128, 2, 64)\n"
    code += "for n in (128, 1): hotshoe.attention(q[:, :n], q, q, backend='cpu-int8')"
    found = watched(tmp_path, "--expect", "cpu", "script.py", code=code)
    assert (found.status, [it["approximate"] for it in found.receipts]) == (1, [True, False])
    assert "cpu-int8 (approximate)" in found.stderr
    assert "computed exactly" in found.stderr
    assert "slower path" not in found.stderr


class Painter(nn.Module):
    def __init__(self, backend):
        super().__init__()
        self.backend = backend

    def forward(self, seed):
        q, k, v = torch.randn(3, 1, 128, 3, 64, generator=torch.Generator().manual_seed(seed))
        return hotshoe.attention(q, k, v, backend=self.backend).transpose(1, 2).mul(4).sigmoid()


@needs_int8
def test_the_gate_judges_it_only_under_its_own_name(monkeypatch):
    exact, quantised = Painter("cpu"), Painter("cpu-int8")
    assert statuses(gate.run(exact, quantised, expect="cpu", seeds=[0]))["kernels"] == "failed"
    report = gate.run(exact, quantised, expect=("cpu", "cpu-int8"), seeds=[0])
    assert (statuses(report)["kernels"], statuses(report)["calls"]) == ("passed", "passed"), report

    prepare = Int8Kernel.prepare
    hotshoe.selection.signatures.kept.clear()
    monkeypatch.setattr(
        Int8Kernel, "prepare",
        lambda *given: lambda call: prepare(*given)(call._replace(v=call.v.flip(1))),
    )  # fmt: skip
    report = gate.run(exact, quantised, expect=("cpu", "cpu-int8"), seeds=[0])
    assert "of the candidate are wrong" in detail(report, "calls")
    hotshoe.selection.choice.forget()


def test_a_real_module_behind_the_stand_in_keeps_its_name(fa3):
    stand_in.rename_real_modules(["flash_attn_interface"])
    try:
        with hotshoe.watch() as log:
            fa3.flash_attn_func(Q, K, V)
    finally:
        sys.modules["flash_attn_interface"] = sys.modules.pop(fa3.__name__)
    assert marks(log) == [("fa3-standalone", 1, False)]
