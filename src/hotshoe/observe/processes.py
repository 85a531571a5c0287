"""Carries a watch into child processes, and their receipts back.

HOTSHOE_WATCH lists the watches that a process is under. A Python that starts with it finds
startup/sitecustomize.py on its PYTHONPATH, and writes to the folder of each.
"""

import contextlib
import functools
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hotshoe.core.errors import InputError
from hotshoe.observe import files, recording
from hotshoe.observe.audit import audit_for
from hotshoe.observe.recording import Listener
from hotshoe.observe.stock import observer

VARIABLE = "HOTSHOE_WATCH"
_STARTUP = str(Path(__file__).absolute().with_name("startup"))
_START_CHILD = subprocess.Popen.__init__


class Setting(NamedTuple):
    """What a child has to know of a watch."""

    folder: str
    limit: float | None  # the audit's
    named: list[str]  # the modules that are expected as `import:` providers


_settings: list[Setting] = []  # of the watches over this process, and of those in it
_lock = threading.RLock()


def with_settings(environment: Mapping[str, str], settings: list[Setting]) -> dict[str, str]:
    """The two variables that put a child under these watches."""
    path = environment.get("PYTHONPATH")
    others = [it for it in os.fspath(path).split(os.pathsep) if it != _STARTUP] if path else []
    unique = {it.folder: it for it in settings}.values()
    return {VARIABLE: json.dumps([*unique]), "PYTHONPATH": os.pathsep.join([_STARTUP, *others])}


def current_settings() -> list[Setting]:
    return list(_settings)


@contextlib.contextmanager
def listening(listener: Listener, setting: Setting) -> Iterator[None]:
    """During the block, `listener` hears of this process's calls, and children write theirs."""
    with _lock:
        recording.watchers += (listener,)
        _settings.append(setting)
        os.environ.update(with_settings(os.environ, _settings))
        observer.install(setting.named)
        _follow_children()
        if len(_settings) == 1 and "multiprocessing.popen_forkserver" in sys.modules:
            recording.remark("unseen", "children of a fork server that was started before")
    try:
        yield
    finally:
        with _lock:
            recording.watchers = tuple(it for it in recording.watchers if it is not listener)
            _settings.remove(setting)
            _restore_environment()
            if not recording.watchers:
                observer.uninstall()
                if subprocess.Popen.__init__ is _start_child:
                    subprocess.Popen.__init__ = _START_CHILD  # type: ignore[method-assign]


def join_watches() -> None:
    """Begin to report to the watches that this process was started under."""
    try:
        _settings[:] = [Setting(*it) for it in json.loads(os.environ[VARIABLE])]
    except (ValueError, TypeError) as error:
        raise InputError(f"{VARIABLE} is set by `hotshoe watch` alone: unset it") from error
    _report_to_folders()
    observer.install(name for it in _settings for name in it.named)
    _follow_children()


def _follow_children() -> None:
    if subprocess.Popen.__init__ is _START_CHILD:
        subprocess.Popen.__init__ = _start_child  # type: ignore[method-assign]


@functools.wraps(_START_CHILD)
def _start_child(self: Any, args: Any, *more: Any, **options: Any) -> None:
    """A program may give its child a PYTHONPATH of its own, or a whole environment."""
    if (environment := options.get("env")) is not None and _settings:
        with recording.faults_noted():
            if VARIABLE in environment:
                path = with_settings(environment, [])["PYTHONPATH"]
                options["env"] = {**environment, "PYTHONPATH": path}
            elif "python" in str(args if isinstance(args, (str, os.PathLike)) else args[0]):
                recording.remark("unseen", "a Python that was given an environment of its own")
    _START_CHILD(self, args, *more, **options)


def _report_to_folders() -> None:
    """A forked child does this too, since no one would read its copy of its parent's logs."""
    global _lock
    _lock = threading.RLock()
    recording.thread.tally.latest.clear()
    recording.watchers = tuple(map(_writing_to, {it.folder: it for it in _settings}.values()))


def _writing_to(setting: Setting) -> Listener:
    writer = files.MappedWriter(setting.folder)

    def guarded(write: Callable[..., None]) -> Callable[..., None]:
        def write_or_say_so(*arguments: Any) -> None:
            try:
                write(*arguments)
            except OSError:
                writer.give_up()

        return write_or_say_so

    return Listener(guarded(writer.add), audit_for(setting.limit), guarded(writer.remark))


def _restore_environment() -> None:
    changed = with_settings(os.environ, _settings)
    if not _settings:
        changed = {VARIABLE: "", "PYTHONPATH": changed["PYTHONPATH"][len(_STARTUP) + 1 :]}
    for name, value in changed.items():
        if value:
            os.environ[name] = value
        else:
            os.environ.pop(name, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_report_to_folders)
