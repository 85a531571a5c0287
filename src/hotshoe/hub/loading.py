"""Load a Hub kernel: download a build, check its files, and only then import it.

The `kernels` client chooses the build and imports it.
"""

import contextlib
import importlib
import logging
import os
import re
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from hotshoe.core.causes import error_line
from hotshoe.core.errors import InputError, Reason, UnavailableError
from hotshoe.core.paths import real
from hotshoe.hub import cache, compatibility, failures, network
from hotshoe.hub.builds import detect_target, parse_build
from hotshoe.hub.deadline import Deadline
from hotshoe.hub.rules import choose, client_too_old, explain_no_build, unusable_client
from hotshoe.hub.sources import ALIASES, PREFIX, Source, is_version

_logger = logging.getLogger("hotshoe")
_lock = threading.RLock()  # clients before 0.19 would import one build twice
_CLIENT_WITH_DEPENDENCIES = (0, 17)

IN_CACHE = re.compile(
    r"(?P<folder>.*/kernels--(?P<org>[^/]+?)--(?P<name>[^/]+)"
    r"/snapshots/(?P<commit>[0-9a-f]{40})/build/(?P<build>[^/]+))/"
)


@dataclass(frozen=True)
class Loaded:
    """An imported Hub kernel and its origin. Its text is the build that receipts name."""

    module: ModuleType
    repository: str
    version: str | None  # "v1"; None for a commit that no version points to
    commit: str | None  # None under LOCAL_KERNELS
    folder: Path

    @property
    def family(self) -> str | None:
        """The backend that the build was made for, or None if it runs on any."""
        if build := parse_build(self.folder.name):
            return build.backend.family if build.backend else None
        return str(self._declared_backend()["type"])

    @property
    def archs(self) -> list[str]:
        """The GPU architectures that the build declares, if it declares any."""
        return list(self._declared_backend().get("archs") or ())

    def _declared_backend(self) -> Any:
        return cache.metadata_of(self.folder)["backend"]

    def __str__(self) -> str:
        if self.commit is None:
            return f"{self.repository} from LOCAL_KERNELS, {self.folder}"
        version = f" {self.version}" if self.version else ""
        return f"{self.repository}{version}, {self.folder.name}, commit {self.commit}"


def kernel_at(file: str) -> tuple[str, str] | None:
    """If `file` is part of a Hub kernel, the provider and the build that a receipt gives it."""
    if found := IN_CACHE.match(Path(file).as_posix()):
        repository, folder = f"{found['org']}/{found['name']}", Path(found["folder"])
        version = None
        with contextlib.suppress(OSError, ValueError, KeyError):
            version = f"v{cache.metadata_of(folder)['version']}"
        build = str(Loaded(sys, repository, version, found["commit"], folder))
        return ALIASES.get(repository, f"{PREFIX}{repository}@{found['commit']}"), build
    for entry in os.environ.get("LOCAL_KERNELS", "").split(":"):
        repository, _, root = entry.partition("=")
        if root and real(Path(file)).is_relative_to(real(Path(root))):
            folders = Path(file).parents
            folder = next((it for it in folders if (it / "metadata.json").exists()), folders[0])
            build = str(Loaded(sys, repository, None, None, folder))
            return ALIASES.get(repository, f"{PREFIX}{repository}"), build
    return None


def load(source: Source) -> Loaded:
    """Return the kernel that `source` names and never another, or raise `UnavailableError`."""
    with _lock:
        return _Load(source).run()


def _overrides() -> dict[str, str]:
    """Map each repository in LOCAL_KERNELS to its folder."""
    entries = [entry for entry in os.environ.get("LOCAL_KERNELS", "").split(":") if entry]
    if not all(re.fullmatch(r"[^=]+=.+", entry) for entry in entries):
        raise InputError(
            f"LOCAL_KERNELS must be org/name=path, with colons between several, "
            f"got {':'.join(entries)!r:.200}"
        )
    return dict(entry.split("=", 1) for entry in entries)


