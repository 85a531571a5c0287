"""A record of each successful load, kept in the kernel's cache folder, for loads without a Hub.

Clients before 0.18 cannot find their own downloads offline, and no client can tell a complete
build folder from a cut download.
"""

import contextlib
import json
import logging
import os
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path

from packaging.version import Version

from hotshoe.core.environment import expanded
from hotshoe.hub.integrity import Hashes
from hotshoe.hub.rules import choose
from hotshoe.hub.sources import Listings, Source
from hotshoe.hub.target import Target

_logger = logging.getLogger("hotshoe")
_FOLDER = "hotshoe-loads"


@dataclass(frozen=True)
class Entry:
    repository: str
    version: str | None
    commit: str
    build: str
    files: list[str]
    machine: str  # and client: a build that loaded there needs no model to say that it fits
    trust_waived: bool
    hashes: Hashes | None = None  # as the Hub listed them; older records have none

    @property
    def folder(self) -> Path:
        return build_folder(self.repository, self.commit, self.build)

    def is_of(self, revision: str) -> bool:
        return self.version == revision or self.commit.startswith(revision)


def machine_key(client: Version, target: Target) -> str:
    return f"kernels {client}, {target!r}"


def note(entry: Entry) -> None:
    """A file for each version, commit and build, so that processes need no lock."""
    name = f"{entry.version or 'pinned'}-{entry.commit}-{entry.build}.json"
    path = cache_of(entry.repository) / _FOLDER / name
    draft = path.with_name(f"{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(exist_ok=True)
        draft.write_text(json.dumps(asdict(entry), indent=1), encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        _logger.warning("cannot note %s for offline use: %s", entry.repository, error)


def find(source: Source, client: Version, target: Target) -> Entry | None:
    """The latest load that `source` asks for, that fits this machine and is still cached."""
    entries = _entries(source.repository)
    for revision in source.revisions:
        for entry in entries:
            if entry.is_of(revision) and (
                entry.machine == machine_key(client, target)
                or choose([entry.build], client, target).selected
            ):
                return entry
    return None


def noted_builds(source: Source) -> Listings:
    entries = _entries(source.repository)
    return {
        revision: [entry.build for entry in entries if entry.is_of(revision)]
        for revision in source.revisions
    }


def _entries(repository: str) -> list[Entry]:
    dated = []
    paths: list[Path] = []
    with contextlib.suppress(OSError):
        paths = list((cache_of(repository) / _FOLDER).glob("*.json"))
    for path in paths:
        try:
            entry = Entry(**json.loads(path.read_text(encoding="utf-8")))
            if not all(
                isinstance(it, str) for it in [*entry.files, *(entry.hashes or {}).values()]
            ):
                raise TypeError("a file's name or hash is no text")
            if entry.folder.is_dir():
                dated.append((path.stat().st_mtime_ns, entry))
        except (OSError, ValueError, TypeError, AttributeError) as error:
            _logger.warning("ignoring the damaged note %s: %s", path, error)
    return [entry for _, entry in sorted(dated, key=lambda pair: -pair[0])]


def cache_setting() -> str:
    from huggingface_hub import constants

    setting = os.environ.get("KERNELS_CACHE") or constants.HF_HUB_CACHE
    return str(expanded(setting))


def cache_of(repository: str) -> Path:
    return Path(os.path.realpath(cache_setting()), f"kernels--{repository.replace('/', '--')}")


def build_folder(repository: str, commit: str, build: str) -> Path:
    return cache_of(repository) / "snapshots" / commit / "build" / build
