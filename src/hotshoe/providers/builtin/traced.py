"""Questions to torch that compiled code asks once, while it is traced."""

from collections.abc import Callable
from typing import TypeVar

import torch

from hotshoe.providers.builtin import flash, sdpa
from hotshoe.providers.builtin.masked import Block

_Function = TypeVar("_Function")
_constant: Callable[[_Function], _Function] = torch.compiler.assume_constant_result
_LENGTH = 128  # real lengths are symbolic here


@_constant
def flash_replacement() -> str | None:
    return flash.replacement()


@_constant
def sdpa_choice(
    device: torch.device,
    dtype: torch.dtype,
    has_bias: bool,
    gradients: bool,
    mask_gradients: bool,
    *sizes: int,
) -> str:
    """`sizes` are the number of heads and the head size of q, of k and of v."""

    def blank(heads: int, size: int, trained: bool) -> torch.Tensor:
        shape = (1, heads, _LENGTH, size)
        return torch.empty(shape, device=device, dtype=dtype, requires_grad=trained)

    q, k, v = (blank(sizes[n], sizes[n + 1], gradients) for n in (0, 2, 4))
    bias = blank(1, _LENGTH, mask_gradients) if has_bias else None
    return sdpa.choice_for(Block(q, k, v, bias, False, 1.0, None))
