"""Defines hotshoe's ops before torch loads a saved program, which names them.

`import hotshoe` must not import torch, so this waits until the program imports torch's loader.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from hotshoe._torch import EXPORT_LOADER

_MODULES_WITH_OPS = ("hotshoe.api", "hotshoe.selection.tracing", "hotshoe.integrations.refusals")


def _define_ops() -> None:
    for name in _MODULES_WITH_OPS:
        importlib.import_module(name)


class _LoaderWatch:
    """An entry of `sys.meta_path` that notices the import of the loader, and finds nothing."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == EXPORT_LOADER:
            _define_ops()
        return None


def prepare() -> None:
    if EXPORT_LOADER in sys.modules:
        _define_ops()
    else:
        sys.meta_path.insert(0, _LoaderWatch())


def give_up() -> None:
    sys.meta_path[:] = [it for it in sys.meta_path if not isinstance(it, _LoaderWatch)]
