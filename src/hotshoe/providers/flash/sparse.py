"""A call with a block mask, on FlashAttention 4's dense function."""

from collections.abc import Callable
from typing import Any

from hotshoe.core.blocks import Size
from hotshoe.core.call import Call, Result
from hotshoe.providers import block_lists, foreign
from hotshoe.providers.flash.functions import BLOCK_LISTS, Function
from hotshoe.providers.flash.launch import Launch


class SparseLaunch(Launch):
    """`tile` must divide the blocks, since the kernel is given no mask for a part of a tile."""

    def __init__(
        self, function: Function, call: Call, build: str, asks_for_splits: bool, tile: Size
    ) -> None:
        super().__init__(function, call, build, True, asks_for_splits)
        assert function.lists_class is not None
        self._tile = tile
        self._lists_class: Callable[..., object] = function.lists_class

    def __call__(self, call: Call) -> Result:
        out, lse = super().__call__(call)
        if lse is None:
            return out, None
        return out, foreign.with_empty_rows(call, lse, block_lists.empty_rows(call))

    def _keywords_for(self, call: Call) -> dict[str, Any]:
        # Without the second lists, its backward pass would silently visit every block.
        both = zip(BLOCK_LISTS, block_lists.lists(call, self._tile), strict=True)
        given = {name: self._lists_class(*it, block_size=self._tile) for name, it in both if it}
        return super()._keywords_for(call) | given
