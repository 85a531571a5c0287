"""`fa2-standalone`: the flash-attn package."""

from collections.abc import Iterator
from dataclasses import replace

from hotshoe.core.capabilities import Capabilities, not_with, unsupported
from hotshoe.core.errors import Reason
from hotshoe.core.host import Host
from hotshoe.core.options import features
from hotshoe.core.request import Request
from hotshoe.providers import loading
from hotshoe.providers.base import Kernel, Provider
from hotshoe.providers.flash.dialect import HALVES, Dialect
from hotshoe.providers.flash.kernel import FlashKernel

_INSTALL = "install a flash-attn wheel built for this torch; `hotshoe doctor` names one"


def _unpadded_backward(request: Request, host: Host) -> Iterator[Reason]:
    """The private backward function does not pad the head size, as the public ones do."""
    if request.external_backward and request.head_dim % 8:
        yield unsupported("external_backward", request, "unless the head size is a multiple of 8")


def _causal_alibi(request: Request, host: Host) -> Iterator[Reason]:
    """Its causal kernel adds `slope * j`, which gives the same output and another LSE."""
    is_causal = request.causal or request.window_size[1] == 0
    if request.alibi_slopes and request.return_lse and is_causal:
        yield unsupported("lse", request, "for causal ALiBi")


DIALECT = Dialect(
    Capabilities(
        devices=("cuda",),
        dtypes=HALVES,
        features=features(
            "packed gqa causal window softcap key_mask lse deterministic gradients "
            "external_backward dropout alibi paged"
        ),
        max_head_dim=256,
        rules=(_unpadded_backward, not_with("softcap", "dropout"), _causal_alibi),
        page_size_step=256,
        nvidia=("8.0+",),
    ),
    zeroes_empty_rows=True,
    traceable=True,
    splits_with_fillers=False,
    stops_at_the_end=True,
)


def _load() -> Kernel:
    module = loading.import_provider("flash_attn", _INSTALL)
    loading.require_functions(
        module, "flash-attn", "flash-attn-4 installs it without them", _INSTALL
    )
    loading.require_generation(module, 2)
    version = getattr(module, "__version__", None) or loading.installed_version("flash-attn")
    dialect = replace(DIALECT, traceable=not loading.is_older(version, "2.7.0"))
    if loading.is_older(version, "2.6.2"):  # its backward pass ignores softcap
        dialect = dialect.with_rules(
            not_with("gradients", "softcap"),
            not_with("external_backward", "softcap"),
        )
    if loading.is_older(version, "2.6.0"):  # it would read past the end of an unpadded LSE
        dialect = dialect.without("external_backward")
    return FlashKernel(module, dialect, loading.build_text("flash-attn", version, "flash_attn"))


PROVIDER = Provider("fa2-standalone", DIALECT.capabilities, loading.once(_load))
