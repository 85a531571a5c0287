"""Kernels from the Hugging Face Hub: the kernels-community four, and `hub:org/name@v1`."""

import functools
import re
from collections.abc import Callable, Iterator

from hotshoe.core.capabilities import Capabilities, not_with
from hotshoe.core.request import Feature
from hotshoe.hub import loading as hub
from hotshoe.hub.network import HUB_IS_AWAY
from hotshoe.hub.sources import PREFIX, SOURCES, Source, parse_source
from hotshoe.providers import loading
from hotshoe.providers.base import Kernel, Provider
from hotshoe.providers.flash import FEATURES, HALVES, Dialect, FlashKernel
from hotshoe.providers.imported import UNKNOWN

_FLASH = Dialect(Capabilities(("cuda",), HALVES, FEATURES, max_head_dim=256))
_FA2 = _FLASH.limited(nvidia=("8.0+",)).without(Feature.VALUE_DIM, Feature.SINKS)
_FA3 = _FLASH.limited(nvidia=("8.x", "9.0"), rocm=False, head_dim_step=8)
_FA3_VLLM = _FA3.limited(sink_dtypes=("bfloat16",)).without(Feature.SINK_GRADIENTS)
_FA4 = (
    _FLASH.limited(nvidia=("9.0", "10.x", "11.x"), rocm=False, head_dim_step=8)
    .without(Feature.SINK_GRADIENTS)
    .ruled(not_with(Feature.GRADIENTS, Feature.SOFTCAP))
)
_FA2_ON_XPU = Dialect(
    Capabilities(("xpu",), HALVES, _FA2.capabilities.features - {Feature.SOFTCAP})
)
_FA2_ON_CPU = Dialect(
    Capabilities(
        ("cpu",),
        HALVES,
        frozenset(
            {Feature.PACKED, Feature.GQA, Feature.CAUSAL, Feature.KEY_MASK, Feature.DETERMINISTIC}
        ),
    ),
    dense=False,
)

# For each repository, by the device of the build. The first is the usual one.
_DIALECTS = {
    SOURCES["fa2-hub"].repository: {"cuda": _FA2, "xpu": _FA2_ON_XPU, "cpu": _FA2_ON_CPU},
    SOURCES["fa3-hub"].repository: {"cuda": _FA3},
    SOURCES["fa4-hub"].repository: {"cuda": _FA4},
    SOURCES["fa3-hub-vllm"].repository: {"cuda": _FA3_VLLM},
}
_DEVICES = {"rocm": "cuda", "metal": "mps", "cann": "npu", "tpu": "xla"}


@functools.cache
def provider(target: str) -> Provider:
    """For what follows `hub:`."""
    source = parse_source(PREFIX + target)
    return _provider(f"{PREFIX}{source}", source)


def _provider(name: str, source: Source) -> Provider:
    dialects = _DIALECTS.get(source.repository, {})
    capabilities = next(iter(dialects.values()), UNKNOWN).capabilities
    if dialects:
        capabilities = Dialect(capabilities).limited(devices=tuple(dialects)).capabilities
    return Provider(name, f"{source} on the Hub", capabilities, _loader(source), remote=True)


@functools.cache
def _loader(source: Source) -> Callable[[], Kernel]:
    def load() -> Kernel:
        loaded = hub.load(source)
        return FlashKernel(loaded.module, _dialect(loaded), str(loaded))

    return loading.once(load, passing=(*HUB_IS_AWAY, "hub-untrusted"))


def _dialect(loaded: hub.Loaded) -> Dialect:
    """A build runs only on the device that it was made for."""
    family = loaded.family
    if family is None:
        return UNKNOWN
    device = _DEVICES.get(family, family)
    if known := _DIALECTS.get(loaded.repository, {}).get(device):
        return known
    nvidia = tuple(_admitted(loaded.archs)) if family == "cuda" else ()
    return UNKNOWN.limited(devices=(device,), nvidia=nvidia or None)


def _admitted(archs: list[str]) -> Iterator[str]:
    """The GPUs of a build's declared architectures, which older clients do not check."""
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
