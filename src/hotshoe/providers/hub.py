"""Providers for Hub kernels: four from kernels-community, and any named `hub:org/name@v1`."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from hotshoe.core.capabilities import Capabilities, not_with, unsupported
from hotshoe.core.errors import Reason
from hotshoe.core.host import Host
from hotshoe.core.options import features
from hotshoe.core.request import Request
from hotshoe.hub import loading as hub
from hotshoe.hub.network import NOT_FOUND, OUTAGE_CODES
from hotshoe.hub.sources import PREFIX, SOURCES, Source, parse_source
from hotshoe.providers import fa2, fa3, fa4, loading
from hotshoe.providers.base import Kernel, Provider
from hotshoe.providers.flash.dialect import HALVES, Dialect
from hotshoe.providers.flash.kernel import FlashKernel
from hotshoe.providers.imported import UNKNOWN

_FORWARD = features("packed gqa causal key_mask deterministic")
_TRAINING = _FORWARD | features("window lse gradients external_backward")


def _hopper_sinks(request: Request, host: Host) -> Iterator[Reason]:
    off_hopper = (host.capability or (9, 0))[0] != 9
    if request.sinks is not None and (off_hopper or request.heads > 64):
        yield unsupported("sinks", request, "except on compute capability 9.0, up to 64 heads")


_FA3_OF_VLLM = (
    replace(fa3.DIALECT, traceable=False)
    .with_limits(
        features=_TRAINING | features("softcap value_dim sinks paged"),
        sink_dtypes=("bfloat16",),
    )
    .with_rules(
        _hopper_sinks,
        fa3.ignores_deterministic,
        not_with("value_dim", "sinks"),
        # This kernel's backward pass needs `out` to have q's head size.
        not_with("gradients", "value_dim"),
        not_with("external_backward", "value_dim"),
    )
)
# Both builds accept softcap and ignore it. The CPU's build has only a packed forward pass.
_FA2_ON_XPU = Dialect(Capabilities(("xpu",), HALVES, _TRAINING))
_FA2_ON_CPU = Dialect(Capabilities(("cpu",), HALVES, _FORWARD), dense=False)
_EARLY_FA4 = fa4.dialect_of("4.0.0b8")  # the Hub's v0 is a copy of this release

# Each repository's dialects, by the build's device. The provider lists the first one's features.
_DIALECTS = {
    SOURCES["fa2-hub"].repository: {"cuda": fa2.DIALECT, "xpu": _FA2_ON_XPU, "cpu": _FA2_ON_CPU},
    SOURCES["fa3-hub"].repository: {"cuda": fa3.DIALECT.without("sinks", "sink_gradients")},
    SOURCES["fa4-hub"].repository: {"cuda": _EARLY_FA4},
    SOURCES["fa3-hub-vllm"].repository: {"cuda": _FA3_OF_VLLM},
}
_DEVICES = {"rocm": "cuda", "metal": "mps", "cann": "npu", "tpu": "xla"}


@functools.cache
def provider(target: str) -> Provider:
    """Return the provider named `hub:<target>`."""
    source = parse_source(PREFIX + target)
    return _provider(f"{PREFIX}{source}", source)


def _provider(name: str, source: Source) -> Provider:
    dialects = _DIALECTS.get(source.repository, {})
    capabilities = next(iter(dialects.values()), UNKNOWN).capabilities
    if dialects:
        capabilities = replace(capabilities, devices=tuple(dialects))
    return Provider(name, capabilities, _loader(source), remote=True)


@functools.cache
def _loader(source: Source) -> Callable[[], Kernel]:
    def load() -> Kernel:
        loaded = hub.load(source)
        return FlashKernel(loaded.module, _dialect(loaded), str(loaded))

    # These failures come before any import, so the user can fix them and try again.
    retryable = (NOT_FOUND, "hub-untrusted", "hub-cache-unwritable", "hub-build-damaged")
    return loading.once(load, (*OUTAGE_CODES, *retryable))


def _dialect(loaded: hub.Loaded) -> Dialect:
    """Return a loaded build's dialect, limited to the device that the build was made for."""
    family = loaded.family
    if family is None:
        return UNKNOWN
    device = _DEVICES.get(family, family)
    if known := _DIALECTS.get(loaded.repository, {}).get(device):
        later_fa4 = known is _EARLY_FA4 and loaded.version not in (None, "v0")
        return fa4.dialect_of(None) if later_fa4 else known
    nvidia = tuple(_compute_capabilities(loaded.archs)) if family == "cuda" else ()
    return UNKNOWN.with_limits(devices=(device,), nvidia=nvidia or None)


def _compute_capabilities(archs: list[str]) -> Iterator[str]:
    """Yield the GPUs that a build's declared architectures run on. Old clients do not check."""
    for arch in archs:
        if found := re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", arch):
            major, minor, suffix, ptx = found.groups()
            if suffix == "a":
                yield f"{major}.{minor}"
            elif ptx and not suffix:
                yield f"{major}.{minor}+"
            elif minor == "0":
                yield f"{major}.x"
            else:
                yield from (f"{major}.{later}" for later in range(int(minor), 10))


PROVIDERS = tuple(_provider(name, source) for name, source in SOURCES.items())
