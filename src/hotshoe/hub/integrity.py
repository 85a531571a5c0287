"""Checking the files of a cached build against the hashes that were published."""

import base64
import contextlib
import hashlib
import json
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# From a path in the build to its hash in hex: git's blob id, or the SHA-256 of a large file.
Hashes = dict[str, str]
UNKNOWN = ""  # in place of a hash

_logger = logging.getLogger("hotshoe")
_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_BYTECODE = "__pycache__"
_NAMES_SHOWN = 3


@dataclass(frozen=True)
class Damage:
    """False if there is none."""

    folder: Path
    changed: list[str]
    added: list[str]
    missing: list[str]

    def __bool__(self) -> bool:
        return bool(self.changed or self.added or self.missing)

    def __str__(self) -> str:
        kinds = {"changed": self.changed, "added": self.added, "missing": self.missing}
        found = "; ".join(f"{kind}: {_some(names)}" for kind, names in kinds.items() if names)
        return f"the cached build {self.folder.name} is not as it was published ({found})"


def inspect(folder: Path, hashes: Hashes) -> Damage:
    present = set(_files_in(folder))
    # A link whose blob was deleted counts as missing.
    cached = [name for name in hashes if name in present and os.access(folder / name, os.F_OK)]
    if unknown := [name for name in cached if hashes[name] == UNKNOWN and name != "metadata.json"]:
        _logger.warning("nothing in the cache can verify %s in %s", _some(unknown), folder)
    return Damage(
        folder,
        changed=[name for name in cached if not matches(folder / name, hashes[name])],
        # Python cannot import a name that starts with a dot, such as .DS_Store.
        added=sorted(name for name in present - hashes.keys() if "/." not in f"/{name}"),
        missing=sorted(set(needed(hashes)) - set(cached)),
    )


def needed(hashes: Hashes) -> list[str]:
    """Most clients do not download bytecode that was published by mistake."""
    return sorted(it for it in hashes if not it.endswith(".pyc") and _BYTECODE not in it.split("/"))


def matches(file: Path, expected: str) -> bool:
    if expected == UNKNOWN:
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
    """What the cache itself knows, for a build that hotshoe has no listing of.

    Each file is a link to a blob that is named by its hash, and the metadata may hold a digest.
    """
    names = list(_files_in(folder))
    targets = {it: (folder / it).readlink().name for it in names if (folder / it).is_symlink()}
    known = {name: blob for name, blob in targets.items() if _HASH.fullmatch(blob)}
    with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
        digest = metadata_of(folder)["digest"]
        if digest["algorithm"] == "sha256":
            known |= {name: base64.b64decode(it).hex() for name, it in digest["files"].items()}
    # A digest leaves out the metadata that holds it, and the signature of that.
    unlisted = [name for name in names if not known or name.startswith("metadata.json")]
    return dict.fromkeys(unlisted, UNKNOWN) | known


def metadata_of(folder: Path) -> dict[str, Any]:
    """Empty if it cannot be read. The client reports that as it imports the build."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / "metadata.json").read_bytes()))
    return {}


def discard_bytecode(folder: Path) -> None:
    """Python would run cached bytecode in place of the source that was checked."""
    for file in folder.glob(f"**/{_BYTECODE}/*.pyc"):
        with contextlib.suppress(OSError):
            file.unlink()


def _files_in(folder: Path) -> Iterator[str]:
    """A link to a folder counts as a file, since no download makes one."""
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != _BYTECODE]
        links = [name for name in folders if Path(parent, name).is_symlink()]
        yield from (Path(parent, name).relative_to(folder).as_posix() for name in files + links)


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
