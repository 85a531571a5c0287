"""What the Hub publishes, asked within a time limit, and its failures told apart.

A question that gets no answer raises `UnavailableError`.
"""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from hotshoe.core.errors import InputError, Reason, UnavailableError
from hotshoe.hub.pairs import HUB, installed_version
from hotshoe.hub.sources import Listings, Source, is_version

OFFLINE, UNREACHABLE, DENIED = "hub-offline", "hub-unreachable", "hub-access-denied"
HUB_IS_AWAY = (OFFLINE, UNREACHABLE, DENIED)
NOT_FOUND = "hub-not-found"

_DEFAULT_TIMEOUT = 10.0
_MOST_VERSIONS = 8  # that are listed to explain a miss, beyond those asked for
_Result = TypeVar("_Result")


def is_offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


def published_commits(source: Source) -> dict[str, str]:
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

    return _in_time(ask, source)


def published_builds(source: Source, commits: dict[str, str]) -> Listings:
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
        revision: _in_time(functools.partial(ask, commit), source)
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
        return published_builds(source, published_commits(source))
    raise UnavailableError("the Hub cannot be asked", [reason])


@contextlib.contextmanager
def bounded_requests() -> Iterator[None]:
    """Limit this thread's waits for the Hub: the clients set no limit on most of their requests."""
    from huggingface_hub import get_session

    thread, seconds = threading.get_ident(), timeout()

    def limit(request: Any) -> None:
        # With telemetry off, clients up to 0.16 end this header with a space, which is illegal.
        request.headers["user-agent"] = request.headers.get("user-agent", "").rstrip("; ")
        if threading.get_ident() == thread:
            limits = request.extensions.get("timeout", {})
            request.extensions["timeout"] = {
                phase: min(limits.get(phase) or seconds, seconds)
                for phase in ("connect", "read", "write", "pool")
            }

    hooks = get_session().event_hooks["request"]
    hooks.append(limit)
    try:
        yield
    finally:
        hooks.remove(limit)


def timeout() -> float:
    text = os.environ.get("HOTSHOE_HUB_TIMEOUT", "").strip()
    with contextlib.suppress(ValueError):
        seconds = float(text or _DEFAULT_TIMEOUT)
        if 0 < seconds < math.inf:
            return min(seconds, 86400.0)
    raise InputError(f"HOTSHOE_HUB_TIMEOUT must be a positive number of seconds, got {text!r:.40}")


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
            return _unreachable(f"gave no answer in time (HOTSHOE_HUB_TIMEOUT is {timeout():g} s)")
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


def _unreachable(what: str) -> Reason:
    return Reason(
        UNREACHABLE,
        f"the Hub at {_endpoint()} {what}",
        "check the network, the proxy and HF_ENDPOINT, then try again",
    )


def _endpoint() -> str:
    """Without the password that a mirror's address may hold."""
    from huggingface_hub import constants

    return constants.ENDPOINT.rpartition("://")[2].rpartition("@")[2].partition("/")[0]


def _in_time(ask: Callable[[], _Result], source: Source) -> _Result:
    """In a thread, since neither a name look-up nor a trickling answer obeys a socket's limit."""
    future: Future[_Result] = Future()
    seconds = timeout()

    def run() -> None:
        try:
            with bounded_requests():
                future.set_result(ask())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="hotshoe-hub", daemon=True).start()
    error = future.exception() if wait([future], seconds).done else TimeoutError()
    if error is None:
        return future.result()
    garbled = _unreachable(f"does not answer like a Hub ({type(error).__name__})")
    reason = network_reason(error, source) or garbled
    raise UnavailableError(f"{source} cannot be loaded", [reason]) from error
