"""Small cases of a request, and seeded inputs for which each option changes the answer.

A number takes the `sample` value in its row of the options table. A tensor option needs a function
in `_SAMPLES` that makes its values.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from hotshoe.conformance import rounding
from hotshoe.core import layout
from hotshoe.core.blocks import BlockMap, Size
from hotshoe.core.call import Call
from hotshoe.core.layout import Packing
from hotshoe.core.options import NO_WINDOW, OPTIONS
from hotshoe.core.pages import RawPages, checked_paging
from hotshoe.core.request import KEY_TILE, Hints, Request
from hotshoe.core.validation import accumulation_dtype
from hotshoe.providers.base import Kernel

# How a tensor lies in memory. Models pass slices of a fused projection, and slices of a cache that
# has its heads first. A cache that grows is whole.
Strides = Literal["contiguous", "fused", "cache", "whole cache"]


class Lengths(NamedTuple):
    """The lengths of a pack's sequences. A dense case is a `batch` of sequences like the first."""

    queries: Sequence[int]
    keys: Sequence[int]
    strides: tuple[Strides, Strides, Strides] = ("contiguous",) * 3  # of q, k and v
    batch: int = 2
    is_padded: bool = False  # whether `key_mask` only pads, and the kernel is told where
    shares_blocks: bool = False  # whether one block map serves all items and heads
    is_structured: bool = False  # whether the values are those of `rounding.structured`

    @property
    def has_views(self) -> bool:
        return set(self.strides) != {"contiguous"}


# Lq != Lk shows the alignment, and the second sequence has rows that see no key under a band.
TINY = Lengths((7, 9, 3), (12, 5, 3))
_VIEWS = TINY._replace(strides=("fused", "cache", "fused"))
_SELF = Lengths((7, 9, 3), (7, 9, 3))  # q and k share their offsets
_SQUARE = Lengths((17,), (17,))
_MORE_QUERIES = Lengths((12,), (5,))
_DECODING = Lengths((1,) * 9, (12, 5, 3) * 3)  # no reduced request has 9 heads
# Several tiles with a ragged end, and enough queries that no kernel takes the call for decoding.
_LONG = Lengths((277, 20), (331, 40), ("cache", "fused", "cache"), batch=1)
_LONG_DECODING = Lengths((1, 1, 1), (1100, 20, 300), ("fused", "cache", "cache"))  # keys are split
# Here K and V are read in place, with the padding and a cache's other heads between the sequences.
_PADDED = TINY._replace(strides=("fused", "cache", "cache"), is_padded=True)
_PADDED_DECODING = Lengths((1,), (700,), ("fused", "whole cache", "whole cache"), is_padded=True)
# An approximate kernel may compute short sequences exactly, so they get this many more tokens.
# The tiny case then has 141 keys, which is ragged for every tile.
_GROWTH = 129
_LONG_WINDOW = 150
_LARGEST_PAGE = 256  # a larger one is cut by multiples of this, which no provider can tell
_SMALLEST_TILE, _LARGEST_TILE = 64, 256  # of the kernels that take block masks
_ODD_BLOCK = 5  # stands for any size that no tile divides
_REDUCED_BY_HAND = {"softmax_scale", "window_size"}  # their samples depend on the caller's value
_BACKWARD = ("gradients", "external_backward")

# The tensor options that can take a gradient, each with the feature that asks for it.
GRADIENT_FEATURES = {"sinks": "sink_gradients", "mask": "mask_gradients"}


def plain_request(device: str, dtype: str = "bfloat16", **fields: Any) -> Request:
    """A request for 4 heads of size 64, with these fields changed."""
    return Request(device, dtype, 4, 4, 64, 64)._replace(**fields)


