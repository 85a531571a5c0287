"""The one path that every stock call takes: run it as it is, and then count it once.

Functions and ops nest. A call counts for the innermost kernel, which did the work.
"""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from hotshoe import _torch
from hotshoe.observe import places, recording
from hotshoe.observe.places import Place
from hotshoe.observe.receipts import Kind, Receipt
from hotshoe.observe.recording import Entry, Translate, thread
from hotshoe.observe.stock import arguments
from hotshoe.observe.stock.arguments import Arguments, Description, Signature

_MOST_VARIANTS = 32  # of one kernel in one module; past that, its numbers no longer make new kinds


@dataclass(eq=False)
class Kernel:
    """A function or an op of another package that computes attention."""

    provider: str
    build: str
    # Whatever runs inside it is part of it. Otherwise it may hand the call to another kernel.
    is_innermost: bool = True
    heads_first: bool = False
    top_left: bool = False  # where causality aligns the first query with the first key
    can_translate: bool = True  # its arguments say all that it computes
    explain: Callable[[Arguments], str | None] | None = None  # gives a receipt's note
    # For a function that runs one of several kernels: the provider and build of a call.
    identify: Callable[[Arguments], tuple[str, str]] | None = None


_kinds: dict[tuple[Any, ...], Kind] = {}
_variants: Counter[tuple[str, Place]] = Counter()


def forget() -> None:
    _kinds.clear()
    _variants.clear()


def observed(
    kernel: Kernel,
    signature: Signature,
    evidence: str,
    run: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """`run(*args, **kwargs)`. It calls no other Python function that torch.compile could see."""
    outer = thread.open
    if outer is not None and outer.is_innermost:
        return run(*args, **kwargs)
    thread.open, before = kernel, thread.calls
    try:
        result = run(*args, **kwargs)
    except Exception as error:
        # Checkpointing ends a recomputation with an exception, once it has what backward needs.
        if type(error).__name__ == _torch.END_OF_RECOMPUTATION and thread.calls == before:
            _after(kernel, signature, evidence, args, kwargs, None)
        raise
    finally:
        thread.open = outer
    # Of two layers of one kernel, the outer one counts, since it has the caller's own arguments.
    if thread.calls != before or (outer is not None and outer.provider == kernel.provider):
        return result
    return _after(kernel, signature, evidence, args, kwargs, result)


def _after(
    kernel: Kernel,
    signature: Signature,
    evidence: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    result: Any,
) -> Any:
    try:
        given = signature.bound(args, kwargs)
        if not (recording.watchers and is_real(given["q"])):
            return result
        if (place := places.of_stock_call(sys._getframe(2))) is None:
            thread.latest.clear()  # so that hotshoe's receipt takes no other call for its own
            return result
        layout = given.get("tensor_layout")
        heads_first = kernel.heads_first if layout is None else layout == "HND"
        names = kernel.identify(given) if kernel.identify else (kernel.provider, kernel.build)
        note = kernel.explain and kernel.explain(given)
        kind = kind_for(*names, arguments.described(given, heads_first), place, note, evidence)
        out = result[0] if isinstance(result, (tuple, list)) and result else result

        def translate() -> Any:
            from hotshoe.observe.stock import translation

            if not kernel.can_translate or out is None:
                return None
            return translation.as_call(given, signature.defaults, out, heads_first, kernel.top_left)

        error = None
        if any(it.audit for it in recording.watchers):
            lengths = arguments.lengths_of(given, heads_first)
            if recording.is_due(recording.watchers, kind, *lengths):
                error = recording.audited(translate)
        if (replaced := shown(place, translate, out)) is not out:
            result = replaced if result is out else type(result)([replaced, *result[1:]])
    except Exception as fault:
        recording.note_fault(fault)
        return result
    count(kind, error)
    return result


def shown(place: Place, translate: Translate, out: Any) -> Any:
    return out if out is None else recording.inspected(place, translate, out)


def count(kind: Kind, error: float | None = None) -> None:
    entry = Entry(recording.watchers, kind, error)
    thread.calls += 1
    thread.providers[kind.receipt.provider] += 1
    thread.latest.append(entry)
    recording.count((entry,))


def is_real(tensor: Any) -> bool:
    """Whether this is the program's own work, and not a compiler's or a fake tensor's."""
    if tensor is None or tensor.is_meta or _torch.compile_context() is not None:
        return False
    return type(tensor) is sys.modules["torch"].Tensor or not _torch.is_fake(tensor)


def kind_for(
    provider: str, build: str, call: Description, place: Place, note: str | None, evidence: str
) -> Kind:
    is_captured = call.device.type == "cuda" and _is_capturing()
    key = (provider, build, call, place, note, is_captured)
    if (kind := _kinds.get(key)) is not None:
        return kind
    numbers = [name for name, it in call.options if type(it) in (int, float, tuple)]
    if numbers and _variants[build, place] >= _MOST_VARIANTS:
        options = tuple((name, "various" if name in numbers else it) for name, it in call.options)
        return kind_for(provider, build, call._replace(options=options), place, note, evidence)
    _variants[build, place] += 1
    named = {name: _plain(it) for name, it in call.options}
    fields: Any = (str(call.device), _plain(call.dtype), *call[2:-1], named, is_captured, note)
    receipt = replace(Receipt(provider, build, 0, place.module, *fields), component=place.component)
    return _kinds.setdefault(key, Kind(receipt, evidence))


def _plain(value: Any) -> Any:
    if isinstance(value, sys.modules["torch"].dtype):
        return str(value).removeprefix("torch.")
    return value.__name__ if isinstance(value, type) else value


def _is_capturing() -> bool:
    return bool(sys.modules["torch"].cuda.is_current_stream_capturing())


def hide_from_dynamo() -> None:
    """Where a graph breaks, torch.compile would compile our frames as if they were the model's."""
    _torch.skip_frame(observed)
    _torch.skip_frame(_after, and_callees=True)
