"""Where in a model an attention call comes from, read off the Python stack.

A side is only a function, so the stack is all that tells of its pipeline.
"""

from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from hotshoe.integrations import survey


class Place(NamedTuple):
    component: str = ""  # its name in the pipeline, or else the model's class
    module: str | None = None  # the path that `attach` would give it


class Places:
    def __init__(self) -> None:
        self._known: dict[nn.Module, Place] = {}

    def of(self, frame: FrameType | None) -> Place:
        owners = list(_owners(frame))
        modules = [it for it in owners if isinstance(it, nn.Module)]
        if not modules:
            return Place()
        if modules[0] not in self._known:
            self._learn(owners, modules)
        return self._known[modules[0]]

    def _learn(self, owners: list[Any], modules: list[nn.Module]) -> None:
        pipelines = (it.components for it in owners if _is_pipeline(it))
        for components in pipelines:
            for name, part in components.items() if isinstance(components, Mapping) else ():
                if isinstance(part, nn.Module):
                    self._add(part, name, name)
        for root in reversed(modules):
            if modules[0] not in self._known:
                self._add(root, type(root).__name__, "")
        self._known.setdefault(modules[0], Place(type(modules[0]).__name__))

    def _add(self, root: nn.Module, component: str, prefix: str) -> None:
        for path, module in survey.walk(root, prefix):
            self._known.setdefault(module, Place(component, path or None))


def is_in_provider(frame: FrameType | None) -> bool:
    """Compiled code reaches a provider's function without passing `dispatch.run`."""
    homes = (str(it.f_globals.get("__name__")) for it in _stack(frame))
    return any(home.startswith("hotshoe.providers.") for home in homes)


def _is_pipeline(owner: object) -> bool:
    return isinstance(getattr(type(owner), "components", None), property)


def _owners(frame: FrameType | None) -> Iterator[object]:
    """The `self` of each running method, innermost first."""
    for it in _stack(frame):
        if it.f_code.co_varnames[:1] == ("self",):
            yield it.f_locals.get("self")


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
