"""Tells when a module that matters has been imported. It imports none of them itself."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class AfterImport:
    """An entry of `sys.meta_path` that leaves the finding and loading to the others.

    `after` is given each wanted name once its import has ended, with the error if it failed.
    """

    def __init__(
        self, is_wanted: Callable[[str], object], after: Callable[[str, Exception | None], None]
    ) -> None:
        self._is_wanted, self._after = is_wanted, after

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not self._is_wanted(name) or self not in sys.meta_path:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        finders = (it.find_spec for it in later if hasattr(it, "find_spec"))
        spec = next(filter(None, (find(name, path, target) for find in finders)), None)
        if spec is not None:
            self._follow(spec.loader)
        elif sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":  # not a mere probe
            self._after(name, ModuleNotFoundError(f"No module named {name!r}"))
        return spec

    def _follow(self, loader: Any) -> None:
        """The loader stays the same object, since libraries look at its type."""
        state = getattr(loader, "__dict__", None)
        if not isinstance(state, dict) or "exec_module" in state:
            return
        if not hasattr(loader, "exec_module"):
            return

        def exec_module(module: ModuleType) -> None:
            state.pop("exec_module", None)
            name = module.__name__
            try:
                loader.exec_module(module)
            except Exception as error:
                self._after(name, error)
                raise
            self._after(name, None)

        state["exec_module"] = exec_module
