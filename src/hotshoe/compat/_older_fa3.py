"""Notices callers that were written for an older FlashAttention 3.

That returned `(out, lse)`, and had other parameters. Much code prefers it whenever it imports.
"""

import dis
import functools
import sys
import warnings
import weakref
from types import CodeType
from typing import NamedTuple

import torch
from torch import Tensor

from hotshoe.compat._arguments import refuse
from hotshoe.compat._causes import OLDER_RESULT, ONLY_FA2
from hotshoe.core import modes
from hotshoe.core.validation import shown

_ENDS_OF_STATEMENTS = ("STORE_", "POP_TOP", "RETURN_", "POP_JUMP")


class Use(NamedTuple):
    """What a caller's bytecode does with the result of a call."""

    is_returned: bool
    is_taken_apart: bool  # It is unpacked, or indexed as a pair would be.
    name: str | None  # the variable that it is stored in
    rest: range  # the offsets of the instructions that follow in the same expression


class Latest(NamedTuple):
    """The latest call that returned one tensor."""

    caller: CodeType
    use: Use
    shape: torch.Size
    storage: "weakref.ref[torch.UntypedStorage]"

    def is_result(self, value: object, first_dim: int = 0) -> bool:
        """Say whether a value is the result, or with `first_dim=1` one item of its batch."""
        if not isinstance(value, Tensor) or not modes.is_plain(value) or value.is_nested:
            return False
        is_shaped = value.layout == torch.strided and value.shape == self.shape[first_dim:]
        return is_shaped and value.untyped_storage() is self.storage()


latest: Latest | None = None


def check_order(causal: object, window_size_left: object = -1, **tensors: object) -> None:
    """Refuse arguments whose types show that they were given in another release's order."""
    misplaced = {
        name: it for name, it in tensors.items() if isinstance(it, (int, float, tuple, list))
    }
    if isinstance(causal, (tuple, list)) or (isinstance(causal, float) and causal not in (0, 1)):
        misplaced["causal"] = causal
    if isinstance(window_size_left, (tuple, list)):
        misplaced["window_size_left"] = window_size_left
    if misplaced:
        found = ", and ".join(f"{name} is {shown(it)}" for name, it in misplaced.items())
        message = f"{found}: the arguments are in the order of another FlashAttention release"
        refuse("api-changed", message, f"{ONLY_FA2}; otherwise pass them by name")


def noted(out: Tensor) -> Tensor:
    """Remember a result for the report of a failure, and warn a caller who takes it for a pair."""
    global latest
    if not modes.is_plain(out):
        return out
    frame, level = sys._getframe(1).f_back, 3
    while frame is not None and (use := _use(frame.f_code, frame.f_lasti)).is_returned:
        frame, level = frame.f_back, level + 1
    if frame is not None:
        latest = Latest(frame.f_code, use, out.shape, weakref.ref(out.untyped_storage()))
        if use.is_taken_apart and len(out) > 1:  # `[0]` is the usual way to drop a batch of one.
            warnings.warn(f"hotshoe: {OLDER_RESULT.message}; {OLDER_RESULT.fix}", stacklevel=level)
    return out


@functools.lru_cache(maxsize=256)
def _use(code: CodeType, offset: int) -> Use:
    later = [it for it in dis.get_instructions(code) if it.offset > offset]
    later = [it for it in later if it.opname not in ("EXTENDED_ARG", "NOP")]
    if not later:
        return Use(False, False, None, range(0))
    first, *others = later
    is_indexed = (
        first.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
        and first.argval in (0, 1)
        and (others[0].opname == "BINARY_SUBSCR" or others[0].argrepr == "[]")
    )
    end = next((it for it in later if it.opname.startswith(_ENDS_OF_STATEMENTS)), later[-1])
    return Use(
        is_returned=first.opname == "RETURN_VALUE",
        is_taken_apart=is_indexed or first.opname.startswith("UNPACK_"),
        name=first.argval if first.opname.startswith("STORE_") else None,
        rest=range(first.offset, end.offset),
    )
