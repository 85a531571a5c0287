"""What an entry of the table of causes holds, and the form of text that its patterns match."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal

_NOISE = str.maketrans("\\", "/", " \t\r\n_-*[]'\"`")
_NOISE_IN_PATTERNS = re.compile(r"[ _'\"`]\??")

# Texts by the conditions under which each holds. The first that holds counts, and "" always does.
# docs/architecture.md lists the conditions, and the phrases that a text can name in braces.
Ways = Mapping[str, str]

# The layer that prints an error. An error of an earlier kind can bring about one of a later kind.
Kind = Literal[
    "loader", "toolchain", "device", "versions", "hub", "wheel", "build", "refusal", "api",
    "resources", "missing", "symptom",
]  # fmt: skip


def squeeze(text: str) -> str:
    """Lower the case, and drop every character that wrapping, quoting or Markdown can change."""
    return text.lower().translate(_NOISE)


@cache
def compiled(pattern: str) -> re.Pattern[str]:
    """A pattern for squeezed text. Write it with spaces for hyphens; case and quotes are free."""
    squeezed = _NOISE_IN_PATTERNS.sub("", pattern.lower()).replace("(?p<", "(?P<")
    return re.compile(squeezed, re.ASCII)


@dataclass(frozen=True, eq=False)
class Cause:
    """One class of error, what it means, and what fixes it.

    Begin each pattern with a literal, so that a long log is searched quickly. `{package}` stands
    for the name of any owner.
    """

    code: str
    kind: Kind
    patterns: tuple[str, ...]
    meaning: str
    fix: str | Ways
    source: str  # where the message is printed
    example: str  # a paste that must give this cause
    owner: str | None = None  # whose error it is, if the traceback does not say
    # Other software prints it too, and it means something else there. It counts only for these
    # owners, or with ("*",) for any.
    only_for: tuple[str, ...] = ()
    context: str | None = None  # it counts only if this pattern is shortly before it
    unless: str | None = None  # it does not count if this pattern is near it
    quotes: int = 0  # for so many characters, its message quotes other errors
    pastes_only: bool = False  # hotshoe's own providers explain it better
    is_warning: bool = False  # the program goes on, so another error in the paste matters more
    # A fix that takes more than a table: doctor works it out from the Hub client's rules.
    remedy: Literal["find-a-build", "name-kernel-version", "match-kernels"] | None = None

    @property
    def ways(self) -> Ways:
        return {"": self.fix} if isinstance(self.fix, str) else self.fix

    @cached_property
    def expressions(self) -> tuple[re.Pattern[str], ...]:
        """The patterns that name no package."""
        return tuple(compiled(it) for it in self.patterns if "{package}" not in it)


ANY = ("*",)
