"""Run a call that has a model's own mask, and read that mask once for all layers.

Each layer builds its mask anew, from one that its block is given. So layers share a reading if
their blocks were given the same tensors, and the device checks that their masks are equal.
"""

import functools
import inspect
import threading
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from hotshoe import _torch
from hotshoe.core import modes
from hotshoe.core.call import Call
from hotshoe.integrations import drift, mask_forms
from hotshoe.integrations.mask_forms import Form
from hotshoe.integrations.refusals import refuse_mask
from hotshoe.integrations.sites import Changes, Site
from hotshoe.selection import dispatch


class _Reading(NamedTuple):
    form: Form | None
    mask: Tensor | None  # a copy, if it has a form
    sites: set[Site]  # that have used it: one that comes again starts a new forward pass


class _Block(threading.local):
    """The masks of the block that this thread entered last."""

    masks: tuple[weakref.ref[Tensor], ...] = ()


_block = _Block()
_readings = WeakIdKeyDictionary()  # for each given mask, while it lives


def run(site: Site, call: Call) -> Tensor:
    """`call` has a `mask`, and neither `key_mask` nor a band."""
    is_fixed = not (modes.requires_grad(call.mask) or modes.is_transformed())
    has_scores = call.q.numel() > 0 and call.mask.shape[3] == call.k.shape[1] > 0
    is_plain = call.sinks is None and not call.softcap and call.softmax_scale != 0
    form = None
    if not torch.jit.is_tracing() and is_fixed and has_scores and is_plain:
        form = _form(site, call)
    return site.run(call) if form is None else form.run(call, site.run)


def _form(site: Site, call: Call) -> Form | None:
    mask = mask_forms.compact(call.mask)
    is_refused, is_passed_over = dispatch.cost_of_mask(call, site.backend)
    if not modes.can_read(mask):
        if not is_refused:
            return None
        form, holds = mask_forms.assumed(mask, call.q)
        refuse_mask(~holds, mask.dtype == torch.bool)
        return form
    if is_refused or is_passed_over:
        return _shared_form(site, call, mask, is_refused)
    # The provider takes the mask. It is read only where that is cheap, and keys can be skipped.
    if mask.is_cpu and mask.shape[2] == 1 and call.q.shape[1] > 1:
        shared = _shared_form(site, call, mask, False)
        return shared if shared is not None and shared.only_hides_keys else None
    return None


def _shared_form(site: Site, call: Call, mask: Tensor, may_assert: bool) -> Form | None:
    given = [it() for it in _block.masks] if site.role is not None else []
    if not given or any(it is None for it in given):
        given = [call.mask if call.mask._base is None else call.mask._base]
    known: dict[object, _Reading] = _readings.setdefault(given[0], {})
    key = (*map(id, given), site.role, mask.shape, mask.dtype, mask.device, len(call.q))
    reading = known.get(key)
    if reading is None or site in reading.sites or not _holds_for(site, reading, mask, may_assert):
        form = mask_forms.read(mask, call.q)
        reading = known[key] = _Reading(form, None if form is None else mask.clone(), set())
    reading.sites.add(site)
    return reading.form


def _holds_for(site: Site, reading: _Reading, mask: Tensor, may_assert: bool) -> bool:
    """A layer whose mask was equal at its first call is checked without synchronising."""
    if reading.mask is None:  # passing the mask on is always right
        return not may_assert
    is_equal = (mask == reading.mask).all()
    if may_assert and site.shares_mask:
        _torch.assert_async(is_equal, _NO_LONGER_SHARED)
        return True
    holds = bool(is_equal)
    site.shares_mask = holds and site.shares_mask is not False
    return holds


_NO_LONGER_SHARED = (
    "hotshoe: layers that shared one attention mask now have different ones: "
    "attach the model again, or with backend='auto'"
)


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
        _block.masks = tuple(weakref.ref(it) for it in given if isinstance(it, Tensor))
