"""A hook that notes the masks with which a block is called, for its attention modules."""

import functools
import inspect
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from hotshoe import _torch
from hotshoe.integrations import drift, model_masks
from hotshoe.integrations.sites import Changes, Site


def connect(block: nn.Module, sites: dict[str, Site], changes: Changes) -> None:
    """Let the block's attention modules, given by name, know the masks that it is called with."""
    kind: type = type(block)
    if not _mask_parameters(kind):
        return
    for name, site in sites.items():
        site.role = name
    if _note_masks not in _torch.forward_pre_hooks(block).values():
        changes.on_undo(block.register_forward_pre_hook(_note_masks, with_kwargs=True).remove)


@functools.lru_cache(maxsize=256)
def _mask_parameters(kind: Any) -> dict[str, int]:
    """Return the place of each of `forward`'s parameters that is named as a mask."""
    names = list(inspect.signature(kind.forward).parameters)[1:]
    return {name: place for place, name in enumerate(names) if "mask" in name}


@drift.never_compiled_alone
def _note_masks(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not torch.compiler.is_compiling():
        kind: type = type(block)
        given = (
            args[place] if place < len(args) else kwargs.get(name)
            for name, place in _mask_parameters(kind).items()
        )
        model_masks.entered.masks = tuple(weakref.ref(it) for it in given if isinstance(it, Tensor))
