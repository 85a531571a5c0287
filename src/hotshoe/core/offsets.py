"""`cu_seqlens` as callers give them, checked and turned into layouts."""

import functools
from array import array
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotshoe import _torch
from hotshoe.core import layout, modes
from hotshoe.core.errors import InputError
from hotshoe.core.layout import Layout, Packing
from hotshoe.core.validation import checked_integer, shown

MOST_TOKENS = 2**31 - 1  # every provider takes int32 offsets


class Offsets:
    """`cu_seqlens` that are checked once and then accepted in their place, with no further cost.

    It owns a copy, so overwriting the original changes nothing.
    """

    _on_host = b""  # the values as int32. Pickles of release 0.1.0 lack them

    def __init__(self, cu_seqlens: "Boundaries") -> None:
        if isinstance(cu_seqlens, Offsets):
            cu_seqlens = cu_seqlens._values
        values = _as_tensor("cu_seqlens", cu_seqlens)
        numbers = values.tolist()
        self._tokens, self._max_seqlen = _measure("cu_seqlens", numbers)
        self._on_host = array("i", numbers).tobytes()
        self._values: Tensor = _normal_copy(values, values.device)
        self._copies: dict[torch.device, Tensor] = {}

    @property
    def cu_seqlens(self) -> Tensor:
        """A copy of the offsets, as int32."""
        return self._values.clone()

    @property
    def max_seqlen(self) -> int:
        return self._max_seqlen

    @property
    def tokens(self) -> int:
        return self._tokens

    def __len__(self) -> int:
        """The number of sequences."""
        return self._values.shape[0] - 1

    def __repr__(self) -> str:
        return f"Offsets({shown(self._values.tolist())})"

    def _on(self, device: torch.device) -> Tensor:
        if self._values.device == device:
            return self._values
        if torch.compiler.is_compiling():
            return self._values.to(device)
        if device not in self._copies:
            self._copies[device] = _normal_copy(self._values, device)
        return self._copies[device]


def offsets_on(device: torch.device, numbers: Sequence[int]) -> Offsets:
    """`Offsets` for the current stream of `device`, made without waiting for it."""
    offsets = Offsets(numbers)
    with torch.inference_mode(False):
        offsets._copies[device] = layout.sent(offsets._values, device)
    return offsets


def _normal_copy(values: Tensor, device: torch.device) -> Tensor:
    """A copy that is no inference tensor, so that training can save it for the backward pass."""
    with torch.inference_mode(False):
        return values.to(device, torch.int32, memory_format=torch.contiguous_format, copy=True)


Boundaries = Tensor | Sequence[int] | Offsets
# cu_seqlens_q, cu_seqlens_k, max_seqlen_q and max_seqlen_k, not yet checked.
RawPacking = tuple[Boundaries, Boundaries | None, int | None, int | None]


class _Side(NamedTuple):
    """The offsets of q or of k."""

    name: str
    layout: Layout
    tokens: int
    is_checked: bool = True  # if not, the accelerator still has to check the values


