"""Makes calls under `hotshoe.watch`, and holds its receipts to what is known to have run."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

import hotshoe
from gpu.calls import graph_class
from hotshoe.core.call import Call
from hotshoe.core.devices import synchronize
from hotshoe.observe.audit import is_wrong
from hotshoe.selection.names import provider_named
from hotshoe.verify.results import Finding

OURS, STOCK, COMPILED, CAPTURED = CASES = (
    "hotshoe's call",
    "a stock call",
    "a stock call, compiled",
    "a stock call, captured",
)
_CALLS = 3
_BEHIND_SDPA = {
    "torch-flash": SDPBackend.FLASH_ATTENTION,
    "torch-cudnn": SDPBackend.CUDNN_ATTENTION,
    "torch-efficient": SDPBackend.EFFICIENT_ATTENTION,
    "torch-math": SDPBackend.MATH,
}


@torch.no_grad()
def watched(backend: str, device: str, case: str) -> Finding:
    """`auto` has no stock call of its own, so it stands for SDPA's math kernel there."""
    q, k, v = torch.randn(3, 2, 320, 4, 128, device=device, dtype=torch.bfloat16)
    plan = hotshoe.explain(q, k, v, backend=backend)
    if plan.provider is None:
        return Finding("refused", "; ".join(it.message for it in plan.reasons))
    if case == OURS:
        return _judged(lambda: hotshoe.attention(q, k, v, backend=backend), plan.provider)
    name = "torch-math" if backend == "auto" else backend
    attend = _stock_call(name, Call(q, k, v))
    if attend is None or (case == COMPILED and not name.startswith("torch-")):
        return Finding("refused", "it has no such call")
    if case == CAPTURED and not q.is_cuda:
        return Finding("skipped", f"torch cannot capture graphs on {device}")
    torch.compiler.reset()
    with sdpa_kernel(_BEHIND_SDPA[name]) if name in _BEHIND_SDPA else contextlib.nullcontext():
        if case == CAPTURED:
            return _judged_in_a_graph(attend, name, device)
        if case == COMPILED:
            # torch's cache does not tell which of SDPA's kernels were allowed.
            with torch.compiler.config.patch(force_disable_caches=True):  # type: ignore[attr-defined]
                return _judged(torch.compile(attend, fullgraph=True), name, is_audited=False)
        return _judged(attend, name, is_audited=name != "torch-flex")


def _stock_call(name: str, call: Call) -> Callable[[], Any] | None:
    q, k, v = (it.transpose(1, 2) for it in call[:3])
    if name in _BEHIND_SDPA:
        return lambda: sdpa(q, k, v)
    if name == "torch-flex":
        return lambda: flex_attention(q, k, v)
    is_only_ours = name.startswith("cpu") or name == "torch-sdpa"
    return None if is_only_ours else provider_named(name).load().bare_call(call)


def _judged(attend: Callable[[], Any], name: str, is_audited: bool = True) -> Finding:
    with hotshoe.watch(audit=True) as log:
        outputs = [_output(attend()) for _ in range(_CALLS)]
    counts = [(it.provider, it.calls) for it in log.receipts]
    if counts != [(name, _CALLS)] or "the observer failed" in str(log):
        return Finding("wrong", f"{_CALLS} calls of {name} were seen as: {log}")
    (receipt,) = log.receipts
    if is_wrong(receipt) or (is_audited and receipt.error is None):
        return Finding("wrong", f"the audit's error is {receipt.error}")
    if not torch.equal(outputs[-1], _output(attend())):
        return Finding("wrong", "the output differs under a watch")
    return Finding("passed", receipt.note or "", {"provider": name, "error": receipt.error})


def _judged_in_a_graph(attend: Callable[[], Any], name: str, device: str) -> Finding:
    expected, graph = _output(attend()), graph_class(device)()
    torch.cuda.set_device(expected.device)
    with hotshoe.watch(audit=True) as log, torch.cuda.graph(graph):
        out = _output(attend())
    graph.replay()
    synchronize(device)
    if [(it.provider, it.calls, it.captured) for it in log.receipts] != [(name, 1, True)]:
        return Finding("wrong", f"one captured call of {name} was seen as: {log}")
    if not torch.equal(out, expected):
        return Finding("wrong", "the graph's output differs under a watch")
    return Finding("passed", data={"provider": name})


def _output(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]
