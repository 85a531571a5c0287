"""`import:pkg.module`: any module with FlashAttention-shaped functions, on any device."""

import functools

from hotshoe.core.capabilities import Capabilities
from hotshoe.core.errors import InputError
from hotshoe.core.options import shown
from hotshoe.providers import loading
from hotshoe.providers.base import Kernel, Provider
from hotshoe.providers.flash import FEATURES, Dialect, FlashKernel

# Its signatures say what may be tried, and the first-use check says what is true.
UNKNOWN = Dialect(Capabilities(None, ("bfloat16", "float16", "float32", "float64"), FEATURES))


@functools.cache
def provider(name: str) -> Provider:
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(
            f"import: takes a module's name, like import:pkg.module, got {shown(name)}"
        )

    def load() -> Kernel:
        module = loading.import_provider(name, "install it, or put its folder on PYTHONPATH")
        version = getattr(module, "__version__", "")
        return FlashKernel(module, UNKNOWN, f"{name} {version}".strip())

    return Provider(f"import:{name}", UNKNOWN.capabilities, loading.once(load))
