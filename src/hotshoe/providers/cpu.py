"""`cpu`: hotshoe's own kernel. The C++ is in csrc/ and knows nothing of torch."""

import functools
import importlib
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from hotshoe import _torch
from hotshoe.core.blocks import BlockMap
from hotshoe.core.call import Call, Forward, Gradients, Result
from hotshoe.core.capabilities import Capabilities
from hotshoe.core.environment import forced_isa
from hotshoe.core.errors import InputError, Reason, UnavailableError
from hotshoe.core.host import Host
from hotshoe.core.options import features
from hotshoe.core.request import Hints, Request
from hotshoe.providers.base import Provider
from hotshoe.providers.gradients import sink_gradient
from hotshoe.providers.opaque import OpaqueKernel

CAPABILITIES = Capabilities(
    devices=("cpu",),
    dtypes=("bfloat16", "float16", "float32"),
    features=features(
        "packed gqa value_dim causal window softcap sinks key_mask bool_mask "
        "float_mask nonpositive_scale lse deterministic gradients sink_gradients "
        "mask_gradients external_backward dropout alibi paged block_mask"
    ),
    max_head_dim=1024,
)
_EXTENSION = "hotshoe._cpu"
_FASTER_THAN_TORCH = ("avx512bf16", "avx512", "avx2")  # docs/performance.md has the timings
# torch's flash kernel serves these in one launch, and with AMX it is then faster in bfloat16.
_NATIVE_TO_TORCH = features("gqa causal key_mask bool_mask float_mask lse deterministic gradients")
_HUGE_PAGE = 2 << 20
_LARGEST_REPEAT = 1024  # batch size. A repeat keeps a few numbers for each item
_REBUILD = (
    "install GCC 11 or Clang 14 or newer, then reinstall hotshoe from its source with "
    "`pip install --force-reinstall --no-deps --no-cache-dir .`"
)


