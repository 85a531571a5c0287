"""Every provider, and the order in which `auto` tries them."""

from hotshoe.core.host import Host
from hotshoe.providers import cpu, reference
from hotshoe.providers.base import Provider

PROVIDERS: dict[str, Provider] = {
    provider.name: provider
    for provider in (
        cpu.PROVIDER,
        reference.PROVIDER,
    )
}


def auto_order(host: Host) -> tuple[str, ...]:
    return ("cpu", "reference") if host.device_type == "cpu" else ("reference",)
