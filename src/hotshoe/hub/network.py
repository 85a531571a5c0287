"""What the Hub publishes, asked within a time limit, and its failures told apart.

A question that gets no answer raises `UnavailableError`.
"""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from hotshoe.core.errors import Reason, UnavailableError
from hotshoe.hub.deadline import Deadline, described_limit
from hotshoe.hub.integrity import Hashes
from hotshoe.hub.pairs import HUB, installed_version
from hotshoe.hub.sources import Listings, Source, is_version

OFFLINE, UNREACHABLE, DENIED = "hub-offline", "hub-unreachable", "hub-access-denied"
HUB_IS_AWAY = (OFFLINE, UNREACHABLE, DENIED)
NOT_FOUND = "hub-not-found"

_CHECK_THE_NETWORK = "check the network, the proxy and HF_ENDPOINT, then try again"
_MOST_VERSIONS = 8  # that are listed to explain a miss, beyond those asked for
_Result = TypeVar("_Result")


def is_offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


def published_commits(source: Source, deadline: Deadline) -> dict[str, str]:
    """The commit of every version, newest first, and of a commit that `source` names."""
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

    return _answer(ask, source, deadline)


def distrust(source: Source, deadline: Deadline) -> PermissionError | None:
    """Why the Hub does not trust the publisher, or None. Clients take any odd answer for a no."""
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
                return PermissionError(f"the organisation {publisher} is no trusted publisher")
        with contextlib.suppress(RepositoryNotFoundError):
            if HfApi().get_user_overview(publisher).username.lower() == publisher.lower():
                return PermissionError(f"{publisher} is a person's account, not an organisation")
        raise ValueError(f"the Hub described no account named {publisher}")

    return _answer(ask, source, deadline)


def published_files(source: Source, commit: str, deadline: Deadline) -> dict[str, Hashes]:
    """For each build of a commit, the hashes of its files."""
    from huggingface_hub import HfApi, RepoFile
    from huggingface_hub.errors import EntryNotFoundError

    def ask() -> dict[str, Hashes]:
        builds: dict[str, Hashes] = {}
        tree = HfApi().list_repo_tree(
            source.repository, "build", recursive=True, repo_type="kernel", revision=commit
        )
        with contextlib.suppress(EntryNotFoundError):  # a branch without a build folder
            for item in tree:
                build, _, name = item.path.removeprefix("build/").partition("/")
                if name and isinstance(item, RepoFile):
                    listed = item.lfs.sha256 if item.lfs else item.blob_id
                    builds.setdefault(build, {})[name] = listed
        return builds

    return _answer(ask, source, deadline, is_long=True)


def published_builds(source: Source, commits: dict[str, str], deadline: Deadline) -> Listings:
    from huggingface_hub import HfApi, RepoFolder
    from huggingface_hub.errors import EntryNotFoundError

    def ask(commit: str) -> list[str]:
        tree = HfApi().list_repo_tree(
            source.repository, "build", repo_type="kernel", revision=commit
        )
        try:
            return [item.path.rpartition("/")[2] for item in tree if isinstance(item, RepoFolder)]
        except EntryNotFoundError:  # a branch without a build folder
            return []

    return {
        revision: _answer(partial(ask, commit), source, deadline)
        for position, (revision, commit) in enumerate(commits.items())
        if position < _MOST_VERSIONS or revision in source.revisions
    }


def listings_now(source: Source) -> Listings:
    version = installed_version(HUB)
    if version is None or version.release < (1, 10):
        message = f"asking the Hub takes {HUB} 1.10 or later"
        reason = Reason(OFFLINE, message, "run this where hotshoe[hub] is installed")
    elif is_offline():
        reason = Reason(OFFLINE, "HF_HUB_OFFLINE is set", "unset it, to ask the Hub")
    else:
        deadline = Deadline()
        return published_builds(source, published_commits(source, deadline), deadline)
    raise UnavailableError("the Hub cannot be asked", [reason])


def network_reason(error: BaseException, source: Source) -> Reason | None:
    """None unless the Hub or the way to it is at fault. The clients blame trust for some."""
    for link in chain(error):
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
            return too_slow("gave no answer")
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
        f"load it once online with the same cache, or set LOCAL_KERNELS={source.repository}=<path>",
    )


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """An error, and those behind it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    """An error that the caller was already handling is no cause of one raised in this block."""
    handled = sys.exc_info()[1]
    try:
        yield
    except Exception as error:
        for link in chain(error):
            if link.__context__ is handled:
                link.__context__ = None
        raise


def too_slow(what: str) -> Reason:
    return _unreachable(
        f"{what} in time ({described_limit()})",
        f"on a slow link, raise HOTSHOE_HUB_TIMEOUT, the seconds allowed for a whole load; "
        f"otherwise {_CHECK_THE_NETWORK}",
    )


def garbled(detail: str) -> Reason:
    return _unreachable(f"does not answer like a Hub ({detail})")


def came_from_a_request(error: BaseException) -> bool:
    """Whether huggingface_hub raised it, as it does in many ways for an answer it cannot read."""
    frames = (frame for link in chain(error) for frame, _ in traceback.walk_tb(link.__traceback__))
    return any(str(it.f_globals.get("__name__")).startswith("huggingface_hub.") for it in frames)


def _unreachable(what: str, fix: str = _CHECK_THE_NETWORK) -> Reason:
    return Reason(UNREACHABLE, f"the Hub at {_endpoint()} {what}", fix)


def _endpoint() -> str:
    """Without the password that a mirror's address may hold."""
    from huggingface_hub import constants

    return constants.ENDPOINT.rpartition("://")[2].rpartition("@")[2].partition("/")[0]


def _answer(
    ask: Callable[[], _Result], source: Source, deadline: Deadline, is_long: bool = False
) -> _Result:
    try:
        with own_errors():
            limit = deadline.remaining if is_long else deadline.answer_limit
            return deadline.run(ask, limit=limit)[0]
    except Exception as error:
        reason = network_reason(error, source) or garbled(type(error).__name__)
        raise UnavailableError(f"{source} cannot be loaded", [reason]) from error
