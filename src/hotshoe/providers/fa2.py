"""`fa2-standalone`: the flash-attn package."""

from collections.abc import Iterator
from dataclasses import replace

from hotshoe.core.capabilities import Capabilities, lacking, not_with
from hotshoe.core.errors import Reason
from hotshoe.core.host import Host
from hotshoe.core.request import Feature, Request
from hotshoe.providers import identity, loading
from hotshoe.providers.base import Kernel, Provider
from hotshoe.providers.flash import FEATURES, HALVES, Dialect, FlashKernel

_INSTALL = "install a flash-attn wheel built for this torch; `hotshoe doctor` names one"


def _unpadded_backward(request: Request, host: Host) -> Iterator[Reason]:
    """Only the public functions pad the head size."""
    if request.external_backward and request.head_dim % 8:
        yield lacking(Feature.EXTERNAL_BACKWARD, request, "unless the head size is a multiple of 8")


DIALECT = Dialect(
    Capabilities(
        devices=("cuda",),
        dtypes=HALVES,
        features=FEATURES - {Feature.VALUE_DIM, Feature.SINKS, Feature.SINK_GRADIENTS},
        max_head_dim=256,
        rules=(_unpadded_backward,),
        nvidia=("8.0+",),
    ),
    zeroes_empty_rows=True,
    traceable=True,
)


def _load() -> Kernel:
    module = loading.import_provider("flash_attn", _INSTALL)
    identity.require_functions(module, "flash-attn", "flash-attn-4 leaves it so", _INSTALL)
    identity.require_generation(module, 2)
    version = getattr(module, "__version__", None) or loading.installed_version("flash-attn")
    dialect = replace(DIALECT, traceable=not loading.is_older(version, "2.7.0"))
    if loading.is_older(version, "2.6.2"):  # its backward pass ignores softcap
        dialect = dialect.ruled(
            not_with(Feature.GRADIENTS, Feature.SOFTCAP),
            not_with(Feature.EXTERNAL_BACKWARD, Feature.SOFTCAP),
        )
    if loading.is_older(version, "2.6.0"):  # it would read past the end of an unpadded LSE
        dialect = dialect.without(Feature.EXTERNAL_BACKWARD)
    return FlashKernel(module, dialect, loading.build_text("flash-attn", version, "flash_attn"))


PROVIDER = Provider("fa2-standalone", DIALECT.capabilities, loading.once(_load))
