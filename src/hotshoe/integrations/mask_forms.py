"""Express a model's padding mask without `mask`, which FlashAttention lacks.

In such a mask the keys fall into a few groups, such as real and padded, and each query gives one
value to a whole group. A group that no query sees becomes a `key_mask`. If the others' values
differ, the difference goes into a few more channels of q and k. Both steps are exact.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from hotshoe.core import padding
from hotshoe.core.call import Call
from hotshoe.core.padding import UNUSABLE, Padding

_GROUPS = 3  # HunyuanVideo has real tokens, padding, and a first token that padding sees too
_HIDES = 9000.0  # so far below its row's highest, a value hides its key: -10000 is usual
_ABSORBS = 16.0  # where floats lie so far apart, adding the mask rounds every score away
_CHANNELS = 8  # kernels take head sizes in steps of 8
_KEY_CHANNEL = 256.0  # it keeps the queries' channels within float16


class Form(NamedTuple):
    """A mask by its groups of keys. A step that the mask does not need is None."""

    key_mask: Tensor  # (B, Lk)
    groups: Tensor | None  # (B, Lk, groups): the group of each key
    biases: Tensor | None  # (B, Lq, H, groups): each group's value, less the row's highest
    blind: Tensor | None  # (B, Lq, H, 1): rows that see no key
    uniform: Tensor | None  # the same shape: rows whose scores the mask rounds away
    padding: Padding = UNUSABLE
    only_hides_keys: bool = False
    changes_nothing: bool = False

    def run(self, call: Call, run: Callable[[Call, Padding], Tensor]) -> Tensor:
        key_mask = self.key_mask.expand(len(call.q), -1)
        q = call.q if self.uniform is None else call.q.masked_fill(self.uniform, 0.0)
        plain = call._replace(q=q, mask=None, key_mask=key_mask)
        if self.biases is None or self.groups is None:
            out = run(plain, self.padding)
        else:
            widened = _with_channels(plain, self.groups, self.biases)
            out = run(widened, self.padding)[..., : call.v.shape[-1]].contiguous()
        return out if self.blind is None else out.masked_fill(self.blind, 0.0)


def compact(mask: Tensor) -> Tensor:
    """The mask without the repeats that its strides show."""
    for axis in range(3):
        if mask.stride(axis) == 0:
            mask = mask.narrow(axis, 0, 1)
    return mask


def read(mask: Tensor, q: Tensor) -> Form | None:
    """Look at the mask, which synchronises once. None if it has no such form."""
    form, facts = _described(mask, q)
    numbers = torch.cat([facts, padding.summary(form.key_mask)]).tolist()
    fits, is_level, has_blind, has_uniform, has_hidden_rows = numbers[: len(facts)]
    if not fits:
        return None
    keys, only_hides_keys = mask.shape[3], bool(is_level and not has_hidden_rows)
    found = padding.of_summary(numbers[len(facts) :], keys)
    return form._replace(
        biases=None if is_level else form.biases,
        blind=form.blind if has_blind else None,
        uniform=form.uniform if has_uniform else None,
        padding=Padding([*found.spans] * (len(q) // len(mask))) if found else UNUSABLE,
        only_hides_keys=only_hides_keys,
        changes_nothing=only_hides_keys and found is not None and found.hides_nothing(keys),
    )


def assumed(mask: Tensor, q: Tensor) -> tuple[Form, Tensor]:
    """For code that cannot read values: the form that the shape suggests, and whether it holds."""
    form, facts = _described(mask, q)
    if mask.shape[2] == 1:
        return form._replace(biases=None), facts[0] & facts[1]
    return form, facts[0]


def _described(mask: Tensor, q: Tensor) -> tuple[Form, Tensor]:
    left = torch.ones_like(mask[:, 0, 0], dtype=torch.bool)
    members, columns = [], []
    for _ in range(_GROUPS):
        first = left.int().argmax(1)
        column = mask.gather(3, first.view(-1, 1, 1, 1).expand(*mask.shape[:3], 1))
        members.append(left & (mask == column).flatten(1, 2).all(1))
        columns.append(column)
        left = left & ~members[-1]
    groups, values = torch.stack(members, 2), torch.cat(columns, 3).transpose(1, 2)
    if values.dtype == torch.bool:
        values = torch.where(values, 0.0, -torch.inf)
    values = values.to(torch.promote_types(q.dtype, torch.float32))
    values = values.masked_fill(~groups.any(1)[:, None, None], -torch.inf)
    top = values.amax(3, keepdim=True)
    blind = top == -torch.inf
    biases = (values - top.masked_fill(blind, 0.0)).clamp(min=-_HIDES)
    is_seen = (biases > -_HIDES).flatten(1, 2).any(1)
    uniform = ~blind & (top.abs() * torch.finfo(top.dtype).eps >= _ABSORBS)
    facts = [
        ~left.any() & (top < torch.inf).all(),
        ((biases == 0) | blind | ~is_seen[:, None, None]).all(),
        blind.any(),
        uniform.any(),
        (top.abs() >= _HIDES).any(),
    ]
    key_mask = (groups & is_seen[:, None]).any(2)
    return Form(key_mask, groups, biases, blind, uniform), torch.stack(facts)


def _with_channels(call: Call, groups: Tensor, biases: Tensor) -> Call:
    """A key's new channels mark its group, and a query's hold its bias for each group."""

    def widened(tensor: Tensor, channels: Tensor) -> Tensor:
        channels = pad(channels.to(tensor.dtype), (0, _CHANNELS - channels.shape[-1]))
        return torch.cat([tensor, channels.expand(*tensor.shape[:3], -1)], 3)

    exact = biases / (call.scale() * _KEY_CHANNEL)
    rounded = exact.to(call.q.dtype).to(exact.dtype)  # 16-bit floats need a second term
    return call._replace(
        q=widened(call.q, torch.cat([rounded, exact - rounded], 3)),
        k=widened(call.k, (groups * _KEY_CHANNEL).repeat(1, 1, 2)[:, :, None]),
        v=pad(call.v, (0, _CHANNELS)),
        softmax_scale=call.scale(),
    )