class CpuKernel(OpaqueKernel):
    capabilities = CAPABILITIES
    name = "cpu"
    may_round = False  # to 8 bits

    def __init__(self, isa: str) -> None:
        super().__init__(self.name)
        self.build = isa
        extension = _extension()
        self.native = extension.Kernel(isa)
        self._call_type, self._native_repeat = extension.Call, extension.Repeat

    def _native_call(self, call: Call) -> Any:
        native = self._call_type(*_arguments(call))
        if call.block_mask is not None:
            native.set_blocks(_array("block_mask", call.block_mask.visible), *call.block_mask.size)
        if self.may_round:
            native.allow_rounding()
        return native

    def compute(self, call: Call) -> Result:
        out = call.empty_out()
        lse = call.empty_lse() if call.return_lse else None
        for part, (own_out, own_lse) in _parts(call, (out, 2), (lse, 1)):
            self.native.forward(
                self._native_call(part),
                to_dlpack(own_out),
                None if own_lse is None else to_dlpack(own_lse),
                torch.get_num_threads(),  # OpenMP's own count follows torch only in the main thread
            )
        return out, lse

    def repeater(self, call: Call) -> Forward:
        """Check the shapes once, and hand later calls to the kernel by their addresses alone."""
        is_simple = call.packing is call.sinks is call.alibi_slopes is None and not call.dropout_p
        is_simple = is_simple and call.block_mask is None and len(call.q) <= _LARGEST_REPEAT
        if not is_simple or any(it.stride(-1) != 1 for it in call[:3]):
            return self.compute
        inputs = [
            (slot, Call._fields.index(name), it.itemsize, _reach(it) * it.itemsize)
            for slot, name in enumerate(("q", "k", "v", "key_mask", "mask"))
            if (it := getattr(call, name)) is not None
        ]
        if _addresses(call, inputs) is None:
            return self.compute
        out, lse = call.empty_out(), call.empty_lse() if call.return_lse else None
        results = to_dlpack(out), None if lse is None else to_dlpack(lse)
        repeat = self._native_repeat(self.native, self._native_call(call), *results).run
        shape, strides, dtype = tuple(out.shape), out.stride(), out.dtype
        empty, has_lse = _torch.empty_strided_cpu, call.return_lse

        def compute(call: Call) -> Result:
            if (addresses := _addresses(call, inputs)) is None:
                return self.compute(call)
            q, k, v, key_mask, mask = addresses
            out = empty(shape, strides, dtype)
            lse = call.empty_lse() if has_lse else None
            lse_address = 0 if lse is None else lse.data_ptr()
            repeat(q, k, v, key_mask, mask, out.data_ptr(), lse_address, torch.get_num_threads())
            return out, lse

        return compute

    def backward(
        self, call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None = None
    ) -> Gradients:
        for_mask = call.mask is not None and call.mask.requires_grad
        return self._gradients(call, out, lse, d_out, d_lse, for_mask, has_all_keys=False)

    def backward_for_op(
        self, call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor, for_mask: bool
    ) -> Gradients:
        return self._gradients(call, out, lse, d_out, d_lse, for_mask, has_all_keys=True)

    def _gradients(
        self,
        call: Call,
        out: Tensor,
        lse: Tensor,
        d_out: Tensor,
        d_lse: Tensor | None,
        for_mask: bool,
        has_all_keys: bool,
    ) -> Gradients:
        dtype = call.q.dtype
        dq = call.q.new_empty(call.q.shape)
        dk, dv = (_empty(t.shape, torch.float32).zero_() for t in (call.k, call.v))
        d_mask = call.mask.new_zeros(call.mask.shape, dtype=torch.float32) if for_mask else None
        delta = call.empty_lse().zero_()  # the kernel adds sum(out * d_out)
        if d_lse is not None:
            delta -= d_lse.detach()
        if for_mask and has_all_keys and dtype != torch.float32:
            delta += ((self.unrounded_out(call) - out) * d_out).sum(-1).mT.detach()
        by_head = (
            (out.to(dtype), 2),
            (lse, 1),
            (d_out.to(dtype), 2),
            (delta, 1),
            (dq, 2),
            (d_mask, 1),
        )
        for part, (own_out, own_lse, own_d_out, *sums, own_d_mask) in _parts(call, *by_head):
            self.native.backward(
                self._native_call(part),
                _array("out", own_out, is_rows=True),
                _array("lse", own_lse),
                _array("d_out", own_d_out, is_rows=True),
                *map(to_dlpack, (*sums, dk, dv)),
                None if own_d_mask is None else to_dlpack(own_d_mask),
                has_all_keys,
                torch.get_num_threads(),
            )
        d_sinks = None if call.sinks is None else sink_gradient(call.sinks, lse, delta)
        d_mask = None if d_mask is None else d_mask.to(call.mask.dtype)
        dk, dv = (it if it.dtype == dtype else _empty(it.shape, dtype).copy_(it) for it in (dk, dv))
        return Gradients(dq, dk, dv, d_sinks, d_mask)

    def is_fast(self, request: Request, host: Host, hints: Hints) -> bool:
        if forced_isa() is not None:
            return True
        # This kernel does not use AMX. That costs nothing in decoding, which is bound by memory.
        wants_amx = host.amx and request.dtype == "bfloat16" and not hints.few_queries
        may_need_lse_gradient = request.return_lse and request.gradients  # torch's has none
        suits_torch = request.features <= _NATIVE_TO_TORCH and not may_need_lse_gradient
        loses_to_amx = wants_amx and suits_torch
        return self.build in _FASTER_THAN_TORCH and not loses_to_amx


