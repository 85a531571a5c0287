"""Backend names as callers write them, and the providers that they stand for."""

import difflib
import functools
from collections.abc import Sequence

from hotshoe.core.errors import InputError
from hotshoe.core.host import Host
from hotshoe.core.options import shown
from hotshoe.providers.base import Provider
from hotshoe.providers.registry import PROVIDERS, auto_order

Backend = str | Sequence[str]

AUTO = "auto"


def spelled(backend: object) -> str:
    """A name or a list of names as one string, which can key a cache."""
    if isinstance(backend, str):
        return backend
    if isinstance(backend, (list, tuple)) and backend and all(isinstance(n, str) for n in backend):
        return ",".join(backend)
    raise InputError(f"backend must be a name or a list of names, got {shown(backend)}")


@functools.lru_cache(maxsize=256)
def parse(backend: str) -> tuple[str, ...]:
    """The canonical names in a backend, in the caller's order."""
    return tuple(dict.fromkeys(_canonical(name.strip()) for name in backend.split(",")))


def candidates(backend: str, host: Host) -> list[Provider]:
    expanded = [
        member
        for name in parse(backend)
        for member in (auto_order(host) if name == AUTO else (name,))
    ]
    return [PROVIDERS[name] for name in dict.fromkeys(expanded)]


def _canonical(name: str) -> str:
    known = [AUTO, *PROVIDERS]
    folded = name.lower().replace("_", "-")
    if folded in known:
        return folded
    close = difflib.get_close_matches(folded[:100], known)
    hint = f"did you mean {' or '.join(map(repr, close))}? " if close else ""
    raise InputError(f"unknown backend {shown(name)}; {hint}the names are {', '.join(known)}")
