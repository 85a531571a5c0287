"""Where a Hub provider's kernel comes from."""

import json
import re
from importlib import resources
from typing import NamedTuple

from hotshoe.core.errors import InputError

Listings = dict[str, list[str]]  # "v1" or a commit, to the names of its build folders

PREFIX = "hub:"


class Source(NamedTuple):
    repository: str
    revisions: tuple[str, ...]  # the first with a build for the machine is loaded; "" is unknown

    def __str__(self) -> str:
        if not all(self.revisions):
            return self.repository
        return f"{self.repository}@{'/'.join(self.revisions)}"


# First the version whose source the adapter was written against, then newer ones, then older.
SOURCES = {
    "fa2-hub": Source("kernels-community/flash-attn2", ("v3", "v4", "v2", "v1")),
    "fa3-hub": Source("kernels-community/flash-attn3", ("v1", "v2")),
    "fa4-hub": Source("kernels-community/flash-attn4", ("v0", "v2")),
    "fa3-hub-vllm": Source("kernels-community/vllm-flash-attn3", ("v1",)),
}

# The NVIDIA GPUs that each runs on. A build's name does not say, and older clients do not check.
GPUS = {
    "fa2-hub": ("8.0+",),
    "fa3-hub": ("8.0", "8.6", "8.9", "9.0"),
    "fa4-hub": ("8.x", "9.x", "10.x", "11.x", "12.x"),
    "fa3-hub-vllm": ("8.0", "8.6", "8.9", "9.0"),
}

# What vLLM-Omni, diffusers and transformers call them, in lower case and with hyphens.
ALIASES = {
    **dict.fromkeys(("flash-attn-hub", "flash-hub", "flash-varlen-hub"), "fa2-hub"),
    **dict.fromkeys(("flash-attn-3-hub", "flash-3-hub", "flash-3-varlen-hub"), "fa3-hub"),
    "flash-4-hub": "fa4-hub",
    **{source.repository: name for name, source in SOURCES.items()},
}

_PART = r"[A-Za-z0-9_](?:[A-Za-z0-9_.-]{0,94}[A-Za-z0-9_])?"
_NAME = re.compile(rf"({_PART}/{_PART})@([vV]\d{{1,6}}|[0-9a-fA-F]{{7,40}})", re.ASCII)


def parse_source(name: str) -> Source:
    """From `hub:org/name@v1` or `hub:org/name@<commit>`."""
    found = _NAME.fullmatch(name[len(PREFIX) :].strip())
    if found is None or "--" in found[1] or ".." in found[1]:
        raise InputError(
            f"a Hub backend is 'hub:org/name@v1' or 'hub:org/name@<commit>', got {name!r:.120}"
        )
    revision = found[2].lower()
    return Source(found[1], (f"v{int(revision[1:])}" if is_version(revision) else revision,))


def source_named(name: str) -> tuple[str, Source] | None:
    """The canonical name and source of a Hub provider, in any of its spellings."""
    if name.lower().startswith(PREFIX):
        source = parse_source(name)
        return f"{PREFIX}{source}", source
    folded = name.lower().replace("_", "-").removeprefix("-")
    folded = ALIASES.get(folded, folded)
    return (folded, SOURCES[folded]) if folded in SOURCES else None


def is_version(revision: str) -> bool:
    return re.fullmatch(r"v[0-9]+", revision) is not None


class Published(NamedTuple):
    listings: Listings
    dates: dict[str, str] | None = None  # of each version; None if the Hub has just said so
    partial: frozenset[str] = frozenset()  # versions of which only some builds are known

    def is_whole(self, version: str) -> bool:
        return self.dates is None or (version in self.listings and version not in self.partial)

    def basis(self, *versions: str) -> str:
        """To end a sentence about those versions, or about all."""
        dates = {day for it, day in (self.dates or {}).items() if it in versions or not versions}
        return f" (by hotshoe's listing of {' and '.join(sorted(dates))})" if dates else ""


def dated_listings(repository: str) -> Published:
    """The copy that ships with hotshoe, for use without a network."""
    text = resources.files("hotshoe.hub").joinpath("listings.json").read_text(encoding="utf-8")
    versions = json.loads(text).get(repository, {})
    return Published(
        {version: entry["builds"] for version, entry in versions.items()},
        {version: entry["date"] for version, entry in versions.items()},
        frozenset(version for version, entry in versions.items() if not entry["complete"]),
    )
