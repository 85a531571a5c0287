"""What a forward pass's masks need to know of its inputs, which costs one synchronisation.

transformers gives a mask function neither the cache nor `position_ids`, so they are noted one step
earlier. A model with two kinds of layer asks for two masks, and they share one reading.
"""

import threading
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache

from hotshoe.core import modes, padding
from hotshoe.core.padding import Padding
from hotshoe.integrations import transformers_documents as documents


class Inputs(NamedTuple):
    """The arguments with which a model asks for a mask."""

    config: object = None
    inputs_embeds: Tensor | None = None
    attention_mask: Tensor | None = None
    cache: Cache | None = None
    position_ids: Tensor | None = None


class Reading(NamedTuple):
    padding: Padding = padding.UNUSABLE  # of the whole `attention_mask`
    is_one_document: bool = False  # whether `position_ids` are known not to restart
    first_query: int | None = None  # if a static cache counts its tokens on the device


class _Slot:
    def __init__(self) -> None:
        self.cache: Cache | None = None
        self.inputs = Inputs()
        self.last: list[weakref.ref[Any] | None] = []  # the inputs of the last reading
        self.reading = Reading()
        self.kinds: set[object] = set()  # of the masks that have used it


class _Noted(threading.local):
    """The state is in an object of its own: torch.compile mishandles writes to a thread-local."""

    def __init__(self) -> None:
        self.slot = _Slot()


_noted = _Noted()


def note(*args: Any, **kwargs: Any) -> None:
    """Keep the arguments of `_preprocess_mask_arguments` for the mask function that runs next."""
    caches = [given for given in (*args, *kwargs.values()) if isinstance(given, Cache)]
    take()
    if caches:
        _noted.slot.cache = caches[0]
    if not torch.compiler.is_compiling():
        named = dict(zip(Inputs._fields, args, strict=False)) | kwargs
        _noted.slot.inputs = Inputs(*map(named.get, Inputs._fields))


def take() -> Inputs:
    """Return what was noted, and forget it.

    Compiled code without a cache writes nothing, since a checkpoint there allows no side effect.
    """
    slot, inputs = _noted.slot, Inputs()
    if (cache := slot.cache) is not None:
        slot.cache = None
    if not torch.compiler.is_compiling():
        inputs, slot.inputs = slot.inputs, inputs
    return Inputs(*inputs[:3], cache, inputs.position_ids)


def end_reading() -> None:
    """A layer runs, so this pass has its masks. The next may refill the same tensors."""
    _noted.slot.last = []


def read(inputs: Inputs, arguments: dict[str, Any], kind: object) -> Reading:
    """`arguments` describe the mask. A `kind` that comes again starts a new forward pass."""
    slot = _noted.slot
    last = [None if it is None else it() for it in slot.last]
    is_same = inputs.inputs_embeds is not None and [*map(id, last)] == [*map(id, inputs)]
    if is_same and kind not in slot.kinds:
        slot.kinds.add(kind)
        return slot.reading._replace(first_query=None)
    reading = _from_device(arguments, inputs.position_ids)
    slot.last = [None if it is None else weakref.ref(it) for it in inputs]
    slot.reading, slot.kinds = reading, {kind}
    return reading


def _from_device(arguments: dict[str, Any], position_ids: object) -> Reading:
    mask, first_query = arguments.get("attention_mask"), arguments["q_offset"]
    if not all(
        modes.can_read(it) for it in (mask, position_ids, first_query) if isinstance(it, Tensor)
    ):
        return Reading()
    asked = {}
    if isinstance(first_query, Tensor):
        asked["first_query"] = first_query.reshape(1)
    if isinstance(position_ids, Tensor) and position_ids.shape[1:] == (arguments["q_length"],):
        zeros = (position_ids == 0).to(arguments["device"])
        if arguments["q_length"] > 1:  # a decoding step has no zeros, as a rule
            zeros = zeros & documents.later_tokens(arguments)
        asked["restarts"] = zeros.any().reshape(1)
    if mask is not None and mask.numel():
        asked["mask"] = padding.summary(mask.bool())
    numbers = torch.cat([*asked.values()]).tolist() if asked else []
    first_query = numbers.pop(0) if "first_query" in asked else None
    is_one_document = "restarts" in asked and not numbers.pop(0)
    found = padding.of_summary(numbers, mask.shape[1]) if numbers else None  # type: ignore[union-attr]
    return Reading(found or padding.UNUSABLE, is_one_document, first_query)
