"""Chooses this rank's kernel for a distributed call before anything is sent, and runs its tiles."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hotshoe.core import layout
from hotshoe.core.call import Call, Result
from hotshoe.core.errors import UnsupportedError
from hotshoe.core.layout import Packing
from hotshoe.core.options import NO_WINDOW
from hotshoe.core.request import NO_HINTS, Request
from hotshoe.distributed.tiles import CAUSAL, Band
from hotshoe.observe import recording
from hotshoe.observe.receipts import worse
from hotshoe.selection import dispatch
from hotshoe.selection.module_paths import ModulePath
from hotshoe.selection.names import Backend

Lengths = Sequence[tuple[int, int]]  # the numbers of queries and keys in each sequence


def band_options(band: Band) -> dict[str, Any]:
    """Express a band as the options of a `Call` or a `Request`."""
    return {"causal": band == CAUSAL, "window_size": NO_WINDOW if band == CAUSAL else band}


class LocalKernel:
    """Runs dense calls. If `request` is packed, the provider gets their batch of one as a pack.

    The provider is chosen for `common`, which is the same on every rank, so equal installs choose
    alike. It must also support this rank's own `request`, with each of `bands`.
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
        for other in (request, *(request._replace(**band_options(band)) for band in bands)):
            if other != common:
                dispatch.choice_for(chosen.provider, other)
        self.choice = chosen._replace(request=request)
        self._module = module
        self._entries: dict[tuple[int, str], recording.Entry] = {}  # the receipts to leave
        # A provider may refuse a tile for its tensors' values. Raising then would leave the other
        # ranks waiting, so the error is kept for a handshake at the end of the call.
        self.may_refuse = bool(chosen.kernel.value_dependent_reasons(request, NO_HINTS))
        self.refusal: UnsupportedError | None = None

    def forward(self, call: Call, lengths: Lengths) -> Result:
        given = self._for_provider(call, lengths)
        try:
            out, lse = dispatch.forward(self.choice, given, self._module, self._keep)
        except UnsupportedError as error:
            if not self.may_refuse:
                raise
            self.refusal = error
            return call.empty_out().zero_(), call.empty_lse().zero_() if call.return_lse else None
        if given.packing is not None:
            return out[None], None if lse is None else lse[None]
        return out, lse

    def backward(self, call: Call, lengths: Lengths, *results: Any) -> Sequence[Tensor]:
        """Return the call's partial dq, dk and dv, given the merged `out, lse, d_out, d_lse`."""
        given = self._for_provider(call, lengths)
        if given.packing is not None:
            results = tuple(None if tensor is None else tensor[0] for tensor in results)
        gradients = dispatch.backward(self.choice, given, results, self._keep)[:3]
        return gradients if given.packing is None else [it[None] for it in gradients]

    def leave_receipt(self) -> None:
        """Count all tiles as one call, or count nothing if no kernel ran on this rank."""
        entries = list(self._entries.values())
        # One quantised tile makes the whole call approximate.
        recording.count([it for it in entries if it[1].receipt.approximate] or entries)

    def _keep(self, entries: list[recording.Entry]) -> None:
        for audience, (listeners, kind, error) in enumerate(entries):
            _, _, earlier = self._entries.get(key := (audience, kind.key), (None, None, None))
            self._entries[key] = listeners, kind, worse(error, earlier)

    def _for_provider(self, call: Call, lengths: Lengths) -> Call:
        if not self.choice.request.packed:
            return call
        queries, keys = [n for n, _ in lengths], [n for _, n in lengths]
        q_layout = layout.of_lengths(queries, call.q.device)
        k_layout = q_layout if keys == queries else layout.of_lengths(keys, call.q.device)
        q, k, v = call.q.squeeze(0), call.k.squeeze(0), call.v.squeeze(0)
        return call._replace(q=q, k=k, v=v, packing=Packing(q_layout, k_layout))