def _empty(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Faults on small pages would take a tenth of a sparse backward pass."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if tensor.nbytes >= _HUGE_PAGE:
        _extension().prefer_huge_pages(to_dlpack(tensor))
    return tensor


def _parts(call: Call, *tensors: tuple[Tensor | None, int]) -> list[tuple[Call, list[Any]]]:
    """The call, and tensors of it that are each given with their axis of query heads.

    The kernel computes a group's heads together, so it would visit the blocks of them all. Where
    their maps differ, each part takes one head of every group.
    """
    blocks = call.block_mask
    if blocks is None or call.q.shape[2] == call.k.shape[2] or _shares_map(blocks):
        return [(call, [tensor for tensor, _ in tensors])]
    group, seed = call.q.shape[2] // call.k.shape[2], call.with_seed().seed

    def own(tensor: Tensor | None, axis: int, member: int) -> Any:
        if tensor is None or tensor.shape[axis] == 1:
            return tensor
        return tensor[(slice(None),) * axis + (slice(member, None, group),)]

    def part(member: int) -> Call:
        axes = dict(q=2, mask=1, sinks=0, alibi_slopes=1)
        return call._replace(
            **{name: own(getattr(call, name), axis, member) for name, axis in axes.items()},
            block_mask=blocks._replace(visible=own(blocks.visible, 1, member)),
            seed=None if seed is None else seed ^ member,
        )

    return [(part(n), [own(*it, n) for it in tensors]) for n in range(group)]


def _shares_map(blocks: BlockMap) -> bool:
    return blocks.visible.shape[1] == 1 or blocks.visible.stride(1) == 0


def _arguments(call: Call) -> tuple[object, ...]:
    packing, sinks, seed = call.packing, call.sinks, call.with_seed().seed
    keys = None if packing is None else packing.k
    optional = {
        "cu_seqlens_q": None if packing is None else packing.q.offsets,
        "cu_seqlens_k": None if keys is None or call.is_paged() else keys.offsets,
        "key_mask": call.key_mask,
        "mask": call.mask,
        "sinks": None if sinks is None else sinks.float(),
        "alibi_slopes": call.alibi_slopes,
        "block_table": None if keys is None else keys.pages,
        "seqlens_k": None if keys is None else keys.used,
    }
    return (
        _array("q", call.q, is_rows=True),
        _array("k", call.k, is_rows=True),
        _array("v", call.v, is_rows=True),
        *(None if it is None else _array(name, it) for name, it in optional.items()),
        call.scale(),
        *call.band(),
        call.softcap,
        call.dropout_p,
        0 if seed is None else int(seed),
    )


def _array(name: str, tensor: Tensor, is_rows: bool = False) -> object:
    """The tensor for the C++ kernel. It is copied only if a head's elements are not adjacent."""
    if _torch.is_zero_tensor(tensor):  # it has no memory
        tensor = tensor.clone()
    is_contiguous, offset = tensor.is_contiguous(), tensor.storage_offset()
    span = tensor.nbytes if is_contiguous else _reach(tensor) * tensor.itemsize
    needed = offset * tensor.itemsize + span if offset else span
    held = tensor.untyped_storage().nbytes()
    if span and needed > held:  # sharding libraries shrink storage, and torch does not check
        raise InputError(
            f"{name} needs {needed} bytes, and its storage holds {held}: was it freed?"
        )
    if tensor.is_neg() or (is_rows and not is_contiguous and tensor.stride()[-1] != 1):
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return to_dlpack(tensor)


def _addresses(call: Call, inputs: Sequence[tuple[int, int, int, int]]) -> list[int] | None:
    """Where a repeat's inputs start, or None if one of them needs `_array`'s care.

    Each input is its slot among the addresses, its field, its element's bytes and all its bytes.
    """
    found = [0, 0, 0, 0, 0]
    for slot, field, itemsize, span in inputs:
        tensor = call[field]
        found[slot] = address = tensor.data_ptr()
        if not address or tensor.is_neg():
            return None
        if tensor.storage_offset() * itemsize + span > tensor.untyped_storage().nbytes():
            return None
    return found


def _reach(tensor: Tensor) -> int:
    """How many elements lie between a view's first and its last, both included."""
    strides = tensor.stride()
    return sum(map(operator.mul, tensor.shape, strides)) - sum(strides) + 1


def _extension() -> Any:
    try:
        return importlib.import_module(_EXTENSION)
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == _EXTENSION:
            message = "the kernel was not built: the install found no C++ compiler"
            reason = Reason("not-built", message, _REBUILD)
        else:
            reason = Reason("import-failed", f"the kernel will not load: {error}", _REBUILD)
        raise UnavailableError("hotshoe's CPU kernel is unavailable", [reason]) from error


def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that this processor runs, best first."""
    return tuple(_extension().instruction_sets())


def instruction_set() -> str:
    """The best one, or the one that is forced."""
    available, forced = instruction_sets(), forced_isa()
    isa = available[0] if forced is None else forced.lower()
    if isa not in available:
        reason = Reason(
            "cpu-isa-unsupported",
            f"HOTSHOE_CPU_ISA is {forced!r}, and this processor runs {', '.join(available)}",
            "unset HOTSHOE_CPU_ISA, or set it to one of those",
        )
        raise UnavailableError("hotshoe's CPU kernel is unavailable", [reason])
    return isa


def load() -> CpuKernel:
    return _kernel_for(instruction_set())


_kernel_for = functools.cache(CpuKernel)

PROVIDER = Provider("cpu", CAPABILITIES, load, embedded=True)
