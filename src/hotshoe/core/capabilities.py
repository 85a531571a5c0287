"""What a provider can compute, as data that is checked before any kernel runs."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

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
    Feature.EXTERNAL_BACKWARD: "a backward pass that starts from a given out and lse",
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
    rules: tuple[Rule, ...] = ()  # limits that the other fields cannot express
    nvidia: tuple[str, ...] | None = None  # "8.6", "9.x" or "8.0+"; None is any
    rocm: bool = True  # AMD's GPUs are "cuda" devices too
    head_dim_step: int = 1
    sink_dtypes: tuple[str, ...] | None = None  # None is any

    def ruled(self, *rules: Rule) -> "Capabilities":
        return replace(self, rules=(*self.rules, *rules))

    def obstacles(self, host: Host) -> tuple[Reason, ...]:
        """Why no call at all can run on a machine whose best device is `host`."""
        if self.devices is None or "cpu" in self.devices:
            return ()
        if host.device_type not in self.devices:
            return (_no_device(self.devices, host),)
        return tuple(self._wrong_gpu(host))

    def refusals(self, request: Request, host: Host) -> Iterator[Reason]:
        """Every reason against this call; none means yes."""
        if self.devices is not None and request.device_type not in self.devices:
            yield Reason(
                "unsupported-device",
                f"q is on {request.device}, and it runs on {' or '.join(self.devices)}",
                "move the tensors, or let backend='auto' choose",
            )
        else:
            yield from self._wrong_gpu(host)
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
        if request.head_dim % self.head_dim_step or request.value_dim % self.head_dim_step:
            yield Reason(
                "unsupported-head-dim",
                f"q and v have head sizes {request.head_dim} and {request.value_dim}, "
                f"and it takes multiples of {self.head_dim_step}",
                "let backend='auto' choose; 'reference' takes any size",
            )
        takes_sinks = request.sinks is not None and Feature.SINKS in self.features
        if takes_sinks and self.sink_dtypes and request.sinks not in self.sink_dtypes:
            yield Reason(
                "unsupported-sinks-dtype",
                f"sinks are {request.sinks}, and it takes {', '.join(self.sink_dtypes)}",
                f"cast them if their rounding is acceptable, or {_FIXES[Feature.SINKS]}",
            )
        for feature in sorted(request.features - self.features):
            yield lacking(feature, request)
        for rule in self.rules:
            yield from rule(request, host)

    def _wrong_gpu(self, host: Host) -> Iterator[Reason]:
        """Asked before any launch: FlashAttention 3 on the wrong GPU ends the process."""
        if host.device_type != "cuda" or (self.nvidia is None and self.rocm):
            return
        if host.rocm is not None:
            if self.rocm:
                return
            found = f"{host.device_name or 'this GPU'} is driven by ROCm"
        elif host.capability is None:
            yield _no_device(("cuda",), host)
            return
        elif self.nvidia is None or any(_admits(it, host.capability) for it in self.nvidia):
            return
        else:
            major, minor = host.capability
            found = f"{host.device_name or 'this GPU'} has compute capability {major}.{minor}"
        yield Reason(
            "gpu-arch-unsupported",
            f"{found}, and it runs on {self.gpus}",
            "let backend='auto' choose a provider for this GPU",
        )

    @property
    def gpus(self) -> str:
        """The "cuda" devices that it runs on, in words."""
        nvidia = f"NVIDIA {', '.join(self.nvidia or ())}".strip()
        return " and ".join([nvidia] * (self.nvidia != ()) + ["ROCm"] * self.rocm)


def _admits(pattern: str, capability: tuple[int, int]) -> bool:
    major, minor = pattern.rstrip("+").split(".")
    if pattern.endswith("+"):
        return capability >= (int(major), int(minor))
    return capability[0] == int(major) and minor in ("x", str(capability[1]))


def _no_device(devices: tuple[str, ...], host: Host) -> Reason:
    return Reason(
        "no-cuda-device" if "cuda" in devices else "no-device",
        f"it runs on {' or '.join(devices)}, and torch {host.torch} finds no such device here",
        "let backend='auto' choose, or check the driver and that torch was built for the device",
    )


def spelling(feature: Feature, request: Request) -> str:
    if feature is Feature.DETERMINISTIC and request.deterministic_algorithms:
        return "torch.use_deterministic_algorithms(True)"
    return _SPELLING[feature].format(r=request)


def lacking(feature: Feature, request: Request, condition: str = "") -> Reason:
    """`condition` narrows it, as in "with gradients"."""
    return Reason(
        f"unsupported-{feature.value.replace('_', '-')}",
        f"it does not support {spelling(feature, request)} {condition}".rstrip(),
        _FIXES.get(feature, ANOTHER_PROVIDER),
    )


def not_with(other: Feature, *features: Feature) -> Rule:
    """The rule that each of `features` works only where `other` is not asked for."""

    def rule(request: Request, host: Host) -> Iterator[Reason]:
        asked = request.features
        for feature in features:
            if feature in asked and other in asked:
                yield lacking(feature, request, f"together with {spelling(other, request)}")

    return rule
