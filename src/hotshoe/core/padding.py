"""A `key_mask` that only pads: each item's visible keys are one span, so none has to be moved."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotshoe.core import modes

Spans = Sequence[tuple[int, int]]  # for each item: its first visible key, and the end of its last


class Padding:
    """What the host knows of one `key_mask`. The layers of a forward pass share it."""

    def __init__(self, spans: Spans) -> None:
        self.spans = spans
        self.derived: dict[object, Any] = {}  # it can be as large as a mask, and ends with the pass

    def hides_nothing(self, keys: int) -> bool:
        return all(span == (0, keys) for span in self.spans)

    def within(self, first: int, keys: int) -> "Padding":
        """The padding of `key_mask[:, first : first + keys]`. Keys past its end are hidden."""

        def moved(index: int) -> int:
            return min(max(index - first, 0), keys)

        return Padding([_span(moved(start), moved(end), keys) for start, end in self.spans])


UNUSABLE = Padding(())  # for a mask that has holes, or that must not be read


def read(key_mask: Tensor) -> Padding | None:
    """Look at the mask, which synchronises once. None if it has holes or cannot be read."""
    if not modes.can_read(key_mask) or key_mask.numel() == 0:
        return None
    return of_summary(summary(key_mask).tolist(), key_mask.shape[1])


def summary(key_mask: Tensor) -> Tensor:
    """Three integers for each item, in one row: all that `of_summary` needs from the device."""
    seen = key_mask.cumsum(1)
    count = seen[:, -1:]
    start, before_end = (seen == 0).sum(1, keepdim=True), (seen < count).sum(1, keepdim=True)
    return torch.cat([start, before_end, count], 1).flatten()


def of_summary(numbers: Sequence[int], keys: int) -> Padding | None:
    items = list(zip(numbers[::3], numbers[1::3], numbers[2::3], strict=True))
    if any(count and last + 1 - start != count for start, last, count in items):
        return None
    return Padding([_span(start, start + count, keys) for start, _, count in items])


def _span(start: int, end: int, keys: int) -> tuple[int, int]:
    """An item with no visible key counts as padded on the left, which every band allows."""
    return (start, end) if start < end else (keys, keys)
