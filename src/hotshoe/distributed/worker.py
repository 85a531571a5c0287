"""The provider that serves one distributed call on this rank, settled before anything is sent."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from hotshoe.core import layout
from hotshoe.core.call import Call, Result
from hotshoe.core.errors import UnsupportedError
from hotshoe.core.layout import Packing
from hotshoe.core.options import NO_WINDOW
from hotshoe.core.request import Request
from hotshoe.distributed.tiles import CAUSAL, Band
from hotshoe.observe import receipts
from hotshoe.selection import dispatch
from hotshoe.selection.module_paths import ModulePath
from hotshoe.selection.names import Backend

Lengths = Sequence[tuple[int, int]]  # queries and keys of each sequence


def under_band(band: Band) -> dict[str, Any]:
    """The fields of a call or a request that spell `band`."""
    return {"causal": band == CAUSAL, "window_size": NO_WINDOW if band == CAUSAL else band}


class Worker:
    """Its calls are dense; it hands a batch of one to the kernel as a pack if `request` is packed.

    `common` is the same on every rank, so the same install makes the same choice. The provider
    must also admit this rank's `request`, and it under each of `bands`.
    """

    def __init__(
        self,
        backend: Backend | None,
        module: ModulePath | None,
        common: Request,
        request: Request,
        bands: Sequence[Band],
    ) -> None:
        chosen = dispatch.choice_for(backend, common)
        for other in (request, *(request._replace(**under_band(band)) for band in bands)):
            if other != common:
                dispatch.choice_for(chosen.provider, other)
        self.choice = replace(chosen, request=request)
        self._module = module
        self._kinds: dict[tuple[Any, ...], None] = {}
        # A refusal that depends on values comes late, and has to wait until the others can hear it.
        self.may_refuse = bool(chosen.kernel.value_dependent_reasons(request))
        self.refusal: UnsupportedError | None = None

    def forward(self, call: Call, lengths: Lengths) -> Result:
        given = self._as_given(call, lengths)
        try:
            out, lse = dispatch.forward(self.choice, given, self._module, self._note)
        except UnsupportedError as error:
            if not self.may_refuse:
                raise
            self.refusal = error
            return call.empty_out().zero_(), call.empty_lse().zero_() if call.return_lse else None
        if given.packing is not None:
            return out[None], None if lse is None else lse[None]
        return out, lse

    def partial(self, call: Call, lengths: Lengths) -> tuple[Tensor, Tensor]:
        out, lse = self.forward(call, lengths)
        assert lse is not None
        return out, lse

    def gradients(self, call: Call, lengths: Lengths, *results: Any) -> Sequence[Tensor]:
        """The call's share of dq, dk and dv, from the merged `out, lse, d_out, d_lse`."""
        given = self._as_given(call, lengths)
        if given.packing is not None:
            results = tuple(None if tensor is None else tensor[0] for tensor in results)
        shares = dispatch.backward(self.choice, given, results, self._note)[:3]
        return shares if given.packing is None else [share[None] for share in shares]

    def leave_receipt(self) -> None:
        """Count one call for all of its tiles, or none if no kernel ran on this rank."""
        for kind in self._kinds:
            receipts.note(*kind)

    def _note(self, *kind: Any) -> None:
        self._kinds[kind] = None

    def _as_given(self, call: Call, lengths: Lengths) -> Call:
        if not self.choice.request.packed:
            return call
        queries, keys = [n for n, _ in lengths], [n for _, n in lengths]
        of_q = layout.of_lengths(queries, call.q.device)
        of_k = of_q if keys == queries else layout.of_lengths(keys, call.q.device)
        q, k, v = (tensor.squeeze(0) for tensor in call[:3])
        return call._replace(q=q, k=k, v=v, packing=Packing(of_q, of_k))
