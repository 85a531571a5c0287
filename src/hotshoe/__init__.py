"""One strict attention call over every FlashAttention provider."""

import os as _os
from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from hotshoe import _saved_programs
from hotshoe.core.errors import (
    ConformanceError,
    FallbackWarning,
    HotshoeError,
    InputError,
    Reason,
    UnavailableError,
    UnexpectedKernelError,
    UnsupportedError,
)
from hotshoe.core.plan import Plan
from hotshoe.observe.log import Log
from hotshoe.observe.receipts import Receipt
from hotshoe.observe.recording import record

if _TYPE_CHECKING:
    from hotshoe.api import attention, explain, paged_attention, varlen_attention
    from hotshoe.core.blocks import Blocks
    from hotshoe.core.offsets import Offsets
    from hotshoe.integrations.attachment import Attachment, attach
    from hotshoe.integrations.sdpa import scaled_dot_product_attention
    from hotshoe.observe.watch import watch
    from hotshoe.partials import apply_sinks, merge
    from hotshoe.selection.scope import require, use

__version__ = "0.1.0"

__all__ = [
    "Attachment",
    "Blocks",
    "ConformanceError",
    "FallbackWarning",
    "HotshoeError",
    "InputError",
    "Log",
    "Offsets",
    "Plan",
    "Reason",
    "Receipt",
    "UnavailableError",
    "UnexpectedKernelError",
    "UnsupportedError",
    "apply_sinks",
    "attach",
    "attention",
    "explain",
    "merge",
    "paged_attention",
    "record",
    "require",
    "scaled_dot_product_attention",
    "use",
    "varlen_attention",
    "watch",
]

# These load on first use, so that the command line works where torch will not import.
_HOMES = {
    "Attachment": "integrations.attachment",
    "Blocks": "core.blocks",
    "Offsets": "core.offsets",
    "apply_sinks": "partials",
    "attach": "integrations.attachment",
    "attention": "api",
    "explain": "api",
    "merge": "partials",
    "paged_attention": "api",
    "require": "selection.scope",
    "scaled_dot_product_attention": "integrations.sdpa",
    "use": "selection.scope",
    "varlen_attention": "api",
    "watch": "observe.watch",
}
_SUBPACKAGES = ("compat", "distributed", "gate", "hub")

_saved_programs.prepare()
if _os.environ.get("HOTSHOE_WATCH"):
    _import_module("hotshoe.observe.processes").join_watches()
    _import_module("hotshoe.compat._failures").report_failures()

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _SUBPACKAGES:
            return _import_module(f"hotshoe.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'hotshoe' has no attribute {name!r}")
        globals()[name] = getattr(_import_module(f"hotshoe.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES, *_SUBPACKAGES})
