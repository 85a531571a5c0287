"""Watching a block of code: which attention kernels it runs, and what they compute.

Calls through hotshoe announce themselves. Stock code holds its own references to its kernels, so
patching would miss those calls: a `sys.setprofile` function and torch's profiler see them instead.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hotshoe import _torch
from hotshoe.core.call import Call, Result
from hotshoe.core.modes import is_capturing
from hotshoe.integrations import survey
from hotshoe.observe import folders, receipts, stock
from hotshoe.observe.receipts import (
    OTHER_PROCESS,
    PROFILER,
    PYTHON_CALL,
    THIS_PROCESS,
    Log,
    Receipt,
    Seen,
)
from hotshoe.observe.samples import Sampler


class Place(NamedTuple):
    """Where in a model a call comes from."""

    component: str = ""  # the model's name in its pipeline, or else the name of its class
    module: str | None = None  # the path that `attach` would give the calling module


_innermost: ContextVar["Watch | None"] = ContextVar("hotshoe.watch", default=None)
# The place of the eager call that is running, if it comes from a model that is not attached.
_unattached: ContextVar[Place | None] = ContextVar("hotshoe.watch.unattached", default=None)


@dataclass
class _StockCall:
    """A call of a stock attention function that has begun and not yet returned."""

    frame: FrameType
    place: Place
    arguments: dict[str, Any] | None  # None for SDPA
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    is_wrapper: bool = False  # the function passed the work on to another call that is watched


class Watch:
    """A context manager that collects a receipt for every attention call that it can see.

    `folder` holds the receipts of a server that is already running. `sampler` and `hook` are given
    the output of each eager call on this thread, and the model gets what `hook` returns. Without
    `profile`, torch's profiler stays free, and stock SDPA and compiled stock calls go unseen.
    """

    def __init__(
        self,
        folder: folders.Folder | None = None,
        sampler: Sampler | None = None,
        hook: Callable[[Place, Tensor], Tensor] | None = None,
        profile: bool = True,
    ) -> None:
        self.notes: list[str] = []  # a sentence for each place where receipts may have been missed
        self._folder, self._sampler, self._hook, self._profile = folder, sampler, hook, profile
        self._seen: dict[tuple[str, str], Receipt] = {}  # by evidence and kind
        self._places = _Places()
        self._open: list[_StockCall] = []
        self._is_paused = False
        self._running = contextlib.ExitStack()

    @property
    def seen(self) -> Seen:
        """The receipts, which are complete once the block has ended."""
        return [(evidence, receipt) for (evidence, _), receipt in self._seen.items()]

    def __enter__(self) -> "Watch":
        self._sdpa = _torch.sdpa
        _torch.skip_code(Watch._on_event.__code__)  # or torch.compile would try to compile it
        self._outer = _innermost.get()
        if self._outer is not None:  # torch has one profiler, so nested watches take turns
            self._outer._running.close()
        self._start()
        _innermost.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _innermost.set(self._outer)
        try:
            self._running.close()
        finally:
            if self._outer is not None:
                for evidence, receipt in self.seen:
                    self._outer._add(evidence, receipt)
                self._outer._start()

    def _start(self) -> None:
        with contextlib.ExitStack() as stack:
            add_remote = functools.partial(self._add, OTHER_PROCESS)
            stack.enter_context(folders.other_processes(self._folder, add_remote, self.notes))
            stack.enter_context(self._listening())
            if self._profile:
                stack.enter_context(stock.profiling(functools.partial(self._add, PROFILER)))
            stack.callback(receipts.watcher.reset, receipts.watcher.set(self._hotshoe_call))
            stack.enter_context(_profile_function(self._on_event))
            self._running = stack.pop_all()

    def _add(self, evidence: str, receipt: Receipt) -> None:
        key = evidence, receipts.kind_of(receipt)
        earlier = self._seen[key].calls if key in self._seen else 0
        self._seen[key] = replace(receipt, calls=earlier + receipt.calls)

    @contextlib.contextmanager
    def _listening(self) -> Iterator[None]:
        """Collect hotshoe's own receipts, from every thread."""
        log = Log()  # unlike `_add`, a log may be used by any thread

        def listen(receipt: Receipt) -> None:
            place = _unattached.get()
            if place is not None and _innermost.get() is self:
                self._add(THIS_PROCESS, replace(receipt, module=place.module))
            else:
                log._add(receipt)

        receipts.listeners.append(listen)
        try:
            yield
        finally:
            receipts.listeners.remove(listen)
            for receipt in log.receipts:
                self._add(THIS_PROCESS, receipt)

    def _hotshoe_call(self, call: Call, module: str | None, run: Callable[[], Result]) -> Result:
        for enclosing in self._open:
            enclosing.is_wrapper = True
        place = self._places.of(sys._getframe())
        with _setting(_unattached, place if module is None else None), self._paused():
            out, lse = run()
        return self._inspect(lambda: call, out, place), lse

    def _on_event(self, frame: FrameType, event: str, subject: Any) -> None:
        """Python runs this at every call and return, so the usual case is kept short."""
        if event == "call":
            if frame.f_code.co_name in stock.FUNCTIONS and not self._is_paused:
                self._begin(frame, is_sdpa=False)
        elif event == "c_call":
            if subject is self._sdpa and not self._open and not self._is_paused:
                self._begin(frame, is_sdpa=True)
        elif self._open and self._open[-1].frame is frame:
            is_sdpa = self._open[-1].arguments is None
            if subject is self._sdpa if is_sdpa else event == "return":
                self._end(self._open.pop(), subject)

    @_torch.without_dynamo
    def _begin(self, frame: FrameType, is_sdpa: bool) -> None:
        if _torch.compile_context() is not None or _is_in_provider(frame):
            return
        for enclosing in self._open:
            enclosing.is_wrapper = True
        begun = _StockCall(frame, self._places.of(frame), None if is_sdpa else dict(frame.f_locals))
        if is_sdpa:
            begun.cleanup.enter_context(stock.in_module(begun.place.module))
            # Only a mode sees a C function's arguments. One that stayed on for longer than this
            # call would change how models compile.
            begun.cleanup.enter_context(_AfterSdpa(self._sdpa_call))
        else:
            begun.cleanup.enter_context(stock.already_counted())
        self._open.append(begun)

    @_torch.without_dynamo
    def _end(self, ended: _StockCall, result: Any) -> None:
        ended.cleanup.close()
        out = result[0] if isinstance(result, (tuple, list)) and result else result
        arguments, frame = ended.arguments, ended.frame
        if arguments is None or ended.is_wrapper or not isinstance(out, Tensor):
            return  # a function that raised has returned None, and its kernel did not run
        module = str(frame.f_globals.get("__name__"))
        kernel = stock.kernel_of_function(module, frame.f_code.co_filename, arguments)
        self._add(PYTHON_CALL, receipts.without_geometry(*kernel, 1, ended.place.module))
        is_flash = frame.f_code.co_name in stock.FLASH_FUNCTIONS
        replaced = self._inspect(
            lambda: stock.flash_call(arguments) if is_flash else None, out, ended.place
        )
        if replaced is not out:  # a profile function cannot return another result
            out.data.copy_(replaced.detach())

    def _sdpa_call(self, out: Tensor, arguments: Any, options: dict[str, Any]) -> Tensor:
        begun = self._open[-1]
        if begun.is_wrapper:  # an attached module sent the call to hotshoe
            return out
        return self._inspect(
            lambda: stock.sdpa_call(arguments, options), out, begun.place, heads_first=True
        )

    def _inspect(
        self,
        as_call: Callable[[], Call | None],
        out: Tensor,
        place: Place,
        heads_first: bool = False,
    ) -> Tensor:
        """Show a call's output to the sampler and the hook, and return what the model gets."""
        if is_capturing(out):
            return out
        with self._paused(), _torch.without_function_modes():
            if self._sampler is not None and (call := as_call()) is not None:
                rows = out.detach()
                if heads_first:
                    shape = call.q.transpose(1, 2).shape[:3] + out.shape[-1:]
                    rows = rows.reshape(shape).transpose(1, 2)
                with torch.no_grad():
                    self._sampler.take(call, rows, place.component, place.module)
            return out if self._hook is None else self._hook(place, out)

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        """Ignore the attention functions that hotshoe's providers and the sampler call."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            with _setting(receipts.watcher, None), stock.already_counted():
                yield
        finally:
            self._is_paused = was_paused


class _AfterSdpa(TorchFunctionMode):
    """A mode that passes SDPA's result and arguments to a function, which returns the output."""

    def __init__(self, after: Callable[[Tensor, Any, dict[str, Any]], Tensor]) -> None:
        super().__init__()
        self._after = after

    @_torch.without_dynamo
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        return self._after(result, args, kwargs or {}) if func is _torch.sdpa else result


