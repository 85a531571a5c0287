"""What `attach` leaves on a model, and the record that takes it off again."""

import copy
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hotshoe import _torch
from hotshoe.core.call import Call
from hotshoe.integrations.refusals import refuse
from hotshoe.selection import dispatch
from hotshoe.selection.module_paths import ModulePath

SITE = "_hotshoe_site"  # the attribute of an attached module that holds its Site

_ABSENT = object()
_Shared = TypeVar("_Shared")


class Documents:
    """Whether an attachment separates packed documents that stock attention would join."""

    def __init__(self, separate: bool = True) -> None:
        self.separate = separate
        self.has_warned = False


class _Flag:
    is_set = False


class _Awaited(threading.local):
    """Whether a module with a replaced `forward` has yet to reach its site.

    Compiled code loses a write to a thread-local attribute, so the flag is an object of its own.
    """

    def __init__(self) -> None:
        self.call = _Flag()


awaited = _Awaited()


class Site:
    """Where calls come from, and the backend that serves them. None is the one in force."""

    # Pickles of earlier releases lack these, so each has its default on the class.
    documents = Documents()
    is_awaited = False
    takes_sdpa = False  # whether its calls come through a function mode

    def __init__(self, backend: str | None = None, path: str | None = None) -> None:
        self.backend = backend
        self.path = None if path is None else ModulePath(path)

    def note_call(self) -> None:
        if self.is_awaited:
            awaited.call.is_set = False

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

    def serving(self) -> Any:
        """Around a call, so that no enclosing mode takes it again."""
        self.served = True
        return _torch.without_function_modes()


def innermost_site_mode() -> SiteMode | None:
    modes = _torch.function_modes()
    return next((mode for mode in reversed(modes) if isinstance(mode, SiteMode)), None)


def refuse_skipped_scores() -> None:
    """diffusers' layer skip replaces torch's SDPA by a function mode, which would see no call."""
    for mode in _torch.function_modes():
        if type(mode).__name__ == "AttentionScoreSkipFunctionMode":
            refuse(
                "module",
                "a layer-skip hook with skip_attention_scores=True is on this module",
                "attach with skip=[...] for the blocks that the hook names",
            )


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

    def private_copy(self, shared: _Shared, **own: object) -> "PrivateCopy[_Shared]":
        private = PrivateCopy(shared, own)
        self.on_undo(private.hand_back)
        return private


class PrivateCopy(Generic[_Shared]):
    """A copy with attributes of its `own`, for an object that other models may hold too."""

    def __init__(self, shared: _Shared, own: dict[str, object]) -> None:
        self.copy = copy.copy(shared)
        vars(self.copy).update(own)
        self._shared = shared
        self._own = set(own)
        self._shared_before = dict(vars(shared))
        self._copy_before = dict(vars(self.copy))

    def follow(self) -> None:
        """Take over what has been set on the original in the meantime."""
        for name, value in vars(self._shared).items():
            if self._shared_before.get(name, _ABSENT) is not value and name not in self._own:
                vars(self.copy)[name] = value
                self._shared_before[name] = self._copy_before[name] = value

    def hand_back(self) -> None:
        """Pass on what was set on the copy. Whoever kept the copy then sees the original."""
        for name, value in vars(self.copy).items():
            if self._copy_before.get(name, _ABSENT) is not value:
                vars(self._shared)[name] = value
        vars(self.copy).clear()
        vars(self.copy).update(vars(self._shared))