def checked_packing(
    cu_seqlens_q: Boundaries,
    cu_seqlens_k: Boundaries | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    q_tokens: int,
    k_tokens: int,
    device: torch.device,
) -> Packing:
    is_eager = not torch.compiler.is_compiling()
    is_alone = cu_seqlens_k is None and max_seqlen_q is None and max_seqlen_k is None
    if (
        is_eager
        and is_alone
        and type(given := cu_seqlens_q) is Offsets
        and given._tokens == q_tokens == k_tokens
    ):
        shared = Layout(given._on(device), given._max_seqlen)  # a shortcut for the usual call
        return Packing(shared, shared)
    max_seqlen_q, max_seqlen_k = (
        _checked_limit("q", max_seqlen_q),
        _checked_limit("k", max_seqlen_k),
    )
    q = _side("q", cu_seqlens_q, max_seqlen_q, q_tokens, device)
    if cu_seqlens_k is None and k_tokens != q_tokens:
        raise InputError(f"cu_seqlens_k is needed: k has {k_tokens} tokens and q has {q_tokens}")
    is_shared = cu_seqlens_k is None or (is_eager and cu_seqlens_k is cu_seqlens_q)
    has_own_limit = max_seqlen_k is not None and not (is_eager and max_seqlen_k == max_seqlen_q)
    if is_shared and k_tokens == q_tokens and not has_own_limit:
        shared = q.layout if q.is_checked else _checked_on_device([q])[0]
        return Packing(shared, shared)
    cu_seqlens_k = cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
    k = _side("k", cu_seqlens_k, max_seqlen_k, k_tokens, device)
    if q.layout.offsets.shape != k.layout.offsets.shape:
        raise InputError(
            f"cu_seqlens_q describes {q.layout.offsets.shape[0] - 1} sequences, "
            f"and cu_seqlens_k describes {k.layout.offsets.shape[0] - 1}"
        )
    if not (q.is_checked and k.is_checked):
        q_layout, k_layout = _checked_on_device([q, k])
    else:
        q_layout, k_layout = q.layout, k.layout
    if is_eager and isinstance(cu_seqlens_q, Offsets) and isinstance(cu_seqlens_k, Offsets):
        return Packing(q_layout, k_layout, _surplus(cu_seqlens_q._on_host, cu_seqlens_k._on_host))
    return Packing(q_layout, k_layout, 0 if is_shared else None)


def _checked_limit(side: str, limit: int | None) -> int | None:
    return None if limit is None else checked_integer(f"max_seqlen_{side}", limit)


def _side(
    side: str, given: Boundaries, limit: int | None, tokens: int, device: torch.device
) -> _Side:
    """The offsets on `device`, checked as far as that goes without waiting for it."""
    if isinstance(given, Offsets):
        _check_extent(side, given._tokens, given._max_seqlen, tokens, limit)
        return _Side(side, Layout(given._on(device), given._max_seqlen), tokens)
    values = _as_tensor(f"cu_seqlens_{side}", given)
    if not values.is_cpu and values.device != device:
        raise InputError(f"cu_seqlens_{side} is on {values.device}, and {side} is on {device}")
    is_plain = type(values) is Tensor and not torch.compiler.is_compiling()
    is_plain = is_plain and not modes.is_transformed()
    if is_plain and not values.is_meta and (values.is_cpu or limit is None):
        longest = _read(side, values, tokens, limit)
        return _Side(side, Layout(values.to(device, torch.int32), longest), tokens)
    bound = tokens if limit is None else min(limit, tokens)
    if is_plain and not torch.jit.is_tracing():
        return _Side(side, Layout(values, bound), tokens, is_checked=False)
    checked = _check_when_run(values, side, tokens, bound)
    return _Side(side, Layout(checked.to(device), bound), tokens)


@functools.lru_cache(maxsize=16)
def _surplus(q: bytes, k: bytes) -> int | None:
    queries, keys = ([end - start for start, end in pairwise(array("i", it))] for it in (q, k))
    return layout.surplus(queries, keys) if q and k else None


def _checked_on_device(sides: Sequence[_Side], may_keep: bool = True) -> list[Layout]:
    """Have the accelerator assert that offsets of one length are right, and return copies.

    Both sides take five launches together. They are joined as 0, q's, 0, k's, 0. Each step from
    one number to the next then has a least and a greatest value, even at a side's two ends.
    """
    first = sides[0].layout.offsets
    size, extents = len(first), tuple((it.tokens, it.layout.longest) for it in sides)
    could_wrap = size * max(longest for _, longest in extents) > MOST_TOKENS
    dtype = torch.int64 if could_wrap else first.dtype
    stream = modes.stream_of(first) if may_keep else None
    if stream is None:
        floors = _floors(size, extents, dtype, first.device)
    else:
        floors = _kept_floors(stream, size, extents, dtype, first.device)
    zero = floors[0, :1]
    ahead = [part for it in sides for part in (it.layout.offsets, zero)]
    rows = torch.cat([*ahead, zero, *ahead[:-1], *ahead]).view(3, -1)  # the middle one lags by 1
    rule = (
        "cu_seqlens_{0.name} must rise from 0 to {0.tokens} in steps of at most {0.layout.longest}"
    )
    holds = (rows[:2] - rows[1:] >= floors).all()
    _torch.assert_async(holds, ", and ".join(map(rule.format, sides)))
    copies = rows[0].int().view(len(sides), -1)
    return [Layout(copies[n, :-1], it.layout.longest) for n, it in enumerate(sides)]


