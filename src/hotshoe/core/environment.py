"""The environment variables that steer hotshoe. Every call reads them afresh."""

import os
from collections.abc import Callable
from pathlib import Path


def _reader(name: str) -> Callable[[], str | None]:
    # `os.environ.get` raises and catches two KeyErrors for an unset name, which is a
    # tenth of a small attention call. Its backing dict answers that case at once.
    stored = getattr(os.environ, "_data", os.environ)
    key = name if stored is os.environ else os.environ.encodekey(name)
    return lambda: (os.environ[name].strip() or None) if key in stored else None


audit_setting = _reader("HOTSHOE_AUDIT")
default_backend = _reader("HOTSHOE_BACKEND")
forced_isa = _reader("HOTSHOE_CPU_ISA")
receipts_folder = _reader("HOTSHOE_RECEIPTS")


def expanded(path: str) -> Path:
    """A user's path with its `~` expanded. Unlike Path.expanduser, a `~name` of no user stays."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
