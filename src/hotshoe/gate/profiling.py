"""torch's profiler as a witness: it alone names the kernel behind SDPA, in every grad mode."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.autograd import profiler

from hotshoe import _torch
from hotshoe.core.errors import InputError
from hotshoe.gate import stock
from hotshoe.gate.kernels import PROFILER, Sighting, Sightings

_ACCOUNTED = "hotshoe::accounted"
_LOG_LEVEL = "KINETO_LOG_LEVEL"
_MODULE = "hotshoe.module:"
_SDPA = "aten::scaled_dot_product_attention"
# hotshoe's own ops leave receipts, and the compiler runs nothing but fake tensors and trials.
_IGNORED = re.compile(r"hotshoe::.*|.*\(dynamo_timed\)")
_KERNEL = re.compile(
    r"(?!.*(backward|bwd))"
    r"(aten::(_scaled_dot_product_\w+|_native_multi_head_attention)"
    r"|\w*(flash_attn|sage_?att|xformers)\w*::\w*(fwd|forward|attn|attention)\w*)"
)


class _Span(NamedTuple):
    start: int
    end: int
    name: str


def accounted() -> profiler.record_function:
    """The ops within belong to a call that is already known."""
    return profiler.record_function(_ACCOUNTED)


def within(module: str | None) -> profiler.record_function:
    return profiler.record_function(_MODULE + (module or ""))


@contextlib.contextmanager
def collecting(seen: Sightings) -> Iterator[None]:
    """Add the attention ops that this thread runs in the block."""
    if _torch.profiler_enabled():
        raise InputError("the gate needs torch's profiler, and it is already running")
    profile = profiler.profile()
    try:
        with contextlib.ExitStack() as running:
            with _quietly():
                running.enter_context(profile)
            yield
    finally:
        if profile.kineto_results is not None:
            # Raw events: building torch's table of them would take longer than the run.
            calls = list(_calls(_spans(profile.kineto_results.events())))
            kernels = {op: stock.kernel_of_op(op) for op in {op for op, _ in calls}}
            seen.update(Sighting(*kernels[op], module, PROFILER) for op, module in calls)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Kineto reads its level at first use, and by default logs every start and stop."""
    is_ours = _LOG_LEVEL not in os.environ
    os.environ.setdefault(_LOG_LEVEL, "6")
    try:
        yield
    finally:
        if is_ours:
            del os.environ[_LOG_LEVEL]


def _spans(events: Any) -> list[_Span]:
    """Those that matter, each before the ones inside it."""
    matters: dict[str, bool] = {_SDPA: True}
    spans = []
    for event in events:
        name = event.name()
        if name not in matters:
            matters[name] = name.startswith(_MODULE) or any(
                pattern.fullmatch(name) for pattern in (_IGNORED, _KERNEL)
            )
        if matters[name]:
            spans.append(_Span(event.start_ns(), event.end_ns(), name))
    return sorted(spans, key=lambda span: (span.start, -span.end))


def _calls(spans: list[_Span]) -> Iterator[tuple[str, str | None]]:
    """Each call's op and module."""
    busy_until, place = 0, _Span(0, 0, _MODULE)
    for span, following in zip(spans, [*spans[1:], None], strict=False):
        if span.start < busy_until:
            continue
        if span.name.startswith(_MODULE):
            place = span
        elif span.name != _SDPA or following is None or following.start >= span.end:
            busy_until = span.end  # SDPA itself counts only if no kernel shows inside it
            if not _IGNORED.fullmatch(span.name):
                module = place.name.removeprefix(_MODULE) if span.start < place.end else None
                yield span.name, module or None
