"""Kernels shaped like SDPA: heads first, top-left causality, and a mask for everything else."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from hotshoe.core.call import Call, Gradients, without_autocast
from hotshoe.core.capabilities import ANOTHER_PROVIDER, lacking
from hotshoe.core.errors import Reason
from hotshoe.core.host import Host
from hotshoe.core.request import NO_WINDOW, Feature, Request
from hotshoe.providers import foreign
from hotshoe.providers.flash import packs
from hotshoe.providers.opaque import OpaqueKernel

FEATURES = frozenset(Feature) - {
    Feature.SOFTCAP,
    Feature.SINKS,
    Feature.SINK_GRADIENTS,
    Feature.NONPOSITIVE_SCALE,  # with is_causal it gives NaN
    Feature.EXTERNAL_BACKWARD,
}
# A band that has to be written out as a mask covers this many queries at a time.
_QUERIES_PER_BLOCK = 1024
_WIDEST_VECTOR = 16  # float32 lanes


def exact_mask(request: Request, host: Host) -> Iterator[Reason]:
    """The kernels take an additive mask in q's dtype."""
    mask, dtype = request.mask, request.dtype
    widens = dtype == "float64" or (dtype == "float32" and mask != "float64")
    if mask not in (None, "bool", dtype) and not widens:
        message = f"mask is {mask}, and it would be rounded to q's {dtype}"
        yield Reason("unsupported-mask-dtype", message, f"cast the mask, or {ANOTHER_PROVIDER}")


def repeatable_backward(request: Request, host: Host) -> Iterator[Reason]:
    """On an accelerator torch decides that for the whole process, and never for one call."""
    trains = request.gradients or request.external_backward
    if request.deterministic and trains and request.device_type != "cpu":
        yield lacking(Feature.DETERMINISTIC, request, f"with gradients on {request.device_type}")


def bfloat16_from_ampere(request: Request, host: Host) -> Iterator[Reason]:
    if request.dtype == "bfloat16" and host.capability is not None and host.capability < (8, 0):
        message = "q is bfloat16, which it takes from compute capability 8.0"
        yield Reason("unsupported-dtype", message, "cast q, k and v to float16")


