"""What all approximate providers share: their receipts, and their lack of a backward pass."""

import json

import pytest
import torch

import hotshoe
from hotshoe.observe import files
from hotshoe.providers import cpu
from hotshoe.providers.base import Provider
from hotshoe.providers.opaque import OpaqueKernel
from hotshoe.providers.registry import PROVIDERS
from lanes import ROOT

NAME, NOTE = "cpu-int8", "too few rows to quantise"


class Marked(OpaqueKernel):
    """It returns ones, so that no exact kernel can pass for it."""

    build, capabilities = "marked", cpu.CAPABILITIES.approximate(0.02)

    def compute(self, call):
        return call.empty_out().fill_(1), call.empty_lse().zero_() if call.return_lse else None

    def why_exact(self, request, queries, keys):
        return NOTE if queries * request.heads // request.kv_heads < 32 else None


@pytest.fixture
def marked(monkeypatch):
    kernel = Marked(NAME)
    provider = Provider(NAME, kernel.capabilities, lambda: kernel, embedded=True)
    monkeypatch.setitem(PROVIDERS, NAME, provider)


def attend(q, k):
    return hotshoe.attention(q, k, k, backend=NAME)


class Model(torch.nn.Module):
    forward = staticmethod(attend)


def exported(function):
    lengths = {"q": {1: torch.export.Dim("queries", max=999)}, "k": None}
    given = torch.randn(1, 20, 4, 16), torch.randn(1, 40, 2, 16)
    return torch.export.export(Model(), given, dynamic_shapes=lengths).module()


WAYS = {
    "eager": lambda function: function,
    "compiled": lambda it: torch.compile(it, backend="aot_eager", fullgraph=True, dynamic=True),
    "exported": exported,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_receipt_says_whether_its_calls_were_quantised(marked, way):
    torch.compiler.reset()
    function, k = WAYS[way](attend), torch.randn(1, 40, 2, 16)
    with hotshoe.record() as log, torch._dynamo.config.patch(error_on_recompile=True):
        for queries in (17, 15, 16, 3, 50):
            assert (function(torch.randn(1, queries, 4, 16), k) == 1).all()
    found = [(it.provider, it.calls, it.approximate, it.note) for it in log.receipts]
    assert found == [(NAME, 3, True, None), (NAME, 2, False, NOTE)]
    assert [line.endswith("; approximate") for line in str(log).splitlines()] == [1, 0, 0]


def test_gradients_are_refused_once_and_with_a_fix(marked):
    q, sinks = torch.randn(1, 40, 4, 16, requires_grad=True), torch.zeros(4, requires_grad=True)
    with pytest.raises(hotshoe.UnsupportedError) as raised:
        hotshoe.attention(q, q, q, sinks=sinks, backend=NAME)
    (reason,) = raised.value.reasons
    assert reason.code == "unsupported-gradients"
    assert "approximate" in reason.message
    assert "torch.no_grad()" in reason.fix
    with hotshoe.record() as log:
        hotshoe.attention(q, q, q, backend=[NAME, "cpu"])
        with torch.no_grad():
            hotshoe.attention(q, q, q, backend=[NAME, "cpu"])
    assert [(it.provider, it.approximate) for it in log.receipts] == [("cpu", False), (NAME, True)]


def test_receipts_files_keep_the_field_and_old_ones_open(marked, tmp_path):
    with hotshoe.record() as log:
        attend(torch.randn(1, 40, 4, 16), torch.randn(1, 40, 2, 16))
    (tmp_path / "new.json").write_text(json.dumps(log.to_dict()))
    assert [it.approximate for it in files.read_file(tmp_path / "new.json").receipts] == [True]
    old = files.read_file(ROOT / "tests/data/receipts-0.1.0.json").receipts
    assert {it.approximate for it in old} == {False}
