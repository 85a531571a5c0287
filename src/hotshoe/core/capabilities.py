"""What a provider can compute, as data that is checked before any kernel runs."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from hotshoe.core.errors import Reason
from hotshoe.core.host import Host
from hotshoe.core.options import ANOTHER_PROVIDER, FEATURES, features
from hotshoe.core.request import Request

Rule = Callable[[Request, Host], Iterable[Reason]]

_BACKWARD = features("gradients sink_gradients mask_gradients external_backward")
_NO_BACKWARD_PASS = Reason(
    "unsupported-gradients",
    "an input has requires_grad=True, and an approximate provider has no backward pass",
    "call it under torch.no_grad(), or train with an exact provider, such as backend='auto'",
)


@dataclass(frozen=True)
class Capabilities:
    """Whether a provider can run a call. Whether it is fast is another question."""

    devices: tuple[str, ...] | None  # None is any device
    dtypes: tuple[str, ...]
    features: frozenset[str]  # any that is not listed is refused
    max_head_dim: int | None = None
    rules: tuple[Rule, ...] = ()  # limits that the other fields cannot express
    nvidia: tuple[str, ...] | None = None  # "8.6", "9.x" or "8.0+"; None is any
    rocm: bool = True  # AMD's GPUs are "cuda" devices too
    head_dim_step: int = 1
    page_size_step: int = 1
    sink_dtypes: tuple[str, ...] | None = None  # None is any
    error: float | None = None  # None unless the provider is `approximate`

    def approximate(self, error: float) -> "Capabilities":
        """The same limits for a kernel that quantises, and so has no backward pass.

        `error` bounds the relative L2 error of `out` where q, k and v are standard normal.
        """
        return replace(self, error=error, features=self.features - _BACKWARD)

    def with_rules(self, *rules: Rule) -> "Capabilities":
        return replace(self, rules=(*self.rules, *rules))

    def unavailable_reasons(self, host: Host) -> tuple[Reason, ...]:
        """Why no call at all can run on a machine whose best device is `host`."""
        if self.devices is None or "cpu" in self.devices:
            return ()
        if host.device_type not in self.devices:
            return (_no_device(self.devices, host),)
        return tuple(self._wrong_gpu(host))

    def with_failed_load(self, reasons: Iterable[Reason], machine: Host) -> Iterator[Reason]:
        """The reasons why the provider did not load, after any why that would not help here.

        The Hub's come first even so: a machine without a GPU may be preparing one that has it.
        """
        reasons = list(reasons)
        yield from (it for it in reasons if it.code.startswith("hub-"))
        yield from (unfit := self.unavailable_reasons(machine))
        for reason in (it for it in reasons if not it.code.startswith("hub-")):
            yield replace(reason, fix="none: it could not run here anyway") if unfit else reason

    def unsupported_reasons(self, request: Request, host: Host) -> Iterator[Reason]:
        """Every reason why the provider cannot run this call. No reason means that it can."""
        if self.devices is not None and request.device_type not in self.devices:
            yield Reason(
                "unsupported-device",
                f"q is on {request.device}, and this provider runs on {' or '.join(self.devices)}",
                "move the tensors, if the machine has such a device, or let backend='auto' choose",
            )
        else:
            yield from self._wrong_gpu(host)
        if request.dtype not in self.dtypes:
            yield Reason(
                "unsupported-dtype",
                f"q is {request.dtype}, and this provider takes {', '.join(self.dtypes)}",
                f"cast q, k and v to {self.dtypes[0]}, or {ANOTHER_PROVIDER}",
            )
        for name, size in (("q", request.head_dim), ("v", request.value_dim)):
            if self.max_head_dim is not None and size > self.max_head_dim:
                yield Reason(
                    "unsupported-head-dim",
                    f"{name} has head size {size}, and the provider's limit is {self.max_head_dim}",
                    "let backend='auto' choose; 'reference' takes any size",
                )
        if request.head_dim % self.head_dim_step or request.value_dim % self.head_dim_step:
            yield Reason(
                "unsupported-head-dim",
                f"q and v have head sizes {request.head_dim} and {request.value_dim}, "
                f"and this provider takes multiples of {self.head_dim_step}",
                "let backend='auto' choose; 'reference' takes any size",
            )
        takes_sinks = request.sinks is not None and "sinks" in self.features
        if takes_sinks and self.sink_dtypes and request.sinks not in self.sink_dtypes:
            yield Reason(
                "unsupported-sinks-dtype",
                f"sinks are {request.sinks}, and this provider takes {', '.join(self.sink_dtypes)}",
                f"cast them if their rounding is acceptable, or {FEATURES['sinks'].fix}",
            )
        missing = request.features - self.features
        if self.error is not None and missing & _BACKWARD:
            missing -= _BACKWARD
            yield _NO_BACKWARD_PASS
        for feature in sorted(missing):
            yield unsupported(feature, request)
        if "paged" in self.features and request.page_size % self.page_size_step:
            yield Reason(
                "unsupported-page-size",
                f"a page holds {request.page_size} keys, "
                f"and this provider takes multiples of {self.page_size_step}",
                f"make the cache's pages that large, or {ANOTHER_PROVIDER}",
            )
        for rule in (*_FOR_ALL, *self.rules):
            yield from rule(request, host)

    def _wrong_gpu(self, host: Host) -> Iterator[Reason]:
        """Checked before any launch: FlashAttention 3 on the wrong GPU ends the process."""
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
            f"{found}, and this provider runs on {self.gpus}",
            "let backend='auto' choose a provider for this GPU",
        )

    @property
    def gpus(self) -> str:
        """The "cuda" devices that the provider runs on, in words."""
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
        f"this provider runs on {' or '.join(devices)}, "
        f"and torch {host.torch} finds no such device here",
        "let backend='auto' choose, or check the driver and that torch was built for the device",
    )


def spelling(feature: str, request: Request) -> str:
    """How the caller asked for the feature, for messages."""
    if feature == "deterministic" and request.deterministic_algorithms:
        return "torch.use_deterministic_algorithms(True)"
    return FEATURES[feature].spelling.format(r=request)


def unsupported(feature: str, request: Request, condition: str = "") -> Reason:
    """The reason that a provider lacks a feature. `condition` says when, as in "with gradients"."""
    return Reason(
        f"unsupported-{feature.replace('_', '-')}",
        f"this provider does not support {spelling(feature, request)} {condition}".rstrip(),
        FEATURES[feature].fix,
    )


def not_with(other: str, *excluded: str) -> Rule:
    """The rule that none of the `excluded` features works together with `other`."""
    features(" ".join([other, *excluded]))

    def rule(request: Request, host: Host) -> Iterator[Reason]:
        asked = request.features
        for feature in excluded:
            if feature in asked and other in asked:
                yield unsupported(feature, request, f"together with {spelling(other, request)}")

    return rule


def _forward_only(request: Request, host: Host) -> Iterator[Reason]:
    if request.paged and (request.gradients or request.external_backward):
        message = "an input has requires_grad=True, and paged_attention has no backward pass"
        yield Reason("unsupported-gradients", message, "call it under torch.no_grad()")


# A backward pass that stands alone is not told the forward pass's mask.
_FOR_ALL = (_forward_only, not_with("external_backward", "dropout"))