class Block(NamedTuple):
    """The arguments of one launch. Tensors are (B, H, L, D), and every row sees a key."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    is_causal: bool
    scale: float
    empty: Tensor | None  # the rows that in truth see none: (B, H, Lq), each full or 1


class MaskedKernel(foreign.ForeignKernel):
    guards_own_gradients = True

    def __init__(self, name: str) -> None:
        self._opaque_packs = _OpaquePacks(name, self)

    @abstractmethod
    def launch(self, block: Block, with_lse: bool) -> tuple[Tensor, Tensor | None]:
        """`out` (B, H, Lq, Dv), and `lse` (B, H, Lq)."""

    def attend(self, call: Call) -> tuple[Tensor, Tensor | None]:
        if call.packing is not None and not has_readable_offsets(call):
            return self._opaque_packs.forward(call)
        return self.attend_in_parts(call)

    def bare(self, call: Call) -> Callable[[], object] | None:
        if call.packing is not None or foreign.is_empty(call):
            return None
        part, *others = parts(call)
        return None if others else functools.partial(self.launch, block_of(part), False)

    def attend_in_parts(self, call: Call) -> tuple[Tensor, Tensor | None]:
        outs, lses = [], []
        for part in parts(call):
            out, lse = self._attend_part(part)
            outs.append(out)
            lses.append(lse)
        out = outs[0] if len(outs) == 1 else torch.cat(outs, 1)
        lse = torch.cat([it for it in lses if it is not None], -1) if call.return_lse else None
        if call.packing is None:
            return out, lse
        return out[0], None if lse is None else lse[0]

    def _attend_part(self, part: "Part") -> tuple[Tensor, Tensor | None]:
        call = part.call
        if foreign.is_empty(call):
            return foreign.FOR_EMPTY_CALLS.forward(call)
        block = block_of(part)
        with without_autocast(call.q):
            out, lse = self.launch(block, call.return_lse or call.needs_gradients())
        if block.empty is not None:
            out = out.masked_fill(block.empty.unsqueeze(-1), 0.0)
            lse = None if lse is None else foreign.with_empty_rows(call, lse, block.empty)
        return out.transpose(1, 2).contiguous(), lse


def has_readable_offsets(call: Call) -> bool:
    """Not while tracing, nor on fake or meta tensors."""
    plain = type(call.q) is Tensor and not call.q.is_meta
    return plain and not torch.compiler.is_dynamo_compiling()


class Part(NamedTuple):
    """A dense call in which the first query stands at key `offset`."""

    call: Call
    offset: int


def parts(call: Call) -> Iterator[Part]:
    """Each sequence of a pack; and under a band, runs of queries with the keys in their reach."""
    if call.packing is None:
        yield from _runs(call)
        return
    queries, keys = (pairwise(offsets.tolist()) for offsets in call.packing[:2])
    for (first, end), (first_key, end_key) in zip(queries, keys, strict=True):
        k, v = (tensor[None, first_key:end_key] for tensor in (call.k, call.v))
        yield from _runs(call._replace(q=call.q[None, first:end], k=k, v=v, packing=None))


def _runs(call: Call) -> Iterator[Part]:
    call = packs.simplified(call)
    queries, keys = call.q.shape[1], call.k.shape[1]
    whole = Part(call, keys - queries)
    if torch.compiler.is_compiling() or queries <= _QUERIES_PER_BLOCK or not _writes_band(whole):
        yield whole
        return
    left, right = call.band()
    for first in range(0, queries, _QUERIES_PER_BLOCK):
        rows = slice(first, min(first + _QUERIES_PER_BLOCK, queries))
        start = 0 if left < 0 else max(0, whole.offset + first - left)
        columns = slice(start, keys if right < 0 else max(0, whole.offset + rows.stop + right))
        mask = call.mask
        if mask is not None:
            mask = mask.expand(-1, -1, queries, keys)[:, :, rows, columns]
        run = call._replace(
            q=call.q[:, rows],
            k=call.k[:, columns],
            v=call.v[:, columns],
            key_mask=None if call.key_mask is None else call.key_mask[:, columns],
            mask=mask,
        )
        yield Part(run, whole.offset + first - start)


def _writes_band(part: Part) -> bool:
    call = part.call
    if call.window_size != NO_WINDOW:
        return True
    if not call.causal or part.offset >= call.k.shape[1] - 1:
        return False
    return part.offset != 0 or call.key_mask is not None or call.mask is not None


def block_of(part: Part) -> Block:
    call = part.call
    k, v = call.k, call.v
    visible = None
    if call.key_mask is not None:
        k, v = (torch.where(call.key_mask[:, :, None, None], t, 0.0) for t in (k, v))
        visible = call.key_mask[:, None, None, :]
    if _writes_band(part):
        visible = _both(visible, _band(part))
    bias = None
    if call.mask is not None and call.mask.dtype == torch.bool:
        visible = _both(visible, call.mask)
    elif call.mask is not None:
        bias = call.mask.to(call.q.dtype)
        visible = _both(visible, bias != -torch.inf)
    empty = None
    if visible is not None:
        empty = ~visible.any(-1)
        hidden = call.q.new_zeros(empty.shape).masked_fill(~empty, -torch.inf).unsqueeze(-1)
        bias = torch.where(visible, 0.0 if bias is None else bias, hidden)
    is_causal = False
    if call.causal and bias is None and part.offset == 0:  # a branch settles a symbolic length
        is_causal = True
    q, k, v = (foreign.aligned(tensor).transpose(1, 2) for tensor in (call.q, k, v))
    return Block(q, k, v, bias, is_causal, call.scale(), empty)


def _band(part: Part) -> Tensor:
    q, k = part.call.q, part.call.k
    positions = torch.arange(q.shape[1], device=q.device)[:, None] + part.offset
    keys = torch.arange(k.shape[1], device=q.device)
    left, right = part.call.band()
    visible = keys >= positions - left if left >= 0 else None
    if right >= 0:
        visible = _both(visible, keys <= positions + right)
    assert visible is not None
    return visible[None, None]


def _both(first: Tensor | None, second: Tensor) -> Tensor:
    return second if first is None else first & second


def with_all_heads(block: Block) -> Block:
    """For a kernel without grouped queries."""
    group = block.q.shape[1] // block.k.shape[1]
    if group == 1:
        return block
    k, v = (tensor.repeat_interleave(group, 1) for tensor in (block.k, block.v))
    return block._replace(k=k, v=v)


def keeping_nan(block: Block) -> Block:
    """With no mask and fewer keys than a vector holds, the CPU kernel turns a NaN row to zeros."""
    queries, keys = block.q.shape[2], block.k.shape[2]
    if block.bias is not None or not block.q.is_cpu or keys >= _WIDEST_VECTOR:
        return block
    bias = block.q.new_zeros(1, 1, 1, keys)
    if block.is_causal:
        bias = block.q.new_full((1, 1, queries, keys), -torch.inf).triu(1)
    return block._replace(bias=bias, is_causal=False)


def padded_bias(block: Block) -> Tensor | None:
    """At full size, with rows that start on the boundaries which the GPU kernels demand."""
    if block.bias is None:
        return None
    keys = block.k.shape[2]
    rows = torch.nn.functional.pad(block.bias.expand(-1, -1, -1, keys), (0, 16 - keys % 16))
    return rows[..., :keys].expand(*block.q.shape[:3], keys)


class _OpaquePacks(OpaqueKernel):
    """The loop over a pack's sequences reads its offsets, which torch.compile cannot trace."""

    def __init__(self, name: str, kernel: MaskedKernel) -> None:
        super().__init__(name)
        self._kernel = kernel

    def compute(self, call: Call) -> tuple[Tensor, Tensor | None]:
        has_lse = Feature.LSE in self._kernel.capabilities.features
        q, k, v = (tensor.detach() for tensor in call[:3])
        out, lse = self._kernel.attend_in_parts(call._replace(q=q, k=k, v=v, return_lse=has_lse))
        return out.contiguous(), call.empty_lse().zero_() if lse is None else lse.contiguous()

    def backward(
        self, call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None = None
    ) -> Gradients:
        with torch.inference_mode(False), torch.enable_grad():
            q, k, v = (tensor.detach().requires_grad_() for tensor in call[:3])
            again, _ = self._kernel.attend_in_parts(call._replace(q=q, k=k, v=v, return_lse=False))
            dq, dk, dv = torch.autograd.grad(again, (q, k, v), d_out)
        return Gradients(dq.contiguous(), dk.contiguous(), dv.contiguous())
