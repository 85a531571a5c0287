"""The client's cache: where builds lie, whether their files are intact, and what loaded before.

hotshoe records each successful load, for use without the Hub. Clients before 0.18 cannot find
their own downloads offline, and no client can tell a complete build from an interrupted download.
"""

import base64
import contextlib
import hashlib
import json
import logging
import os
import re
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from packaging.version import Version

from hotshoe.core.environment import expanded
from hotshoe.hub.builds import Target
from hotshoe.hub.rules import choose
from hotshoe.hub.sources import Listings, Source

# Maps each path in a build to its hash in hex: git's blob id, or the SHA-256 of a large file.
Hashes = dict[str, str]

_logger = logging.getLogger("hotshoe")
_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_UNKNOWN_HASH = ""
_BYTECODE = "__pycache__"
_RECORDS = "hotshoe-loads"
_NAMES_SHOWN = 3


def cache_setting() -> str:
    from huggingface_hub import constants

    setting = os.environ.get("KERNELS_CACHE") or constants.HF_HUB_CACHE
    return str(expanded(setting))


def repository_folder(repository: str) -> Path:
    return Path(os.path.realpath(cache_setting()), f"kernels--{repository.replace('/', '--')}")


def build_folder(repository: str, commit: str, build: str) -> Path:
    return repository_folder(repository) / "snapshots" / commit / "build" / build


@dataclass(frozen=True)
class Damage:
    """How a cached build differs from the published one. It is falsy if nothing differs."""

    folder: Path
    changed: list[str]
    added: list[str]
    missing: list[str]

    @property
    def is_altered(self) -> bool:
        """Whether there is damage that downloading the missing files would not mend."""
        return bool(self.changed or self.added)

    def __bool__(self) -> bool:
        return self.is_altered or bool(self.missing)

    def __str__(self) -> str:
        kinds = {"changed": self.changed, "added": self.added, "missing": self.missing}
        found = "; ".join(f"{kind}: {_first_few(names)}" for kind, names in kinds.items() if names)
        return f"the cached build {self.folder.name} is not as it was published ({found})"


def find_damage(folder: Path, hashes: Hashes) -> Damage:
    present = set(_files_in(folder))
    # A link whose blob was deleted counts as missing.
    cached = [name for name in hashes if name in present and os.access(folder / name, os.F_OK)]
    if unknown := [
        name for name in cached if hashes[name] == _UNKNOWN_HASH and name != "metadata.json"
    ]:
        _logger.warning("nothing in the cache can verify %s in %s", _first_few(unknown), folder)
    return Damage(
        folder,
        changed=[name for name in cached if not has_hash(folder / name, hashes[name])],
        # Python cannot import a name that starts with a dot, such as .DS_Store.
        added=sorted(name for name in present - hashes.keys() if "/." not in f"/{name}"),
        missing=sorted(set(needed_files(hashes)) - set(cached)),
    )


def needed_files(hashes: Hashes) -> list[str]:
    """Leave out bytecode that was published by mistake, which most clients do not download."""
    return sorted(it for it in hashes if not it.endswith(".pyc") and _BYTECODE not in it.split("/"))


def has_hash(file: Path, expected: str) -> bool:
    if expected == _UNKNOWN_HASH:
        return True
    try:
        if not file.is_file():
            return False
        git_header = b"blob %d\0" % file.stat().st_size
        is_sha256 = len(expected) == 64
        digest = hashlib.sha256() if is_sha256 else hashlib.sha1(git_header, usedforsecurity=False)
        with file.open("rb") as stream:
            while block := stream.read(2**20):
                digest.update(block)
    except OSError:
        return False
    return digest.hexdigest() == expected


