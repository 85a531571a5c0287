"""The `--case` of a command."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from hotshoe.core.errors import InputError


def selected(names: Iterable[str], patterns: Sequence[str] | None) -> list[str]:
    """The names that contain one of the patterns, in any letter case. `*` stands for any text."""
    names = list(names)
    for pattern in patterns or ():
        if not any(_contains(name, pattern) for name in names):
            listed = "; ".join(dict.fromkeys(names))
            raise InputError(f"--case {pattern[:80]!r} matches none of the cases: {listed}")
    return [name for name in names if any(_contains(name, it) for it in patterns or ["*"])]


def _contains(name: str, pattern: str) -> bool:
    return fnmatchcase(name.lower(), f"*{pattern.lower()}*")
