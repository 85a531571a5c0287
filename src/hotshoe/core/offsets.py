"""`cu_seqlens` as callers give them, checked and turned into layouts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hotshoe import _torch
from hotshoe.core import modes
from hotshoe.core.errors import InputError
from hotshoe.core.layout import Layout, Packing
from hotshoe.core.validation import checked_integer, shown

_MOST_TOKENS = 2**31 - 1  # every provider takes int32 offsets


class Offsets:
    """`cu_seqlens` that are checked once and then accepted in their place, with no further cost.

    It owns a copy, so overwriting the original changes nothing.
    """

    def __init__(self, cu_seqlens: "Boundaries") -> None:
        if isinstance(cu_seqlens, Offsets):
            cu_seqlens = cu_seqlens._values
        values = _as_tensor("cu_seqlens", cu_seqlens)
        self._tokens, self._max_seqlen = _measure("cu_seqlens", values.cpu())
        self._values: Tensor = _normal_copy(values, values.device)
        self._copies: dict[torch.device, Tensor] = {}

    @property
    def cu_seqlens(self) -> Tensor:
        """A copy of the offsets, as int32."""
        return self._values.clone()

    @property
    def max_seqlen(self) -> int:
        return self._max_seqlen

    @property
    def tokens(self) -> int:
        return self._tokens

    def __len__(self) -> int:
        """The number of sequences."""
        return self._values.shape[0] - 1

    def __repr__(self) -> str:
        return f"Offsets({shown(self._values.tolist())})"

    def _on(self, device: torch.device) -> Tensor:
        if self._values.device == device or torch.compiler.is_compiling():
            return self._values.to(device)
        if device not in self._copies:
            self._copies[device] = _normal_copy(self._values, device)
        return self._copies[device]


def _normal_copy(values: Tensor, device: torch.device) -> Tensor:
    """A copy that is no inference tensor, so that training can save it for the backward pass."""
    with torch.inference_mode(False):
        return values.to(device, torch.int32, memory_format=torch.contiguous_format, copy=True)


Boundaries = Tensor | Sequence[int] | Offsets
# cu_seqlens_q, cu_seqlens_k, max_seqlen_q and max_seqlen_k, not yet checked.
RawPacking = tuple[Boundaries, Boundaries | None, int | None, int | None]


def checked_packing(
    cu_seqlens_q: Boundaries,
    cu_seqlens_k: Boundaries | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    q_tokens: int,
    k_tokens: int,
    device: torch.device,
) -> Packing:
    max_seqlen_q, max_seqlen_k = (
        _checked_limit("q", max_seqlen_q),
        _checked_limit("k", max_seqlen_k),
    )
    q = _checked_side("q", cu_seqlens_q, max_seqlen_q, q_tokens, device)
    is_shared = not torch.compiler.is_compiling() and cu_seqlens_k is cu_seqlens_q
    if is_shared and (k_tokens, max_seqlen_k) == (q_tokens, max_seqlen_q):
        return Packing(q, q)
    if cu_seqlens_k is None:
        if k_tokens != q_tokens:
            raise InputError(
                f"cu_seqlens_k is needed: k has {k_tokens} tokens and q has {q_tokens}"
            )
        if max_seqlen_k is None:
            return Packing(q, q)
        cu_seqlens_k = cu_seqlens_q
    k = _checked_side("k", cu_seqlens_k, max_seqlen_k, k_tokens, device)
    if q.offsets.shape != k.offsets.shape:
        raise InputError(
            f"cu_seqlens_q describes {q.offsets.shape[0] - 1} sequences, "
            f"and cu_seqlens_k describes {k.offsets.shape[0] - 1}"
        )
    return Packing(q, k)


def _checked_limit(side: str, limit: int | None) -> int | None:
    return None if limit is None else checked_integer(f"max_seqlen_{side}", limit)


def _checked_side(
    side: str, given: Boundaries, limit: int | None, tokens: int, device: torch.device
) -> Layout:
    """The layout of q or of k, on `device`."""
    if isinstance(given, Offsets):
        _check_extent(side, given._tokens, given._max_seqlen, tokens, limit)
        return Layout(given._on(device), given._max_seqlen)
    values = _as_tensor(f"cu_seqlens_{side}", given)
    if not values.is_cpu and values.device != device:
        raise InputError(f"cu_seqlens_{side} is on {values.device}, and {side} is on {device}")
    readable = type(values) is Tensor and not values.is_meta and not torch.compiler.is_compiling()
    if readable and not modes.is_transformed() and (values.is_cpu or limit is None):
        return Layout(values.to(device, torch.int32), _read(side, values, tokens, limit))
    bound = tokens if limit is None else min(limit, tokens)
    return Layout(_check_when_run(values, side, tokens, bound).to(device), bound)


@torch.library.custom_op("hotshoe::checked_offsets", mutates_args=())
def _check_when_run(values: Tensor, side: str, tokens: int, limit: int) -> Tensor:
    """The check for compiled code, and for accelerators, where it must not synchronise."""
    if values.is_cpu:
        _read(side, values, tokens, limit)
    else:
        lengths = values.long().diff()
        in_range = ((lengths >= 0) & (lengths <= limit)).all()
        _torch.assert_async(
            in_range & (values[0] == 0) & (values[-1] == tokens),
            f"cu_seqlens_{side} must rise from 0 to {tokens} in steps of at most {limit}",
        )
    return values.to(torch.int32, memory_format=torch.contiguous_format, copy=True)


@_check_when_run.register_fake
def _(values: Tensor, side: str, tokens: int, limit: int) -> Tensor:
    return values.new_empty(values.shape, dtype=torch.int32)


@_check_when_run.register_vmap
def _(info: object, dims: tuple[int, ...], values: Tensor, *bounds: object) -> tuple[Tensor, int]:
    return torch.stack([_check_when_run(row, *bounds) for row in values.unbind(dims[0])]), 0


def _as_tensor(name: str, given: object) -> Tensor:
    if isinstance(given, (list, tuple, range)):
        numbers = [checked_integer(f"each entry of {name}", entry) for entry in given]
        if any(abs(number) > _MOST_TOKENS for number in numbers):
            raise InputError(f"{name} must lie between 0 and {_MOST_TOKENS}, got {shown(given)}")
        given = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    if (
        not isinstance(given, Tensor)
        or given.dtype not in (torch.int32, torch.int64)
        or given.layout != torch.strided
        or given.ndim != 1
    ):
        raise InputError(
            f"{name} must be a list of integers, a 1-D int32 or int64 tensor, or Offsets, "
            f"got {shown(given)}"
        )
    if given.shape[0] == 0:
        raise InputError(f"{name} must start at 0, but is empty")
    return given


def _read(side: str, values: Tensor, tokens: int, limit: int | None) -> int:
    end, longest = _measure(f"cu_seqlens_{side}", values.cpu())
    _check_extent(side, end, longest, tokens, limit)
    return longest


def _measure(name: str, values: Tensor) -> tuple[int, int]:
    """The number of tokens and the longest sequence."""
    start, *ends = values.tolist()
    if start != 0:
        raise InputError(f"{name} must start at 0, got {start}")
    longest = 0
    for position, end in enumerate(ends, 1):
        if end < start:
            raise InputError(
                f"{name} must never decrease, got {start} then {end} at index {position}"
            )
        longest = max(longest, end - start)
        start = end
    if start > _MOST_TOKENS:
        raise InputError(f"{name} ends at {start}, and a pack holds at most {_MOST_TOKENS} tokens")
    return start, longest


def _check_extent(side: str, end: int, longest: int, tokens: int, limit: int | None) -> None:
    if end != tokens:
        raise InputError(f"cu_seqlens_{side} must end at {side}'s {tokens} tokens, got {end}")
    if limit is not None and limit < longest:
        raise InputError(f"max_seqlen_{side} is {limit}, and the longest sequence has {longest}")
