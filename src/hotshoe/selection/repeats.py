"""What the calls with one signature share: their checked options, their kernel and its plan."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from hotshoe.conformance import first_use
from hotshoe.core import modes, padding, visibility
from hotshoe.core.blocks import BlockMap
from hotshoe.core.call import Call
from hotshoe.core.environment import forced_isa
from hotshoe.core.offsets import RawPacking, checked_packing
from hotshoe.core.padding import Padding, Spans
from hotshoe.core.request import Hints
from hotshoe.selection import signatures
from hotshoe.selection.choice import Choice, choose, plan_for

_WITH_TENSORS = (Tensor, BlockMap)
_new_call = tuple.__new__  # quicker than calling the class


class Repeats:
    """It keeps no tensor of any call."""

    def __init__(self, call: Call, backend: str) -> None:
        options = call.options()
        self._tensors = [
            (Call._fields.index(name), name)
            for name, it in options.items()
            if isinstance(it, _WITH_TENSORS)
        ]
        self._options = tuple(None if isinstance(it, _WITH_TENSORS) else it for it in call[4:])
        self._backend, self._request = backend, call.request_fields()
        self._choice: Choice | None = None  # for a dense call with no known padding
        self._uses_spans: bool | None = None

    def takes_as_given(self, call: Call, q: Tensor, k: Tensor, v: Tensor, options: Any) -> bool:
        """Whether the checks left every tensor of these arguments as it was."""
        is_same = call.q is q and call.k is k and call.v is v
        return is_same and all(call[place] is options[name] for place, name in self._tensors)

    def call(
        self, q: Tensor, k: Tensor, v: Tensor, offsets: RawPacking | None, options: dict[str, Any]
    ) -> Call:
        """`checked_call` for arguments that it `takes_as_given`. Offsets are checked each time."""
        packing = None
        if offsets is not None:
            packing = checked_packing(*offsets, q.shape[0], k.shape[0], q.device)
        fields: Any = (q, k, v, packing) + self._options  # noqa: RUF005
        if self._tensors:
            fields = list(fields)
            for place, name in self._tensors:
                fields[place] = options[name]
        return _new_call(Call, fields)

    def choice(self, call: Call, known: Padding | None) -> Choice:
        """The prepared kernel. `known` is what `key_mask` shows, if it has been read."""
        if call.packing is not None:
            q, k, surplus = call.packing
            return self._kept(
                call, (q.longest, k.longest, q.offsets.shape, q.offsets is k.offsets, surplus)
            )
        if known is not None and known is not padding.UNUSABLE:
            if (found := known.derived.get(self)) is None:
                found = known.derived[self] = self._prepared(call, known.spans)
            return found
        if call.key_mask is not None and known is None:
            if self._uses_spans is None:
                self._uses_spans = self._chosen(call, is_padded=True).uses_spans()
                # A capture cannot read the mask, and its kernel must have been checked before.
                plan_for(self._backend, call.request(), first_use.check, Hints(*call.hints()))
            if self._uses_spans and (spans := spans_of(call)) is not None:
                return self._kept(call, spans, spans)
        if self._choice is None:
            self._choice = self._prepared(call, None)
        return self._choice

    def _kept(self, call: Call, key: Hashable, spans: Spans | None = None) -> Choice:
        found: Choice | None = signatures.kept.get((self, key))
        return found or signatures.keep((self, key), self._prepared(call, spans))

    def _prepared(self, call: Call, spans: Spans | None) -> Choice:
        is_padded = spans is not None and visibility.survives_packing(call, spans)
        choice = self._chosen(call, is_padded)
        with modes.without_dispatch_modes():
            return choice.prepared(call, spans)

    def _chosen(self, call: Call, is_padded: bool) -> Choice:
        return choose(self._backend, self._request, forced_isa(), call.hints(is_padded=is_padded))


def spans_of(call: Call) -> Spans | None:
    """Read `key_mask`, which synchronises once. None unless packing serves it exactly."""
    found = padding.read(call.key_mask)
    is_padded = found is not None and visibility.survives_packing(call, found.spans)
    return tuple(found.spans) if found is not None and is_padded else None
