"""Keeps hotshoe from taking its own stand-in, `hotshoe.compat`, for the real FlashAttention.

The stand-in is a folder on `sys.path` for each generation, with stub packages and their metadata.
The metadata is an egg-info folder, because the build leaves every dist-info folder out of a wheel.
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
MARK = "__hotshoe__"  # Each module of the stand-in has this attribute.

# For each generation, this maps each module's name to its implementation under hotshoe.compat.
MODULES: dict[str, dict[str, str | None]] = {
    "fa2": {
        f"flash_attn{part}": f"flash_attn{part}"
        for part in (
            *("", ".flash_attn_interface", ".bert_padding", ".layers", ".layers.rotary"),
            *(".ops", ".ops.activations", ".ops.fused_dense", ".ops.layer_norm", ".ops.rms_norm"),
            *(".ops.triton", ".ops.triton.cross_entropy", ".ops.triton.layer_norm"),
            *(".ops.triton.rotary", ".losses", ".losses.cross_entropy"),
        )
    },
    "fa3": {
        "flash_attn_interface": "flash_attn_interface",
        "flash_attn_3": None,
        "flash_attn_3.flash_attn_interface": "flash_attn_interface",
    },
}

_PREFIX = "_behind_hotshoe_"  # A real module gets this prefix while a stub has its name.
_lock = threading.RLock()
_thread = threading.local()  # A context variable would not reach the first-use check's new context.


def is_folder(entry: object) -> bool:
    """Say whether an entry of `sys.path` is a stand-in's folder, from any copy of hotshoe."""
    return Path(str(entry)).parts[-4:-1] == FOLDER.parts[-3:]


def is_module(module: object) -> bool:
    return isinstance(module, ModuleType) and MARK in vars(module)


def real_name(name: str) -> str:
    """Return the name that a module had before a stub took it."""
    return name.removeprefix(_PREFIX)


def generations() -> list[str]:
    """Return the FlashAttention generations that the stand-in replaces in this process."""
    on_path = {Path(entry).name for entry in sys.path if is_folder(entry)}
    return [
        generation
        for generation, names in MODULES.items()
        if generation in on_path or any(is_module(sys.modules.get(name)) for name in names)
    ]


def real_version(distribution: str) -> str:
    """Return what `importlib.metadata.version` would give without the stand-in."""
    if not generations():
        return importlib.metadata.version(distribution)
    for found in importlib.metadata.distributions(name=distribution):
        if not is_folder(found.locate_file("")):
            return found.version
    raise importlib.metadata.PackageNotFoundError(distribution)


@contextlib.contextmanager
def bypassed() -> Iterator[None]:
    """Within the block, imports and metadata find what they would without the stand-in."""
    with _lock:
        names = [name for generation in generations() for name in MODULES[generation]]
        if names:
            with _real_modules_restored(names):
                yield
            return
    yield


@contextlib.contextmanager
def _real_modules_restored(names: list[str]) -> Iterator[None]:
    entries = [(index, entry) for index, entry in enumerate(sys.path) if is_folder(entry)]
    sys.path[:] = [entry for entry in sys.path if not is_folder(entry)]
    stubs = {name: sys.modules.pop(name) for name in names if is_module(sys.modules.get(name))}
    for name in names:
        if _PREFIX + name in sys.modules:
            sys.modules[name] = sys.modules.pop(_PREFIX + name)
            sys.modules[name].__name__ = name
    try:
        yield
    finally:
        rename_real_modules(names)
        sys.modules.update(stubs)
        for index, entry in entries:
            sys.path.insert(index, entry)


def rename_real_modules(names: list[str]) -> list[str]:
    """Rename the real modules that have any of these names, and return those names."""
    taken = [name for name in names if sys.modules.get(name) and not is_module(sys.modules[name])]
    for name in taken:
        module = sys.modules[_PREFIX + name] = sys.modules.pop(name)
        module.__name__ = _PREFIX + name  # torch.compile finds a function's globals by this name.
    return taken


@contextlib.contextmanager
def forbidden() -> Iterator[None]:
    """Make the stand-in raise in this thread, to expose a provider that only forwards to it."""
    outer, _thread.is_forbidden = getattr(_thread, "is_forbidden", False), True
    try:
        yield
    finally:
        _thread.is_forbidden = outer


def refuse_if_forbidden() -> None:
    if getattr(_thread, "is_forbidden", False):
        raise not_a_provider_error()


def not_a_provider_error() -> UnavailableError:
    reason = Reason(
        "stand-in",
        "the provider's functions lead to hotshoe's own stand-in for FlashAttention, not a kernel",
        "name a real provider, or let backend='auto' choose",
    )
    return UnavailableError("the provider cannot be loaded", [reason])
