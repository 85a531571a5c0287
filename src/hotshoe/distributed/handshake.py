"""The all-gather that starts each call and its backward pass, so that all ranks go on or all raise.

The message has a fixed size, so ranks that disagree on anything still meet in the same collective.
It holds a digest of the values that must match. The values themselves are sent only for an error.
"""

import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from hotshoe.core.errors import (
    ConformanceError,
    HotshoeError,
    InputError,
    Reason,
    RefusalError,
    UnavailableError,
    UnsupportedError,
)
from hotshoe.distributed.mesh import Mesh
from hotshoe.providers.gradients import dropped_lse_gradient, refuse_create_graph

_MAX_NUMBERS = 3
_REFUSALS = {it.__name__: it for it in (ConformanceError, UnavailableError, UnsupportedError)}
_MAX_SHOWN = 120  # characters of a value in an error message
_serials = itertools.count()


class Handshake:
    """Set `must_match` and `numbers` in a `with` block. Leaving it sends them, or its error."""

    def __init__(self, mesh: Mesh, operation: str) -> None:
        self.mesh, self.operation = mesh, operation
        self.must_match: dict[str, object] = {}  # by their names in error messages
        self.numbers: Sequence[int] = ()  # These may differ between ranks, as lengths do.
        self.gathered: list[list[int]] = []  # After the block, `gathered[n][rank]` is a number.
        self.serial = 0  # After the block, this identifies the call on every rank.

    def __enter__(self) -> "Handshake":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None and not isinstance(error, Exception):
            return
        values = {name: str(value) for name, value in self.must_match.items()}
        report = {"operation": self.operation, "values": values}
        digest = hashlib.blake2b(json.dumps(report).encode(), digest_size=7).digest()
        numbers = [*self.numbers, *[0] * (_MAX_NUMBERS - len(self.numbers))]
        message = [error is not None, int.from_bytes(digest, "big"), next(_serials), *numbers]
        columns = self.mesh.all_gather(torch.tensor(message, device="cpu")).T.tolist()
        failed, digests, (self.serial, *_), *self.gathered = columns
        if any(failed) or len(set(digests)) > 1:
            reports = self._gather({**report, "rank": dist.get_rank(), "error": _as_json(error)})
            _raise(reports, error)

    def _gather(self, report: Mapping[str, object]) -> list[Any]:
        text = json.dumps(report).encode()
        longest = int(self.mesh.all_gather(torch.tensor([len(text)], device="cpu")).max())
        padded = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8)
        return [json.loads(bytes(row)) for row in self.mesh.all_gather(padded).tolist()]


def _as_json(error: Exception | None) -> dict[str, object] | None:
    if error is None:
        return None
    if isinstance(error, RefusalError):
        reasons = [asdict(reason) for reason in error.reasons]
        return {"kind": type(error).__name__, "text": error.summary, "reasons": reasons}
    if isinstance(error, InputError):
        return {"kind": "InputError", "text": str(error)}
    return {"kind": "", "text": f"{type(error).__name__}: {error}"}


def _raise(reports: list[Any], own_error: Exception | None) -> NoReturn:
    """Raise the first rank's error or, if no rank had one, say where the ranks disagree."""
    failures = [report for report in reports if report["error"]]
    if not failures:
        raise InputError(f"the ranks disagree: {'; '.join(_differences(reports))}")
    first = failures[0]["error"]
    alike = [report["rank"] for report in failures if report["error"] == first]
    if own_error is not None and len(alike) == len(reports):
        raise own_error
    text = f"on {_rank_list(alike)}: {first['text']}"
    if others := [report["rank"] for report in failures if report["error"] != first]:
        text += f" (and the call failed with another error on {_rank_list(others)})"
    if first["kind"] in _REFUSALS:
        reasons = [Reason(**reason) for reason in first["reasons"]]
        raise _REFUSALS[first["kind"]](text, reasons) from own_error
    raise (InputError if first["kind"] == "InputError" else HotshoeError)(text) from own_error


def _differences(reports: list[Any]) -> Iterator[str]:
    # Different operations list different values, so those cannot be compared.
    is_one_operation = len({report["operation"] for report in reports}) == 1
    tables = [it["values"] if is_one_operation else {"the call": it["operation"]} for it in reports]
    for name in tables[0]:
        ranks_by_value = defaultdict(list)
        for report, table in zip(reports, tables, strict=True):
            ranks_by_value[table.get(name, "absent")].append(report["rank"])
        if len(ranks_by_value) > 1:
            rarest_first = sorted(ranks_by_value.items(), key=lambda item: len(item[1]))
            values = (f"{_short(value)} on {_rank_list(ranks)}" for value, ranks in rarest_first)
            yield f"{name} is {', but '.join(values)}"


def _short(value: str) -> str:
    return value if len(value) <= _MAX_SHOWN else f"{value[:_MAX_SHOWN]}..."


def _rank_list(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def with_backward_handshake(
    forward: Handshake, results: Sequence[Tensor], lse_gradient: bool = True
) -> Sequence[Tensor]:
    """Make the backward pass of `[out]` or `[out, lse]` start with a handshake.

    If any rank has a gradient for `lse`, the others get zeros, so that all send the same messages.
    """
    apply: Callable[..., Sequence[Tensor]] = _BackwardHandshake.apply
    return apply(forward, lse_gradient, *results)


class _BackwardHandshake(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Handshake, lse_gradient: bool, *results: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.handshake, ctx.lse_gradient = forward, lse_gradient
        ctx.result_specs = [(it.shape, it.dtype, it.device) for it in results]
        # Checkpointing repeats a forward pass when a saved tensor is first read, and stops at the
        # last one saved. Ranks save different tensors, so this one makes them all repeat the whole
        # call at the same point.
        ctx.save_for_backward(results[0].new_empty(0))
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        _ = ctx.saved_tensors
        forward = ctx.handshake
        with Handshake(forward.mesh, f"the backward pass of {forward.operation}") as handshake:
            handshake.must_match = {"the serial number of the forward call": forward.serial}
            for gradient in gradients:
                refuse_create_graph(gradient)
            has_d_lse = len(gradients) > 1 and gradients[1] is not None
            if has_d_lse and not ctx.lse_gradient:
                raise dropped_lse_gradient()
            handshake.numbers = [has_d_lse]
        filled = list(gradients)
        for n in range(1 + any(handshake.gathered[0])):
            if filled[n] is None:
                shape, dtype, device = ctx.result_specs[n]
                filled[n] = torch.zeros(shape, dtype=dtype, device=device)
        return None, None, *filled
