"""FlashAttention's interface on hotshoe, which can stand in for it. See docs/stand-in.md."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from hotshoe.compat._importing import install

__all__ = ["install"]

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in ("flash_attn", "flash_attn_interface"):  # Both import torch, so they wait.
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _import_module(f"{__name__}.{name}")
