"""The libraries that hotshoe is timed against, and the ways to hand them a call.

A peer has SDPA's interface, and is timed in the arrangement that suits it best. It gets contiguous
tensors with the heads first, and neither that copy nor the copy back is timed.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hotshoe.bench.shapes import Inputs
from hotshoe.core.visibility import alibi_bias, visible


class SdpaCall(NamedTuple):
    """The arguments of one SDPA call: (B, H, L, D) tensors, and an additive mask."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    causal: bool = False
    sinks: Tensor | None = None
    dropout_p: float = 0.0

    def with_gradients(self) -> "SdpaCall":
        q, k, v = (t.detach().requires_grad_() for t in (self.q, self.k, self.v))
        return self._replace(q=q, k=k, v=v)


class Arrangement(NamedTuple):
    """One way to compute a hotshoe call through SDPA's interface."""

    name: str
    calls: Sequence[SdpaCall]
    restore: Callable[[Sequence[Tensor]], Tensor]  # from the calls' outputs to hotshoe's


def arrangements(inputs: Inputs) -> Iterator[Arrangement]:
    """Yields each way to compute the call. The first is the one that a model would use."""
    if inputs.shape.packed:
        yield from (_looped(inputs), _padded(inputs))
        return
    shape = inputs.shape
    q, k, v = (_heads_first(t) for t in (inputs.q, inputs.k, inputs.v))
    causal = shape.causal and not (shape.window or shape.alibi) and shape.queries == shape.keys
    sees_all = shape.queries == 1 and not (shape.window or shape.hidden_keys)
    call = inputs.unpaged().call()
    seen = None if causal or sees_all else visible(call)
    mask = inputs.options["mask"] if shape.bias else None if seen is None else _additive(seen, q)
    if shape.alibi:
        mask = (alibi_bias(call) + (0 if mask is None else mask)).to(q.dtype)
    plain = SdpaCall(q, k, v, mask, causal, inputs.options.get("sinks"))
    yield Arrangement("plain", [plain], lambda outs: outs[0].transpose(1, 2))
    group = shape.heads // shape.kv_heads
    if group == 1:
        return
    if not causal and mask is None and plain.sinks is None:
        rows = plain._replace(q=q.view(shape.batch, shape.kv_heads, -1, shape.head_dim))
        yield Arrangement(
            "group as rows", [rows], lambda outs: outs[0].reshape(q.shape).transpose(1, 2)
        )
    else:
        repeated = plain._replace(k=k.repeat_interleave(group, 1), v=v.repeat_interleave(group, 1))
        yield Arrangement("repeated K and V", [repeated], lambda outs: outs[0].transpose(1, 2))


def _looped(inputs: Inputs) -> Arrangement:
    calls = [
        SdpaCall(_heads_first(q[None]), _heads_first(k[None]), _heads_first(v[None]))
        for q, k, v in zip(*_sequences(inputs), strict=True)
    ]
    return Arrangement(
        "loop", calls, lambda outs: torch.cat([out[0].transpose(0, 1) for out in outs])
    )


def _padded(inputs: Inputs) -> Arrangement:
    q, k, v = (_heads_first(pad_sequence(list(t), batch_first=True)) for t in _sequences(inputs))
    lengths = torch.tensor(inputs.shape.packed, device=q.device)
    present = torch.arange(q.shape[2], device=q.device) < lengths[:, None]
    plain = SdpaCall(q, k, v, _additive(present[:, None, None], q))
    return Arrangement("padding", [plain], lambda outs: outs[0].transpose(1, 2)[present])


def _sequences(inputs: Inputs) -> list[tuple[Tensor, ...]]:
    return [t.split(inputs.shape.packed) for t in (inputs.q, inputs.k, inputs.v)]


def _additive(seen: Tensor, like: Tensor) -> Tensor:
    return like.new_zeros(seen.shape).masked_fill(~seen, -torch.inf)


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor.detach().transpose(1, 2).contiguous()


class Peer(NamedTuple):
    name: str
    package: str
    prepare: Callable[[SdpaCall], Callable[[], Tensor]]  # does the work that is not timed
    has_sinks: bool = False
    trains: bool = False  # whether it has a backward pass, and dropout
    cpu_only: bool = True

    def version(self) -> str:
        """Imports the package, and raises whatever that raises."""
        return str(_module(self.package).__version__)


def _module(package: str) -> Any:
    # OpenVINO reports usage as it is imported, unless it finds this package missing.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return importlib.import_module(package)


def _sdpa(call: SdpaCall) -> Callable[[], Tensor]:
    q, k, v, mask, causal, _, dropout_p = call
    attend, grouped = torch.nn.functional.scaled_dot_product_attention, q.shape[1] != k.shape[1]
    if mask is None and not (causal or grouped or dropout_p):
        return functools.partial(attend, q, k, v)
    return functools.partial(attend, q, k, v, mask, dropout_p, causal, enable_gqa=grouped)


def _zentorch(call: SdpaCall) -> Callable[[], Tensor]:
    q, k, v, mask, causal, *_ = call
    attend = torch.ops.zentorch.zentorch_sdpa.default
    return lambda: attend(q, k, v, 0.0, causal, attn_mask=mask)[0]


def _openvino(call: SdpaCall) -> Callable[[], Tensor]:
    """Compiles a model of one node, with static shapes and its tensors bound once."""
    ov = _module("openvino")
    q, k, v, mask, causal, sinks, _ = call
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
        "ENABLE_CPU_PINNING": False,  # pinning would leave the calling thread pinned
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
