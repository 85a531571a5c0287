"""The one path that every stock call takes: run it as it is, and then count it once.

Functions and ops nest. A call counts for the innermost kernel, which did the work.
"""

import functools
import re
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from hotshoe import _torch
from hotshoe.observe import places, recording
from hotshoe.observe.places import Place
from hotshoe.observe.receipts import Kind, Receipt
from hotshoe.observe.recording import thread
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
    is_approximate: bool = False  # it quantises whatever it is given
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
    tally = thread.tally
    outer = tally.open
    if outer is not None and outer.is_innermost:
        return run(*args, **kwargs)
    tally.open, before = kernel, tally.calls
    try:
        result = run(*args, **kwargs)
    except Exception as error:
        # Checkpointing ends a recomputation with an exception, once it has what backward needs.
        if type(error).__name__ == _torch.END_OF_RECOMPUTATION and tally.calls == before:
            _after(kernel, signature, evidence, args, kwargs, None)
        raise
    finally:
        tally.open = outer
    # Of two layers of one kernel, the outer one counts, since it has the caller's own arguments.
    if tally.calls != before or (outer is not None and outer.provider == kernel.provider):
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
            thread.tally.latest.clear()  # so that hotshoe's receipt takes no other call for its own
            return result
        layout = given.get("tensor_layout")
        heads_first = kernel.heads_first if layout is None else layout == "HND"
        provider, build = (
            kernel.identify(given) if kernel.identify else (kernel.provider, kernel.build)
        )
        note = kernel.explain and kernel.explain(given)
        call, queries, keys = arguments.described(given, heads_first)
        q, k = given["q"], given.get("k")
        is_fp8 = q.itemsize == 1 or getattr(k, "itemsize", 0) == 1  # the cache alone may be
        if is_fp8 and provider.startswith("fa3-"):
            provider, build = "fa3-fp8", f"{build}, fp8"
        is_approximate = is_fp8 or kernel.is_approximate
        kind = kind_for(provider, build, call, place, note, evidence, q.is_cuda, is_approximate)
        is_due = is_shown = False
        for listener in recording.watchers:  # each audit has to count the call
            if listener.audit is not None:
                is_due |= listener.audit.is_due(kind, queries, arguments.keys_in_use(given, keys))
            is_shown |= listener.inspect is not None
        error = None
        if is_due or is_shown:
            out = result[0] if isinstance(result, (tuple, list)) and result else result
            translate = functools.partial(_translated, kernel, signature, given, out, heads_first)
            error = recording.audited(translate) if is_due else None
            shown = out if out is None else recording.inspected(kind.receipt, translate, out)
            if shown is not out:
                result = shown if result is out else type(result)([shown, *result[1:]])
    except Exception as fault:
        recording.note_fault(fault)
        return result
    count(kind, error)
    return result


def _translated(
    kernel: Kernel, signature: Signature, given: Arguments, out: Any, heads_first: bool
) -> Any:
    from hotshoe.observe.stock import translation

    if not kernel.can_translate or out is None:
        return None
    return translation.as_call(given, signature.defaults, out, heads_first, kernel.top_left)


def count(kind: Kind, error: float | None = None) -> None:
    tally, entry = thread.tally, (recording.watchers, kind, error)
    tally.calls += 1
    tally.providers[kind.receipt.provider] += 1
    tally.latest.append(entry)
    if error is not None:
        return recording.count((entry,))
    for listener in entry[0]:
        listener.add(kind, 1, None)
    return None


def is_real(tensor: Any) -> bool:
    """Whether this is the program's own work, and not a compiler's or a fake tensor's."""
    if tensor is None or tensor.is_meta or _torch.compile_context() is not None:
        return False
    return type(tensor).__name__ == "Tensor" or not _torch.is_fake(tensor)


def kind_for(
    provider: str,
    build: str,
    fields: tuple[Any, ...],
    place: Place,
    note: str | None,
    evidence: str,
    is_cuda: bool,
    is_approximate: bool = False,
) -> Kind:
    """`fields` are those of a `Description`."""
    is_captured = is_cuda and _is_capturing()
    key = (provider, build, fields, place, note, is_captured, is_approximate)
    if (kind := _kinds.get(key)) is not None:
        return kind
    call = Description(*fields)
    numbers = [name for name, it in call.options if type(it) in (int, float, tuple)]
    if numbers and _variants[build, place] >= _MOST_VARIANTS:
        options = tuple((name, "various" if name in numbers else it) for name, it in call.options)
        note = note and re.sub(r"(?<=dropout_p=)[^:]*", "various", note)
        fields = (*call[:-1], options)
        return kind_for(provider, build, fields, place, note, evidence, is_cuda, is_approximate)
    _variants[build, place] += 1
    named = {name: _plain(it) for name, it in call.options}
    plain: Any = (str(call.device), _plain(call.dtype), *call[2:-1], named, is_captured, note)
    receipt = Receipt(provider, build, 0, place.module, *plain)
    receipt = replace(receipt, component=place.component, approximate=is_approximate)
    return _kinds.setdefault(key, Kind(receipt, evidence))


def _plain(value: Any) -> Any:
    if isinstance(value, sys.modules["torch"].dtype):
        return str(value).removeprefix("torch.")
    return value.__name__ if isinstance(value, type) else value


def _is_capturing() -> bool:
    cuda = sys.modules["torch"].cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())


def hide_from_dynamo() -> None:
    """Where a graph breaks, torch.compile would compile our frames as if they were the model's."""
    _torch.skip_frame(observed)
    _torch.skip_frame(_after, and_callees=True)
