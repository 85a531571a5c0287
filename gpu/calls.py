"""Makes the public calls eagerly, compiled and captured, and judges them as `verify` does."""

import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import hotshoe
from hotshoe.conformance.cases import Lengths, several_blocks
from hotshoe.conformance.matrix import Case, judge
from hotshoe.core.call import Call
from hotshoe.core.causes import error_line
from hotshoe.core.devices import synchronize
from hotshoe.core.errors import Reason, RefusalError
from hotshoe.core.layout import Packing
from hotshoe.core.request import Hints, Request
from hotshoe.providers import reference
from hotshoe.providers.base import Kernel, Provider
from hotshoe.providers.registry import PROVIDERS
from hotshoe.verify.results import Finding
from hotshoe.verify.runner import finding_of

Attend = Callable[[Tensor, Tensor, Tensor], Any]
Mode = Callable[[Attend, Tensor, Tensor, Tensor], Any]  # makes the call, and returns its result

_GQA = dict(heads=8, kv_heads=2, head_dim=128, value_dim=128)
_PACK = dict(_GQA, packed=True, return_lse=True)
_PAGED = dict(_GQA, paged=True, page_size=256, causal=True)
_UNEQUAL = Lengths((700, 1, 333, 64), (1100, 257, 333, 40))
_SQUARE = Lengths((300,), (300,))
_DECODING = Lengths((1,), (2100,))
_BLOCKS = dict(_GQA, block_mask=(256, 128))
_IN_BLOCKS = several_blocks((256, 128))
_PAGED_DECODING = Lengths((1, 1, 1), (2100, 7, 256))


def _cases(**cases: tuple[dict[str, Any], Lengths]) -> dict[str, Case]:
    return {
        name.replace("_", " "): Case(name, "backward" if "gradients" in it else "forward", it, size)
        for name, (it, size) in cases.items()
    }


PACKED = _cases(
    GQA_with_LSE=(_PACK, _UNEQUAL),
    causal_GQA_with_LSE=(dict(_PACK, causal=True), _UNEQUAL),
    pages=(_PAGED, _UNEQUAL),
)
COMPILED = _cases(
    causal=(dict(_GQA, causal=True), _SQUARE),
    packed_with_LSE=(dict(_PACK, causal=True), _UNEQUAL),
    gradients=(dict(_GQA, causal=True, gradients=True), _SQUARE),
    dropout=(dict(_GQA, causal=True, gradients=True, dropout_p=0.125), _SQUARE),
    ALiBi=(dict(_GQA, causal=True, alibi_slopes=True), _SQUARE),
    pages=(_PAGED, _PAGED_DECODING),
    blocks=(dict(_BLOCKS, gradients=True), _IN_BLOCKS),
)
CAPTURED = _cases(
    causal=(dict(_GQA, causal=True), _SQUARE),
    decoding=(dict(_GQA, causal=True), _DECODING),
    packed_with_LSE=(dict(_PACK, causal=True), _UNEQUAL),
    packed_float32=(dict(_PACK, dtype="float32"), _UNEQUAL),
    pages=(_PAGED, _PAGED_DECODING),
    blocks=(_BLOCKS, _IN_BLOCKS),
)


def packed(backend: str, device: str, case: str) -> Finding:
    return _judged(backend, device, PACKED[case], lambda attend, *tensors: attend(*tensors))


def compiled(backend: str, device: str, case: str) -> Finding:
    torch.compiler.reset()
    return _judged(backend, device, COMPILED[case], _compile)


def captured(backend: str, device: str, case: str) -> Finding:
    return _judged(backend, device, CAPTURED[case], _capture)


def graph_class(device: str) -> Any:
    """Returns `torch.cuda.CUDAGraph` or its like, or None if the device has no graphs."""
    device_type = torch.device(device).type
    return getattr(torch.get_device_module(device_type), f"{device_type.upper()}Graph", None)


def _compile(attend: Attend, q: Tensor, k: Tensor, v: Tensor) -> Any:
    return torch.compile(attend, fullgraph=True)(q, k, v)