def hashes_in_cache(folder: Path) -> Hashes:
    """Return the hashes that the cache itself holds, for a build without the Hub's listing.

    Each file is a link to a blob that is named by its hash, and the metadata may hold a digest.
    """
    names = list(_files_in(folder))
    targets = {it: (folder / it).readlink().name for it in names if (folder / it).is_symlink()}
    known = {name: blob for name, blob in targets.items() if _HASH.fullmatch(blob)}
    with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
        digest = metadata_of(folder)["digest"]
        if digest["algorithm"] == "sha256":
            known |= {name: base64.b64decode(it).hex() for name, it in digest["files"].items()}
    # The digest covers neither metadata.json, which holds it, nor that file's signature.
    unlisted = [name for name in names if not known or name.startswith("metadata.json")]
    return dict.fromkeys(unlisted, _UNKNOWN_HASH) | known


def metadata_of(folder: Path) -> dict[str, Any]:
    """Return a build's metadata, or {} if it is unreadable. The client reports that on import."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / "metadata.json").read_bytes()))
    return {}


def discard_bytecode(folder: Path) -> None:
    """Delete cached bytecode, which Python would run in place of the source that was checked."""
    for file in folder.glob(f"**/{_BYTECODE}/*.pyc"):
        with contextlib.suppress(OSError):
            file.unlink()


def _files_in(folder: Path) -> Iterator[str]:
    """List a build's files. A link to a folder is listed too, since no download makes one."""
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != _BYTECODE]
        links = [name for name in folders if Path(parent, name).is_symlink()]
        yield from (Path(parent, name).relative_to(folder).as_posix() for name in files + links)


def _first_few(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


@dataclass(frozen=True)
class LoadRecord:
    """One successful load. It is stored as JSON under these field names."""

    repository: str
    version: str | None
    commit: str
    build: str
    files: list[str]
    machine: str  # from `machine_key`; a build that loaded on a machine is known to fit it
    trust_waived: bool
    hashes: Hashes | None = None  # as the Hub listed them; older records have none

    @property
    def folder(self) -> Path:
        return build_folder(self.repository, self.commit, self.build)

    def is_of(self, revision: str) -> bool:
        return self.version == revision or self.commit.startswith(revision)

    def damage(self) -> Damage:
        hashes = self.hashes
        if hashes is None:
            known = hashes_in_cache(self.folder)
            hashes = {name: known.get(name, _UNKNOWN_HASH) for name in self.files}
        return find_damage(self.folder, hashes)


def machine_key(client: Version, target: Target) -> str:
    return f"kernels {client}, {target!r}"


def save_record(record: LoadRecord) -> None:
    """Write one file for each version, commit and build, so that processes need no lock."""
    name = f"{record.version or 'pinned'}-{record.commit}-{record.build}.json"
    path = repository_folder(record.repository) / _RECORDS / name
    draft = path.with_name(f"{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(exist_ok=True)
        draft.write_text(json.dumps(asdict(record), indent=1), encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        _logger.warning(
            "cannot record the load of %s for offline use: %s", record.repository, error
        )


def find_record(source: Source, client: Version, target: Target) -> LoadRecord | None:
    """Return the latest load of `source` that fits this machine and is still cached."""
    records = _records(source.repository)
    for revision in source.revisions:
        for record in records:
            if record.is_of(revision) and (
                record.machine == machine_key(client, target)
                or choose([record.build], client, target).selected
            ):
                return record
    return None


def recorded_builds(source: Source) -> Listings:
    records = _records(source.repository)
    return {
        revision: [record.build for record in records if record.is_of(revision)]
        for revision in source.revisions
    }


def _records(repository: str) -> list[LoadRecord]:
    """Read the records whose builds are still cached, newest first."""
    dated = []
    paths: list[Path] = []
    with contextlib.suppress(OSError):
        paths = list((repository_folder(repository) / _RECORDS).glob("*.json"))
    for path in paths:
        try:
            record = LoadRecord(**json.loads(path.read_text(encoding="utf-8")))
            if not all(
                isinstance(it, str) for it in [*record.files, *(record.hashes or {}).values()]
            ):
                raise TypeError("a file's name or hash is not a string")
            if record.folder.is_dir():
                dated.append((path.stat().st_mtime_ns, record))
        except (OSError, ValueError, TypeError, AttributeError) as error:
            _logger.warning("ignoring the damaged load record %s: %s", path, error)
    return [record for _, record in sorted(dated, key=lambda pair: -pair[0])]
