"""Backend names as callers write them, and the providers that they stand for."""

import difflib
import functools
from collections.abc import Sequence
from itertools import takewhile

from hotshoe.core.errors import InputError
from hotshoe.core.host import Host
from hotshoe.core.validation import shown
from hotshoe.hub import sources
from hotshoe.providers.base import Provider
from hotshoe.providers.registry import FAMILIES, PREFIXES, PROVIDERS, auto_order

Backend = str | Sequence[str]

AUTO = "auto"

# What vLLM-Omni, diffusers and transformers call the same kernels, folded as `_canonical` folds.
ALIASES: dict[str, str] = {
    **dict.fromkeys(("flash", "flash-varlen", "flash-attention-2"), "fa2"),
    **dict.fromkeys(("flash-3", "flash-varlen-3", "flash-attention-3"), "fa3"),
    "flash-attention-4": "fa4",
    "flash-attn": "fa3,fa2",  # vLLM-Omni's one name for both
    **dict.fromkeys(("sdpa", "native"), "torch-sdpa"),
    "native-flash": "torch-flash",
    **dict.fromkeys(("native-cudnn", "cudnn-attn"), "torch-cudnn"),
    "native-efficient": "torch-efficient",
    **dict.fromkeys(("flex", "flex-attention"), "torch-flex"),
    # diffusers' names for single kernels of Sage's are left out, since `sage` might run another.
    **dict.fromkeys(("sage-varlen", "sage-attn", "sageattn", "sageattention"), "sage"),
    **sources.ALIASES,
}


def spelled(backend: object) -> str:
    """A name or a list of names as one string, which can key a cache."""
    if isinstance(backend, str):
        return backend
    if isinstance(backend, (list, tuple)) and backend and all(isinstance(n, str) for n in backend):
        return ",".join(backend)
    raise InputError(f"backend must be a name or a list of names, got {shown(backend)}")


@functools.lru_cache(maxsize=256)
def parse(backend: str, others: tuple[str, ...] = ()) -> tuple[str, ...]:
    """The canonical names in a backend, in the caller's order. `others` count as names too."""
    canonical = ",".join(_canonical(name.strip(), others) for name in backend.split(","))
    return tuple(dict.fromkeys(canonical.split(",")))


def candidates(backend: str, host: Host) -> list[Provider]:
    expanded = [
        member
        for name in parse(backend)
        for member in (auto_order(host) if name == AUTO else FAMILIES.get(name, (name,)))
    ]
    return [provider_named(name) for name in dict.fromkeys(expanded)]


def left_to_auto(backend: str, host: Host) -> set[str]:
    """The candidates that are there through `auto`, and that the caller did not put before it."""
    if AUTO not in parse(backend):
        return set()
    named = takewhile(AUTO.__ne__, parse(backend))
    return set(auto_order(host)).difference(*(FAMILIES.get(name, (name,)) for name in named))


def provider_named(name: str) -> Provider:
    """The provider with this canonical name. A family's name is not one."""
    prefix, colon, target = name.partition(":")
    return PREFIXES[prefix](target) if colon else PROVIDERS[name]


def _canonical(name: str, others: tuple[str, ...]) -> str:
    prefix, colon, target = name.partition(":")
    if colon and prefix.lower() in PREFIXES:
        return PREFIXES[prefix.lower()](target.strip()).name
    known = [AUTO, *FAMILIES, *PROVIDERS, *others]
    folded = name.lower().replace("_", "-").removeprefix("-")
    if folded in known or folded in ALIASES:
        return ALIASES.get(folded, folded)
    matches = difflib.get_close_matches(folded[:100], [*known, *ALIASES])
    close = dict.fromkeys(ALIASES.get(match, match) for match in matches)
    hint = f"did you mean {' or '.join(map(repr, close))}? " if close else ""
    listed = ", ".join([*known, *(f"{prefix}:..." for prefix in PREFIXES)])
    raise InputError(f"unknown backend {shown(name)}; {hint}the names are {listed}")
