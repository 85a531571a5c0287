"""`fa2-vllm`, `fa3-vllm` and `fa4-vllm`: the kernels that vLLM bundles behind one function."""

from collections.abc import Iterator
from dataclasses import replace
from types import ModuleType

from hotshoe.core.capabilities import not_with, unsupported
from hotshoe.core.causes import known_cause
from hotshoe.core.errors import Reason
from hotshoe.core.host import Host
from hotshoe.core.options import ANOTHER_PROVIDER, features
from hotshoe.core.request import Request
from hotshoe.providers import fa2, fa3, fa4, loading
from hotshoe.providers.base import Kernel, Provider
from hotshoe.providers.flash.dialect import Dialect
from hotshoe.providers.flash.kernel import FlashKernel

_MODULE = "vllm.vllm_flash_attn"
_FEATURES = features("packed gqa causal window softcap key_mask lse deterministic paged")


def _few_heads(request: Request, host: Host) -> Iterator[Reason]:
    if request.sinks is not None and request.heads > 64:
        yield unsupported("sinks", request, f"for {request.heads} heads, only up to 64")


def _beyond_256(request: Request, host: Host) -> Iterator[Reason]:
    sizes = request.head_dim, request.value_dim
    if max(sizes) > 256 and (sizes != (512, 512) or (host.capability or (9, 0))[0] != 9):
        message = (
            f"q and v have head sizes {sizes[0]} and {sizes[1]}, and this provider takes up to "
            f"256, or 512 and 512 on compute capability 9.0"
        )
        yield Reason("unsupported-head-dim", message, ANOTHER_PROVIDER)


def _bundled(generation: int, dialect: Dialect) -> Dialect:
    """vLLM's copy of one generation. Without `fa_version`, vLLM runs FlashAttention 2 everywhere.

    No copy has a backward pass, dropout or fake kernels, and each splits keys without being asked.
    """
    listed = _FEATURES | features("alibi" if generation == 2 else "value_dim sinks")
    dialect = dialect.with_limits(features=listed, rocm=False, head_dim_step=8, page_size_step=16)
    return replace(
        dialect,
        fixed=(("fa_version", generation),),
        dense=False,
        traceable=False,
        splits_keys=lambda host: True,
        splits_when_asked=False,
    )


_DIALECTS = {
    2: fa2.DIALECT,
    3: fa3.DIALECT.with_limits(nvidia=("9.x",), sink_dtypes=("bfloat16",)).with_rules(
        _few_heads, not_with("value_dim", "sinks")
    ),
    # It carries a copy of its own, which may be one that takes only bfloat16 sinks.
    4: fa4.dialect_of(None)
    .with_limits(nvidia=("9.x", "10.x", "11.x"), sink_dtypes=("bfloat16",), max_head_dim=512)
    .with_rules(_beyond_256),
}


def _provider(generation: int) -> Provider:
    dialect = _bundled(generation, _DIALECTS[generation])

    def load() -> Kernel:
        module = loading.import_provider(
            _MODULE, "only for programs that use vLLM, whose install replaces torch"
        )
        version = loading.installed_version("vllm")
        _require_generation(module, generation)
        drops_sinks = generation == 4 and loading.is_older(version, "0.20.0")
        build = loading.build_text("vllm", version, f"{_MODULE}, fa_version={generation}")
        return FlashKernel(module, dialect.without(*["sinks"] * drops_sinks), build)

    return Provider(f"fa{generation}-vllm", dialect.capabilities, loading.once(load))


def _require_generation(module: ModuleType, generation: int) -> None:
    """vLLM's attention function does not check that the generation was built."""
    absent = Reason(
        "not-installed", f"this vLLM bundles no FlashAttention {generation}", "upgrade vllm"
    )
    if not hasattr(module, "is_fa_version_supported"):
        raise loading.unavailable(absent)
    try:
        if module.is_fa_version_supported(generation):
            return
    except (AssertionError, ValueError) as error:
        if "Unsupported FA version" not in str(error):
            raise
        raise loading.unavailable(absent) from error
    why = str(module.fa_version_unsupported_reason(generation))
    if "compute capability" in why:
        reason = Reason("gpu-arch-unsupported", why, "let backend='auto' choose for this GPU")
    else:
        reason = known_cause(why) or Reason("import-failed", why, "reinstall vllm")
    raise loading.unavailable(reason)


PROVIDERS = tuple(map(_provider, _DIALECTS))