class _Load:
    """One attempt to load a kernel, from LOCAL_KERNELS, the Hub or the cache."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._error = source.load_error
        self.stack = compatibility.installed_stack()
        self.kernels = self._import_client()
        self.client = self.stack.versions["kernels"]
        self.target = detect_target()
        trusted = os.environ.get("HOTSHOE_HUB_TRUST", "").replace(",", " ").split()
        self.trust_waived = source.repository in trusted
        self.deadline = Deadline()

    def run(self) -> Loaded:
        if override := _overrides().get(self.source.repository):
            return self._from_override(override)
        if (setting := cache.cache_setting()).startswith("~"):
            message = f"the cache is {setting}, which the client takes for an unknown user's home"
            fix = f"set KERNELS_CACHE=./{setting}"
            raise self._error(Reason("hub-cache-unwritable", message, fix))
        try:
            return self._offline() if network.is_offline() else self._from_hub()
        except UnavailableError as error:
            if error.reasons[0].code not in network.OUTAGE_CODES:
                raise
            if not network.is_offline() and (loaded := self._from_cache_despite(error)):
                return loaded
            # A newer client may have cached a build that this one cannot select.
            cached = cache.recorded_builds(self.source)
            if not cache.find_record(self.source, self.client, self.target) and (
                too_old := client_too_old(self.source, cached, self.target, self.stack)
            ):
                raise self._error(too_old, *error.reasons) from error.__cause__
            raise

    def _import_client(self) -> ModuleType:
        client = self.stack.versions.get("kernels")
        if client is None or client.release < compatibility.OLDEST_CLIENT.release:
            raise self._error(unusable_client(self.stack))
        try:
            return importlib.import_module("kernels")
        except Exception as error:
            conflicted = any(conflict.fatal for conflict in compatibility.conflicts(self.stack))
            reason = Reason(
                "client-pin-conflict" if conflicted else "import-failed",
                f"kernels {client} does not import: {error_line(error)}",
                compatibility.install_command(self.stack)
                if conflicted
                else f"pip install kernels=={client}",
            )
            raise self._error(reason) from error

    def _from_override(self, path: str) -> Loaded:
        fix = f"correct LOCAL_KERNELS, or take {self.source.repository} out of it"
        if not os.path.isdir(path):  # noqa: PTH112  Path.is_dir can raise
            message = f"LOCAL_KERNELS names {path}, which is not a folder"
            raise self._error(Reason(network.NOT_FOUND, message, fix))
        revision = self.source.revisions[0]
        which = {"version": int(revision[1:])} if is_version(revision) else {"revision": revision}
        trust = {"trust_remote_code": True} if self.trust_waived else {}
        try:
            with self._explained(), self.deadline.bounding_requests():
                module = self.kernels.get_kernel(self.source.repository, **which, **trust)
        except UnavailableError as error:
            if not isinstance(error.__cause__, FileNotFoundError):
                raise
            message = f"LOCAL_KERNELS names {path}, which has no complete build for {self.target}"
            raise self._error(Reason("hub-variant-missing", message, fix)) from error.__cause__
        folders = Path(module.__file__ or "").parents
        folder = next((f for f in folders if (f / "metadata.json").exists()), folders[0])
        return Loaded(module, self.source.repository, None, None, folder)

    def _from_hub(self) -> Loaded:
        commits = network.published_commits(self.source, self.deadline)
        published = [revision for revision in self.source.revisions if revision in commits]
        if not published:
            newest = next(iter(commits), "<commit>")
            reason = Reason(
                network.NOT_FOUND,
                f"{self.source} does not exist; its versions are {', '.join(commits) or 'none'}",
                f"name the backend {PREFIX}{self.source.repository}@{newest}",
            )
            raise self._error(reason)
        if not self.trust_waived:
            self._check_trust(self.source.repository)
        for revision in published:
            commit = commits[revision]
            versions = (name for name in (revision, *commits) if is_version(name))
            version = next((name for name in versions if commits[name] == commit), None)
            if loaded := self._from_commit(commit, version):
                return loaded
        listings = network.published_builds(self.source, commits, self.deadline)
        raise self._error(*explain_no_build(self.source, listings, self.target, self.stack))

    def _from_commit(self, commit: str, version: str | None) -> Loaded | None:
        """Load a commit's build and record the load. Return None if no build fits the machine."""
        builds = network.published_files(self.source, commit, self.deadline)
        # The client reads a build's metadata as it chooses, so its likely choice is checked first.
        if likely := choose(list(builds), self.client, self.target).selected:
            self._fetch(commit, likely, builds[likely])
        folder = self._installed(commit)
        if folder is None:
            return None
        if folder.name not in builds:
            raise self._error(network.bad_answer(f"its listing has no files of {folder.name}"))
        hashes = builds[folder.name]
        if likely is None or folder != cache.build_folder(self.source.repository, commit, likely):
            self._refuse_damage(cache.find_damage(folder, hashes))
        loaded = self._imported(folder, version, commit)
        machine = cache.machine_key(self.client, self.target)
        record = cache.LoadRecord(
            loaded.repository, version, commit, folder.name, cache.needed_files(hashes),
            machine, self.trust_waived, hashes,
        )  # fmt: skip
        cache.save_record(record)
        return loaded

    def _fetch(self, commit: str, build: str, hashes: cache.Hashes) -> None:
        """Download the files that the cache lacks, unless those that it has are damaged."""
        if "metadata.json" not in hashes:
            message = f"{build} was published without the metadata.json that the client needs"
            raise self._error(Reason("import-failed", message, failures.ANOTHER_KERNEL))
        folder = cache.build_folder(self.source.repository, commit, build)
        damage = cache.find_damage(folder, hashes)
        if damage.is_altered:
            self._refuse_damage(damage)
        if damage.missing and len(damage.missing) < len(cache.needed_files(hashes)):
            _logger.warning("%s; downloading what is missing", damage)
        with self._explained():
            missing = {name: hashes[name] for name in damage.missing}
            network.download(self.source, commit, build, missing, self.deadline)

    def _offline(self) -> Loaded:
        if record := cache.find_record(self.source, self.client, self.target):
            if record.trust_waived and not self.trust_waived:
                raise self._error(failures.untrusted(self.source))
            self._refuse_damage(record.damage())
            return self._imported(record.folder, record.version, record.commit)
        # Another library may have filled the cache in a way that the client can use.
        for revision in self.source.revisions:
            if folder := self._installed(revision):
                damage = cache.find_damage(folder, cache.hashes_in_cache(folder))
                if damage.is_altered:
                    self._refuse_damage(damage)
                if not damage.missing:
                    version = revision if is_version(revision) else None
                    return self._imported(folder, version, folder.parent.parent.name)
        raise self._error(network.offline_reason(self.source))

    def _from_cache_despite(self, outage: UnavailableError) -> Loaded | None:
        """Load the recorded build during an outage. Return None if there is no usable record."""
        record = cache.find_record(self.source, self.client, self.target)
        if record is None or (record.trust_waived and not self.trust_waived):
            return None
        damage, reason = record.damage(), outage.reasons[0]
        if damage.is_altered:
            self._refuse_damage(damage)
        if damage.missing:  # the next load downloads these files, once the Hub is back
            reason = replace(reason, message=f"{reason.message}, and {damage}")
            raise self._error(reason) from outage.__cause__
        loaded = self._imported(record.folder, record.version, record.commit)
        _logger.warning("%s; using the cached %s", reason.message, loaded)
        return loaded

    def _installed(self, revision: str) -> Path | None:
        """Return the folder of the build that the client chooses, or None. Nothing is imported."""
        try:
            folder = self._install(self.source.repository, revision=revision)
        except UnavailableError as error:
            if error.__cause__ and failures.found_no_build(error.__cause__, self.source):
                return None
            raise
        self._check_origin(folder / "metadata.json", "" if is_version(revision) else revision)
        return folder

    def _install(self, repository: str, **which: object) -> Path:
        options = {**which, **self._trust(), "local_files_only": network.is_offline()}
        install = partial(self.kernels.install_kernel, repository, **options)
        with self._explained():
            return Path(install() if network.is_offline() else self.deadline.run(install)[0])

    def _imported(self, folder: Path, version: str | None, commit: str) -> Loaded:
        """Import a build on the caller's thread, whose GPU and signal handlers it may use."""
        self._check_dependencies(folder)
        cache.discard_bytecode(folder)
        with self._explained(), self.deadline.bounding_requests():
            module = self.kernels.get_local_kernel(folder, **self._trust())
        found = self._check_origin(Path(module.__file__ or ""), commit)
        return Loaded(module, self.source.repository, version, commit, Path(found["folder"]))

    def _check_dependencies(self, folder: Path) -> None:
        """Check the kernels that a build's metadata names, which clients from 0.17 import too."""
        if self.client.release < _CLIENT_WITH_DEPENDENCIES:
            return
        for dependency in cache.metadata_of(folder).get("kernel-depends") or ():
            repository = dependency["repo-id"]
            if repository not in _overrides():
                which = {
                    key: dependency[key] for key in ("version", "revision") if key in dependency
                }
                needed = self._install(repository, **which)
                if damage := cache.find_damage(needed, cache.hashes_in_cache(needed)):
                    raise self._error(failures.damaged(Source(repository, ()), str(damage)))
                cache.discard_bytecode(needed)
                self._check_dependencies(needed)

    def _check_trust(self, repository: str) -> None:
        if cause := network.trust_error(Source(repository, ("",)), self.deadline):
            raise self._error(failures.untrusted(self.source, repository)) from cause

    def _trust(self) -> dict[str, bool]:
        """Return the argument that waives trust. Before 0.17, only `get_kernel` accepts it."""
        asks = self.client.release >= _CLIENT_WITH_DEPENDENCIES
        return {"trust_remote_code": True} if asks and self.trust_waived else {}

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn an error of the client, or of the build that it imports, into a cause and a fix."""
        try:
            with network.without_outer_context():
                yield
        except UnavailableError:
            raise
        except Exception as error:
            if distrusted := failures.distrusted_repository(error):
                self._check_trust(distrusted)
            raise self._error(failures.reason_for(error, self.source, self.stack)) from error

    def _check_origin(self, file: Path, commit: str) -> re.Match[str]:
        """Check by its path that a file is from the right repository and commit."""
        found = IN_CACHE.match(file.as_posix())
        repository = f"{found['org']}/{found['name']}" if found else None
        if found and repository == self.source.repository and found["commit"].startswith(commit):
            return found
        other = f"{repository}@{found['commit']}" if found else file
        reason = Reason(
            "hub-redirected",
            f"kernels {self.client} returned {other} instead of {self.source}: the repository "
            f"redirects, or a build with the same id is already imported",
            f"if that kernel will do, name the backend {PREFIX}{other}",
        )
        raise self._error(reason)

    def _refuse_damage(self, damage: cache.Damage) -> None:
        if damage:
            raise self._error(failures.damaged(self.source, str(damage)))
