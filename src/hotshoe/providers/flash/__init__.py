"""The one adapter for FlashAttention-shaped modules: `FlashKernel(module, dialect, build)`."""

from hotshoe.providers.flash.dialect import FEATURES, HALVES, Dialect
from hotshoe.providers.flash.kernel import FlashKernel, has_functions

__all__ = ["FEATURES", "HALVES", "Dialect", "FlashKernel", "has_functions"]