def _capture(attend: Attend, q: Tensor, k: Tensor, v: Tensor) -> Any:
    """The inputs get their values after the capture, so only a true replay gives the answer."""
    device, inputs = str(q.device), [torch.zeros_like(tensor) for tensor in (q, k, v)]
    attend(*inputs)  # the first-use check cannot run during a capture
    synchronize(device)
    module = torch.get_device_module(device)
    module.set_device(q.device)  # the capture's stream belongs to the current device
    graph = graph_class(device)()
    try:
        with hotshoe.record() as log, module.graph(graph):
            result = attend(*inputs)
    except RuntimeError as error:  # ending a failed capture raises too, and hides the cause
        raise error.__context__ or error from None
    if q.is_cuda and [receipt.captured for receipt in log.receipts] != [True]:
        raise AssertionError(f"the receipts do not show one captured call: {log}")
    for blank, values in zip(inputs, (q, k, v), strict=True):
        blank.copy_(values)
    graph.replay()
    synchronize(device)  # the graph and its inputs must outlive the replay
    return result


def _judged(backend: str, device: str, case: Case, mode: Mode) -> Finding:
    kernel = _PublicCall(backend, mode)
    with hotshoe.record() as log:
        outcome = judge(Provider(backend, kernel.capabilities, lambda: kernel), case, device)
    return with_receipts(finding_of(outcome), backend, log.receipts)


def with_receipts(finding: Finding, backend: str, receipts: list[hotshoe.Receipt]) -> Finding:
    """A right answer counts only if the provider that was asked for computed it."""
    if finding.status != "passed":
        return finding
    ran = sorted({receipt.provider for receipt in receipts})
    if not ran or (backend != "auto" and ran != [backend]):
        return replace(finding, status="wrong", detail=f"the call's receipts name {ran}")
    return replace(finding, data={**finding.data, "provider": ", ".join(ran)})


class AdmittedCallError(Exception):
    """A call that hotshoe admitted has raised. Whatever the error says, that is no refusal."""

    def __init__(self, error: Exception) -> None:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        super().__init__(f"in {Path(frame.filename).name}:{frame.lineno}, {error_line(error)}")


class _PublicCall(Kernel):
    """Wraps hotshoe's public call as a kernel, which lists every feature and refuses as it runs."""

    build = f"hotshoe {hotshoe.__version__}"
    capabilities = reference.CAPABILITIES
    lse_gradient = False

    def __init__(self, backend: str, mode: Mode) -> None:
        self._backend, self._mode = backend, mode
        self._approximate: Kernel | None = None
        if backend in PROVIDERS and PROVIDERS[backend].capabilities.error is not None:
            self._approximate = PROVIDERS[backend].load()
            self.capabilities = replace(
                self.capabilities, error=self._approximate.capabilities.error
            )

    def why_exact(self, request: Request, queries: int, keys: int) -> str | None:
        return self._approximate.why_exact(request, queries, keys) if self._approximate else None

    def length_reasons(self, request: Request, hints: Hints) -> tuple[Reason, ...]:
        return self._approximate.length_reasons(request, hints) if self._approximate else ()

    def forward(self, call: Call) -> tuple[Tensor, Tensor | None]:
        given = call.request().options
        options = {name: value for name, value in call.options().items() if name in given}
        options["backend"] = self._backend
        if call.block_mask is not None:
            options["block_mask"] = hotshoe.Blocks(*call.block_mask)
        function: Callable[..., Any] = hotshoe.attention
        if call.packing is not None:
            function = hotshoe.paged_attention if call.is_paged() else hotshoe.varlen_attention
            options |= self._layouts(call, call.packing)
        plan = hotshoe.explain(call.q, call.k, call.v, **options)
        if plan.provider is None:
            raise plan.error()

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
            return function(q, k, v, **options)

        try:
            result = self._mode(attend, call.q, call.k, call.v)
        except RefusalError:
            raise
        except Exception as error:
            raise AdmittedCallError(error) from error
        return (result[0], result[1]) if call.return_lse else (result, None)

    def _layouts(self, call: Call, packing: Packing) -> dict[str, Any]:
        """As most programs pass them: on the device, with bounds. A capture takes `Offsets`."""
        sides = {"q": packing.q} if call.is_paged() else {"q": packing.q, "k": packing.k}
        found: dict[str, Any] = {}
        for name, side in sides.items():
            if self._mode is _capture:
                found[f"cu_seqlens_{name}"] = hotshoe.Offsets(side.offsets)
            else:
                found |= {f"cu_seqlens_{name}": side.offsets, f"max_seqlen_{name}": side.longest}
        if call.is_paged():
            k = packing.k
            found |= {"block_table": k.pages, "seqlens_k": k.used, "max_seqlen_k": k.longest}
        return found
