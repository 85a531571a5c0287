"""Every provider, and the order in which `auto` tries them."""

from collections.abc import Callable

from hotshoe.core.host import Host
from hotshoe.providers import (
    aiter,
    cpu,
    cpu_int8,
    fa2,
    fa3,
    fa3_fp8,
    fa4,
    hub,
    imported,
    reference,
    sage,
    vllm,
)
from hotshoe.providers.base import Provider
from hotshoe.providers.builtin import cudnn, efficient, flash, flex, sdpa

PROVIDERS: dict[str, Provider] = {
    provider.name: provider
    for provider in (
        cpu.PROVIDER,
        reference.PROVIDER,
        *vllm.PROVIDERS,
        fa2.PROVIDER,
        fa3.PROVIDER,
        fa4.PROVIDER,
        aiter.PROVIDER,
        *hub.PROVIDERS,
        flash.PROVIDER,
        cudnn.PROVIDER,
        efficient.PROVIDER,
        flex.PROVIDER,
        sdpa.PROVIDER,
        cpu_int8.PROVIDER,
        sage.PROVIDER,
        fa3_fp8.PROVIDER,
    )
}

# One generation each, in the order of preference.
FAMILIES = {name: (f"{name}-vllm", f"{name}-standalone") for name in ("fa2", "fa3", "fa4")}

# For names of the form "prefix:target". Each raises InputError for a malformed target.
PREFIXES: dict[str, Callable[[str], Provider]] = {"import": imported.provider, "hub": hub.provider}


def auto_order(host: Host) -> tuple[str, ...]:
    """The generation written for the GPU comes first. docs/providers.md lists every order."""
    fa2, fa3, fa4 = FAMILIES.values()
    early = ("torch-cudnn",) if cudnn.is_stocks_first_choice(host) else ()
    flash: tuple[str, ...]
    match host.device_type, host.capability:
        case "cpu", _:  # torch-flex would compile for longer than most CPU calls take
            return ("cpu", "torch-flash", "torch-sdpa", "reference")
        case "musa", _:
            return ("fa3-standalone", "torch-sdpa", "reference")
        case "xpu", _:
            return ("torch-sdpa", "torch-flex", "reference")
        case "cuda", _ if host.rocm is not None:
            flash = ("aiter", "fa2-standalone", "torch-flash")
        case "cuda", (8, _):
            flash = (*fa2, "fa3-standalone", "torch-flash", "fa4-standalone")
        case "cuda", (9, _):
            flash = (*fa3, *fa4, *early, *fa2, "torch-flash")
        case "cuda", (10 | 11, _):
            flash = (*fa4, *early, *fa2, "torch-flash")
        case "cuda", (major, _) if major >= 12:
            flash = (*fa2, "torch-flash", "fa4-standalone")
        case "cuda", _:
            flash = ()
        case _:
            return ("torch-sdpa", "reference")
    late = ("torch-cudnn",) if flash and host.rocm is None and not early else ()
    return (*flash, "torch-efficient", *late, "torch-flex", "torch-sdpa", "reference")