def reduced(request: Request) -> Request:
    """The request with few heads, and with values for which each option changes the answer."""
    kv_heads = min(request.kv_heads, 2)
    # Some kernels sum dk and dv over a group in q's dtype, so a large one blurs a sound result.
    group = min(request.heads // request.kv_heads, 8)
    left, right = request.window_size
    right = -1 if request.causal else right
    scale = request.softmax_scale
    if scale is not None and scale != 0:
        scale = (1.5 if scale > 0 else -1.5) * request.head_dim**-0.5
    return request._replace(
        heads=group * kv_heads,
        kv_heads=kv_heads,
        softmax_scale=scale,
        window_size=(3 if left > 0 else left, min(right, 1)),  # some kernels take 0 for "off"
        page_size=min(request.page_size, _LARGEST_PAGE + request.page_size % _LARGEST_PAGE),
        block_mask=request.block_mask and tuple(map(_reduced_block, request.block_mask)),
        **_sample_numbers(request),
    )


def _reduced_block(side: int) -> int:
    """A small side that the same tiles divide."""
    common = math.gcd(side, _LARGEST_TILE)
    return common if common >= _SMALLEST_TILE else _ODD_BLOCK


def several_blocks(size: Size, shares_blocks: bool = False) -> Lengths:
    """Lengths for 3 blocks of queries and 4 of keys, of which the last are short."""
    queries, keys = 2 * size[0] + size[0] // 3 + 1, 3 * size[1] + size[1] // 5 + 1
    return Lengths((queries,), (keys,), shares_blocks=shares_blocks)


def first_use_cases(kernel: Kernel, request: Request) -> Iterator[tuple[Request, Lengths]]:
    """Yields tiny cases, then one on strided views, then some with keys for several tiles."""
    _tensor_options(request)  # raises here, where the error cannot be blamed on the kernel
    request = reduced(request)
    yield from _tiny_cases(kernel, request)
    if request.packed:
        yield request, _SELF
    yield request, _VIEWS
    left, right = request.window_size
    long = request._replace(window_size=(_LONG_WINDOW if left > 0 else left, right))
    # With more heads the reference would be slow, and a group's sum of gradients blurred.
    heads = min(request.heads // request.kv_heads, 4 // request.kv_heads) * request.kv_heads
    yield long._replace(heads=heads), _LONG
    if request.block_mask:  # with a shared map, a kernel may put a group's heads in one tile
        for is_shared in (False, True):
            yield long._replace(heads=heads), several_blocks(request.block_mask, is_shared)
    long = long.without("dropout_p")  # its mask would take long to read back
    yield long.without(*_BACKWARD), _LONG_DECODING
    if kernel.uses_spans(request) and not (request.packed or request.paged):
        if request.key_mask:
            yield request.without("external_backward"), _PADDED
        yield long.without(*_BACKWARD), _PADDED_DECODING


def _tiny_cases(kernel: Kernel, request: Request) -> Iterator[tuple[Request, Lengths]]:
    """Yields a case for each of the kernel's paths that a call's lengths can pick."""
    if not kernel.routes_by_length:
        yield request, TINY
        return
    left, right = request.window_size
    is_dense = not (request.packed or request.paged or request.key_mask)
    # A side of the window that reaches past every key is dropped, which a side of 0 never does.
    for window in product(*((side, -1) if side > 0 else (side,) for side in (left, right))):
        narrowed = request._replace(window_size=(window[0], window[1]))
        yield narrowed, TINY
        if is_dense and window == (NO_WINDOW if request.causal else (-1, 0)):
            yield narrowed, _SQUARE  # only then is a top-left kernel's own causality used
        if window == NO_WINDOW and request.heads != request.kv_heads:
            yield narrowed.without(*_BACKWARD), _DECODING  # a group is folded into rows
    if is_dense and request.window_size != NO_WINDOW and right != 0 and not request.causal:
        # FlashAttention 2 cuts the window's right side to the number of keys, which is too few.
        past_the_keys = -1 if right < 0 else _MORE_QUERIES.keys[0] + 2
        yield request._replace(window_size=(left, past_the_keys)), _MORE_QUERIES


def fitted(kernel: Kernel, request: Request, lengths: Lengths) -> Lengths:
    """The case as an approximate kernel gets it: long enough to quantise, and with structure."""
    if kernel.capabilities.error is None:
        return lengths
    queries, keys = list(lengths.queries), list(lengths.keys)
    if 1 < queries[0] < _GROWTH:
        queries[0], keys[0] = queries[0] + _GROWTH, keys[0] + _GROWTH
    if not request.causal and kernel.length_reasons(request, Hints(has_ragged_keys=True)):
        keys = [-(-length // KEY_TILE) * KEY_TILE for length in keys]
    return lengths._replace(queries=queries, keys=keys, is_structured=True)


def sample_call(request: Request, lengths: Lengths = TINY) -> Call:
    """Makes seeded inputs on the request's device. The global random state is not touched."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    queries, keys, packing = list(lengths.queries), list(lengths.keys), None
    if request.packed or request.paged:
        queries[0] += sum(queries) == request.heads  # or (H, T) and (T, H) would look alike
        of_q, of_k = (layout.of_lengths(side, request.device) for side in (queries, keys))
        packing = Packing(of_q, of_q if queries == keys else of_k)
        q_rows, k_rows = [sum(queries)], [sum(keys)]
    else:
        queries[0] += queries[0] == request.heads
        q_rows, k_rows = [lengths.batch, queries[0]], [lengths.batch, keys[0]]
    options = {name: getattr(request, name) for name, it in OPTIONS.items() if not it.tensor}
    for name in _tensor_options(request):
        values = _SAMPLES[name](request, lengths._replace(queries=queries), normal)
        if OPTIONS[name].tensor == "dtype":
            values = values.to(getattr(torch, getattr(request, name)))
        has_gradient = name in GRADIENT_FEATURES and getattr(request, GRADIENT_FEATURES[name])
        options[name] = values.to(request.device).requires_grad_(has_gradient)
    if request.block_mask:
        options["block_mask"] = BlockMap(options["block_mask"], request.block_mask)
    q = normal(*q_rows, request.heads, request.head_dim)
    k = normal(*k_rows, request.kv_heads, request.head_dim)
    v = normal(*k_rows, request.kv_heads, request.value_dim).tanh()
    if lengths.is_structured:
        each = (queries, keys) if packing else ([it[0]] * lengths.batch for it in (queries, keys))
        options["softcap"] = rounding.structured(Call(q, k, v, **options), *each).softcap
    elif max(keys) > _LONG_WINDOW:  # or the mean of many values would hide a fault in a few
        _emphasise_keys(q, k, keys[0])
    dtype = getattr(torch, request.dtype)
    q, k, v = (
        with_strides(values.to(request.device, dtype), strides).requires_grad_(request.gradients)
        for values, strides in zip((q, k, v), lengths.strides, strict=True)
    )
    call = Call(q, k, v, packing, **options)
    return _in_pages(call, request.page_size, lengths, generator) if request.paged else call


def _in_pages(call: Call, page_size: int, lengths: Lengths, generator: torch.Generator) -> Call:
    """A pack's keys in shuffled pages, or one page each if the size is 0. Unused slots hold 1."""
    assert call.packing is not None
    keys, device = torch.tensor(lengths.keys, device="cpu"), call.q.device
    size = page_size or max(lengths.keys) + 3
    columns = torch.arange(-(-max(lengths.keys) // size), device="cpu")
    table = torch.arange(len(keys), device="cpu")[:, None]
    if page_size:
        table = torch.randperm(len(keys) * len(columns), generator=generator, device="cpu")
        table = table.view(len(keys), -1)
    sequence, key = layout.locate(call.packing.k.to("cpu"), len(call.k))

    def cache(tokens: Tensor, strides: Strides) -> Tensor:
        pages = tokens.new_ones(table.numel(), size, *tokens.shape[1:])
        pages[table[sequence, key // size], key % size] = tokens.detach()
        return with_strides(pages, strides)

    k, v = cache(call.k, lengths.strides[1]), cache(call.v, lengths.strides[2])
    used = table.masked_fill(columns * size >= keys[:, None], -1).to(device) if page_size else None
    raw = RawPages(used, keys.to(device), call.packing.q.offsets)
    return call._replace(k=k, v=v, packing=checked_paging(raw, call.q, k))


def with_strides(values: Tensor, strides: Strides) -> Tensor:
    """Copies the values into a view of a larger tensor, whose other elements differ from them."""
    if strides == "contiguous":
        return values
    *batch, length, heads, size = values.shape
    if strides == "fused":
        view = values.new_ones(*batch, length, 3, heads, size).select(-3, 1)
    else:
        slots = length + 8 if strides == "cache" else length
        view = values.new_ones(*batch, heads, slots, size)[..., :length, :].transpose(-2, -3)
    return view.copy_(values).detach()


def _emphasise_keys(q: Tensor, k: Tensor, keys: int) -> None:
    """Gives a few of the first sequence's `keys`, the last among them, much of the weight."""
    lift = math.sqrt(math.log(keys) * math.sqrt(q.shape[-1]) / 2)  # adds ln(keys) / 2 to a score
    q[..., 0], k[..., 0] = lift, 0.0
    k[..., keys - 1 : keys, :, 0] = k[..., keys // 5 : keys : keys // 5, :, 0] = lift


def _sample_numbers(request: Request) -> dict[str, Any]:
    """The sample value of each number that the request gives. One without any is an error."""
    given = (OPTIONS[name] for name in request.options.keys() & OPTIONS.keys() - _REDUCED_BY_HAND)
    numbers = {it.name: it.sample for it in given if not it.tensor and it.default is not False}
    if missing := [name for name, sample in numbers.items() if sample is None]:
        raise LookupError(f"the option {missing[0]} has no sample value: add one to its row")
    return numbers


def _tensor_options(request: Request) -> list[str]:
    """The tensor options that the request gives. One without sample values is an error."""
    given = [name for name, it in OPTIONS.items() if it.tensor and getattr(request, name)]
    if missing := [name for name in given if name not in _SAMPLES]:
        raise LookupError(f"the option {missing[0]} has no sample values: add some to {__name__}")
    return given


def _sinks(request: Request, lengths: Lengths, normal: Callable[..., Tensor]) -> Tensor:
    """Sinks that weigh about as much as all the keys together."""
    return torch.linspace(0.5, -1.5, request.heads, device="cpu") + math.log(max(lengths.keys))


def _key_mask(request: Request, lengths: Lengths, normal: Callable[..., Tensor]) -> Tensor:
    """Left padding. Right padding and holes would shift a left window, so only others get them."""
    keys = lengths.keys[0]
    visible = torch.ones(2, keys, dtype=torch.bool, device="cpu")
    visible[0, : keys * 2 // 3] = False
    if request.window_size[0] < 0:
        visible[1, -2:] = False
        visible[1, 1:3] = lengths.is_padded
    return visible[-lengths.batch :]


def _mask(request: Request, lengths: Lengths, normal: Callable[..., Tensor]) -> Tensor:
    """A random mask, under which the first query sees no key."""
    values = normal(lengths.batch, request.heads, lengths.queries[0], lengths.keys[0])
    values[:, :, 0] = -torch.inf
    return values > -0.5 if request.mask == "bool" else values


def _alibi_slopes(request: Request, lengths: Lengths, normal: Callable[..., Tensor]) -> Tensor:
    """Slopes that differ by head and by sequence, under which the farthest keys still count."""
    sequences = len(lengths.keys) if request.packed or request.paged else lengths.batch
    slopes = torch.linspace(1, 6, sequences * request.heads, device="cpu") / max(lengths.keys)
    return slopes.view(sequences, -1).to(accumulation_dtype(getattr(torch, request.dtype)))


def _block_mask(request: Request, lengths: Lengths, normal: Callable[..., Tensor]) -> Tensor:
    """A random map, in which the first row of blocks is hidden and the last block is visible."""
    leading = (1, 1) if lengths.shares_blocks else (lengths.batch, request.heads)
    query_block, key_block = request.block_mask
    rows, columns = -(-lengths.queries[0] // query_block), -(-lengths.keys[0] // key_block)
    visible = normal(*leading, rows, columns) > 0
    visible[0, 0, 0] = False
    visible[-1, -1, -1, 0] = False  # or a small shared map could hide nothing but that row
    visible[-1, -1, -1, -1] = True
    return visible


# Each makes a tensor option's values on the CPU. `normal(*shape)` draws seeded random numbers.
_SAMPLES = {
    "sinks": _sinks,
    "key_mask": _key_mask,
    "mask": _mask,
    "alibi_slopes": _alibi_slopes,
    "block_mask": _block_mask,
}
