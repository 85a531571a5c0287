"""Finds the module that makes a call. The Python stack is all that a watch knows of a model."""

import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from hotshoe import _torch

# These call kernels for hotshoe, which leaves its own receipt.
_HOTSHOES_OWN = tuple(str(Path(__file__).parents[1] / it) for it in ("providers", "conformance"))


class Place(NamedTuple):
    """Where in a model a call comes from."""

    component: str | None = None  # the model's name in its pipeline, or else the name of its class
    module: str | None = None  # the path that `attach` would give the calling module

    def __str__(self) -> str:
        return self.module or self.component or ""


NOWHERE = Place()
_known: dict[int, tuple[Place, weakref.ref[Any]]] = {}  # by id, since a module may be unhashable


def forget() -> None:
    _known.clear()


def of_stock_call(frame: FrameType | None) -> Place | None:
    """The place of the call that `frame` makes, or None if it is made for hotshoe."""
    module_call = _torch.module_call
    while frame is not None:
        if (code := frame.f_code) is module_call:
            return _of_module(frame)
        if code.co_filename.startswith(_HOTSHOES_OWN):
            return None
        frame = frame.f_back
    return NOWHERE


def here() -> Place:
    return next(map(_of_module, module_calls(sys._getframe())), NOWHERE)


def is_for_hotshoe() -> bool:
    return any(it.f_code.co_filename.startswith(_HOTSHOES_OWN) for it in _stack(sys._getframe()))


def module_calls(frame: FrameType | None) -> Iterator[FrameType]:
    """The frames of `nn.Module.__call__`, the innermost first.

    Before Python 3.13, reading a frame's locals keeps its tensors alive until it returns. These
    frames hold only the module and its arguments, which live that long anyway.
    """
    return (it for it in _stack(frame) if it.f_code is _torch.module_call)


def _of_module(frame: FrameType) -> Place:
    module = frame.f_locals["self"]
    if id(module) not in _known:
        _learn(module, frame)
    return _known[id(module)][0]


def _learn(module: Any, frame: FrameType) -> None:
    """Take names from a pipeline on the stack, or else from the outermost model that fits."""
    torch = sys.modules["torch"]
    methods = (it for it in _stack(frame) if it.f_code.co_varnames[:1] == ("self",))
    owners = [it.f_locals.get("self") for it in methods]  # the innermost comes first
    for owner in owners:
        if isinstance(getattr(type(owner), "components", None), property):
            for name, part in list(getattr(owner, "__dict__", {}).items()):
                if isinstance(part, torch.nn.Module):
                    _add(part, name, name)
    models = [it for it in owners if isinstance(it, torch.nn.Module)]
    for root in reversed(models):
        is_users = root is models[-1] and any(True for _ in root.children())
        is_generated = isinstance(root, torch.fx.GraphModule) and not is_users
        if id(module) not in _known and not is_generated:
            _add(root, type(_torch.without_compiled_wrapper(root)).__name__, "")
    outer = (_known[id(it)][0] for it in models if id(it) in _known)
    _keep(module, next(outer, NOWHERE))


def _add(root: Any, component: str, prefix: str) -> None:
    for path, module in root.named_modules(prefix=prefix):
        _keep(module, Place(component, _torch.without_compiled_parts(path) or None))


def _keep(module: object, place: Place) -> None:
    key = id(module)
    _known.setdefault(key, (place, weakref.ref(module, lambda _: _known.pop(key, None))))


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
