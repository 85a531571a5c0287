"""Find the cause and fix for an error of the `kernels` client, or of the build that it imports."""

import errno
import re
import traceback

from packaging.version import Version

from hotshoe.core.causes import error_line, known_cause
from hotshoe.core.errors import Reason
from hotshoe.hub import cache, compatibility, network
from hotshoe.hub.sources import Source

_NO_BUILD = "Cannot find a build variant"
_NOT_CACHED = re.compile("local cache|local snapshot|offline mode")
_SUBJECT = re.compile(r"(?:system in |snapshot for |^Version \d+ of ')([\w./-]+)")
_DISTRUSTED = re.compile(r"'([\w./-]+)' (?:is not from a trusted|could not verify) publisher")
_UNWRITABLE = (
    errno.EACCES,
    errno.EROFS,
    errno.ENOSPC,
    errno.EDQUOT,
    errno.ENOTDIR,
    errno.ENAMETOOLONG,
)
# The usual fixes for these causes do not apply: a user cannot replace a Hub build as a wheel,
# and the build chooses its own dependencies.
_NOT_FIXED_BY_PIP = ("torch-abi-mismatch", "cxx11-abi-mismatch", "hub-variant-missing")
ANOTHER_KERNEL = "name another version of the kernel, or another provider"


def found_no_build(error: BaseException, source: Source) -> bool:
    """Whether the client found no build of `source` itself, rather than of a dependency."""
    text = str(error)
    subject = _SUBJECT.search(text)
    if _raised_during_import(error) or (subject and subject[1] != source.repository):
        return False
    reason = network.network_reason(error, source)
    uncached = _NOT_CACHED.search(text) or (reason and reason.code == network.OFFLINE)
    uncached = uncached or "No such file or directory" in text  # a download that was cut short
    return text.startswith(_NO_BUILD) or bool(uncached and network.is_offline())


def reason_for(error: BaseException, source: Source, stack: compatibility.Stack) -> Reason:
    if reason := network.network_reason(error, source) or _client_reason(error, source, stack):
        return reason
    if distrusted_repository(error) or (
        network.came_from_a_request(error) and not network.is_offline()
    ):
        return network.bad_answer(type(error).__name__)
    text = error_line(error)
    cause = known_cause(text) or Reason("import-failed", text, ANOTHER_KERNEL)
    return Reason(cause.code, text, ANOTHER_KERNEL) if cause.code in _NOT_FIXED_BY_PIP else cause


def distrusted_repository(error: BaseException) -> str | None:
    """Return the repository that failed the client's trust check, which an outage also fails."""
    found = _DISTRUSTED.search(str(error))
    return found[1] if found else None


def damaged(source: Source, what: str) -> Reason:
    fix = f"delete {cache.repository_folder(source.repository)}, and load the kernel again online"
    return Reason("hub-build-damaged", what, fix)


def untrusted(source: Source, repository: str | None = None) -> Reason:
    """Return the reason for an untrusted `source`, or for a `repository` that it depends on."""
    publisher = (repository or source.repository).partition("/")[0]
    return Reason(
        "hub-untrusted",
        f"the Hub does not list {publisher} as a trusted kernel publisher",
        f"if you trust its code to run here, set HOTSHOE_HUB_TRUST={source.repository}",
    )


def _raised_during_import(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_name == "<module>" for frame, _ in frames)


def _client_reason(
    error: BaseException, source: Source, stack: compatibility.Stack
) -> Reason | None:
    text, client = str(error), stack.versions["kernels"]
    if needed := re.search(r"requires kernels>=(\d+(?:\.\d+)*)", text):
        fix = compatibility.install_command(stack, Version(needed[1]))
        return Reason("hub-client-too-old", error_line(error).partition(" Upgrade")[0], fix)
    if "unsupported kernel dependency" in text or "No kernel module found" in text:
        later = Version(f"{client.major}.{client.minor + 1}")
        if later <= compatibility.known_releases("kernels")[-1]:
            return Reason("hub-client-too-old", text, compatibility.install_command(stack, later))
    if package := re.search(r"requires Python dependency `([\w.-]+)`", text):
        return Reason("not-installed", text.partition(" Please")[0], f"pip install {package[1]}")
    if "does not support the current device" in text:
        message = text.partition(" The declared")[0]
        return Reason("gpu-arch-unsupported", message, "let backend='auto' choose")
    unreadable = "Cannot parse metadata" in text and network.is_offline()
    if unreadable or "do not match the digest" in text:
        return damaged(source, error_line(error))
    if getattr(error, "errno", None) in _UNWRITABLE and not _raised_during_import(error):
        fix = "set KERNELS_CACHE to a folder that is writable and has room"
        return Reason("hub-cache-unwritable", error_line(error), fix)
    return None