def _floors(
    size: int, extents: Sequence[tuple[int, int]], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """The least value of each step, and in a second row that of its negative."""
    floors = torch.zeros(2, len(extents), size + 1, dtype=dtype, device=device)
    for side, (tokens, longest) in enumerate(extents):
        floors[1, side, 1:-1].fill_(-max(longest, -1))
        floors[0, side, -1].fill_(-tokens)
        floors[1, side, -1].fill_(tokens)
    return floors.view(2, -1)


@functools.lru_cache(maxsize=64)
def _kept_floors(stream: Hashable, *arguments: Any) -> Tensor:
    with modes.without_dispatch_modes():
        return _floors(*arguments)


@torch.library.custom_op("hotshoe::checked_offsets", mutates_args=())
def _check_when_run(values: Tensor, side: str, tokens: int, limit: int) -> Tensor:
    """The check for compiled code. It keeps no tensor, which could lie in a CUDA graph's pool."""
    if values.is_cpu:
        _read(side, values, tokens, limit)
    else:
        _checked_on_device([_Side(side, Layout(values, limit), tokens)], may_keep=False)
    return values.to(torch.int32, memory_format=torch.contiguous_format, copy=True)


@_check_when_run.register_fake
def _(values: Tensor, side: str, tokens: int, limit: int) -> Tensor:
    return values.new_empty(values.shape, dtype=torch.int32)


@_check_when_run.register_vmap
def _(info: object, dims: tuple[int, ...], values: Tensor, *bounds: object) -> tuple[Tensor, int]:
    return torch.stack([_check_when_run(row, *bounds) for row in values.unbind(dims[0])]), 0


def _as_tensor(name: str, given: object) -> Tensor:
    if isinstance(given, (list, tuple, range)):
        numbers = [checked_integer(f"each entry of {name}", entry) for entry in given]
        if any(abs(number) > MOST_TOKENS for number in numbers):
            raise InputError(f"{name} must lie between 0 and {MOST_TOKENS}, got {shown(given)}")
        given = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    if (
        not isinstance(given, Tensor)
        or given.dtype not in (torch.int32, torch.int64)
        or given.layout != torch.strided
        or given.ndim != 1
    ):
        raise InputError(
            f"{name} must be a list of integers, a 1-D int32 or int64 tensor, or Offsets, "
            f"got {shown(given)}"
        )
    if given.shape[0] == 0:
        raise InputError(f"{name} must start at 0, but is empty")
    return given


def _read(side: str, values: Tensor, tokens: int, limit: int | None) -> int:
    end, longest = _measure(f"cu_seqlens_{side}", values.tolist())
    _check_extent(side, end, longest, tokens, limit)
    return longest


def _measure(name: str, numbers: Sequence[int]) -> tuple[int, int]:
    """The number of tokens and the longest sequence."""
    start, *ends = numbers
    if start != 0:
        raise InputError(f"{name} must start at 0, got {start}")
    longest = 0
    for position, end in enumerate(ends, 1):
        if end < start:
            raise InputError(
                f"{name} must never decrease, got {start} then {end} at index {position}"
            )
        longest = max(longest, end - start)
        start = end
    if start > MOST_TOKENS:
        raise InputError(f"{name} ends at {start}, and a pack holds at most {MOST_TOKENS} tokens")
    return start, longest


def _check_extent(side: str, end: int, longest: int, tokens: int, limit: int | None) -> None:
    if end != tokens:
        raise InputError(f"cu_seqlens_{side} must end at {side}'s {tokens} tokens, got {end}")
    if limit is not None and limit < longest:
        raise InputError(f"max_seqlen_{side} is {limit}, and the longest sequence has {longest}")
