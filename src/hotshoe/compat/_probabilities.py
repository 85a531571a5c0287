"""`S_dmask`: the weights with dropout's mask in their signs, which tests of FlashAttention read.

No provider returns them. They are the output for an identity V, a head's width at a time.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from hotshoe.core import modes
from hotshoe.core.call import Result

_BLOCK = 128  # both lengths are rounded up to it

Attend = Callable[[Tensor, float], Result]  # from v and `dropout_p`


def with_probabilities(
    attend: Attend, v: Tensor, dropout_p: float, offsets: tuple[Tensor, Tensor] | None = None
) -> tuple[Result, Tensor]:
    """The call's result, and (sequences, H, queries, keys), negative where a weight was dropped."""

    def ahead(values: Tensor, p: float) -> Tensor:
        with modes.seeded(v.device):  # the call itself then draws the same mask
            return attend(values, p)[0].detach()

    ahead(v, dropout_p)  # it checks the arguments
    starts_q, starts_k = (None, None) if offsets is None else (it.tolist() for it in offsets)
    keys, size = v.shape[-3], v.shape[-1]
    position = torch.arange(keys, device=v.device)
    if offsets is not None:
        starts = offsets[1].to(v.device).long()
        position = position - starts[torch.searchsorted(starts, position, right=True) - 1]
    parts = []
    for first in range(0, int(position.max()) + 1 if keys else 1, size):
        columns = position[:, None, None] == torch.arange(first, first + size, device=v.device)
        identity = torch.empty_like(v).copy_(columns).requires_grad_(v.requires_grad)
        weights, dropped = (ahead(identity, p) for p in (0.0, dropout_p))
        parts.append(torch.where(dropped == 0, -weights, weights))
    signed = torch.cat(parts, -1)
    if starts_q is not None and starts_k is not None:
        own = signed.tensor_split(starts_q[1:])[:-1]
        signed = torch.nn.utils.rnn.pad_sequence(list(own), batch_first=True)
        keys = max(b - a for a, b in pairwise(starts_k))
    signed = signed[..., :keys].transpose(1, 2)
    padding = (0, -keys % _BLOCK, 0, -signed.shape[2] % _BLOCK)
    return attend(v, dropout_p), torch.nn.functional.pad(signed, padding)
