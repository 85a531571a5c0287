"""This process's resident memory, as Linux counts it."""

import ctypes
import re
from pathlib import Path

_STATUS = Path("/proc/self/status")
IS_KNOWN = _STATUS.exists()


def reset_peak() -> int:
    """The bytes in use now, from which `peak` rises anew."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # freed memory would be used again unseen
    _STATUS.with_name("clear_refs").write_text("5")
    return _resident("VmRSS")


def peak() -> int:
    return _resident("VmHWM")


def _resident(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+) kB", _STATUS.read_text())
    return 1024 * int(kilobytes)
