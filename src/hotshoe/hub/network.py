"""Requests to the Hub, each within the deadline, and the reason behind each network failure.

A request that fails raises `UnavailableError`.
"""

import contextlib
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from hotshoe.core.errors import Reason, UnavailableError
from hotshoe.hub.cache import Hashes, has_hash, repository_folder
from hotshoe.hub.compatibility import HUB, installed_version
from hotshoe.hub.deadline import Deadline, describe_limit
from hotshoe.hub.sources import Listings, Source, is_version

OFFLINE, UNREACHABLE, DENIED = "hub-offline", "hub-unreachable", "hub-access-denied"
OUTAGE_CODES = (OFFLINE, UNREACHABLE, DENIED)
NOT_FOUND = "hub-not-found"

_CHECK_THE_NETWORK = "check the network, the proxy and HF_ENDPOINT, then try again"
_MOST_VERSIONS = 8  # how many recent versions to search for a build that fits
_DOWNLOAD_THREADS = 8
_Result = TypeVar("_Result")


def is_offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


def published_commits(source: Source, deadline: Deadline) -> dict[str, str]:
    """Map every version, newest first, and any commit that `source` names, to its full commit."""
    from huggingface_hub import HfApi

    def ask() -> dict[str, str]:
        api = HfApi()
        branches = api.list_repo_refs(source.repository, repo_type="kernel").branches
        versions = [branch for branch in branches if is_version(branch.name)]
        versions.sort(key=lambda branch: -int(branch.name[1:]))
        commits = {branch.name: branch.target_commit for branch in versions}
        for revision in source.revisions:
            if not is_version(revision):
                info = api.repo_info(source.repository, repo_type="kernel", revision=revision)
                commits[revision] = str(info.sha)
        return commits

    return _ask(ask, source, deadline)


def trust_error(source: Source, deadline: Deadline) -> PermissionError | None:
    """Return why the Hub does not trust the publisher, or None if it does.

    The clients report any unexpected answer as distrust, so hotshoe asks for itself.
    """
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

    publisher = source.repository.partition("/")[0]

    def ask() -> PermissionError | None:
        try:
            organisation = HfApi().get_organization_overview(publisher)
        except HfHubHTTPError as error:
            if error.response.status_code != 404:
                raise
        else:
            trusted = getattr(organisation, "trustedKernelPublisher", None)
            if trusted is True:
                return None
            if trusted is False or organisation.name.lower() == publisher.lower():
                return PermissionError(f"the organisation {publisher} is not a trusted publisher")
        with contextlib.suppress(RepositoryNotFoundError):
            if HfApi().get_user_overview(publisher).username.lower() == publisher.lower():
                return PermissionError(f"{publisher} is a person's account, not an organisation")
        raise ValueError(f"the Hub described no account named {publisher}")

    return _ask(ask, source, deadline)


def published_files(source: Source, commit: str, deadline: Deadline) -> dict[str, Hashes]:
    """Map each build of a commit to the hashes of its files."""
    from huggingface_hub import RepoFile

    def ask() -> dict[str, Hashes]:
        builds: dict[str, Hashes] = {}
        for item in _build_tree(source, commit, recursive=True):
            build, _, name = item.path.removeprefix("build/").partition("/")
            if name and isinstance(item, RepoFile):
                builds.setdefault(build, {})[name] = item.lfs.sha256 if item.lfs else item.blob_id
        return builds

    return _ask(ask, source, deadline, is_long=True)


def published_builds(source: Source, commits: dict[str, str], deadline: Deadline) -> Listings:
    from huggingface_hub import RepoFolder

    def ask(commit: str) -> list[str]:
        tree = _build_tree(source, commit, recursive=False)
        return [item.path.rpartition("/")[2] for item in tree if isinstance(item, RepoFolder)]

    return {
        revision: _ask(partial(ask, commit), source, deadline)
        for position, (revision, commit) in enumerate(commits.items())
        if position < _MOST_VERSIONS or revision in source.revisions
    }


def _build_tree(source: Source, commit: str, recursive: bool) -> Iterator[Any]:
    from huggingface_hub import HfApi
    from huggingface_hub.errors import EntryNotFoundError

    with contextlib.suppress(EntryNotFoundError):  # the branch has no build folder
        yield from HfApi().list_repo_tree(
            source.repository, "build", recursive=recursive, repo_type="kernel", revision=commit
        )


def current_listings(source: Source) -> Listings:
    """List the builds for doctor, which may run where huggingface_hub is absent or old."""
    version = installed_version(HUB)
    if version is None or version.release < (1, 10):
        message = f"asking the Hub takes {HUB} 1.10 or later"
        reason = Reason(OFFLINE, message, "run this where hotshoe[hub] is installed")
    elif is_offline():
        reason = Reason(OFFLINE, "HF_HUB_OFFLINE is set", "unset HF_HUB_OFFLINE to ask the Hub")
    else:
        deadline = Deadline()
        return published_builds(source, published_commits(source, deadline), deadline)
    raise UnavailableError("the Hub cannot be asked", [reason])


