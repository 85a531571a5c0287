"""How hotshoe looks past its own stand-in for FlashAttention, which `hotshoe.compat` installs.

The stand-in is a folder on `sys.path` for each generation, with stub packages and their metadata.
That is in the egg-info form, because the build leaves every dist-info folder out of a wheel.
"""

import contextlib
import importlib.metadata
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from hotshoe.core.errors import Reason, UnavailableError

FOLDER = Path(__file__).absolute().parents[1] / "compat" / "stand-in"
MARK = "__hotshoe__"  # the attribute that each of its modules has

# For each generation: the modules that it answers for, and where they are under hotshoe.compat.
MODULES: dict[str, dict[str, str | None]] = {
    "fa2": {
        f"flash_attn{part}": f"flash_attn{part}"
        for part in (
            *("", ".flash_attn_interface", ".bert_padding", ".layers", ".layers.rotary"),
            *(".ops", ".ops.triton", ".ops.triton.rotary"),
        )
    },
    "fa3": {
        "flash_attn_interface": "flash_attn_interface",
        "flash_attn_3": None,
        "flash_attn_3.flash_attn_interface": "flash_attn_interface",
    },
}

_ASIDE = "_behind_hotshoe_"  # before the name of a real module whose own name is taken
_lock = threading.RLock()
_thread = threading.local()  # not a context variable: a trial starts from an empty context


def is_folder(entry: object) -> bool:
    """For an entry of `sys.path`. Another copy of hotshoe may have put it there."""
    return Path(str(entry)).parts[-4:-1] == FOLDER.parts[-3:]


def is_module(module: object) -> bool:
    return isinstance(module, ModuleType) and MARK in vars(module)


def generations() -> list[str]:
    """Those for which the stand-in answers in this process."""
    on_path = {Path(entry).name for entry in sys.path if is_folder(entry)}
    return [
        generation
        for generation, names in MODULES.items()
        if generation in on_path or any(is_module(sys.modules.get(name)) for name in names)
    ]


def real_version(distribution: str) -> str:
    """`importlib.metadata.version`, of the real package."""
    if not generations():
        return importlib.metadata.version(distribution)
    for found in importlib.metadata.distributions(name=distribution):
        if not is_folder(found.locate_file("")):
            return found.version
    raise importlib.metadata.PackageNotFoundError(distribution)


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """Within the block, imports and metadata find what they would without the stand-in."""
    with _lock:
        names = [name for generation in generations() for name in MODULES[generation]]
        if names:
            with _swapped(names):
                yield
            return
    yield


@contextlib.contextmanager
def _swapped(names: list[str]) -> Iterator[None]:
    entries = [(place, entry) for place, entry in enumerate(sys.path) if is_folder(entry)]
    sys.path[:] = [entry for entry in sys.path if not is_folder(entry)]
    ours = {name: sys.modules.pop(name) for name in names if is_module(sys.modules.get(name))}
    for name in names:
        if _ASIDE + name in sys.modules:
            sys.modules[name] = sys.modules.pop(_ASIDE + name)
            sys.modules[name].__name__ = name
    try:
        yield
    finally:
        set_aside(names)
        sys.modules.update(ours)
        for place, entry in entries:
            sys.path.insert(place, entry)


def set_aside(names: list[str]) -> list[str]:
    """Free those names that real modules hold, and return them."""
    taken = [name for name in names if sys.modules.get(name) and not is_module(sys.modules[name])]
    for name in taken:
        module = sys.modules[_ASIDE + name] = sys.modules.pop(name)
        module.__name__ = _ASIDE + name  # torch.compile finds a function's globals by this
    return taken


@contextlib.contextmanager
def barred() -> Iterator[None]:
    """For a provider's trial: one that only passes the call on to the stand-in is no provider."""
    outer, _thread.is_barred = getattr(_thread, "is_barred", False), True
    try:
        yield
    finally:
        _thread.is_barred = outer


def refuse_if_barred() -> None:
    if getattr(_thread, "is_barred", False):
        raise as_a_provider()


def as_a_provider() -> UnavailableError:
    reason = Reason(
        "stand-in",
        "its functions lead to hotshoe's own stand-in for FlashAttention, which is no kernel",
        "name a real provider, or let backend='auto' choose",
    )
    return UnavailableError("the provider cannot be loaded", [reason])
