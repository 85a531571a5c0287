"""The entry point of the vLLM-Omni plugin, which adds the diffusion attention backend HOTSHOE.

Every process of the host runs this, whether or not it selects HOTSHOE, so it imports little.
"""

import logging
import sys

from hotshoe.core.errors import UnavailableError
from hotshoe.core.imports import AfterImport
from hotshoe.integrations.patches import add_member, private_interface

__all__ = ["register"]

_BACKEND_CLASS = "hotshoe.integrations.vllm_omni_backend.HotshoeBackend"
_MAGI2 = "vllm_omni.diffusion.models.magi2.attention"


def register() -> None:
    """Add a new backend name. Overriding an existing one would run stock if this failed."""
    try:
        with private_interface("vllm-omni"):
            from vllm_omni.diffusion.attention.backends import registry

            add_member(registry.DiffusionAttentionBackendEnum, "HOTSHOE", _BACKEND_CLASS)
    except UnavailableError as error:
        # A server that does not select HOTSHOE must still start. One that does fails on the name.
        logging.getLogger("hotshoe").error("%s", error)
        return
    if _MAGI2 in sys.modules:
        _connect_magi2(_MAGI2, None)
    elif _magi2_import not in sys.meta_path:
        sys.meta_path.insert(0, _magi2_import)


def _connect_magi2(name: str, failure: Exception | None) -> None:
    if failure is None:
        from hotshoe.integrations import vllm_omni_magi2

        vllm_omni_magi2.connect()


_magi2_import = AfterImport(_MAGI2.__eq__, _connect_magi2)
