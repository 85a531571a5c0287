"""From an error of the `kernels` client, or of the build that it imports, to a cause and a fix."""

import errno
import re
import traceback

from packaging.version import Version

from hotshoe.core.causes import described, known_cause
from hotshoe.core.errors import Reason
from hotshoe.hub import network, pairs
from hotshoe.hub.repairs import repair
from hotshoe.hub.sources import Source

_NO_BUILD = "Cannot find a build variant"
_NOT_CACHED = re.compile("local cache|local snapshot|offline mode")
_SUBJECT = re.compile(r"(?:system in |snapshot for |^Version \d+ of ')([\w./-]+)")
_UNWRITABLE = (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR)
# A Hub build is no wheel that its user could replace, and asks for its own dependencies.
_NOT_THE_USERS = ("torch-abi-mismatch", "cxx11-abi-mismatch", "hub-variant-missing")
_ANOTHER_KERNEL = "name another version of the kernel, or another provider"


def is_miss(error: BaseException, source: Source) -> bool:
    """Whether the client had no build to import. A kernel that a build loads in turn is not it."""
    text = str(error)
    subject = _SUBJECT.search(text)
    if _is_import(error) or (subject and subject[1] != source.repository):
        return False
    reason = network.network_reason(error, source)
    uncached = _NOT_CACHED.search(text) or (reason and reason.code == network.OFFLINE)
    return text.startswith(_NO_BUILD) or bool(uncached and network.is_offline())


def reason_for(error: BaseException, source: Source, stack: pairs.Stack) -> Reason:
    if reason := network.network_reason(error, source):
        return reason
    return _of_the_client(error, source, stack) or _of_the_build(error)


def untrusted(source: Source) -> Reason:
    return Reason(
        "hub-untrusted",
        f"the Hub does not list {source.repository.partition('/')[0]} as a trusted kernel "
        f"publisher",
        f"if you trust its code to run here, set HOTSHOE_HUB_TRUST={source.repository}",
    )


def _is_import(error: BaseException) -> bool:
    """Whether it was raised while a module's own code ran."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_name == "<module>" for frame, _ in frames)


def _of_the_client(error: BaseException, source: Source, stack: pairs.Stack) -> Reason | None:
    text, client = str(error), stack.versions["kernels"]
    # With the network ruled out, a publisher that cannot be looked up is no organisation.
    if "not from a trusted publisher" in text or "could not verify publisher" in text:
        return untrusted(source)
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
        fix = f"delete kernels--{source.repository.replace('/', '--')} from the Hub cache"
        return Reason("hub-build-damaged", described(error), fix)
    if getattr(error, "errno", None) in _UNWRITABLE and not _is_import(error):
        fix = "set KERNELS_CACHE to a folder that is writable and has room"
        return Reason("hub-cache-unwritable", described(error), fix)
    return None


def _of_the_build(error: BaseException) -> Reason:
    text = described(error)
    cause = known_cause(text) or Reason("import-failed", text, _ANOTHER_KERNEL)
    return Reason(cause.code, text, _ANOTHER_KERNEL) if cause.code in _NOT_THE_USERS else cause
