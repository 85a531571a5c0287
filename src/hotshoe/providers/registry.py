"""Every provider, and the order in which `auto` tries them."""

from collections.abc import Callable

from hotshoe.core.host import Host
from hotshoe.providers import cpu, hub, imported, reference
from hotshoe.providers.base import Provider

PROVIDERS: dict[str, Provider] = {
    provider.name: provider
    for provider in (
        cpu.PROVIDER,
        reference.PROVIDER,
        *hub.PROVIDERS,
    )
}

# One generation each, in the order of preference.
FAMILIES: dict[str, tuple[str, ...]] = {}

# For names of the form "prefix:target". Each raises InputError for a malformed target.
PREFIXES: dict[str, Callable[[str], Provider]] = {"import": imported.provider, "hub": hub.provider}


def auto_order(host: Host) -> tuple[str, ...]:
    return ("cpu", "reference") if host.device_type == "cpu" else ("reference",)
