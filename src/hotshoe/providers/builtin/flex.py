"""`torch-flex`: FlexAttention, which torch compiles for each kind of call."""

import functools
import itertools
import os
import shutil
import types
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotshoe import _torch
from hotshoe.core import visibility
from hotshoe.core.blocks import Size
from hotshoe.core.call import Call, Forward, Result
from hotshoe.core.capabilities import Capabilities, not_with, unsupported
from hotshoe.core.errors import Reason
from hotshoe.core.host import Host
from hotshoe.core.modes import without_autocast
from hotshoe.core.options import ANOTHER_PROVIDER, features
from hotshoe.core.padding import Spans
from hotshoe.core.request import Hints, Request
from hotshoe.providers import block_lists, foreign
from hotshoe.providers.base import Provider
from hotshoe.providers.block_lists import Lists
from hotshoe.providers.builtin.masked import bfloat16_from_ampere, reads_hidden_scores
from hotshoe.providers.builtin.sdpa import SdpaKernel
from hotshoe.providers.flash.dialect import HALVES

_RECOMPILATIONS = 64  # torch specialises on lengths of 1, on short queries and on whole blocks
_serial_numbers = itertools.count()
_TILE = 128  # every GPU kernel's tiles divide this
# `BlockMask`'s names for the fields of `Lists`, by query and then by key.
_LIST_NAMES = (
    ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"),
    ("q_num_blocks", "q_indices", "full_q_num_blocks", "full_q_indices"),
)


class _Sparsity(NamedTuple):
    """A block mask, twice. Compiled kernels follow the lists, and uncompiled flex only the map."""

    visible: Tensor
    size: Size
    tile: Size
    lists: tuple[Lists, Lists | None]


def _by_device(request: Request, host: Host) -> Iterator[Reason]:
    if request.device_type == "cpu":
        # The sinks are added through the LSE, and torch's CPU template returns none.
        for feature in sorted(request.features & {"lse", "sinks", "gradients"}):
            yield unsupported(feature, request, "on a CPU")
        if shutil.which(os.environ.get("CXX", "g++")) is None:
            message = "torch compiles this provider at first use, and finds no C++ compiler"
            yield Reason("not-installed", message, "install g++")
        return
    if min(request.head_dim, request.value_dim) < 16:
        message = f"q and v have head sizes {request.head_dim} and {request.value_dim}, below 16"
        yield Reason("unsupported-head-dim", message, ANOTHER_PROVIDER)
    yield from bfloat16_from_ampere(request, host)


def _has_triton(request: Request, host: Host) -> Iterator[Reason]:
    if request.device_type in ("cuda", "xpu") and find_spec("triton") is None:
        yield Reason(
            "not-installed", "torch compiles this provider with Triton", "`pip install triton`"
        )


CAPABILITIES = Capabilities(
    devices=("cuda", "xpu", "cpu"),
    dtypes=(*HALVES, "float32"),
    features=features(
        "packed gqa value_dim causal window softcap sinks key_mask bool_mask "
        "float_mask nonpositive_scale lse deterministic gradients sink_gradients "
        "mask_gradients block_mask"
    ),
    max_head_dim=256,
    # A mask's gradient is summed with atomic additions.
    rules=(_by_device, not_with("mask_gradients", "deterministic")),
    nvidia=("7.0+",),
)


