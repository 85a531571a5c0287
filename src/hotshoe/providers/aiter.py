"""`aiter`: AMD's kernels for ROCm."""

from hotshoe.core.capabilities import Capabilities, not_with
from hotshoe.core.options import features
from hotshoe.providers import loading
from hotshoe.providers.base import Kernel, Provider
from hotshoe.providers.flash.dialect import HALVES, Dialect
from hotshoe.providers.flash.kernel import FlashKernel

_INSTALL = "`pip install amd-aiter`"

DIALECT = Dialect(
    Capabilities(
        devices=("cuda",),
        dtypes=HALVES,
        features=features(
            "packed gqa causal window softcap key_mask lse deterministic gradients value_dim sinks "
            "dropout alibi"
        ),
        max_head_dim=256,
        rules=(not_with("gradients", "softcap"),),  # its backward pass ignores softcap
        nvidia=(),
        sink_dtypes=(*HALVES, "float32"),
    )
)


def _load() -> Kernel:
    module = loading.import_provider("aiter", _INSTALL)
    loading.require_functions(module, "amd-aiter", "PyPI's aiter is another project", _INSTALL)
    version = loading.installed_version("amd-aiter")
    return FlashKernel(module, DIALECT, loading.build_text("amd-aiter", version, "aiter"))


PROVIDER = Provider("aiter", DIALECT.capabilities, loading.once(_load))
