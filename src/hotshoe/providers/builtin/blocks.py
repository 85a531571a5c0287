"""From a call to the arguments of kernels shaped like SDPA, which take a mask for most options."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hotshoe.core import modes, visibility
from hotshoe.core.call import Call
from hotshoe.core.errors import Reason, UnsupportedError
from hotshoe.core.options import NO_WINDOW
from hotshoe.core.padding import Spans
from hotshoe.providers import foreign
from hotshoe.providers.flash import packs

# A band that has to be written out as a mask covers this many queries at a time.
_QUERIES_PER_BLOCK = 1024
_WIDEST_VECTOR = 16  # float32 lanes
READS_OFFSETS = Reason(
    "unsupported-capture",
    "this kernel takes one sequence at a time, so it reads the offsets on the host",
    "name a provider that takes packs: torch-flash, torch-flex, a FlashAttention",
)


class Masking(NamedTuple):
    """How one launch hides keys."""

    bias: Tensor | None  # (B, H, Lq, Lk), each full or 1
    is_causal: bool  # aligned at the top left, as in SDPA
    empty: Tensor | None = None  # the rows whose results need mending, since they see no key


class Block(NamedTuple):
    """The arguments of one launch. Tensors are (B, H, L, D)."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    is_causal: bool
    scale: float
    dropout_p: float = 0.0


class Part(NamedTuple):
    """A dense call in which the first query stands at key `offset`."""

    call: Call
    offset: int


def parts(call: Call) -> Iterator[Part]:
    """Split a call into launches: by sequence, and under a band by runs of queries."""
    if call.packing is None:
        yield from _runs(call)
        return
    if modes.is_capturing(call.q):
        raise UnsupportedError("this pack cannot go into a CUDA graph", [READS_OFFSETS])
    for sequence in call.sequences():
        yield from _runs(sequence)


def _runs(call: Call) -> Iterator[Part]:
    call = packs.simplified(call)
    queries, keys = call.q.shape[1], call.k.shape[1]
    whole = Part(call, keys - queries)
    if torch.compiler.is_compiling() or queries <= _QUERIES_PER_BLOCK or not writes_band(whole):
        yield whole
        return
    left, right = call.band()
    q_runs, k_runs, v_runs = (tensor.split(_QUERIES_PER_BLOCK, 1) for tensor in call[:3])
    for first, q in zip(range(0, queries, _QUERIES_PER_BLOCK), q_runs, strict=True):
        rows = slice(first, first + q.shape[1])
        start = 0 if left < 0 else max(0, whole.offset + first - left)
        columns = slice(start, keys if right < 0 else max(0, whole.offset + rows.stop + right))
        k, v = _tokens(call.k, k_runs, columns), _tokens(call.v, v_runs, columns)
        run = call.sliced(rows, columns)._replace(q=q, k=k, v=v)
        yield Part(run, whole.offset + first - start)


def _tokens(whole: Tensor, runs: Sequence[Tensor], span: slice) -> Tensor:
    """`whole[:, span]`. With gradients it is cut from `runs`, to keep the backward pass linear."""
    if not (whole.requires_grad and torch.is_grad_enabled()) or span.start == 0:
        return whole[:, span]
    first, skipped = divmod(span.start, _QUERIES_PER_BLOCK)
    covering = runs[first : span.stop // _QUERIES_PER_BLOCK + 1]
    return torch.cat(tuple(covering), 1)[:, skipped : skipped + span.stop - span.start]


def writes_band(part: Part) -> bool:
    """Whether the band has to go into the mask, since `is_causal` cannot express it."""
    call = part.call
    if call.window_size != NO_WINDOW:
        return True
    if not call.causal or part.offset >= call.k.shape[1] - 1:
        return False
    return part.offset != 0 or call.key_mask is not None or call.mask is not None


def masking_of(part: Part) -> Masking:
    call, bias = part.call, None
    in_mask = call._replace(causal=False) if call.causal and not writes_band(part) else call
    if call.mask is not None and call.mask.dtype != torch.bool:
        bias, in_mask = call.mask.to(call.q.dtype), in_mask._replace(mask=None)
    if (visible := visibility.visible(in_mask, first=part.offset)) is not None:
        bias = torch.where(visible, call.q.new_zeros(()) if bias is None else bias, -torch.inf)
    if call.causal and bias is None and part.offset == 0:  # a branch settles a symbolic length
        return Masking(None, True)
    return Masking(bias, False)


def may_have_empty_rows(part: Part, spans: Spans | None) -> bool:
    """False if the host knows that every query sees a key."""
    call = part.call
    spans = [(0, call.k.shape[1])] if call.key_mask is None else spans
    if spans is None or call.mask is not None or torch.compiler.is_compiling():
        return True
    (left, right), last = call.band(), part.offset + call.q.shape[1] - 1
    return any(
        start == end or 0 <= right < start - part.offset or 0 <= left <= last - end
        for start, end in spans
    )


def block_of(call: Call, masking: Masking) -> Block:
    q, k, v = (foreign.aligned(tensor).transpose(1, 2) for tensor in call[:3])
    return Block(q, k, v, masking.bias, masking.is_causal, call.scale(), call.dropout_p)


def ungrouped(block: Block) -> Block:
    """For a kernel without grouped queries. Reshape its results to the first block's rows."""
    batch, heads, queries, size = block.q.shape
    kv_heads, bias = block.k.shape[1], block.bias
    if heads == kv_heads:
        return block
    if queries == 1 and not block.is_causal:  # a group's heads become rows, and nothing is copied
        if bias is not None and bias.shape[1] != 1:
            bias = bias.reshape(bias.shape[0], kv_heads, -1, bias.shape[3])
        return block._replace(q=block.q.reshape(batch, kv_heads, -1, size), bias=bias)
    k, v = (tensor.repeat_interleave(heads // kv_heads, 1) for tensor in (block.k, block.v))
    return block._replace(k=k, v=v)


def keeping_nan(masking: Masking, call: Call) -> Masking:
    """Add a mask if there are few keys. Without one, torch's CPU kernel turns NaN into zeros."""
    queries, keys = call.q.shape[1], call.k.shape[1]
    if masking.bias is not None or keys >= _WIDEST_VECTOR:
        return masking
    if masking.is_causal:
        return Masking(call.q.new_full((1, 1, queries, keys), -torch.inf).triu(1), False)
    return Masking(call.q.new_zeros(1, 1, 1, keys), False)


def aligned_bias(bias: Tensor, keys: int) -> Tensor:
    """The bias with its rows aligned as the GPU kernels demand."""
    if not torch.compiler.is_compiling() and bias.shape[-1] == keys and bias.stride(-1) == 1:
        steps = bias.storage_offset(), *bias.stride()[:-1]
        if all(step % 8 == 0 for step in steps):
            return bias
    rows = torch.nn.functional.pad(bias.expand(-1, -1, -1, keys), (0, 16 - keys % 16))
    return rows[..., :keys]


def full_bias(block: Block) -> Tensor | None:
    """The bias as a view of full size, since the GPU kernels do not broadcast it."""
    return None if block.bias is None else block.bias.expand(*block.q.shape[:3], block.k.shape[2])
