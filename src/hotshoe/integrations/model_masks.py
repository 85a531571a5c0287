"""Run a call that has a model's own mask, and read that mask once for all layers.

Each layer builds its mask anew, from one that its block is given. So layers share a reading if
their blocks were given the same tensors, and the device checks that their masks are equal.
"""

import contextlib
import threading
import weakref
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from hotshoe import _torch
from hotshoe.core import modes
from hotshoe.core.call import Call
from hotshoe.integrations import mask_forms
from hotshoe.integrations.mask_forms import Form
from hotshoe.integrations.refusals import refuse_mask
from hotshoe.integrations.sites import Site
from hotshoe.selection import dispatch

_NO_LONGER_SHARED = (
    "hotshoe: layers that shared one attention mask now have different ones: "
    "attach the model again, or with backend='auto'"
)


class _Reading(NamedTuple):
    form: Form | None
    mask: Tensor | None  # a copy, if it has a form
    edits: list[int]  # how often each given mask had been changed in place
    sites: set[Site]  # that have used it: one that comes again starts a new forward pass


class _Block(threading.local):
    """The masks of the block that this thread entered last."""

    masks: tuple[weakref.ref[Tensor], ...] = ()


entered = _Block()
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
    sources = (it() for it in entered.masks) if site.role is not None else ()
    given = [it for it in sources if it is not None]
    given = given or [_torch.base_of(call.mask)]
    known: dict[object, _Reading] = _readings.setdefault(given[0], {})
    key = (*map(id, given), site.role, mask.shape, mask.dtype, mask.device, len(call.q))
    edits = [_torch.edits_of(it) for it in given]
    reading = known.get(key)
    is_stale = reading is None or site in reading.sites or reading.edits != edits
    if reading is None or is_stale or not _holds_for(site, reading, mask, may_assert):
        form = mask_forms.read(mask, call.q)
        reading = known[key] = _Reading(form, None if form is None else mask.clone(), edits, set())
    reading.sites.add(site)
    return reading.form


def _holds_for(site: Site, reading: _Reading, mask: Tensor, may_assert: bool) -> bool:
    """A layer that has shared a mask with padding in it is checked without synchronising."""
    if reading.form is None or reading.mask is None:  # passing the mask on is always right
        return not may_assert
    is_equal = (mask == reading.mask).all()
    if may_assert and site.shares_mask:
        with contextlib.suppress(RuntimeError):  # the CPU raises at once, and can go on
            _torch.assert_async(is_equal, _NO_LONGER_SHARED)
            return True
    if not is_equal:
        site.shares_mask = False
        return False
    if site.shares_mask is None and not reading.form.changes_nothing:
        site.shares_mask = True
    return True
