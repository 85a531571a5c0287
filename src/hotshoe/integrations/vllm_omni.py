"""The entry point of the vLLM-Omni plugin, which adds the diffusion attention backend HOTSHOE.

Every process of the host runs this, whether or not it selects HOTSHOE, so it imports little.
"""

import logging

from hotshoe.core.errors import UnavailableError
from hotshoe.integrations.patches import add_member, private_interface

__all__ = ["register"]

_BACKEND_CLASS = "hotshoe.integrations.vllm_omni_backend.HotshoeBackend"


def register() -> None:
    """Add a new backend name. Overriding an existing one would run stock if this failed."""
    try:
        with private_interface("vllm-omni"):
            from vllm_omni.diffusion.attention.backends import registry

            add_member(registry.DiffusionAttentionBackendEnum, "HOTSHOE", _BACKEND_CLASS)
    except UnavailableError as error:
        # A server that does not select HOTSHOE must still start. One that does fails on the name.
        logging.getLogger("hotshoe").error("%s", error)