def download(source: Source, commit: str, build: str, files: Hashes, deadline: Deadline) -> None:
    """Download files into the client's cache, and remove any that arrive with a wrong hash.

    The client's own download uses a thread pool, so a stalled one would keep Python from exiting.
    """
    from huggingface_hub import hf_hub_download

    folder = repository_folder(source.repository)
    waiting = deque(files)

    def fetch(name: str) -> None:
        for afresh in (False, True):  # the first try may only link to a damaged blob in the cache
            path = hf_hub_download(
                source.repository, f"build/{build}/{name}", repo_type="kernel", revision=commit,
                cache_dir=folder.parent, force_download=afresh,
            )  # fmt: skip
            if has_hash(Path(path), files[name]):
                return
            Path(path).unlink(missing_ok=True)
        (folder / "blobs" / files[name]).unlink(missing_ok=True)
        raise source.load_error(bad_answer(f"{name} arrived with a wrong hash"))

    def work() -> None:
        while True:
            try:
                name = waiting.popleft()
            except IndexError:
                return
            fetch(name)

    try:
        deadline.run(*[work] * min(len(files), _DOWNLOAD_THREADS))
    except TimeoutError as error:
        raise source.load_error(_too_slow(f"did not deliver {build}")) from error
    finally:
        waiting.clear()


def network_reason(error: BaseException, source: Source) -> Reason | None:
    """Return the reason for a fault of the Hub or the network, or None for any other error.

    The whole chain of errors is searched, because the clients wrap some in an error about trust.
    """
    for link in _chain(error):
        kinds = {kind.__name__ for kind in type(link).__mro__}
        status = getattr(getattr(link, "response", None), "status_code", None)
        if "OfflineModeIsEnabled" in kinds:
            return offline_reason(source)
        if kinds & {"RepositoryNotFoundError", "RevisionNotFoundError"} and status != 403:
            return Reason(
                NOT_FOUND,
                f"{_endpoint()} has no kernel {source}, or its repository is private",
                "check the name; for a private repository, run `hf auth login`",
            )
        if status in (401, 403, 407):
            return Reason(
                DENIED,
                f"{_endpoint()} refused access to {source.repository} with HTTP {status}",
                "check HF_TOKEN (`hf auth whoami`), and that no proxy blocks the Hub",
            )
        if status is not None and (status >= 500 or status in (408, 429)):
            return _unreachable(f"answered HTTP {status}")
        if kinds & {"TimeoutError", "TimeoutException"}:
            return _too_slow("gave no answer")
        if kinds & {"RemoteProtocolError", "ReadError"} or "Consistency check" in str(link):
            return _unreachable("cut a transfer short")
        if "LocalProtocolError" in kinds:  # its text would show the header, and so a token
            return Reason(DENIED, "a request header holds an illegal character", "check HF_TOKEN")
        if kinds & {"TransportError", "ConnectionError"}:
            return _unreachable(f"cannot be reached ({type(link).__name__}: {link})")
    return None


def offline_reason(source: Source) -> Reason:
    return Reason(
        OFFLINE,
        f"HF_HUB_OFFLINE is set, and the cache has no build of {source} that can load here",
        f"load the kernel once online with the same cache, "
        f"or set LOCAL_KERNELS={source.repository}=<path>",
    )


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and each error that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


@contextlib.contextmanager
def without_outer_context() -> Iterator[None]:
    """Keep an error that the caller was already handling out of the chain of those raised here."""
    handled = sys.exc_info()[1]
    try:
        yield
    except Exception as error:
        for link in _chain(error):
            if link.__context__ is handled:
                link.__context__ = None
        raise


def _too_slow(what: str) -> Reason:
    return _unreachable(
        f"{what} in time ({describe_limit()})",
        f"on a slow link, raise HOTSHOE_HUB_TIMEOUT, the seconds allowed for a whole load; "
        f"otherwise {_CHECK_THE_NETWORK}",
    )


def bad_answer(detail: str) -> Reason:
    return _unreachable(f"does not answer like a Hub ({detail})")


def came_from_a_request(error: BaseException) -> bool:
    """Whether huggingface_hub raised the error. An unreadable answer can raise any type there."""
    frames = (frame for link in _chain(error) for frame, _ in traceback.walk_tb(link.__traceback__))
    return any(str(it.f_globals.get("__name__")).startswith("huggingface_hub.") for it in frames)


def _unreachable(what: str, fix: str = _CHECK_THE_NETWORK) -> Reason:
    return Reason(UNREACHABLE, f"the Hub at {_endpoint()} {what}", fix)


def _endpoint() -> str:
    """Return the Hub's host, without the password that a mirror's address may hold."""
    from huggingface_hub import constants

    return constants.ENDPOINT.rpartition("://")[2].rpartition("@")[2].partition("/")[0]


def _ask(
    ask: Callable[[], _Result], source: Source, deadline: Deadline, is_long: bool = False
) -> _Result:
    try:
        with without_outer_context():
            limit = deadline.remaining if is_long else deadline.answer_limit
            return deadline.run(ask, limit=limit)[0]
    except Exception as error:
        reason = network_reason(error, source) or bad_answer(type(error).__name__)
        raise source.load_error(reason) from error