class FlexKernel(foreign.ForeignKernel):
    build = f"torch {torch.__version__}, flex_attention"
    capabilities = CAPABILITIES.with_rules(_has_triton)
    lse_gradient = True
    routes_by_length = False

    def is_fast(self, request: Request, host: Host, hints: Hints) -> bool:
        """It compiles for many seconds, so `auto` leaves to SDPA's kernels what they do well."""
        suits_sdpa = request.features <= SdpaKernel.capabilities.features
        return request.packed or not suits_sdpa or reads_hidden_scores(request)

    def plan(self, call: Call, spans: Spans | None) -> Forward:
        return self._attend

    def _attend(self, call: Call) -> Result:
        call = foreign.without_hidden_nan(call)
        q, k, v = (foreign.aligned(t if call.packing is None else t[None]) for t in call[:3])
        mask = call.mask
        if not call.needs_gradients():  # torch looks at requires_grad, even under no_grad
            q, k, v = q.detach(), k.detach(), v.detach()
            mask = None if mask is None else mask.detach()
        with_lse = call.return_lse or call.sinks is not None
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        *tables, blocks = _tables(call._replace(mask=mask))
        sparsity = None if blocks is None else _sparsity(call, blocks)
        run: Callable[..., Result] = _flex
        if not torch.compiler.is_dynamo_compiling():
            run = _compiled_for(call.request(), torch.get_num_threads())
        with without_autocast(q):
            out, lse = run(q, k, v, *tables, sparsity, call.scale(), call.softcap, with_lse)
        if call.sinks is not None and lse is not None:
            out, lse = _with_sinks(out, lse, call.sinks)
        out, lse = out.transpose(1, 2).contiguous(), lse if call.return_lse else None
        if call.packing is None:
            return out, lse
        return out[0], None if lse is None else lse[0]


