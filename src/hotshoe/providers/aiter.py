"""`aiter`: AMD's kernels for ROCm."""

from hotshoe.core.capabilities import Capabilities, not_with
from hotshoe.core.request import Feature
from hotshoe.providers import identity, loading
from hotshoe.providers.base import Kernel, Provider
from hotshoe.providers.flash import FEATURES, HALVES, Dialect, FlashKernel

_INSTALL = "`pip install amd-aiter`"

DIALECT = Dialect(
    Capabilities(
        devices=("cuda",),
        dtypes=HALVES,
        features=FEATURES - {Feature.SINK_GRADIENTS, Feature.EXTERNAL_BACKWARD},
        max_head_dim=256,
        rules=(not_with(Feature.GRADIENTS, Feature.SOFTCAP),),  # backward is never told of it
        nvidia=(),
        sink_dtypes=(*HALVES, "float32"),
    )
)


def _load() -> Kernel:
    module = loading.import_provider("aiter", _INSTALL)
    identity.require_functions(module, "amd-aiter", "PyPI's aiter is another project", _INSTALL)
    version = loading.installed_version("amd-aiter")
    return FlashKernel(module, DIALECT, loading.build_text("amd-aiter", version, "aiter"))


PROVIDER = Provider("aiter", DIALECT.capabilities, loading.once(_load))
