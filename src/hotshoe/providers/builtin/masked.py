"""Kernels shaped like SDPA: heads first, top-left causality, and a mask for everything else."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from hotshoe.core import modes
from hotshoe.core.call import Call, Forward, Result
from hotshoe.core.capabilities import unsupported
from hotshoe.core.errors import Reason
from hotshoe.core.host import Host
from hotshoe.core.modes import without_autocast
from hotshoe.core.options import ANOTHER_PROVIDER, NO_WINDOW
from hotshoe.core.padding import Spans
from hotshoe.core.request import Request
from hotshoe.providers import foreign
from hotshoe.providers.builtin import blocks
from hotshoe.providers.builtin.blocks import Block, Masking, Part
from hotshoe.providers.gradients import refuse_second_order

_LARGEST_KEPT_MASK = 2**14  # elements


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
    """Whether these kernels would compute the scores outside a window, which `torch-flex` skips.

    A call with `mask` stays with them, as in stock SDPA, since flex would have to compile for it.
    """
    return request.mask is None and request.window_size != NO_WINDOW


class MaskedKernel(foreign.ForeignKernel):
    guards_own_gradients = True

    @abstractmethod
    def launch(self, block: Block, with_lse: bool) -> Result:
        """Run the kernel once. Return `out` (B, H, Lq, Dv), and `lse` (B, H, Lq)."""

    def fitted(self, masking: Masking, call: Call) -> Masking:
        """The masking in the form that `launch` needs."""
        if masking.bias is None:
            return masking
        return masking._replace(bias=blocks.aligned_bias(masking.bias, call.k.shape[1]))

    def zeroes_empty_rows(self, call: Call) -> bool:
        """Whether a row that the bias hides whole gets zeros, and zero gradients."""
        return False

    def needs_op(self, call: Call) -> bool:
        """The loop over a pack's sequences reads its offsets, which cannot be traced."""
        return super().needs_op(call) or (call.packing is not None and not modes.has_values(call.q))

    def bare_call(self, call: Call, spans: Spans | None = None) -> Callable[[], object] | None:
        if call.packing is not None or foreign.is_empty(call):
            return None
        part, *others = blocks.parts(call)
        return None if others else functools.partial(self.launch, self.block_of(part), False)

    def block_of(self, part: Part) -> Block:
        return blocks.block_of(part.call, self._masking(part, None))

    def plan(self, call: Call, spans: Spans | None) -> Forward:
        if not _keeps_masking(call, spans):
            return functools.partial(self._attend, None)
        parts = list(blocks.parts(call))
        maskings = [self._masking(it, spans if len(parts) == 1 else None) for it in parts]
        if len(parts) > 1 or call.key_mask is not None:
            return functools.partial(self._attend, maskings)
        return functools.partial(self._attend_part, maskings[0])

    def _masking(self, part: Part, spans: Spans | None) -> Masking:
        call = part.call
        if foreign.is_empty(call):
            return Masking(None, False)
        bias, is_causal, empty = blocks.masking_of(part)
        is_zeroed = self.zeroes_empty_rows(call) and not torch.compiler.is_compiling()
        needs_mending = call.return_lse or not is_zeroed
        if bias is not None and needs_mending and blocks.may_have_empty_rows(part, spans):
            empty = bias.detach().amax(-1) == -torch.inf
            if not is_zeroed and call.needs_gradients():  # or their NaN would reach dk and dv
                bias = bias.masked_fill(empty.unsqueeze(-1), 0.0)
        return self.fitted(Masking(bias, is_causal, empty), call)

    def _attend(self, maskings: Sequence[Masking] | None, call: Call) -> Result:
        call = foreign.without_hidden_nan(call)
        outs, lses = [], []
        for n, part in enumerate(blocks.parts(call)):
            masking = self._masking(part, None) if maskings is None else maskings[n]
            out, lse = self._attend_part(masking, part.call)
            outs.append(out)
            lses.append(lse)
        out = outs[0] if len(outs) == 1 else torch.cat(outs, 1)
        if call.return_lse and len(lses) > 1:
            lse = torch.cat([it for it in lses if it is not None], -1)
        if call.packing is None:
            return out, lse
        return out[0], None if lse is None else lse[0]

    def _attend_part(self, masking: Masking, call: Call) -> Result:
        if foreign.is_empty(call):
            return foreign.FOR_EMPTY_CALLS.forward(call)
        block = blocks.block_of(call, masking)
        with without_autocast(call.q):
            out, lse = self.launch(block, call.return_lse or call.needs_gradients())
        guard_derivatives(out)
        rows = block.q.shape[:3]
        if out.shape[1] != rows[1]:  # `ungrouped` has made heads into rows
            out = out.reshape(*rows, out.shape[3])
        lse = lse.reshape(rows) if call.return_lse and lse is not None else None
        out = out.transpose(1, 2)
        if masking.empty is not None:
            out = out.masked_fill(masking.empty.transpose(1, 2).unsqueeze(-1), 0.0)
            lse = None if lse is None else foreign.with_empty_rows(call, lse, masking.empty)
        return out.contiguous(), None if lse is None else lse.contiguous()


def _keeps_masking(call: Call, spans: Spans | None) -> bool:
    """Whether later calls have the same masking. One with `spans` ends with its forward pass."""
    if call.packing is not None or call.mask is not None or torch.compiler.is_compiling():
        return False
    if call.key_mask is not None:
        return spans is not None
    queries, keys = call.longest()
    return queries * keys <= _LARGEST_KEPT_MASK or not blocks.writes_band(
        Part(call, keys - queries)
    )


def guard_derivatives(out: Tensor) -> None:
    """torch's fused kernels have first derivatives only. Its `math` kernel has them all."""
    if torch.compiler.is_compiling() or (node := out.grad_fn) is None:
        return
    if node.name().startswith("Slice"):  # SDPA pads the head size for some
        node = node.next_functions[0][0] or node
    if "Attention" in node.name():
        refuse_second_order(node)
