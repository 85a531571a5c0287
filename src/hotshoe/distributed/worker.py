"""The provider that serves one distributed call on this rank, settled before anything is sent."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from hotshoe.core.call import Call, Packing
from hotshoe.core.environment import forced_isa
from hotshoe.core.errors import UnsupportedError
from hotshoe.core.request import NO_WINDOW, Request
from hotshoe.distributed.tiles import CAUSAL, Band
from hotshoe.selection import receipts, scope
from hotshoe.selection.choice import choose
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
        self, backend: Backend | None, common: Request, request: Request, bands: Sequence[Band]
    ) -> None:
        self.provider, self.kernel = choose(scope.current_backend(backend), common, forced_isa())
        for other in (request, *(request._replace(**under_band(band)) for band in bands)):
            if other != common:
                choose(self.provider, other, forced_isa())
        self._request = request
        self._builds: dict[str, None] = {}
        # A refusal that depends on values comes late, and has to wait until the others can hear it.
        self.may_refuse = bool(self.kernel.reservations(request))
        self.refusal: UnsupportedError | None = None

    def forward(self, call: Call, lengths: Lengths) -> tuple[Tensor, Tensor | None]:
        given = self._as_given(call, lengths)
        try:
            out, lse = self.kernel.forward(given)
        except UnsupportedError as error:
            if not self.may_refuse:
                raise
            self.refusal = error
            return call.empty_out().zero_(), call.empty_lse().zero_() if call.return_lse else None
        if receipts.are_wanted():
            self._builds[self.kernel.build_for(given)] = None
        if self._request.packed:
            return out[None], None if lse is None else lse[None]
        return out, lse

    def partial(self, call: Call, lengths: Lengths) -> tuple[Tensor, Tensor]:
        out, lse = self.forward(call, lengths)
        assert lse is not None
        return out, lse

    def gradients(self, call: Call, lengths: Lengths, *results: Any) -> Sequence[Tensor]:
        """The call's share of dq, dk and dv, from the merged `out, lse, d_out, d_lse`."""
        if not self._request.packed:
            return self.kernel.backward(call, *results)[:3]
        flat: list[Any] = [None if tensor is None else tensor[0] for tensor in results]
        shares = self.kernel.backward(self._as_given(call, lengths), *flat)
        return [share[None] for share in shares[:3]]

    def leave_receipt(self, module: ModulePath | None) -> None:
        """One call, however many tiles it took; none if no kernel ran on this rank."""
        path = None if module is None else module.text
        for build in self._builds:
            receipts.note(receipts.Kind(self.provider, build, self._request, path))

    def _as_given(self, call: Call, lengths: Lengths) -> Call:
        if not self._request.packed:
            return call
        queries, keys = [n for n, _ in lengths], [n for _, n in lengths]
        cu_seqlens_q = _offsets(queries, call.q.device)
        cu_seqlens_k = cu_seqlens_q if keys == queries else _offsets(keys, call.q.device)
        longest = max(queries, default=0), max(keys, default=0)
        packing = Packing(cu_seqlens_q, cu_seqlens_k, *longest)
        q, k, v = (tensor.squeeze(0) for tensor in call[:3])
        return call._replace(q=q, k=k, v=v, packing=packing)


def _offsets(lengths: list[int], device: torch.device) -> Tensor:
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu")
    return offsets.to(device, non_blocking=True)
