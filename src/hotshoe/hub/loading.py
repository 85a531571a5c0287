"""Loading a Hub kernel. The `kernels` client chooses, checks trust, downloads and imports."""

import importlib
import json
import logging
import os
import re
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from hotshoe.core.causes import described
from hotshoe.core.errors import InputError, Reason, UnavailableError
from hotshoe.hub import failures, ledger, network, pairs
from hotshoe.hub.builds import parse_build
from hotshoe.hub.misses import client_reason, client_too_old, explain_miss
from hotshoe.hub.repairs import repair
from hotshoe.hub.rules import OLDEST_CLIENT
from hotshoe.hub.sources import PREFIX, Source, is_version
from hotshoe.hub.target import detect_target

_logger = logging.getLogger("hotshoe")
_lock = threading.RLock()  # clients before 0.19 would import one build twice

IN_CACHE = re.compile(
    r"(?P<folder>.*/kernels--(?P<org>[^/]+?)--(?P<name>[^/]+)"
    r"/snapshots/(?P<commit>[0-9a-f]{40})/build/(?P<build>[^/]+))/"
)


@dataclass(frozen=True)
class Loaded:
    module: ModuleType
    repository: str
    version: str | None  # "v1"; None for a commit that no version points to
    commit: str | None  # None under LOCAL_KERNELS
    folder: Path

    @property
    def family(self) -> str | None:
        """The backend that the build was made for; None if it is for any."""
        if build := parse_build(self.folder.name):
            return build.backend.family if build.backend else None
        return str(self._declared_backend()["type"])

    @property
    def archs(self) -> list[str]:
        """The GPU architectures that the build declares; none if it does not say."""
        return list(self._declared_backend().get("archs") or ())

    def _declared_backend(self) -> Any:
        return json.loads((self.folder / "metadata.json").read_text(encoding="utf-8"))["backend"]

    def __str__(self) -> str:
        if self.commit is None:
            return f"{self.repository} from LOCAL_KERNELS, {self.folder}"
        version = f" {self.version}" if self.version else ""
        return f"{self.repository}{version}, {self.folder.name}, commit {self.commit}"


def load(source: Source) -> Loaded:
    """Raises `UnavailableError`, and never returns another kernel than `source` names."""
    with _lock:
        return _Load(source).run()


def _overrides() -> dict[str, str]:
    entries = [entry for entry in os.environ.get("LOCAL_KERNELS", "").split(":") if entry]
    if not all(re.fullmatch(r"[^=]+=.+", entry) for entry in entries):
        raise InputError(
            f"LOCAL_KERNELS must be org/name=path, with colons between several, "
            f"got {':'.join(entries)!r:.200}"
        )
    return dict(entry.split("=", 1) for entry in entries)


