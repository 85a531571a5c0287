"""From an error of the `kernels` client, or of the build that it imports, to a cause and a fix."""

import errno
import re
import traceback

from packaging.version import Version

from hotshoe.core.causes import described, known_cause
from hotshoe.core.errors import Reason
from hotshoe.hub import ledger, network, pairs
from hotshoe.hub.repairs import repair
from hotshoe.hub.sources import Source

_NO_BUILD = "Cannot find a build variant"
_NOT_CACHED = re.compile("local cache|local snapshot|offline mode")
_SUBJECT = re.compile(r"(?:system in |snapshot for |^Version \d+ of ')([\w./-]+)")
_DOUBTED = re.compile(r"'([\w./-]+)' (?:is not from a trusted|could not verify) publisher")
_UNWRITABLE = (
    errno.EACCES,
    errno.EROFS,
    errno.ENOSPC,
    errno.EDQUOT,
    errno.ENOTDIR,
    errno.ENAMETOOLONG,
)
# A Hub build is no wheel that its user could replace, and asks for its own dependencies.
_NOT_THE_USERS = ("torch-abi-mismatch", "cxx11-abi-mismatch", "hub-variant-missing")
ANOTHER_KERNEL = "name another version of the kernel, or another provider"


def is_miss(error: BaseException, source: Source) -> bool:
    """Whether the client had no build to import. A kernel that a build loads in turn is not it."""
    text = str(error)
    subject = _SUBJECT.search(text)
    if _is_import(error) or (subject and subject[1] != source.repository):
        return False
    reason = network.network_reason(error, source)
    uncached = _NOT_CACHED.search(text) or (reason and reason.code == network.OFFLINE)
    uncached = uncached or "No such file or directory" in text  # a download that was cut short
    return text.startswith(_NO_BUILD) or bool(uncached and network.is_offline())


def reason_for(error: BaseException, source: Source, stack: pairs.Stack) -> Reason:
    if reason := network.network_reason(error, source):
        return reason
    if reason := _of_the_client(error, source, stack):
        return reason
    if doubted_repository(error) or (
        network.came_from_a_request(error) and not network.is_offline()
    ):
        return network.garbled(type(error).__name__)
    return _of_the_build(error)


def doubted_repository(error: BaseException) -> str | None:
    """The repository that the client's trust check stopped at, rightly or not."""
    found = _DOUBTED.search(str(error))
    return found[1] if found else None


def damaged(source: Source, what: str) -> Reason:
    fix = f"delete {ledger.cache_of(source.repository)}, and load the kernel again online"
    return Reason("hub-build-damaged", what, fix)


def untrusted(source: Source, repository: str | None = None) -> Reason:
    """`repository` may be one that `source` depends on."""
    publisher = (repository or source.repository).partition("/")[0]
    return Reason(
        "hub-untrusted",
        f"the Hub does not list {publisher} as a trusted kernel publisher",
        f"if you trust its code to run here, set HOTSHOE_HUB_TRUST={source.repository}",
    )


def _is_import(error: BaseException) -> bool:
    """Whether it was raised while a module's own code ran."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_name == "<module>" for frame, _ in frames)


def _of_the_client(error: BaseException, source: Source, stack: pairs.Stack) -> Reason | None:
    text, client = str(error), stack.versions["kernels"]
    if needed := re.search(r"requires kernels>=(\d+(?:\.\d+)*)", text):
        fix = repair(stack, Version(needed[1]))
        return Reason("hub-client-too-old", described(error).partition(" Upgrade")[0], fix)
    if "unsupported kernel dependency" in text or "No kernel module found" in text:
        later = Version(f"{client.major}.{client.minor + 1}")
        if later <= pairs.known_releases("kernels")[-1]:
            return Reason("hub-client-too-old", text, repair(stack, later))
    if package := re.search(r"requires Python dependency `([\w.-]+)`", text):
        return Reason("not-installed", text.partition(" Please")[0], f"pip install {package[1]}")
    if "does not support the current device" in text:
        message = text.partition(" The declared")[0]
        return Reason("gpu-arch-unsupported", message, "let backend='auto' choose")
    if "do not match the digest" in text:
        return damaged(source, described(error))
    if "Cannot parse metadata" in text and network.is_offline():
        return damaged(source, described(error))
    if getattr(error, "errno", None) in _UNWRITABLE and not _is_import(error):
        fix = "set KERNELS_CACHE to a folder that is writable and has room"
        return Reason("hub-cache-unwritable", described(error), fix)
    return None


def _of_the_build(error: BaseException) -> Reason:
    text = described(error)
    cause = known_cause(text) or Reason("import-failed", text, ANOTHER_KERNEL)
    return Reason(cause.code, text, ANOTHER_KERNEL) if cause.code in _NOT_THE_USERS else cause
