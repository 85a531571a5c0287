"""Questions to a child process, so that a provider's crash or hang is a finding."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from typing import IO, Any

from hotshoe.core.causes import known_cause
from hotshoe.core.errors import InputError, Reason

ANSWER = "hotshoe answers "  # torch's own import may print before the child can stop it


class NoAnswerError(Exception):
    def __init__(self, reason: Reason) -> None:
        self.reason = reason


class Child:
    """Started when it is first asked, and again after `stop` or a failure."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def ask(self, timeout: float, *question: str) -> dict[str, Any]:
        process = self._process or self._start()
        assert process.stdin is not None
        with contextlib.suppress(OSError):  # it has died already, as the missing answer will show
            process.stdin.write(json.dumps(question).encode() + b"\n")
        try:
            line = self._answers.get(timeout=timeout)
        except queue.Empty:
            self.stop()
            message = f"it gave no answer in {timeout:g} s"
            fix = "raise --timeout if it compiles or downloads at first use; else uninstall it"
            raise NoAnswerError(Reason("probe-timed-out", message, fix)) from None
        if line is None:
            raise NoAnswerError(self._death(process))
        answer: dict[str, Any] = json.loads(line)
        if "usage" in answer:
            raise InputError(answer["usage"])
        return answer

    def stop(self) -> None:
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if hasattr(os, "killpg"):  # with any compiler that it has started
                    os.killpg(self._process.pid, signal.SIGKILL)
                self._process.kill()
            self._process.wait()
            assert self._process.stdin is not None
            self._process.stdin.close()
            self._log.close()
            self._process = None

    def _start(self) -> subprocess.Popen[bytes]:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  `stop` closes it
        self._answers: queue.Queue[str | None] = queue.Queue()
        # With this process's own path: `-m` would put the working folder ahead of the packages.
        code = (
            "import sys; sys.path[:] = sys.argv[1:]; "
            "from hotshoe.diagnosis.probe import main; main()"
        )
        self._process = subprocess.Popen(
            [sys.executable, "-c", code, *sys.path],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,
        )
        arguments = (self._process.stdout, self._answers)
        threading.Thread(target=_forward, args=arguments, daemon=True).start()
        return self._process

    def _death(self, process: subprocess.Popen[bytes]) -> Reason:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 4000))
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        self.stop()
        status = process.returncode
        ending = (signal.strsignal(-status) or "").lower() if status < 0 else f"status {status}"
        message = f"it ended the process ({ending})"
        if lines:
            message += f", after: {lines[-1].strip()[:400]}"
        cause = known_cause(" ".join(lines))
        fix = cause.fix if cause else "reinstall it for this torch and device, or uninstall it"
        return Reason(cause.code if cause else "probe-crashed", message, fix)


def _forward(output: IO[bytes], answers: "queue.Queue[str | None]") -> None:
    with output:
        for line in output:
            if line.startswith(ANSWER.encode()):
                answers.put(line.decode()[len(ANSWER) :])
    answers.put(None)
