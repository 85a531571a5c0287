"""`fa3-standalone`: FlashAttention 3 in each of its layouts."""

import logging
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace

from hotshoe.core.capabilities import Capabilities, Rule, not_with, unsupported
from hotshoe.core.errors import Reason, UnavailableError
from hotshoe.core.host import Host
from hotshoe.core.options import ANOTHER_PROVIDER, features
from hotshoe.core.request import Request
from hotshoe.providers import loading
from hotshoe.providers.base import Kernel, Provider
from hotshoe.providers.flash.dialect import HALVES, Dialect
from hotshoe.providers.flash.kernel import FlashKernel

_MATE = "flash_attn_3.interface"  # Moore Threads' port, for MUSA
_CONFIGS = ("flash_attn_config", "flash_attn_3.flash_attn_config")
# In order of preference: the module, its distribution, and the modules that may list its flags.
LAYOUTS = (
    ("flash_attn_interface", "flash_attn_3", _CONFIGS),
    ("flash_attn_3.flash_attn_interface", "flash_attn_3", _CONFIGS[::-1]),
    (_MATE, "flash_attn_3", ()),
    ("fa3_fwd_interface", "fa3-fwd", ("fa3_fwd_config",)),
)
_INSTALL = (
    "`pip install fa3-fwd` for inference in bfloat16, or build the hopper/ folder of "
    "flash-attention, which can take hours"
)


def head_sizes(request: Request, host: Host) -> Iterator[Reason]:
    if request.device_type != "cuda":
        return
    size, value_size = request.head_dim, request.value_dim
    trains = request.gradients or request.external_backward
    if size > 256:
        message = f"q has head size {size}, and this provider's limit is 256"
        yield Reason("unsupported-head-dim", message, ANOTHER_PROVIDER)
    elif value_size != size:
        pairs = (128 < size <= 192 and 96 < value_size <= 128) or (
            size <= 64 and value_size <= (256 if trains else 512)
        )
        if not pairs or (host.capability or (9, 0))[0] != 9:
            condition = "(only on 9.0: up to 192 with up to 128, or 64 with up to 512)"
            yield unsupported("value_dim", request, condition)
    if request.deterministic and trains and max(size, value_size) > 192:
        yield unsupported("deterministic", request, "in a backward pass above head size 192")


def ignores_deterministic(request: Request, host: Host) -> Iterator[Reason]:
    """Until September 2025 the backward pass took `deterministic` and ignored it."""
    if request.deterministic and (request.gradients or request.external_backward):
        yield unsupported("deterministic", request, "in a backward pass: this build ignores it")


# Upstream has no sinks. A fork whose signature has them gets them, once the first-use check agrees.
DIALECT = Dialect(
    Capabilities(
        devices=("cuda",),
        dtypes=HALVES,
        features=features(
            "packed gqa causal window softcap key_mask lse deterministic gradients "
            "value_dim sinks sink_gradients external_backward paged"
        ),
        max_head_dim=512,
        rules=(head_sizes,),
        # Its own test admits later GPUs too, and then a failed launch ends the process.
        nvidia=("8.0", "8.6", "8.9", "9.0"),
        rocm=False,
        head_dim_step=8,
    ),
    zeroes_empty_rows=True,
    traceable=True,
    splits_when_asked=True,
)
MATE = Dialect(
    Capabilities(
        devices=("musa",),
        dtypes=HALVES,
        features=features(
            "packed gqa causal window softcap key_mask lse deterministic gradients value_dim sinks"
        ),
        max_head_dim=512,
        # Its backward pass raises for softcap, and ignores the other two.
        rules=(not_with("gradients", "softcap", "window", "deterministic"),),
        sink_dtypes=("bfloat16",),
    ),
    dense_backward=False,
)


