"""Calls functions in a child process, so that a kernel's crash or hang cannot take the caller down.

`hotshoe verify`, `doctor`, `bench` and `make gpu` all start their processes here. Calls and their
results travel pickled, over the child's stdin and stdout. This module does not import torch.
"""

import contextlib
import ctypes
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any

Function = Callable[..., Any] | str  # "module:function" spares the parent the module's import

_START = "import sys; sys.path[:] = sys.argv[2:]; from hotshoe.child import serve; serve()"
_READY = b"hotshoe's child is ready\n"  # whatever precedes this on stdout is noise from start-up
_PR_SET_PDEATHSIG = 1


class ChildDiedError(RuntimeError):
    """The child ended before it answered. `output` is the end of what it printed."""

    def __init__(self, status: int, output: str) -> None:
        self.output = output
        cause = f"status {status}" if status >= 0 else signal.strsignal(-status) or "a signal"
        last_line = output.rpartition("\n")[2].strip()[:400]
        super().__init__(": ".join(filter(None, (f"the process ended with {cause}", last_line))))


class ChildTimeoutError(RuntimeError):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"the process gave no answer within {seconds:g} seconds")


class Child:
    """A Python process that runs one call at a time, and that ends when its parent does.

    An exception of a type in `reraises` is raised again in the parent. Any other ends the child.
    The child imports from `path`, or else from this process's `sys.path`. Its output is kept for
    `ChildDiedError`, or with `shows_output` goes to this process's stderr.
    """

    def __init__(
        self,
        reraises: tuple[type[BaseException], ...] = (),
        environment: Mapping[str, str] | None = None,
        path: Sequence[str] | None = None,
        shows_output: bool = False,
    ) -> None:
        self._reraises, self._turn, self._is_ready = reraises, threading.Lock(), False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  `stop` closes it
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, str(os.getpid()), *(path or sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if shows_output else self._log,
            env=environment,
            start_new_session=True,
        )
        self._reaper = threading.Thread(target=self._reap, daemon=True)
        self._reaper.start()

    def submit(self, function: Function, *arguments: object) -> Future[Any]:
        """Starts a call. Its future raises `ChildDiedError` if the child ends first."""
        request, future = pickle.dumps((function, arguments, self._reraises)), Future[Any]()

        def exchange() -> None:
            try:
                future.set_result(self._exchange(request))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=exchange, daemon=True).start()
        return future

    def call(self, seconds: float | None, function: Function, *arguments: object) -> Any:
        """Waits for a call's result. A child that needs more than `seconds` is stopped."""
        future = self.submit(function, *arguments)
        if seconds is not None and not wait([future], seconds).done:
            self.stop()
            raise ChildTimeoutError(seconds)
        return future.result()

    def stop(self) -> None:
        """Kills the child, and any process that it has started, such as a compiler."""
        self._process.kill()
        self._reaper.join()
        if self._turn.acquire(timeout=5):  # fails only if a daemonised process holds the pipe
            for file in filter(None, (self._process.stdin, self._process.stdout, self._log)):
                with contextlib.suppress(OSError):  # an unsent request cannot be flushed
                    file.close()
            self._turn.release()

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def _reap(self) -> None:
        """Ends the child's process group with it, since a fork would keep the pipe open."""
        self._process.wait()
        if hasattr(os, "killpg"):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _exchange(self, request: bytes) -> Any:
        requests, answers = self._process.stdin, self._process.stdout
        assert requests is not None
        assert answers is not None
        with self._turn:
            try:
                self._is_ready = self._is_ready or any(it.endswith(_READY) for it in answers)
                requests.write(request)
                requests.flush()
                result, error, trace = pickle.load(answers)
            except (OSError, EOFError, pickle.UnpicklingError):
                raise self._death() from None
        if error is not None:
            raise error from RuntimeError(f"in the child process:\n{trace}")
        return result

    def _death(self) -> ChildDiedError:
        self._reaper.join(5)  # a child that is exiting may still have a traceback to print
        self._process.kill()
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 4000))
        output = self._log.read().decode(errors="replace").strip()
        return ChildDiedError(self._process.wait(), output)


def serve() -> None:
    """The child's main loop."""
    if sys.platform == "linux":  # an orphan would hold the device while the next run is timed
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != int(sys.argv[1]):
            sys.exit(1)
    del sys.argv[1:]
    # Providers print, and might read, so the pipes move to descriptors of their own.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    answers.write(_READY)
    answers.flush()
    while requests.peek():  # type: ignore[attr-defined, unused-ignore]
        function, arguments, reraises = pickle.load(requests)
        try:
            function = pkgutil.resolve_name(function) if isinstance(function, str) else function
            answer = pickle.dumps((function(*arguments), None, None))
        except reraises as error:
            answer = pickle.dumps((None, error, traceback.format_exc()))
        answers.write(answer)
        answers.flush()


def cores() -> int:
    """The number of cores that this process and its children may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