def _tables(call: Call) -> list[Tensor | None]:
    """What the mask functions look up: `_key_range`, `key_mask`, `mask` and the block map."""
    batch = call.q.shape[0] if call.packing is None else 1
    queries, heads, keys = call.q.shape[-3], call.q.shape[-2], call.k.shape[-3]
    tables = [*_key_range(call), call.key_mask, call.mask]
    blocks, size = call.block_mask or (None, (1, 1))
    if not call.q.is_cpu or torch.compiler.is_dynamo_compiling():
        mask = None if call.mask is None else call.mask.expand(batch, heads, queries, keys)
        if blocks is not None:
            blocks = (_in_memory(blocks) if call.q.is_cpu else blocks).expand(batch, heads, -1, -1)
        return [*tables[:3], mask, blocks]
    # Inductor's CPU template can garble the name of a table's symbolic size, and then fails to
    # compile. So these sizes are constants, and are rounded up to spare recompilations.
    batch, queries, keys = _rounded(batch, 4), _rounded(queries, 256), _rounded(keys, 256)
    shapes = [(queries,), (queries,), (batch, keys), (batch, heads, queries, keys)]
    shapes.append((batch, heads, -(-queries // size[0]), -(-keys // size[1])))
    both = zip([*tables, blocks], shapes, strict=True)
    return [it if it is None else _static(it, shape) for it, shape in both]


def _sparsity(call: Call, visible: Tensor) -> _Sparsity:
    size = call.block_mask.size
    rows, columns = (_TILE // 2 if call.q.is_cpu and side % _TILE else _TILE for side in size)
    return _Sparsity(visible, size, (rows, columns), block_lists.lists(call, (rows, columns)))


def _rounded(size: int, least: int) -> int:
    return max(least, 1 << (size - 1).bit_length())


def _static(table: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The table padded to `shape`. A dimension of 1 is broadcast, and only the last one copied."""
    *leading, last = table.shape
    sizes = [1 if n == 1 else full for n, full in zip(leading, shape[:-1], strict=True)]
    padded = table.new_zeros((*sizes, shape[-1]))
    padded[(*map(slice, leading), slice(None if last == 1 else last))] = table
    _torch.mark_static(padded := padded.expand(shape))
    return padded


def _key_range(call: Call) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """Each query's first and last key. As tensors, no length becomes a constant of the kernel."""
    first, last = visibility.key_range(call)
    if first is None and last is None:
        return None, None
    queries, keys, device = call.q.shape[-3], call.k.shape[-3], call.q.device
    first = torch.zeros(queries, device=device) if first is None else first.clamp(min=0)
    last = torch.full((queries,), keys, device=device) if last is None else last.clamp(max=keys)
    if call.q.is_cpu and torch.compiler.is_dynamo_compiling():
        return _in_memory(first.int()), _in_memory(last.int())
    return first.int(), last.int()


@torch.library.custom_op("hotshoe::in_memory", mutates_args=())
def _in_memory(values: Tensor) -> Tensor:
    """Inductor's CPU template cannot read a tensor that the graph has only as a formula."""
    return values.clone()


_in_memory.register_fake(torch.empty_like)


def _flex(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first: Tensor | None,
    last: Tensor | None,
    key_mask: Tensor | None,
    mask: Tensor | None,
    sparsity: _Sparsity | None,
    scale: float,
    softcap: float,
    with_lse: bool,
) -> Result:
    from torch.nn.attention import flex_attention as flex  # it imports torch's compiler

    bias = None if mask is None or mask.dtype == torch.bool else mask
    allowed, is_cpu = mask if bias is None else None, q.is_cpu

    def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        seen = j >= 0
        if first is not None and last is not None:
            seen = (j >= first[i]) & (j <= last[i])
        if key_mask is not None:
            seen = seen & key_mask[b, j]
        if sparsity is not None:
            seen = seen & sparsity.visible[b, h, i // sparsity.size[0], j // sparsity.size[1]]
        return seen if allowed is None else seen & allowed[b, h, i, j]

    def scored(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if softcap > 0:
            score = softcap * torch.tanh(score / softcap)
        if is_cpu:  # its template takes a row of NaN for an empty one, but +inf leads to NaN
            score = torch.where(score != score, torch.inf, score)
        return score if bias is None else score + bias[b, h, i, j]

    blocks = None
    if sparsity is not None:
        lists: dict[str, Any] = {}
        for names, tensors in zip(_LIST_NAMES, sparsity.lists, strict=True):
            lists.update(zip(names, (None,) * 4 if tensors is None else tensors, strict=True))
        lengths = q.shape[2], k.shape[2]
        blocks = flex.BlockMask(lengths, **lists, BLOCK_SIZE=sparsity.tile, mask_mod=visible)
    elif first is not None or key_mask is not None or allowed is not None:
        batch = q.shape[0] if key_mask is not None or allowed is not None else None
        heads = None if allowed is None else q.shape[1]
        blocks = flex.create_block_mask(visible, batch, heads, q.shape[2], k.shape[2], q.device)
    options: dict[str, Any] = dict(scale=scale, enable_gqa=bool(q.shape[1] != k.shape[1]))
    if not with_lse:
        return flex.flex_attention(q, k, v, scored, blocks, **options), None
    out, aux = flex.flex_attention(
        q, k, v, scored, blocks, return_aux=flex.AuxRequest(lse=True), **options
    )
    return out, aux.lse


@functools.lru_cache(maxsize=256)
def _compiled_for(request: Request, threads: int) -> Callable[..., Result]:
    """torch counts recompilations by code object, so each kind of call gets its own copy."""
    code = _flex.__code__.replace(co_name=f"flex_{next(_serial_numbers)}")
    # A CPU kernel has scratch for so many threads. Unless that is a setting, torch 2.11's cache on
    # disk can return a kernel for fewer, which then corrupts the heap.
    options: dict[str, Any] = {"cpp.threads": threads} if request.device_type == "cpu" else {}
    compiled = torch.compile(types.FunctionType(code, globals()), fullgraph=True, options=options)

    def run(*arguments: Any) -> Result:
        with _torch.patch_dynamo_config(recompile_limit=_RECOMPILATIONS):
            out, lse = compiled(*arguments)
        return out, lse

    return run


def _with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """Add the sinks afterwards. Gradients stay exact, since this kernel differentiates its LSE."""
    sinks = sinks.to(lse.dtype).unsqueeze(-1)
    empty = lse == -torch.inf
    lse = lse.masked_fill(empty, 0.0)
    kept = torch.sigmoid(lse - sinks).unsqueeze(-1)
    return (out * kept).to(out.dtype), torch.where(empty, sinks, torch.logaddexp(lse, sinks))


PROVIDER = Provider("torch-flex", CAPABILITIES, functools.cache(FlexKernel))
