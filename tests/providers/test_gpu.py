"""Every installed provider on a real GPU."""

import pytest
import torch

import hotshoe
import oracle
from comparing import tensors
from hotshoe.checks.verify import runner
from hotshoe.providers.registry import PROVIDERS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

LOCAL = [name for name, provider in PROVIDERS.items() if not provider.remote and name != "cpu"]


@pytest.fixture(params=LOCAL)
def backend(request):
    try:
        return hotshoe.require(request.param)
    except hotshoe.UnavailableError as error:
        pytest.skip(str(error))


@pytest.fixture
def inputs(backend):
    on_gpu = [tensor.cuda() for tensor in tensors((2, 70), (2, 150), size=64, dtype=torch.bfloat16)]
    if hotshoe.explain(*on_gpu, causal=True, backend=backend).provider is None:
        pytest.skip("it has no bfloat16 here")
    return on_gpu


def assert_is_causal_attention(out, inputs):
    expected, _ = oracle.dense(*(tensor.cpu() for tensor in inputs), causal=True)
    torch.testing.assert_close(out.cpu().double(), expected, atol=2e-2, rtol=2e-2)


@pytest.mark.slow
def test_the_conformance_matrix(backend):
    report = runner.verify(backend, "cuda:0", seconds=1800)
    if report.unavailable:
        pytest.skip(str(report.unavailable[0]))
    assert report.has_passed_any
    assert [outcome for outcome in report.outcomes if not outcome.holds] == []


def test_a_cuda_graph_after_a_warm_up(backend, inputs):
    if backend == "reference":
        pytest.skip("it is not meant for capture")
    hotshoe.attention(*inputs, causal=True, backend=backend)
    graph = torch.cuda.CUDAGraph()
    with hotshoe.record() as log, torch.cuda.graph(graph):
        out = hotshoe.attention(*inputs, causal=True, backend=backend)
    inputs[0].normal_()
    graph.replay()
    assert_is_causal_attention(out, inputs)
    assert [(receipt.provider, receipt.captured) for receipt in log.receipts] == [(backend, True)]


@pytest.mark.slow
def test_under_torch_compile(backend, inputs):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *tensors: hotshoe.attention(*tensors, causal=True, backend=backend),
        fullgraph=not backend.startswith("fa4") and not backend.endswith("vllm"),
    )
    assert_is_causal_attention(compiled(*inputs), inputs)