class _Places:
    """Finds a call's place on the Python stack, which is all that a watch knows of the model."""

    def __init__(self) -> None:
        self._known: dict[nn.Module, Place] = {}

    def of(self, frame: FrameType) -> Place:
        methods = (it for it in _stack(frame) if it.f_code.co_varnames[:1] == ("self",))
        owners = [it.f_locals.get("self") for it in methods]  # the innermost comes first
        modules = [it for it in owners if isinstance(it, nn.Module)]
        if not modules:
            return Place()
        if modules[0] not in self._known:
            self._learn(owners, modules)
        return self._known[modules[0]]

    def _learn(self, owners: list[Any], modules: list[nn.Module]) -> None:
        """Take names from a pipeline on the stack, or else from the outermost model that fits."""
        for owner in owners:
            is_pipeline = isinstance(getattr(type(owner), "components", None), property)
            components = owner.components if is_pipeline else None
            for name, part in components.items() if isinstance(components, Mapping) else ():
                if isinstance(part, nn.Module):
                    self._add(part, name, name)
        for root in reversed(modules):
            if modules[0] not in self._known:
                self._add(root, type(root).__name__, "")
        self._known.setdefault(modules[0], Place(type(modules[0]).__name__))

    def _add(self, root: nn.Module, component: str, prefix: str) -> None:
        for path, module in survey.walk(root, prefix):
            self._known.setdefault(module, Place(component, path or None))


def _is_in_provider(frame: FrameType) -> bool:
    """Compiled code and the first-use check call providers without passing the watcher."""
    modules = (str(it.f_globals.get("__name__")) for it in _stack(frame))
    return any(module.startswith("hotshoe.providers.") for module in modules)


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


@contextlib.contextmanager
def _setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def _profile_function(function: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    before: Any = sys.getprofile()
    sys.setprofile(function)
    try:
        yield
    finally:
        sys.setprofile(before if callable(before) else None)
        if hasattr(before, "enable"):  # cProfile's profiler is not a function
            before.enable()
