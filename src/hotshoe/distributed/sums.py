"""Results that are built up tile by tile, in place, and rounded to q's dtype once."""

import torch
from torch import Tensor

from hotshoe.core.call import Call
from hotshoe.core.validation import accumulation_dtype
from hotshoe.distributed.layout import as_slice

_CACHED_ELEMENTS = 2**17  # a CPU merges this many at a time, so the fp32 copies stay in its cache


class Merged:
    """`out` and `lse` of a dense call, from `parts` tiles. The sinks are where LSE starts."""

    def __init__(self, call: Call, parts: int) -> None:
        self._call = call
        # Of two terms the second goes straight into the result: no wide copy needs to be kept.
        terms = parts + (call.sinks is not None)
        self._dtype = call.q.dtype if terms <= 2 else accumulation_dtype(call.q.dtype)
        self._state: tuple[Tensor, Tensor] | None = None

    def add(self, queries: range, out: Tensor, lse: Tensor) -> None:
        """`out` and `lse` become ours to overwrite."""
        call = self._call
        if self._state is None and call.sinks is None and len(queries) == call.q.shape[1]:
            self._state = out.to(self._dtype), lse
            return
        self._state = self._state or self._start()
        outs, lses = self._state[0][:, as_slice(queries)], self._state[1][..., as_slice(queries)]
        weight = torch.sigmoid(lse - lses).masked_fill_(lse == -torch.inf, 0.0).mT.unsqueeze(-1)
        lses.copy_(torch.logaddexp(lses, lse))
        rows = len(queries)
        if out.is_cpu:
            rows = max(1, _CACHED_ELEMENTS * torch.get_num_threads() // max(1, out[:, 0].numel()))
        for old, new, share in zip(*(t.split(rows, 1) for t in (outs, out, weight)), strict=True):
            mixed = old.to(share.dtype).lerp_(new.to(share.dtype), share)
            if mixed is not old:
                old.copy_(mixed)

    def result(self) -> tuple[Tensor, Tensor]:
        out, lse = self._state or self._start()
        return out.to(self._call.q.dtype).contiguous(), lse.contiguous()

    def _start(self) -> tuple[Tensor, Tensor]:
        q, v, sinks = self._call.q, self._call.v, self._call.sinks
        lse = self._call.empty_lse()
        lse[:] = -torch.inf if sinks is None else sinks.unsqueeze(-1)
        return q.new_zeros((*q.shape[:-1], v.shape[-1]), dtype=self._dtype), lse


class Gradient:
    """The gradient of a (B, L, H, D) tensor, from the shares of its rows."""

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self._total: Tensor | None = None

    def add(self, rows: range, share: Tensor) -> None:
        """`share` becomes ours to overwrite."""
        like, wide = self._like, accumulation_dtype(self._like.dtype)
        if self._total is None and len(rows) == like.shape[1]:
            self._total = share
        elif rows:
            total = self._total
            self._total = (
                like.new_zeros(like.shape, dtype=wide) if total is None else total.to(wide)
            )
            self._total[:, as_slice(rows)].add_(share)

    def result(self) -> Tensor:
        like = self._like
        return like.new_zeros(like.shape) if self._total is None else self._total.to(like.dtype)
