"""Sees ops in torch's dispatcher, on every thread and in compiled code.

An op passes the key BackendSelect just before its kernel, on any device and after autograd, modes
and tensor subclasses have had their turn. A function registered there displaces no kernel, and no
later registration, such as `activate_flash_attention_impl`, displaces it.
"""

import collections
import sys
import warnings
from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import Any

from hotshoe import _torch
from hotshoe.observe.receipts import DISPATCHER
from hotshoe.observe.stock import calls
from hotshoe.observe.stock.arguments import Signature
from hotshoe.observe.stock.calls import Kernel

_KEY = "BackendSelect"
# A composite op is taken apart at autograd's key, or at vmap's, and never comes to ours.
# Each key that we take its kernel's place at, with the one by which that kernel is fetched.
_COMPOSITE_KEYS = {"CompositeImplicitAutograd": "CPU", "FuncTorchVmapMode": "FuncTorchVmapMode"}

Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_libraries: dict[str, Any] = {}  # by op. A registration lasts as long as its library
_callers: set[int] = set()  # the threads that have been in one of our functions
_retired: collections.deque[Any] = collections.deque(maxlen=256)


def watch(name: str, kernel: Kernel) -> None:
    """Count the calls of the op `namespace::name` or `namespace::name.overload`, if it exists."""
    if name not in _libraries and _torch.has_op(name):
        intercept(name, partial(calls.observed, kernel, signature_of(name), DISPATCHER))


def signature_of(name: str) -> Signature:
    parameters = _handle(name).schema().arguments
    defaults = {it.name: it.default_value for it in parameters if it.has_default_value()}
    return Signature([it.name for it in parameters], defaults)


def intercept(name: str, around: Around) -> None:
    """Have `around(run, args, kwargs)` called in place of the op."""
    if name not in _libraries:
        below = _torch.keys_after(_torch.DispatchKey.BackendSelect)
        _register(name, around, _KEY, _handle(name).redispatch_boxed, below)


def intercept_composite(name: str, around: Around) -> None:
    if name not in _libraries:
        for key, fetched_by in _COMPOSITE_KEYS.items():
            kernel = sys.modules["torch"].library.get_kernel(name, fetched_by)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch warns that the op's kernel is overridden
                _register(name, around, key, kernel.call_boxed, None)


def _register(name: str, around: Around, key: str, run: Callable[..., Any], below: Any) -> None:
    """`run` takes dispatch keys and then the op's arguments. `below` are the keys that it gets."""

    def intercepted(keys: Any, *args: Any, **kwargs: Any) -> Any:
        _callers.add(get_ident())
        return around(partial(run, keys if below is None else keys & below), args, kwargs)

    _torch.skip_frame(intercepted, and_callees=True)
    library, (namespace, _, op) = sys.modules["torch"].library, name.partition("::")
    if name not in _libraries:
        _libraries[name] = library.Library(namespace, "IMPL")
    _libraries[name].impl(op, intercepted, key, with_keyset=True)
    # A thread may be waiting for the GIL inside this kernel at the moment when it is removed.
    _retired.append(library.get_kernel(name, _COMPOSITE_KEYS.get(key, key)))


def is_watched(namespace: str) -> bool:
    return any(name.startswith(f"{namespace}::") for name in _libraries)


def undo() -> None:
    """The dispatcher cannot change under a running op. So our functions stay, and only pass calls
    on, while another thread that uses them is alive.
    """
    _callers.intersection_update(sys._current_frames())
    if _callers <= {get_ident()}:
        while _libraries:
            _torch.destroy_library(_libraries.popitem()[1])


def _handle(name: str) -> Any:
    op, _, overload = name.partition(".")
    return _torch.find_op(op, overload)
