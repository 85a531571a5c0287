"""The state that `attach` puts on a model, and the log of changes that takes it off again.

A `Site` is a call site: one attention module, with its backend and its path.
"""

import copy
import threading
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hotshoe import _torch
from hotshoe.core.call import Call
from hotshoe.core.offsets import RawPacking
from hotshoe.core.padding import UNUSABLE, Padding
from hotshoe.core.validation import shown
from hotshoe.integrations.patches import Hold, Patch
from hotshoe.integrations.refusals import refusal, refuse
from hotshoe.selection import dispatch
from hotshoe.selection.module_paths import ModulePath

SITE = "_hotshoe_site"  # the attribute of an attached module that holds its Site

_ABSENT = object()
_Shared = TypeVar("_Shared")


class Documents:
    """Says whether an attachment separates packed documents that stock attention would join."""

    def __init__(self, separate: bool = True) -> None:
        self.separate = separate
        self.has_warned = False


class _Flag:
    is_set = False


class _Awaited(threading.local):
    """Is set while a module with a replaced `forward` runs and has not yet called hotshoe.

    Compiled code loses a write to a thread-local attribute, so the flag is an object of its own.
    """

    def __init__(self) -> None:
        self.call = _Flag()


awaited = _Awaited()


class Site:
    """The caller's backend and module path. A backend of None means the one in force."""

    # Older pickles lack these attributes, so each has a default on the class.
    documents = Documents()
    is_awaited = False  # whether the module's `forward` was replaced, so that calls must be noted
    takes_sdpa = False  # whether its calls come through a function mode
    harmless: frozenset[str] = frozenset()  # arguments that the user says do not concern attention
    role: str | None = None  # its name in a block that notes its masks
    shares_mask: bool | None = None  # whether its mask has always equalled the layer's before it

    def __init__(self, backend: str | None = None, path: str | None = None) -> None:
        self.backend = backend
        self.path = None if path is None else ModulePath(path)

    def note_call(self) -> None:
        if self.is_awaited:
            awaited.call.is_set = False

    def refuse_unknown(self, arguments: Mapping[str, object]) -> None:
        """Raise for arguments of the model's that hotshoe does not know, unless they are None."""
        unknown = {
            name: given
            for name, given in arguments.items()
            if given is not None and name not in self.harmless
        }
        if unknown:
            passed = ", ".join(f"{name}={shown(given)}" for name, given in unknown.items())
            raise refusal(
                "unsupported-argument",
                f"the model passes {passed}, which might change the result",
                f"if attention does not depend on that, attach with "
                f"harmless={[*sorted(self.harmless), *unknown]}; otherwise leave it out of the "
                f"model's call, or attach with skip=[...] for these modules",
            )

    def run(self, call: Call, padding: Padding | None = None) -> Tensor:
        return dispatch.run(call, self.backend, self.path, padding or self._padding())[0]

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        offsets: RawPacking | None = None,
        padding: Padding | None = None,
        **options: Any,
    ) -> Tensor:
        """Check the arguments and `run` them."""
        padding = padding or self._padding()
        return dispatch.attend(q, k, v, offsets, self.backend, self.path, padding, **options)[0]

    def _padding(self) -> Padding | None:
        """A layer of a model does not read its mask, since each layer would then synchronise."""
        return None if self.path is None else UNUSABLE


UNATTACHED = Site()


class SiteMode(TorchFunctionMode):
    """This mode is active while a method of an attached module runs. A skipped one has no site."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.site: Site | None = getattr(module, SITE)
        self.served = False

    def serving(self) -> Any:
        """Return a context to run a served call in, so that no enclosing mode takes it again."""
        self.served = True
        return _torch.without_function_modes()


def innermost_site_mode() -> SiteMode | None:
    modes = _torch.function_modes()
    return next((mode for mode in reversed(modes) if isinstance(mode, SiteMode)), None)


def refuse_skipped_scores() -> None:
    """diffusers' layer skip intercepts torch's SDPA, so it would have no effect on hotshoe."""
    for mode in _torch.function_modes():
        if type(mode).__name__ == "AttentionScoreSkipFunctionMode":
            refuse(
                "unsupported-module",
                "an attached module has diffusers' layer-skip hook with skip_attention_scores=True",
                "attach with skip=[...] for the blocks that the hook names",
            )


class Changes:
    """A log of edits to a model, which `undo` takes back in reverse order."""

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []

    def on_undo(self, step: Callable[[], object]) -> None:
        self._steps.append(step)

    def undo(self) -> None:
        while self._steps:
            self._steps.pop()()

    def put(self, table: dict[str, Any], name: str, value: object) -> None:
        """Set an entry until `undo`. If someone else replaces it in the meantime, theirs stays."""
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

    def hold(self, patch: Patch) -> Hold:
        """Install a patch until `undo`. The caller stores the hold on the modules that need it."""
        hold = Hold(patch)
        self.on_undo(hold.release)
        return hold

    def private_copy(self, shared: _Shared, **own: object) -> "PrivateCopy[_Shared]":
        private = PrivateCopy(shared, own)
        self.on_undo(private.hand_back)
        return private


class PrivateCopy(Generic[_Shared]):
    """A shallow copy of an object that other models may share, with some attributes replaced."""

    def __init__(self, shared: _Shared, own: dict[str, object]) -> None:
        self.copy = copy.copy(shared)
        vars(self.copy).update(own)
        self._shared = shared
        self._own = set(own)
        self._shared_before = dict(vars(shared))
        self._copy_before = dict(vars(self.copy))

    def follow(self) -> None:
        """Bring the copy up to date with what has been set on the original."""
        for name, value in vars(self._shared).items():
            if self._shared_before.get(name, _ABSENT) is not value and name not in self._own:
                vars(self.copy)[name] = value
                self._shared_before[name] = self._copy_before[name] = value

    def hand_back(self) -> None:
        """Write the copy's later changes to the original, and make the copy equal the original."""
        for name, value in vars(self.copy).items():
            if self._copy_before.get(name, _ABSENT) is not value:
                vars(self._shared)[name] = value
        vars(self.copy).clear()
        vars(self.copy).update(vars(self._shared))