def as_built(dialect: Dialect, flags: Mapping[str, object]) -> Dialect:
    """Features can be compiled out while the signatures stay whole."""
    if not flags:  # the list came with its fake kernels, after `deterministic` was mended
        dialect = replace(dialect.with_rules(ignores_deterministic), traceable=False)
    off = {name.partition("_DISABLE_")[2].upper() for name, value in flags.items() if value}
    removed = {
        "BACKWARD": ("gradients", "sink_gradients", "external_backward"),
        "LOCAL": ("window",),
        "SOFTCAP": ("softcap",),
    }
    dialect = dialect.without(*(it for flag in off & removed.keys() for it in removed[flag]))
    if "PAGEDKV" in off:
        dialect = dialect.with_rules(_no_tables)
    if "FP16" in off:
        dialect = dialect.with_limits(dtypes=("bfloat16",))
    if "SM8X" in off or "SM80" in off:
        dialect = dialect.with_limits(nvidia=("9.0",))
    if "SPLIT" in off:
        dialect = replace(dialect, splits_keys=lambda host: False)
    dialect = dialect.with_rules(_compiled_sizes(off))
    return replace(dialect, varlen="VARLEN" not in off, has_fp8="FP8" not in off)


def _no_tables(request: Request, host: Host) -> Iterator[Reason]:
    if request.page_size:
        yield unsupported("paged", request, "with a block_table, in this build")


def _compiled_sizes(off: set[str]) -> Rule:
    # A head size runs on the next larger kernel that was built.
    largest = max((n for n in (64, 96, 128, 192, 256) if f"HDIM{n}" not in off), default=0)

    def rule(request: Request, host: Host) -> Iterator[Reason]:
        size = request.head_dim
        if largest < size <= 256:
            message = f"q has head size {size}, and this build was compiled up to {largest}"
            yield Reason("unsupported-head-dim", message, f"rebuild it, or {ANOTHER_PROVIDER}")
        if request.value_dim != size and f"HDIMDIFF{64 if size <= 64 else 192}" in off:
            yield unsupported("value_dim", request, "in this build")

    return rule


def _load() -> Kernel:
    broken: list[UnavailableError] = []
    for name, distribution, configs in LAYOUTS:
        try:
            module = loading.import_provider(name, _INSTALL)
            loading.require_generation(module, 3)
            build = loading.build_text(distribution, loading.installed_version(distribution), name)
            # MATE also installs `flash_attn_interface`, where torchada may wrap its functions.
            is_mate = distribution == "flash_attn_3" and _MATE in sys.modules
            dialect = MATE if is_mate else as_built(DIALECT, _flags(configs))
            return FlashKernel(module, _naming_broken_builds(broken, dialect, build), build)
        except UnavailableError as error:
            if not loading.is_absent(error):
                broken.append(error)
    if broken:
        reasons = (reason for error in broken for reason in error.reasons)
        raise loading.unavailable(*reasons) from broken[0].__cause__
    modules = ", ".join(name for name, _, _ in LAYOUTS)
    raise loading.unavailable(Reason("not-installed", f"there is none of {modules}", _INSTALL))


def _naming_broken_builds(broken: list[UnavailableError], dialect: Dialect, build: str) -> Dialect:
    """If this build refuses a call that a broken build might serve, name the broken one too."""
    reasons = [reason for error in broken for reason in error.reasons]
    if not reasons:
        return dialect
    logging.getLogger("hotshoe").warning("fa3-standalone takes %s, since %s", build, reasons[0])

    def rule(request: Request, host: Host) -> Iterator[Reason]:
        is_usual = not any(PROVIDER.capabilities.unsupported_reasons(request, host))
        if is_usual and any(dialect.capabilities.unsupported_reasons(request, host)):
            yield from reasons

    return dialect.with_rules(rule)


def _flags(configs: tuple[str, ...]) -> Mapping[str, object]:
    for name in configs:
        try:
            config = loading.import_provider(name, "")
        except UnavailableError:
            continue  # older builds keep no list
        return dict(getattr(config, "CONFIG", {}).get("build_flags", {}))
    return {}


def _as_published(request: Request, host: Host) -> Iterator[Reason]:
    """The limits before anything is imported: MATE on MUSA, and upstream elsewhere."""
    if request.device_type == "musa":
        yield from MATE.capabilities.unsupported_reasons(request, host)
    elif request.sinks is not None:
        yield unsupported("sinks", request)


PROVIDER = Provider(
    "fa3-standalone",
    DIALECT.with_rules(_as_published).with_limits(devices=("cuda", "musa")).capabilities,
    loading.once(_load),
)
