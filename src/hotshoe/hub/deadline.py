"""One time limit for everything that a load asks of the Hub."""

import contextlib
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any, TypeVar

from hotshoe.core.errors import InputError

# These limits apply without HOTSHOE_HUB_TIMEOUT. A build can take minutes to download, but a Hub
# that is down should be reported soon.
_SECONDS_FOR_A_LOAD = 600.0
_SECONDS_FOR_AN_ANSWER = 10.0

_hooks_lock = threading.Lock()
_Result = TypeVar("_Result")


def timeout() -> float | None:
    """Return the value of HOTSHOE_HUB_TIMEOUT, or None if it is not set."""
    text = os.environ.get("HOTSHOE_HUB_TIMEOUT", "").strip()
    if not text:
        return None
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return min(float(text), 86400.0)
    raise InputError(f"HOTSHOE_HUB_TIMEOUT must be a positive number of seconds, got {text!r:.40}")


def describe_limit() -> str:
    if seconds := timeout():
        return f"HOTSHOE_HUB_TIMEOUT is {seconds:g} s"
    return (
        f"without HOTSHOE_HUB_TIMEOUT, the limits are {_SECONDS_FOR_AN_ANSWER:g} s for an answer "
        f"and {_SECONDS_FOR_A_LOAD:g} s for a load"
    )


class Deadline:
    """The time left for one load. The clock starts when the object is created."""

    def __init__(self) -> None:
        self.answer_limit = timeout() or _SECONDS_FOR_AN_ANSWER
        self._end = time.monotonic() + (timeout() or _SECONDS_FOR_A_LOAD)

    @property
    def remaining(self) -> float:
        return max(self._end - time.monotonic(), 0.0)

    def run(self, *tasks: Callable[[], _Result], limit: float = math.inf) -> list[_Result]:
        """Run the tasks concurrently. Raise the first error of any task, or TimeoutError.

        A socket's timeout does not bound a name look-up, a trickling answer, a pause between
        retries or a Xet download. So each task gets a daemon thread, which can be left behind.
        """
        futures: list[Future[_Result]] = [Future() for _ in tasks]
        for task, future in zip(tasks, futures, strict=True):
            arguments = (task, future)
            threading.Thread(None, self._work, "hotshoe-hub", arguments, daemon=True).start()
        done, pending = wait(futures, min(self.remaining, limit), FIRST_EXCEPTION)
        results = {future: future.result() for future in done}
        if pending:
            raise TimeoutError
        return [results[future] for future in futures]

    def _work(self, task: Callable[[], _Result], future: Future[_Result]) -> None:
        try:
            with self.bounding_requests():
                future.set_result(task())
        except Exception as error:
            future.set_exception(error)

    @contextlib.contextmanager
    def bounding_requests(self) -> Iterator[None]:
        """End this thread's requests at the deadline, so that they release their cache locks."""
        thread = threading.get_ident()
        responses: list[Any] = []

        def limit(request: Any) -> None:
            # With telemetry off, clients up to 0.16 end this header with a space, which is illegal.
            request.headers["user-agent"] = request.headers.get("user-agent", "").rstrip("; ")
            if threading.get_ident() == thread:
                if not (seconds := min(self.remaining, self.answer_limit)):
                    raise TimeoutError  # huggingface_hub does not retry after this error
                phases = ("connect", "read", "write", "pool")
                request.extensions["timeout"] = dict.fromkeys(phases, seconds)

        def keep(response: Any) -> None:
            if threading.get_ident() == thread:
                responses.append(response)

        hung_up = threading.Event()
        timer = threading.Timer(self.remaining, _hang_up, [responses, hung_up])
        timer.daemon = True
        timer.start()
        try:
            with _hooked("request", limit), _hooked("response", keep):
                yield
        except Exception as error:
            if hung_up.is_set():  # the error would blame the Hub for cutting the transfer
                raise TimeoutError from error
            raise
        finally:
            timer.cancel()


def _hang_up(responses: list[Any], hung_up: threading.Event) -> None:
    for response in responses:
        if not response.is_closed:
            hung_up.set()
            # Some transports do not expose their socket.
            with contextlib.suppress(KeyError, AttributeError, OSError):
                stream = response.extensions["network_stream"]
                stream.get_extra_info("socket").shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def _hooked(event: str, hook: Callable[[Any], None]) -> Iterator[None]:
    """Add a hook to the HTTP session. The list is replaced, as other threads may be reading it."""
    from huggingface_hub import get_session

    hooks = get_session().event_hooks
    with _hooks_lock:
        hooks[event] = [*hooks[event], hook]
    try:
        yield
    finally:
        with _hooks_lock:
            hooks[event] = [other for other in hooks[event] if other is not hook]
