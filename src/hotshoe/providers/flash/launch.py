"""One call of a module's function, with all that its shapes and options decide worked out ahead."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hotshoe.core import modes, visibility
from hotshoe.core.call import Call, Result
from hotshoe.core.capabilities import unsupported
from hotshoe.core.errors import ConformanceError, Reason, UnsupportedError
from hotshoe.core.validation import accumulation_dtype, shown
from hotshoe.providers import foreign
from hotshoe.providers.flash import packs
from hotshoe.providers.flash.functions import Function


class Launch:
    """It takes the options of the call that it was made from, and the tensors of each later one.

    If that call has a packing and dense tensors, the packing is hotshoe's own, and stays the same.
    """

    def __init__(
        self,
        function: Function,
        call: Call,
        build: str,
        zeroes_empty_rows: bool,
        asks_for_splits: bool,
    ) -> None:
        self._function, self._build, self._zeroes_empty_rows = function, build, zeroes_empty_rows
        self._keywords = function.keywords(call, asks_for_splits)
        rows = tuple(call.q.shape[:2]) if call.packing is None else (call.queries(),)
        self._shape = (*rows, call.q.shape[-2], call.v.shape[-1])
        self._lse_shape = (*rows[:-1], call.q.shape[-2], rows[-1])
        self._lse_dtype = accumulation_dtype(call.q.dtype)
        self._detaches = not call.needs_gradients()  # providers look at requires_grad even so
        self._takes_inputs_as_given = (
            not torch.compiler.is_compiling()
            and not modes.may_autocast(call.q)
            and not (self._detaches and call.requires_grad())
            and all(map(foreign.has_aligned_rows, call[:3]))
        )
        self._mends_empty_rows = call.packing is not None and (
            (call.return_lse or not zeroes_empty_rows) and visibility.may_have_empty_rows(call)
        )
        is_constant = self._mends_empty_rows and call.q.ndim == 4
        self._empty = visibility.empty_rows(call) if is_constant else None

    def __call__(self, call: Call) -> Result:
        q, k, v = call.q, call.k, call.v
        if (
            self._takes_inputs_as_given
            and q.storage_offset() % 8 == k.storage_offset() % 8 == v.storage_offset() % 8 == 0
        ):
            result = self._function.run(q, k, v, **self._keywords_for(call))
        else:
            with modes.without_autocast(q):
                result = self.bound(call)()
        out, lse = self._read(call, result)
        if not self._mends_empty_rows:
            return out, lse
        empty = visibility.empty_rows(call) if self._empty is None else self._empty
        assert empty is not None
        if not self._zeroes_empty_rows:
            out = out.masked_fill(empty[:, None, None], 0.0)
        return out, None if lse is None else foreign.with_empty_rows(call, lse, empty)

    def bound(self, call: Call) -> Callable[[], object]:
        """The module's function with all its arguments."""
        q, k, v = (foreign.aligned(tensor) for tensor in call[:3])
        if self._detaches:
            q, k, v = (t.detach() if t.requires_grad else t for t in (q, k, v))
            call = call if call.sinks is None else call._replace(sinks=call.sinks.detach())
        return functools.partial(self._function.run, q, k, v, **self._keywords_for(call))

    def _keywords_for(self, call: Call) -> dict[str, Any]:
        if call.packing is call.sinks is call.alibi_slopes is None:
            return self._keywords
        return {**self._keywords, **self._function.tensor_keywords(call)}

    def _read(self, call: Call, result: Any) -> Result:
        """`out` and `lse` from what the function returned: a tensor, or a tuple that begins so."""
        out, lse = result, None
        if isinstance(result, (tuple, list)) and len(result):
            out, lse = result[0], result[1] if len(result) > 1 else None
        if not isinstance(out, Tensor) or out.shape != self._shape or out.dtype != call.q.dtype:
            raise self._misshapen("output", out, f"{call.q.dtype} {self._shape}")
        if not call.return_lse:
            return out, None
        if not isinstance(lse, Tensor) or lse.numel() == 0:
            reason = unsupported("lse", call.request())
            raise UnsupportedError(f"{self._build} returns no LSE", [reason])
        if call.packing is not None and lse.ndim == 3:
            offsets, longest, *_ = call.packing.q
            if lse.shape[:2] == (offsets.shape[0] - 1, call.q.shape[1]) and lse.shape[2] >= longest:
                lse = packs.unpadded_lse(call, lse)
        if lse.shape != self._lse_shape:
            raise self._misshapen("lse", lse, f"{self._lse_shape}")
        return out, lse if lse.dtype == self._lse_dtype else lse.to(self._lse_dtype)

    def _misshapen(self, name: str, found: object, expected: str) -> ConformanceError:
        message = f"the provider's {name} is {shown(found)}, where {expected} is due"
        reason = Reason(f"wrong-{name}", message, "name another provider")
        return ConformanceError(f"{self._build} computed a wrong answer", [reason])
