"""Changes to a host library that affect the whole process, and the errors when one cannot be made.

An attached model carries a `Hold` on each patch that it needs. So does every copy of the model,
although a copy has no `Attachment`. A `detach()` undoes the patches that nothing holds any longer.

This module does not import torch, because every process of vLLM-Omni loads it.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

from hotshoe.core.errors import Reason, UnavailableError

KNOWN_TO_WORK = {
    "diffusers": ("0.40.0", "0.43.0"),
    "transformers": ("5.13.0", "5.14.1", "5.17.0", "5.27.1"),
    "vllm-omni": ("0.30.0", "0.32.0rc1"),
}

Undo = Callable[[], None]
# A function and its arguments. It installs the patch unless that is in place, and returns `Undo`.
Patch = tuple[Any, ...]

_lock = threading.RLock()
_installed: dict[Patch, tuple[Undo, weakref.WeakSet["Hold"]]] = {}
# What the owner itself defined before each of our wrappers: None for an inherited method.
_originals: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()


class Hold:
    """Keeps patches installed until it is released. A copy or a pickle takes a hold of its own.

    A hold that is garbage-collected stops counting, but only a `release` undoes anything: the
    collector may run while the host is in the middle of using a patch.
    """

    def __init__(self, *patches: Patch) -> None:
        self._patches = patches
        with _lock:
            try:
                for patch in patches:
                    install, *arguments = patch
                    holds = _installed[patch][1] if patch in _installed else weakref.WeakSet()
                    _installed[patch] = install(*arguments), holds
                    holds.add(self)
            except BaseException:
                self.release()
                raise

    def release(self) -> None:
        with _lock:
            for patch, (undo, holds) in list(_installed.items()):
                holds.discard(self)
                if not holds:
                    del _installed[patch]
                    undo()

    def __reduce__(self) -> tuple[type["Hold"], tuple[Patch, ...]]:
        return Hold, self._patches


def wrap(owner: object, name: str, make_wrapper: Callable[[Any], Any]) -> Undo:
    """Wrap a function of a class or a module. This is a `Patch`.

    If someone else wraps ours in turn, theirs stays, and ours stays beneath it. So a wrapper must
    pass on every call that does not concern hotshoe.
    """

    def has_our_wrapper() -> bool:
        return any(vars(owner).get(name) is wrapper for wrapper in _originals)

    def unwrap() -> None:
        if not has_our_wrapper():
            return
        if (original := _originals[vars(owner)[name]]) is None:
            delattr(owner, name)
        else:
            setattr(owner, name, original)

    if not has_our_wrapper():
        wrapper = make_wrapper(getattr(owner, name))
        _originals[wrapper] = vars(owner).get(name)
        setattr(owner, name, wrapper)
    return unwrap


def add_member(enum: Any, name: str, value: str) -> Any:
    """diffusers and vLLM-Omni list their backends in an enum, and offer no way to add one."""
    if name not in enum._member_map_:
        member = str.__new__(enum, value) if issubclass(enum, str) else object.__new__(enum)
        member._name_, member._value_, member.__objclass__ = name, value, enum
        member._sort_order_ = len(enum._member_names_)
        type.__setattr__(enum, name, member)
        enum._member_map_[name] = enum._value2member_map_[value] = member
        enum._member_names_.append(name)
    return enum._member_map_[name]


def changed_interface(host: str, change: str) -> UnavailableError:
    try:
        installed = f"{host} {metadata.version(host)}"
    except metadata.PackageNotFoundError:
        installed = host
    versions = KNOWN_TO_WORK[host]
    reason = Reason(
        "host-interface-changed",
        f"{change}; known to work: {host} {', '.join(versions[:-1])} and {versions[-1]}",
        f"pip install {host}=={versions[-1]}",
    )
    return UnavailableError(f"hotshoe cannot plug into {installed}", [reason])


@contextlib.contextmanager
def private_interface(host: str) -> Iterator[None]:
    """Turn the failure of code that uses a host's private names into an `UnavailableError`."""
    try:
        yield
    except (AttributeError, ImportError, KeyError, TypeError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == host.replace("-", "_"):
            fix = f"pip install {host}=={KNOWN_TO_WORK[host][-1]}"
            reason = Reason("not-installed", f"{host} is not installed", fix)
            raise UnavailableError(f"hotshoe cannot plug into {host}", [reason]) from error
        raise changed_interface(host, f"{host} has changed its interface ({error})") from error
