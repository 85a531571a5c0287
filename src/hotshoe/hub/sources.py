"""The repository and versions behind each Hub provider, and the builds that they publish."""

import json
import re
from importlib import resources
from typing import NamedTuple

from hotshoe.core.errors import InputError, Reason, UnavailableError

Listings = dict[str, list[str]]  # maps "v1" or a commit to the names of its build folders

PREFIX = "hub:"


class Source(NamedTuple):
    """A repository, and its revisions in the order to try them. "" is an unknown revision."""

    repository: str
    revisions: tuple[str, ...]

    def load_error(self, *reasons: Reason) -> UnavailableError:
        return UnavailableError(f"{self} cannot be loaded", reasons)

    def __str__(self) -> str:
        if not all(self.revisions):
            return self.repository
        return f"{self.repository}@{'/'.join(self.revisions)}"


# The version that the adapter was written against comes first, then newer ones, then older ones.
SOURCES = {
    "fa2-hub": Source("kernels-community/flash-attn2", ("v3", "v4", "v2", "v1")),
    "fa3-hub": Source("kernels-community/flash-attn3", ("v1", "v2")),
    "fa4-hub": Source("kernels-community/flash-attn4", ("v0", "v2")),
    "fa3-hub-vllm": Source("kernels-community/vllm-flash-attn3", ("v1",)),
}

# The compute capabilities that each kernel runs on. Build names omit them, and old clients do not
# check them.
GPUS = {
    "fa2-hub": ("8.0+",),
    "fa3-hub": ("8.0", "8.6", "8.9", "9.0"),
    "fa4-hub": ("8.x", "9.x", "10.x", "11.x", "12.x"),
    "fa3-hub-vllm": ("8.0", "8.6", "8.9", "9.0"),
}

# The names that vLLM-Omni, diffusers and transformers use, in lower case and with hyphens.
ALIASES = {
    **dict.fromkeys(("flash-attn-hub", "flash-hub", "flash-varlen-hub"), "fa2-hub"),
    **dict.fromkeys(("flash-attn-3-hub", "flash-3-hub", "flash-3-varlen-hub"), "fa3-hub"),
    "flash-4-hub": "fa4-hub",
    **{source.repository: name for name, source in SOURCES.items()},
}

_PART = r"[A-Za-z0-9_](?:[A-Za-z0-9_.-]{0,94}[A-Za-z0-9_])?"
_NAME = re.compile(rf"({_PART}/{_PART})@([vV]\d{{1,6}}|[0-9a-fA-F]{{7,40}})", re.ASCII)


def parse_source(name: str) -> Source:
    """Parse `hub:org/name@v1` or `hub:org/name@<commit>`."""
    found = _NAME.fullmatch(name[len(PREFIX) :].strip())
    if found is None or "--" in found[1] or ".." in found[1]:
        raise InputError(
            f"a Hub backend is 'hub:org/name@v1' or 'hub:org/name@<commit>', got {name!r:.120}"
        )
    revision = found[2].lower()
    return Source(found[1], (f"v{int(revision[1:])}" if is_version(revision) else revision,))


def source_named(name: str) -> tuple[str, Source] | None:
    """Return a Hub provider's canonical name and source, or None for any other backend."""
    if name.lower().startswith(PREFIX):
        source = parse_source(name)
        return f"{PREFIX}{source}", source
    folded = name.lower().replace("_", "-").removeprefix("-")
    folded = ALIASES.get(folded, folded)
    return (folded, SOURCES[folded]) if folded in SOURCES else None


def is_version(revision: str) -> bool:
    return re.fullmatch(r"v[0-9]+", revision) is not None


class Published(NamedTuple):
    """The builds of a repository, from the Hub or from the copy that ships with hotshoe."""

    listings: Listings
    dates: dict[str, str] | None = None  # when each version was copied; None if from the Hub
    partial: frozenset[str] = frozenset()  # versions of which only some builds are known

    def is_complete(self, version: str) -> bool:
        return self.dates is None or (version in self.listings and version not in self.partial)

    def date_note(self, *versions: str) -> str:
        """Return the words that date a message about these versions, or about all of them."""
        dates = {day for it, day in (self.dates or {}).items() if it in versions or not versions}
        return f" (by hotshoe's listing of {' and '.join(sorted(dates))})" if dates else ""


def bundled_listings(repository: str) -> Published:
    """Read the copy of the listings that ships with hotshoe, for use without a network."""
    text = resources.files("hotshoe.hub").joinpath("listings.json").read_text(encoding="utf-8")
    versions = json.loads(text).get(repository, {})
    return Published(
        {version: entry["builds"] for version, entry in versions.items()},
        {version: entry["date"] for version, entry in versions.items()},
        frozenset(version for version, entry in versions.items() if not entry["complete"]),
    )
