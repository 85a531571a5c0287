"""`fa4-standalone`: the flash-attn-4 package."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from hotshoe.core.blocks import Size
from hotshoe.core.capabilities import Capabilities, not_with, unsupported
from hotshoe.core.errors import Reason, UnavailableError
from hotshoe.core.host import Host
from hotshoe.core.options import ANOTHER_PROVIDER, features
from hotshoe.core.request import Request
from hotshoe.providers import loading
from hotshoe.providers.base import Kernel, Provider
from hotshoe.providers.flash.dialect import HALVES, Dialect
from hotshoe.providers.flash.kernel import FlashKernel

_MODULE = "flash_attn.cute"
_INSTALL = "`pip install --pre flash-attn-4`"
_REINSTALL = "`pip install --pre --force-reinstall --no-deps flash-attn-4`"


def dialect_of(version: str | None) -> Dialect:
    """An unknown release counts as the newest, and the first-use check has the last word."""
    dialect = Dialect(
        Capabilities(
            devices=("cuda",),
            dtypes=HALVES,
            features=features(
                "packed gqa causal window softcap key_mask lse deterministic gradients "
                "value_dim sinks sink_gradients paged block_mask"
            ),
            max_head_dim=256,
            rules=(functools.partial(_by_generation, version), _block_limits),
            nvidia=("8.x", "9.x", "10.x", "11.x", "12.x"),
            rocm=False,
            head_dim_step=8,
            sink_dtypes=(*HALVES, "float32"),
        ),
        lse_gradient=not loading.is_older(version, "4.0.0b5"),
        zeroes_empty_rows=True,
        splits_keys=lambda host: host.capability is not None and host.capability[0] in (10, 11),
        splits_when_asked=True,
        tile=_tile,
    )
    if loading.is_older(version, "4.0.0b43"):  # `_tile` has the limits of this release
        dialect = dialect.without("block_mask")
    if loading.is_older(version, "4.0.0b26"):
        dialect = dialect.without("sink_gradients").with_limits(sink_dtypes=("bfloat16",))
    if loading.is_older(version, "4.0.0b9"):  # its backward pass ignores softcap
        return dialect.with_rules(not_with("gradients", "softcap"))
    if loading.is_older(version, "4.0.0b24"):
        return dialect.with_rules(_dense_softcap_backward)
    return dialect


def _by_generation(version: str | None, request: Request, host: Host) -> Iterator[Reason]:
    if host.capability is None:
        return
    major, minor = host.capability
    here = f"on compute capability {major}.{minor}"
    sizes = request.head_dim, request.value_dim
    if major in (10, 11) and max(sizes) > 128 and sizes not in ((192, 128), (256, 256)):
        message = (
            f"q and v have head sizes {sizes[0]} and {sizes[1]}, and {here} "
            f"this provider takes up to 128, or 192 and 128, or 256 and 256"
        )
        yield Reason("unsupported-head-dim", message, ANOTHER_PROVIDER)
    if major == 8 and request.gradients:
        yield unsupported("gradients", request, here)
    is_deepseeks = sizes == (192, 128) and request.heads == request.kv_heads
    if major == 9 and request.gradients and sizes[0] != sizes[1] and not is_deepseeks:
        condition = f"with gradients {here}, but for 192 and 128 without grouped heads"
        yield unsupported("value_dim", request, condition)
    if major in (8, 12) and request.sinks is not None:
        if loading.is_older(version, "4.0.0b43"):
            yield unsupported("sinks", request, f"{here} before 4.0.0b43")
        elif request.gradients:
            yield unsupported("sinks", request, f"with gradients {here}")
    if major in (8, 12) and request.page_size and loading.is_older(version, "4.0.0b43"):
        yield unsupported("paged", request, f"with a block_table {here} before 4.0.0b43")
    if major == 12 and request.gradients and request.deterministic:
        yield unsupported("deterministic", request, f"with gradients {here}")


def _tile(request: Request, host: Host) -> Size:
    """The queries and keys for each entry of its block lists, which must match its kernels."""
    major = host.capability[0] if host.capability else 9
    if major in (10, 11):  # for this head size, its backward pass takes two tiles of keys at once
        return 256, 256 if request.gradients and request.head_dim == 192 else 128
    query_block, key_block = request.block_mask
    has_wide_tiles = major == 9 and max(request.head_dim, request.value_dim) <= 128
    return (
        64 if query_block % 128 else 128,
        64 if key_block % 128 or not has_wide_tiles else 128,
    )


def _block_limits(request: Request, host: Host) -> Iterator[Reason]:
    if not request.block_mask or host.capability is None:
        return
    major, minor = host.capability
    here, tile = f"on compute capability {major}.{minor}", _tile(request, host)
    if any(size % side for size, side in zip(request.block_mask, tile, strict=True)):
        message = (
            f"the blocks have size {request.block_mask}, "
            f"and {here} this provider takes multiples of {tile}"
        )
        fix = "use blocks of such a size, or name torch-flex, which takes any"
        yield Reason("unsupported-block-size", message, fix)
    if major in (8, 12) and request.gradients:
        yield unsupported("block_mask", request, f"with gradients {here}")
    # Packing would move the keys out of their blocks. Its backward functions get no lists.
    yield from not_with("block_mask", "key_mask", "external_backward")(request, host)
    if request.gradients and request.deterministic:
        yield unsupported("deterministic", request, "with gradients of a block_mask")


def _dense_softcap_backward(request: Request, host: Host) -> Iterator[Reason]:
    if request.gradients and request.softcap > 0 and (request.packed or request.key_mask):
        yield unsupported("softcap", request, "with gradients of a pack before 4.0.0b24")


def _load() -> Kernel:
    # Its own `__version__` asks for the wrong distribution, and reads 0.0.0.
    version = loading.installed_version("flash-attn-4") or loading.installed_version("fa4")
    absent = Reason("not-installed", "there is no flash-attn-4", _INSTALL)
    try:
        module = loading.import_provider(_MODULE, _INSTALL)
    except UnavailableError as error:
        if version is None and loading.installed_version("flash-attn"):
            raise loading.unavailable(absent) from None  # the failure is FlashAttention 2's
        (reason,) = error.reasons
        if "flash_attn_2_cuda" in str(error.__cause__):
            fix = "mend or uninstall flash-attn, through which flash-attn-4 is imported"
            reason = replace(reason, fix=f"{fix}, then {_REINSTALL}")
        raise loading.unavailable(reason) from error.__cause__
    if getattr(module, "__version__", None) == "0.1.0":
        message = f"{_MODULE} is the early copy that flash-attn 2 ships"
        if version is None:
            raise loading.unavailable(replace(absent, message=f"{absent.message}; {message}"))
        message += f", which overwrote flash-attn-4 {version}"
        raise loading.unavailable(Reason("namespace-collision", message, _REINSTALL))
    loading.require_generation(module, 4)
    build = loading.build_text("flash-attn-4", version, _MODULE)
    return FlashKernel(module, dialect_of(version), build)


PROVIDER = Provider("fa4-standalone", dialect_of(None).capabilities, loading.once(_load))
