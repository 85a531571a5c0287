"""Downloading a build's files into the client's cache, within the deadline.

The client would use a thread pool, which Python waits for at exit however long a download stalls.
"""

from collections import deque
from pathlib import Path

from hotshoe.core.errors import Reason, UnavailableError
from hotshoe.hub import integrity, ledger, network
from hotshoe.hub.deadline import Deadline
from hotshoe.hub.integrity import Hashes
from hotshoe.hub.sources import Source

_THREADS = 8


def download(source: Source, commit: str, build: str, files: Hashes, deadline: Deadline) -> None:
    """A file that arrives with another hash does not stay in the cache."""
    from huggingface_hub import hf_hub_download

    cache = ledger.cache_of(source.repository)
    waiting = deque(files)

    def fetch(name: str) -> None:
        for afresh in (False, True):  # the first try may only link to a damaged blob in the cache
            path = hf_hub_download(
                source.repository, f"build/{build}/{name}", repo_type="kernel", revision=commit,
                cache_dir=cache.parent, force_download=afresh,
            )  # fmt: skip
            if integrity.matches(Path(path), files[name]):
                return
            Path(path).unlink(missing_ok=True)
        (cache / "blobs" / files[name]).unlink(missing_ok=True)
        raise failure(network.garbled(f"{name} arrived with another hash than is listed"))

    def work() -> None:
        while True:
            try:
                name = waiting.popleft()
            except IndexError:
                return
            fetch(name)

    def failure(reason: Reason) -> UnavailableError:
        return UnavailableError(f"{source} cannot be loaded", [reason])

    try:
        deadline.run(*[work] * min(len(files), _THREADS))
    except TimeoutError as error:
        raise failure(network.too_slow(f"did not deliver {build}")) from error
    finally:
        waiting.clear()
