"""Block masks: `Blocks` as callers make them, and `BlockMap` as providers see them."""

import math
from collections.abc import Callable, Hashable
from operator import index
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from hotshoe.core import modes, validation
from hotshoe.core.errors import InputError

Size = tuple[int, int]  # the queries and the keys of one block
_AXES = "(batch, heads, query blocks, key blocks)"
_LARGEST = 2**31 - 1  # no sequence is longer, so a larger block means the same
_MOST_DERIVED = 8  # for one map. A map fits many lengths, as in decoding
_Derived = TypeVar("_Derived")

# What providers have derived from each tensor that a `Blocks` owns. The tensor is the key, so a
# part or a changed copy of a map never gets the whole one's lists.
_derived = WeakIdKeyDictionary()


class BlockMap(NamedTuple):
    """A block mask that fits its call."""

    # Bool (batch, heads, query blocks, key blocks), with any strides. Batch and heads may be 1.
    visible: Tensor
    size: Size

    def of_item(self, n: int) -> "BlockMap":
        return self if len(self.visible) == 1 else BlockMap(self.visible[n : n + 1], self.size)

    def sliced(self, queries: range, keys: range) -> "BlockMap":
        """The map of some queries and keys. Blocks are split where a cut falls inside one."""
        visible, sizes = self.visible, []
        for axis, tokens, size in zip((2, 3), (queries, keys), self.size, strict=True):
            sizes.append(math.gcd(size, tokens.start) if tokens.step == 1 else 1)
            firsts = torch.arange(0, len(tokens), sizes[-1], device=visible.device)
            visible = visible.index_select(axis, (tokens.start + firsts * tokens.step) // size)
        return BlockMap(visible, (sizes[0], sizes[1]))

    def derived(self, key: Hashable, make: Callable[[], _Derived]) -> _Derived:
        """`make()`, which is kept while the `Blocks` lives. It must hold no view of `visible`."""
        kept = _derived.get(self.visible) if modes.can_read(self.visible) else None
        if kept is None:
            return make()
        key = key, modes.stream_of(self.visible)
        if (found := kept.get(key)) is None:
            if len(kept) >= _MOST_DERIVED:
                kept.clear()
            with modes.without_dispatch_modes(), torch.inference_mode(False):
                found = kept[key] = make()
        return found  # type: ignore[no-any-return]


class Blocks:
    """A block mask. Query i sees key j only if `visible[b, h, i // query_block, j // key_block]`.

    `size` is one int, or `(query_block, key_block)`. `visible` is bool, and broadcasts to (batch,
    heads, query blocks, key blocks). This owns a copy, so overwriting the original changes nothing.
    """

    def __init__(self, visible: Tensor, size: int | Size) -> None:
        self._size = _checked_size(size)
        validation.check_tensor("visible", visible)
        if visible.dtype != torch.bool or visible.ndim > 4:
            raise InputError(
                f"visible must be a bool tensor that broadcasts to {_AXES}, "
                f"got {validation.shown(visible)}"
            )
        self._shape = tuple(visible.shape)
        self._visible = _owned(visible[(None,) * (4 - visible.ndim)], visible.device)
        self._copies: dict[torch.device, Tensor] = {}

    @property
    def visible(self) -> Tensor:
        """A copy of the map, with four dimensions."""
        return self._visible.clone()

    @property
    def size(self) -> Size:
        return self._size

    def __repr__(self) -> str:
        return f"Blocks({validation.shown(self._visible)}, size={self._size})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Blocks, (self._visible, self._size)

    def _for(self, q: Tensor, k: Tensor) -> BlockMap:
        """The map on q's device, with its last two dimensions full."""
        size = index(self._size[0]), index(self._size[1])  # torch.compile may make them symbols
        batch, queries, heads, _ = q.shape
        counts = (queries + size[0] - 1) // size[0], (k.shape[1] + size[1] - 1) // size[1]
        visible, full = self._visible, (batch, heads, *counts)
        if any(n != 1 and n != wanted for n, wanted in zip(visible.shape, full, strict=True)):
            raise InputError(
                f"block_mask must broadcast to {_AXES} = {full}, for {queries} queries and "
                f"{k.shape[1]} keys in blocks of {size}, got {self._shape}"
            )
        if visible.is_meta and not q.is_meta:
            raise InputError(f"block_mask is on meta, and the other inputs are on {q.device}")
        if visible.device != q.device:
            visible = self._on(q.device)
        if torch.jit.is_tracing() or visible.shape[2:] != counts:
            visible = visible.expand(-1, -1, *counts)
        return BlockMap(visible, size)

    def _on(self, device: torch.device) -> Tensor:
        if not modes.can_read(self._visible):
            return self._visible.to(device)
        if device not in self._copies:
            self._copies[device] = _owned(self._visible, device)
        return self._copies[device]


def _owned(visible: Tensor, device: torch.device) -> Tensor:
    """A copy that is no inference tensor, so that training can save it for the backward pass."""
    if not modes.can_read(visible):
        return visible.clone()
    # An expanded batch or head is stored once.
    once = visible[tuple(slice(1 if step == 0 else None) for step in visible.stride()[:2])]
    with torch.inference_mode(False):
        copy = once.to(device, memory_format=torch.contiguous_format, copy=True)
        copy = copy if copy.shape == visible.shape else copy.expand(visible.shape)
    _derived[copy] = {}
    return copy


def _checked_size(size: object) -> Size:
    given = size if isinstance(size, (tuple, list)) else (size, size)
    sides = [index(validation.checked_integer("a block's size", side)) for side in given]
    if len(sides) != 2 or min(sides) < 1:
        raise InputError(
            f"size must be an integer or a pair (query_block, key_block), each at least 1, "
            f"got {validation.shown(size)}"
        )
    return min(sides[0], _LARGEST), min(sides[1], _LARGEST)


def checked_blocks(name: str, blocks: object, q: Tensor, k: Tensor) -> BlockMap:
    if not isinstance(blocks, Blocks):
        raise InputError(
            f"{name} must be a hotshoe.Blocks(visible, size), got {type(blocks).__name__}"
        )
    return blocks._for(q, k)
