"""Watching a block of code: which kernels it runs, and what they compute.

Calls through hotshoe announce themselves. Stock code holds its own references to its kernels, so
patching would miss them: a profile function sees those calls instead.
"""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hotshoe import _torch
from hotshoe.core.call import Call, Result
from hotshoe.core.modes import is_capturing
from hotshoe.gate import profiling, receipt_folders, stock
from hotshoe.gate.kernels import PYTHON_CALL, Sighting, Sightings
from hotshoe.gate.receipt_folders import Folder
from hotshoe.observe import places, receipts
from hotshoe.observe.places import Place, Places
from hotshoe.observe.receipts import watcher
from hotshoe.observe.samples import Sampler

_SDPA = _torch.sdpa
_innermost: ContextVar["Watch | None"] = ContextVar("hotshoe.gate.watch", default=None)


@dataclass
class _StockCall:
    """One that has begun and not yet returned."""

    frame: FrameType
    place: Place
    arguments: dict[str, Any] | None  # None for SDPA
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    is_wrapper: bool = False  # it passed the work on to another call that is watched


class Watch:
    """`bug_in` names a component whose attention then returns zeros."""

    def __init__(
        self,
        folder: Folder | None = None,
        sampler: Sampler | None = None,
        bug_in: str | None = None,
        profile: bool = True,
    ) -> None:
        self.seen: Sightings = Counter()
        self.unread: list[str] = []  # a sentence for each place where receipts may have been missed
        self.within_reach: Counter[Place] = Counter()  # the calls whose output it held
        self._folder, self._sampler, self._bug_in, self._profile = folder, sampler, bug_in, profile
        self._places = Places()
        self._open: list[_StockCall] = []
        self._busy = False  # inside hotshoe, whose providers call the same functions
        self._running = contextlib.ExitStack()

    def __enter__(self) -> "Watch":
        self._outer = _innermost.get()
        if self._outer is not None:  # there is one profiler, so it takes turns
            self._outer._running.close()
        self._start()
        _innermost.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _innermost.set(self._outer)
        try:
            self._running.close()
        finally:
            self.seen += Counter()  # drops what was counted down to zero
            if self._outer is not None:
                self._outer.seen.update(self.seen)
                self._outer._start()

    def _start(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(receipt_folders.collecting(self.seen, self._folder, self.unread))
            if self._profile:
                stack.enter_context(profiling.collecting(self.seen))
            stack.callback(watcher.reset, watcher.set(self._hotshoe_call))
            stack.enter_context(_profile_function(self._on_event))
            self._running = stack.pop_all()

    def _hotshoe_call(self, call: Call, module: str | None, run: Callable[[], Result]) -> Result:
        for enclosing in self._open:
            enclosing.is_wrapper = True
        with self._aside(), receipts.record() as log:
            out, lse = run()
        place = self._places.of(sys._getframe())
        for it in receipt_folders.of_log(log) if module is None else ():
            # The receipt of an unattached call names no module, but the stack does.
            self.seen[it] -= 1
            self.seen[it._replace(module=place.module)] += 1
        return self._handled(lambda: call, out, place), lse

    def _on_event(self, frame: FrameType, event: str, subject: Any) -> None:
        """Runs at every call and return in Python, so the usual case is kept short."""
        if event == "call":
            if frame.f_code.co_name in stock.FUNCTIONS and not self._busy:
                self._begin(frame, is_sdpa=False)
        elif event == "c_call":
            if subject is _SDPA and not self._open and not self._busy:
                self._begin(frame, is_sdpa=True)
        elif self._open and self._open[-1].frame is frame:
            is_sdpa = self._open[-1].arguments is None
            if subject is _SDPA if is_sdpa else event == "return":
                self._end(self._open.pop(), subject)

    @_torch.without_dynamo
    def _begin(self, frame: FrameType, is_sdpa: bool) -> None:
        if _torch.compile_context() is not None or places.is_in_provider(frame):
            return
        for enclosing in self._open:
            enclosing.is_wrapper = True
        begun = _StockCall(frame, self._places.of(frame), None if is_sdpa else dict(frame.f_locals))
        if is_sdpa:
            # A mode sees the arguments. Left on for longer, it would change how models compile.
            begun.cleanup.enter_context(profiling.within(begun.place.module))
            begun.cleanup.enter_context(_OneCall(self._sdpa_call))
        else:
            begun.cleanup.enter_context(profiling.accounted())
        self._open.append(begun)

    @_torch.without_dynamo
    def _end(self, ended: _StockCall, result: Any) -> None:
        ended.cleanup.close()
        out = result[0] if isinstance(result, (tuple, list)) and result else result
        arguments, frame = ended.arguments, ended.frame
        if arguments is None or ended.is_wrapper or not isinstance(out, Tensor):
            return  # a function that raised has returned None, and its kernel did not run
        home = str(frame.f_globals.get("__name__"))
        kernel = stock.kernel_of_function(home, frame.f_code.co_filename, arguments)
        self.seen[Sighting(*kernel, ended.place.module, PYTHON_CALL)] += 1
        is_flash = frame.f_code.co_name in stock.FLASH_FUNCTIONS
        handled = self._handled(
            lambda: stock.flash_call(arguments) if is_flash else None, out, ended.place
        )
        if handled is not out:  # a profile function cannot replace a result
            out.data.copy_(handled.detach())

    def _sdpa_call(self, out: Tensor, arguments: Any, options: dict[str, Any]) -> Tensor:
        begun = self._open[-1]
        if begun.is_wrapper:  # an attached module took it
            return out
        return self._handled(
            lambda: stock.sdpa_call(arguments, options), out, begun.place, heads_first=True
        )

    def _handled(
        self,
        as_call: Callable[[], Call | None],
        out: Tensor,
        place: Place,
        heads_first: bool = False,
    ) -> Tensor:
        """The output that the model gets."""
        if is_capturing(out):
            return out
        self.within_reach[place] += 1
        with self._aside(), _torch.without_function_modes():
            if self._sampler is not None and (call := as_call()) is not None:
                rows = out.detach()
                if heads_first:
                    rows = rows.reshape(call.q.transpose(1, 2).shape[:3] + out.shape[-1:])
                with torch.no_grad():
                    self._sampler.take(call, rows.transpose(1, 2) if heads_first else rows, place)
            return out * 0 if place.component == self._bug_in else out

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        token, was_busy, self._busy = watcher.set(None), self._busy, True
        try:
            with profiling.accounted():
                yield
        finally:
            self._busy = was_busy
            watcher.reset(token)


_torch.skip_code(Watch._on_event.__code__)


class _OneCall(TorchFunctionMode):
    def __init__(self, after: Callable[[Tensor, Any, dict[str, Any]], Tensor]) -> None:
        super().__init__()
        self._after = after

    @_torch.without_dynamo
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        return self._after(result, args, kwargs or {}) if func is _SDPA else result


@contextlib.contextmanager
def _profile_function(function: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    before: Any = sys.getprofile()
    sys.setprofile(function)
    try:
        yield
    finally:
        sys.setprofile(before if callable(before) else None)
        if hasattr(before, "enable"):  # cProfile
            before.enable()
