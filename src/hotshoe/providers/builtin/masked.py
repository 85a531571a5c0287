"""Kernels shaped like SDPA: heads first, top-left causality, and a mask for everything else."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from hotshoe.core import modes, visibility
from hotshoe.core.call import Call, Result
from hotshoe.core.capabilities import unsupported
from hotshoe.core.errors import Reason, UnsupportedError
from hotshoe.core.host import Host
from hotshoe.core.modes import without_autocast
from hotshoe.core.options import ANOTHER_PROVIDER, NO_WINDOW
from hotshoe.core.request import Request
from hotshoe.providers import foreign
from hotshoe.providers.flash import packs
from hotshoe.providers.gradients import refuse_second_order

# A band that has to be written out as a mask covers this many queries at a time.
_QUERIES_PER_BLOCK = 1024
_WIDEST_VECTOR = 16  # float32 lanes
_READS_OFFSETS = Reason(
    "unsupported-capture",
    "this kernel takes one sequence at a time, so it reads the offsets on the host",
    "name a provider that takes packs: torch-flash, torch-flex, a FlashAttention",
)


def exact_mask(request: Request, host: Host) -> Iterator[Reason]:
    """These kernels take an additive mask in q's dtype, and it must not be rounded to that."""
    mask, dtype = request.mask, request.dtype
    widens = dtype == "float64" or (dtype == "float32" and mask != "float64")
    if mask not in (None, "bool", dtype) and not widens:
        message = f"mask is {mask}, and this provider would round it to q's {dtype}"
        yield Reason("unsupported-mask-dtype", message, f"cast the mask, or {ANOTHER_PROVIDER}")


def repeatable_backward(request: Request, host: Host) -> Iterator[Reason]:
    """On an accelerator, only torch's global switch makes these backward passes deterministic."""
    trains = request.gradients or request.external_backward
    on_request_alone = request.deterministic and not request.deterministic_algorithms
    if on_request_alone and trains and request.device_type != "cpu":
        reason = unsupported("deterministic", request, f"with gradients on {request.device_type}")
        fix = f"call torch.use_deterministic_algorithms(True), or {ANOTHER_PROVIDER}"
        yield replace(reason, fix=fix)


def bfloat16_from_ampere(request: Request, host: Host) -> Iterator[Reason]:
    if request.dtype == "bfloat16" and host.capability is not None and host.capability < (8, 0):
        message = "q is bfloat16, which this provider takes from compute capability 8.0"
        yield Reason("unsupported-dtype", message, "cast q, k and v to float16")


def reads_hidden_scores(request: Request) -> bool:
    """Whether these kernels would compute hidden scores, where `torch-flex` skips them."""
    return request.mask is not None or request.window_size != NO_WINDOW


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

    @abstractmethod
    def launch(self, block: Block, with_lse: bool) -> Result:
        """Run the kernel once. Return `out` (B, H, Lq, Dv), and `lse` (B, H, Lq)."""

    def needs_op(self, call: Call) -> bool:
        """The loop over a pack's sequences reads its offsets, which cannot be traced."""
        return super().needs_op(call) or (call.packing is not None and not modes.has_values(call.q))

    def bare_call(self, call: Call) -> Callable[[], object] | None:
        if call.packing is not None or foreign.is_empty(call):
            return None
        part, *others = parts(call)
        return None if others else functools.partial(self.launch, block_of(part), False)

    def attend(self, call: Call) -> Result:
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

    def _attend_part(self, part: "Part") -> Result:
        call = part.call
        if foreign.is_empty(call):
            return foreign.FOR_EMPTY_CALLS.forward(call)
        block = block_of(part)
        with without_autocast(call.q):
            out, lse = self.launch(block, call.return_lse or call.needs_gradients())
        guard_derivatives(out)
        if block.empty is not None:
            out = out.masked_fill(block.empty.unsqueeze(-1), 0.0)
            lse = None if lse is None else foreign.with_empty_rows(call, lse, block.empty)
        return out.transpose(1, 2).contiguous(), lse


def guard_derivatives(out: Tensor) -> None:
    """torch's fused kernels have first derivatives only. Its `math` kernel has them all."""
    if torch.compiler.is_compiling() or (node := out.grad_fn) is None:
        return
    if node.name().startswith("Slice"):  # SDPA pads the head size for some
        node = node.next_functions[0][0] or node
    if "Attention" in node.name():
        refuse_second_order(node)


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
        raise UnsupportedError("this pack cannot go into a CUDA graph", [_READS_OFFSETS])
    for sequence in call.sequences():
        yield from _runs(sequence)


def _runs(call: Call) -> Iterator[Part]:
    call = packs.simplified(call)
    queries, keys = call.q.shape[1], call.k.shape[1]
    whole = Part(call, keys - queries)
    if torch.compiler.is_compiling() or queries <= _QUERIES_PER_BLOCK or not _writes_band(whole):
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


def _writes_band(part: Part) -> bool:
    """Whether the band has to go into the mask, since `is_causal` cannot express it."""
    call = part.call
    if call.window_size != NO_WINDOW:
        return True
    if not call.causal or part.offset >= call.k.shape[1] - 1:
        return False
    return part.offset != 0 or call.key_mask is not None or call.mask is not None


def block_of(part: Part) -> Block:
    call = part.call
    k, v = call.k, call.v
    if call.key_mask is not None:
        k, v = (torch.where(call.key_mask[:, :, None, None], t, 0.0) for t in (k, v))
    in_mask = call._replace(causal=False) if call.causal and not _writes_band(part) else call
    visible = visibility.visible(in_mask, first=part.offset)
    bias = (
        None if call.mask is None or call.mask.dtype == torch.bool else call.mask.to(call.q.dtype)
    )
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


def with_all_heads(block: Block) -> Block:
    """Repeat K and V, for a kernel without grouped queries."""
    group = block.q.shape[1] // block.k.shape[1]
    if group == 1:
        return block
    k, v = (tensor.repeat_interleave(group, 1) for tensor in (block.k, block.v))
    return block._replace(k=k, v=v)


def keeping_nan(block: Block) -> Block:
    """Add a mask if there are few keys. Without one, torch's CPU kernel turns NaN into zeros."""
    queries, keys = block.q.shape[2], block.k.shape[2]
    if block.bias is not None or not block.q.is_cpu or keys >= _WIDEST_VECTOR:
        return block
    bias = block.q.new_zeros(1, 1, 1, keys)
    if block.is_causal:
        bias = block.q.new_full((1, 1, queries, keys), -torch.inf).triu(1)  # SDPA's `is_causal`
    return block._replace(bias=bias, is_causal=False)


def padded_bias(block: Block) -> Tensor | None:
    """The bias at full size, with its rows aligned as the GPU kernels demand."""
    if block.bias is None:
        return None
    keys = block.k.shape[2]
    rows = torch.nn.functional.pad(block.bias.expand(-1, -1, -1, keys), (0, 16 - keys % 16))
    return rows[..., :keys].expand(*block.q.shape[:3], keys)
