"""What `attach` leaves on a model, and the record that takes it off again."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hotshoe.core.call import Call
from hotshoe.selection import dispatch
from hotshoe.selection.module_paths import ModulePath

SITE = "_hotshoe_site"  # the attribute of an attached module that holds its Site

_ABSENT = object()
_Shared = TypeVar("_Shared")


class Site:
    """Where calls come from, and the backend that serves them. None is the one in force."""

    def __init__(self, backend: str | None = None, path: str | None = None) -> None:
        self.backend = backend
        self.path = None if path is None else ModulePath(path)

    def run(self, call: Call) -> Tensor:
        return dispatch.run(call, self.backend, self.path)[0]


UNATTACHED = Site()


class SiteMode(TorchFunctionMode):
    """Active while a method of an attached module runs. A skipped module has no site."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.site: Site | None = getattr(module, SITE)
        self.served = False

    def serving(self) -> AbstractContextManager[None]:
        """Around a call, so that no enclosing mode takes it again."""
        self.served = True
        return torch._C.DisableTorchFunction()


def innermost_site_mode() -> SiteMode | None:
    modes = torch.overrides._get_current_function_mode_stack()
    return next((mode for mode in reversed(modes) if isinstance(mode, SiteMode)), None)


class Changes:
    """Edits to a model, which `undo` takes back, last first."""

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []

    def on_undo(self, step: Callable[[], object]) -> None:
        self._steps.append(step)

    def undo(self) -> None:
        while self._steps:
            self._steps.pop()()

    def put(self, table: dict[str, Any], name: str, value: object) -> None:
        """Set an entry. If someone replaces it in the meantime, theirs stays."""
        before = table.get(name, _ABSENT)
        table[name] = value

        def restore() -> None:
            if table.get(name) is not value:
                return
            if before is _ABSENT:
                del table[name]
            else:
                table[name] = before

        self.on_undo(restore)

    def private_copy(self, shared: _Shared, **own: object) -> _Shared:
        """A copy with attributes of its `own`, for an object that other models may hold too.

        Whatever else is set on the copy in the meantime passes to the original at `undo`.
        The copy then reads like the original again, since someone may have kept it.
        """
        private = copy.copy(shared)
        vars(private).update(own)
        start = dict(vars(private))

        def hand_back() -> None:
            for name, value in vars(private).items():
                if start.get(name, _ABSENT) is not value:
                    vars(shared)[name] = value
            vars(private).clear()
            vars(private).update(vars(shared))

        self.on_undo(hand_back)
        return private
