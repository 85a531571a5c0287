"""The table of causes, which recognises other projects' errors, live or pasted into doctor.

To add a cause, add one entry to a module here. Nothing in this package needs torch.
"""

from hotshoe.core.causes import calls, hub, installing, interfaces, loading, machines, servers
from hotshoe.core.causes.cause import Cause, squeeze
from hotshoe.core.errors import Reason

__all__ = ["CAUSES", "Cause", "error_line", "known_cause", "squeeze"]

# Where two causes match one error, the earlier counts. So a narrow one comes before a wider one.
CAUSES = (
    *(*hub.CAUSES, *servers.CAUSES, *loading.CAUSES, *interfaces.CAUSES),
    *(*machines.CAUSES, *calls.CAUSES, *installing.CAUSES),
)

# The kinds that keep a provider from running at all, and the phrases for hotshoe's own errors.
_LIVE_KINDS = ("loader", "device", "versions", "hub")
_LIVE_PHRASES = {
    "off": "name another provider, or backend='auto'",
    "without": "name another provider, or backend='auto'",
    "reinstall": "install a build of it for this torch; `hotshoe doctor` gives the command",
    "build": "build it from source; `hotshoe doctor` gives the command",
    "pip": "pip",
    "uninstall": "pip uninstall -y",
}


def known_cause(text: str) -> Reason | None:
    """Return the reason for a provider's own error message, or None if the table has none."""
    message = squeeze(text)
    for cause in CAUSES:
        is_live = cause.kind in _LIVE_KINDS and not cause.pastes_only
        if is_live and any(it.search(message) for it in cause.expressions):
            return Reason(cause.code, text, cause.ways[""].format_map(_LIVE_PHRASES))
    return None


def error_line(error: BaseException) -> str:
    """Return an error's type and message on one line of at most 500 characters."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:500]
