"""FlashAttention 3's fp8 inputs and descales, on providers that have no fp8.

Every fp8 number is a bfloat16 number, so widening rounds nothing. The descales of q and k are one
factor on a sequence's scores, which goes into q. That of v is a factor on the output.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from hotshoe.compat._arguments import check_shape, checked_layout, refuse
from hotshoe.core import layout
from hotshoe.core.errors import InputError
from hotshoe.core.validation import check_tensor
from hotshoe.selection import dispatch


def is_fp8(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.itemsize == 1


def refuse_beside_fp8(what: str, fix: str = "cast the inputs to bfloat16") -> None:
    refuse("unsupported-fp8", f"{what}, which FlashAttention 3 does not support", fix)


class Widening:
    """`q` is the query to attend with, and `finished` gives the caller's output."""

    def __init__(
        self,
        inputs: Sequence[Tensor],
        descales: Sequence[Tensor | None],
        cu_seqlens_q: Tensor | None = None,
        **without_fp8: Tensor | None,
    ) -> None:
        """`without_fp8` are the call's tensors that do not go with fp8 inputs."""
        self.q, self.is_needed, self._v_descale = inputs[0], any(map(is_fp8, inputs)), None
        given = {
            f"{n}_descale": it for n, it in zip("qkv", descales, strict=True) if it is not None
        }
        if not self.is_needed:
            if given:  # the original would ignore it
                refuse_beside_fp8(f"the call has {min(given)} without fp8 inputs", "leave it out")
            return
        q, k, v = inputs
        for name, tensor in zip("qkv", inputs, strict=True):
            check_tensor(name, tensor)
            if not is_fp8(tensor):
                refuse_beside_fp8(f"{name} is {tensor.dtype} beside fp8 inputs")
        if others := [name for name, it in without_fp8.items() if it is not None]:
            refuse_beside_fp8(f"the call has {others[0]} with fp8 inputs")
        if min(q.ndim, k.ndim, v.ndim) < 3 or not k.shape[-2] or q.shape[-2] % k.shape[-2]:
            raise InputError(f"q {tuple(q.shape)} does not fit k {tuple(k.shape)}")
        factors = _for_each_query(given, q, k.shape[-2], cu_seqlens_q)
        self._v_descale = factors.pop("v_descale", None)
        wide = q.float()
        for factor in factors.values():
            wide = wide * factor
        # A provider without float32 costs one rounding of q, a sixteenth of fp8's.
        is_wide = bool(factors) and dispatch.takes_float32(q, v)
        self.q = wide if is_wide else wide.bfloat16()

    def finished(self, out: Tensor) -> Tensor:
        if not self.is_needed:
            return out
        return (out if self._v_descale is None else out * self._v_descale).bfloat16()


def _for_each_query(
    descales: dict[str, Tensor], q: Tensor, kv_heads: int, cu_seqlens_q: Tensor | None
) -> dict[str, Tensor]:
    """Check the descales, and shape each so that it broadcasts to q."""
    of_q, tokens = checked_layout("q", q, cu_seqlens_q, None)
    sequences, found = of_q.offsets.shape[0] - 1, {}
    for name, descale in descales.items():
        check_shape(name, descale, (sequences, kv_heads), q.device)
        if descale.dtype != torch.float32:
            raise InputError(f"{name} must be float32, got {descale.dtype}")
        factor = descale.repeat_interleave(q.shape[-2] // kv_heads, 1)[..., None]
        if q.ndim == 4:
            found[name] = factor[:, None]
        elif sequences:  # tokens past the last sequence give zeros, whatever their factor
            found[name] = factor[
                layout.locate(of_q.to(q.device), tokens)[0].clamp(0, sequences - 1)
            ]
    return found
