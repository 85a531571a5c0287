"""What a provider can compute, as data that is checked before any kernel runs."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from hotshoe.core.errors import Reason
from hotshoe.core.host import Host
from hotshoe.core.request import Feature, Request

Rule = Callable[[Request, Host], Iterable[Reason]]

ANOTHER_PROVIDER = "name a provider that has it, or let backend='auto' choose"

# How a caller asks for each feature, for messages.
_SPELLING = {
    Feature.PACKED: "packed sequences (varlen_attention)",
    Feature.GQA: "{r.heads} query heads over {r.kv_heads} KV heads",
    Feature.VALUE_DIM: "v's head size {r.value_dim} beside q's {r.head_dim}",
    Feature.CAUSAL: "causal=True",
    Feature.WINDOW: "window_size={r.window_size}",
    Feature.SOFTCAP: "softcap={r.softcap}",
    Feature.SINKS: "sinks",
    Feature.KEY_MASK: "key_mask",
    Feature.BOOL_MASK: "a bool mask",
    Feature.FLOAT_MASK: "a {r.mask} mask",
    Feature.NONPOSITIVE_SCALE: "softmax_scale={r.softmax_scale}",
    Feature.LSE: "return_lse=True",
    Feature.DETERMINISTIC: "deterministic=True",
    Feature.GRADIENTS: "gradients (an input has requires_grad=True)",
    Feature.SINK_GRADIENTS: "a gradient for sinks (sinks.requires_grad=True)",
    Feature.MASK_GRADIENTS: "a gradient for mask (mask.requires_grad=True)",
}
_FIXES = {
    Feature.SINKS: "call it without sinks and with return_lse=True, then hotshoe.apply_sinks",
    Feature.GRADIENTS: f"call it under torch.no_grad(), or {ANOTHER_PROVIDER}",
    Feature.SINK_GRADIENTS: f"pass sinks.detach(), or {ANOTHER_PROVIDER}",
    Feature.MASK_GRADIENTS: "pass mask.detach(), or backend='reference'",
}


@dataclass(frozen=True)
class Capabilities:
    """Whether a provider can run a call. Whether it is fast is another question."""

    devices: tuple[str, ...] | None  # None is any device
    dtypes: tuple[str, ...]
    features: frozenset[Feature]
    max_head_dim: int | None = None
    rules: tuple[Rule, ...] = ()  # limits that the fields above cannot express

    def refusals(self, request: Request, host: Host) -> Iterator[Reason]:
        """Every reason against this call; none means yes."""
        if self.devices is not None and request.device_type not in self.devices:
            yield Reason(
                "unsupported-device",
                f"q is on {request.device}, and it runs on {' or '.join(self.devices)}",
                "move the tensors, or let backend='auto' choose",
            )
        if request.dtype not in self.dtypes:
            yield Reason(
                "unsupported-dtype",
                f"q is {request.dtype}, and it takes {', '.join(self.dtypes)}",
                f"cast q, k and v to {self.dtypes[0]}, or {ANOTHER_PROVIDER}",
            )
        for name, size in (("q", request.head_dim), ("v", request.value_dim)):
            if self.max_head_dim is not None and size > self.max_head_dim:
                yield Reason(
                    "unsupported-head-dim",
                    f"{name} has head size {size}, and its limit is {self.max_head_dim}",
                    "let backend='auto' choose; 'reference' takes any size",
                )
        for feature in sorted(request.features - self.features):
            yield lacking(feature, request)
        for rule in self.rules:
            yield from rule(request, host)


def lacking(feature: Feature, request: Request) -> Reason:
    return Reason(
        f"unsupported-{feature.value.replace('_', '-')}",
        f"it does not support {_SPELLING[feature].format(r=request)}",
        _FIXES.get(feature, ANOTHER_PROVIDER),
    )
