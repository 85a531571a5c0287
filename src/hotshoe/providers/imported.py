"""`import:pkg.module`: any module with FlashAttention-shaped functions, on any device."""

import functools

from hotshoe.core.capabilities import Capabilities
from hotshoe.core.errors import InputError
from hotshoe.core.options import features
from hotshoe.core.validation import shown
from hotshoe.providers import loading
from hotshoe.providers.base import Kernel, Provider
from hotshoe.providers.flash.dialect import Dialect
from hotshoe.providers.flash.kernel import FlashKernel

# All that the adapter can pass on. A module's signatures narrow that down, and the first-use check
# tries the rest. A scale below zero is out: these kernels scale after taking the maximum.
UNKNOWN = Dialect(
    Capabilities(
        devices=None,
        dtypes=("bfloat16", "float16", "float32", "float64"),
        features=features(
            "packed gqa causal window softcap key_mask lse deterministic gradients "
            "value_dim sinks sink_gradients external_backward dropout alibi paged"
        ),
    )
)


@functools.cache
def provider(name: str) -> Provider:
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(
            f"import: takes a module's name, like import:pkg.module, got {shown(name)}"
        )

    def load() -> Kernel:
        module = loading.import_provider(name, f"install {name}, or put its folder on PYTHONPATH")
        version = getattr(module, "__version__", "")
        return FlashKernel(module, UNKNOWN, f"{name} {version}".strip())

    return Provider(f"import:{name}", UNKNOWN.capabilities, loading.once(load))
