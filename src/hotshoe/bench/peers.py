"""The libraries that hotshoe is timed against. Each turns a `Piece` into a call."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotshoe.bench.layouts import Piece

Prepare = Callable[[Piece], Callable[[], Tensor]]


class Peer(NamedTuple):
    name: str
    package: str
    prepare: Prepare
    has_sinks: bool = False
    trains: bool = False
    cpu_only: bool = True

    def version(self) -> str:
        """Raises whatever importing it raises."""
        return str(_module(self.package).__version__)


def _module(package: str) -> Any:
    # OpenVINO reports usage as it is imported, unless it finds this package missing.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return importlib.import_module(package)


def _sdpa(piece: Piece) -> Callable[[], Tensor]:
    q, k, v, mask, causal, _ = piece
    attend, grouped = torch.nn.functional.scaled_dot_product_attention, q.shape[1] != k.shape[1]
    if mask is None and not causal and not grouped:
        return functools.partial(attend, q, k, v)
    return functools.partial(attend, q, k, v, mask, is_causal=causal, enable_gqa=grouped)


def _zentorch(piece: Piece) -> Callable[[], Tensor]:
    q, k, v, mask, causal, _ = piece
    attend = torch.ops.zentorch.zentorch_sdpa.default
    return lambda: attend(q, k, v, 0.0, causal, attn_mask=mask)[0]


def _openvino(piece: Piece) -> Callable[[], Tensor]:
    """A model of one node, with static shapes and its tensors bound once."""
    ov = _module("openvino")
    q, k, v, mask, causal, sinks = piece
    kind = {torch.bfloat16: ov.Type.bf16, torch.float16: ov.Type.f16}.get(q.dtype, ov.Type.f32)
    tensors = [q, k, v] if mask is None else [q, k, v, mask]
    if sinks is not None:
        tensors += [q.new_tensor(q.shape[-1] ** -0.5), sinks.view(1, -1, 1, 1)]
    parameters = [ov.opset13.parameter(list(t.shape), kind) for t in tensors]
    factory = _module("openvino.utils.node_factory").NodeFactory("opset13")
    node = factory.create("ScaledDotProductAttention", parameters, {"causal": causal})
    settings = {
        "INFERENCE_PRECISION_HINT": kind,
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,  # it would leave the calling thread pinned
    }
    model = _openvino_core().compile_model(ov.Model([node], parameters), "CPU", settings)
    request, out = model.create_infer_request(), torch.empty_like(q)

    def shared(tensor: Tensor) -> object:
        return ov.Tensor(tensor.view(-1).view(torch.uint8).numpy(), ov.Shape(tensor.shape), kind)

    request.set_input_tensors(dict(enumerate(map(shared, tensors))))
    request.set_output_tensor(shared(out))

    def run(keep_alive: object = tensors) -> Tensor:
        request.infer(share_outputs=True)
        return out

    return run


@functools.cache
def _openvino_core() -> Any:
    return _module("openvino").Core()


PEERS = (
    Peer("sdpa", "torch", _sdpa, trains=True, cpu_only=False),
    Peer("zentorch", "zentorch", _zentorch),
    Peer("openvino", "openvino", _openvino, has_sinks=True),
)