class _Load:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.stack = pairs.installed_stack()
        self.kernels = self._import_client()
        self.client = self.stack.versions["kernels"]
        self.target = detect_target()
        trusted = os.environ.get("HOTSHOE_HUB_TRUST", "").replace(",", " ").split()
        self.trust_waived = source.repository in trusted
        network.timeout()  # a malformed setting is the caller's error, not the Hub's

    def run(self) -> Loaded:
        if override := _overrides().get(self.source.repository):
            return self._from_override(override)
        try:
            return self._from_clients_cache() if network.is_offline() else self._from_hub()
        except UnavailableError as error:
            if error.reasons[0].code not in network.HUB_IS_AWAY:
                raise
            if noted := self._from_ledger():
                _logger.warning("%s; using the cached %s", error.reasons[0].message, noted)
                return noted
            cached = ledger.noted_builds(self.source)  # perhaps by a newer client than this one
            if too_old := client_too_old(self.source, cached, self.target, self.stack):
                raise self._error(too_old, *error.reasons) from error.__cause__
            raise

    def _import_client(self) -> ModuleType:
        client = self.stack.versions.get("kernels")
        if client is None or client.release < OLDEST_CLIENT.release:
            raise self._error(client_reason(self.stack))
        try:
            return importlib.import_module("kernels")
        except Exception as error:
            conflicted = any(conflict.fatal for conflict in pairs.conflicts(self.stack))
            reason = Reason(
                "client-pin-conflict" if conflicted else "import-failed",
                f"kernels {client} does not import: {described(error)}",
                repair(self.stack) if conflicted else f"pip install kernels=={client}",
            )
            raise self._error(reason) from error

    def _from_override(self, path: str) -> Loaded:
        fix = f"correct LOCAL_KERNELS, or take {self.source.repository} out of it"
        if not Path(path).is_dir():
            message = f"LOCAL_KERNELS names {path}, which is no folder"
            raise self._error(Reason(network.NOT_FOUND, message, fix))
        try:
            module = self._get(self.source.revisions[0])
        except UnavailableError as error:
            if not isinstance(error.__cause__, FileNotFoundError):
                raise
            message = f"LOCAL_KERNELS names {path}, which has no whole build for {self.target}"
            raise self._error(Reason("hub-variant-missing", message, fix)) from error.__cause__
        folders = Path(module.__file__ or "").parents
        folder = next((f for f in folders if (f / "metadata.json").exists()), folders[0])
        return Loaded(module, self.source.repository, None, None, folder)

    def _from_hub(self) -> Loaded:
        commits = network.published_commits(self.source)
        published = [revision for revision in self.source.revisions if revision in commits]
        if not published:
            newest = next(iter(commits), "<commit>")
            reason = Reason(
                network.NOT_FOUND,
                f"{self.source} does not exist; its versions are {', '.join(commits) or 'none'}",
                f"name the backend {PREFIX}{self.source.repository}@{newest}",
            )
            raise self._error(reason)
        for revision in published:
            commit = commits[revision]
            if module := self._get_if_built(commit):
                versions = (name for name in (revision, *commits) if is_version(name))
                version = next((name for name in versions if commits[name] == commit), None)
                loaded = self._identified(module, version, commit)
                self._note(loaded, commit)
                return loaded
        listings = network.published_builds(self.source, commits)
        raise self._error(*explain_miss(self.source, listings, self.target, self.stack))

    def _from_clients_cache(self) -> Loaded:
        """Offline. Another library may have filled the cache in a way that the client can use."""
        if noted := self._from_ledger():
            return noted
        for revision in self.source.revisions:
            if module := self._get_if_built(revision):
                if is_version(revision):
                    return self._identified(module, revision, "")
                return self._identified(module, None, revision)
        raise self._error(network.offline_reason(self.source))

    def _from_ledger(self) -> Loaded | None:
        entry = ledger.find(self.source, self.client, self.target)
        if entry is None:
            return None
        if entry.trust_waived and not self.trust_waived:
            raise self._error(failures.untrusted(self.source))
        module = self._call(lambda: self.kernels.get_local_kernel(entry.folder))
        return self._identified(module, entry.version, entry.commit)

    def _get_if_built(self, revision: str) -> ModuleType | None:
        try:
            return self._get(revision)
        except UnavailableError as error:
            if error.__cause__ and failures.is_miss(error.__cause__, self.source):
                return None
            raise

    def _get(self, revision: str) -> ModuleType:
        which = {"version": int(revision[1:])} if is_version(revision) else {"revision": revision}
        trust = {"trust_remote_code": True} if self.trust_waived else {}
        return self._call(lambda: self.kernels.get_kernel(self.source.repository, **which, **trust))

    def _call(self, client_call: Callable[[], ModuleType]) -> ModuleType:
        handled = sys.exc_info()[1]
        try:
            with network.bounded_requests():
                return client_call()
        except Exception as error:
            for link in network.chain(error):  # what the caller was handling is no cause of this
                if link.__context__ is handled:
                    link.__context__ = None
            raise self._error(failures.reason_for(error, self.source, self.stack)) from error

    def _identified(self, module: ModuleType, version: str | None, commit: str) -> Loaded:
        """The module's own path says what was imported, which a redirect can change."""
        found = IN_CACHE.match(Path(module.__file__ or "").as_posix())
        repository = f"{found['org']}/{found['name']}" if found else None
        if found and repository == self.source.repository and found["commit"].startswith(commit):
            return Loaded(module, repository, version, found["commit"], Path(found["folder"]))
        other = f"{repository}@{found['commit']}" if found else module.__file__
        reason = Reason(
            "hub-redirected",
            f"kernels {self.client} returned {other} in its place: the repository redirects, "
            f"UNSTABLE_KERNELS_ALL_LATEST is set, or a build with the same id is already imported",
            f"if that kernel will do, name the backend {PREFIX}{other}",
        )
        raise self._error(reason)

    def _note(self, loaded: Loaded, commit: str) -> None:
        ledger.note(
            ledger.Entry(
                loaded.repository,
                loaded.version,
                commit,
                loaded.folder.name,
                ledger.files_in(loaded.folder),
                ledger.machine_key(self.client, self.target),
                self.trust_waived,
            )
        )

    def _error(self, *reasons: Reason) -> UnavailableError:
        return UnavailableError(f"{self.source} cannot be loaded", reasons)
