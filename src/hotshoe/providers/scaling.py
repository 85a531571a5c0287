"""Scales that fit a tensor into a narrow format. They are powers of two, which round nothing."""

import torch
from torch import Tensor

# The product of two descales stays a normal float32, and an inverse fits the tensor's own dtype.
_EXPONENTS = {torch.float16: (-14, 14)}
_WIDE_EXPONENTS = (-60, 120)


def peaks(tensor: Tensor) -> Tensor:
    """The largest magnitude in each head of each token, in float32. A NaN among them stays."""
    return torch.linalg.vector_norm(tensor, torch.inf, -1).float()  # type: ignore[no-any-return]


def finite(peaks: Tensor) -> Tensor:
    """The peaks that may decide a scale."""
    return peaks.nan_to_num(0.0, 0.0, 0.0)


def narrowed(out: Tensor, dtype: torch.dtype) -> Tensor:
    """The output in `dtype`. Rounding may have taken a mean of finite values past its range."""
    if dtype != torch.float16:
        return out.to(dtype)
    out, largest = out.float(), torch.finfo(dtype).max
    return torch.where(out.isinf(), out, out.clamp(-largest, largest)).to(dtype)


def descale(peak: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """The power of two by which to divide a tensor of `dtype`, to bring `peak` under 2**bits."""
    exponent = (torch.frexp(peak).exponent - bits).clamp(*_EXPONENTS.get(dtype, _WIDE_EXPONENTS))
    return ((exponent + 127) << 23).view(torch.float32)  # exact, which `exp2` need not be
