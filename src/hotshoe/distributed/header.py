"""The first exchange of every call: all ranks go on, or all raise.

The header has a fixed size, so ranks that disagree on anything still meet in the same collective.
It holds a digest of the facts; the facts themselves travel only when there is something to say.
"""

import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from hotshoe.core.errors import (
    ConformanceError,
    HotshoeError,
    InputError,
    Reason,
    RefusalError,
    UnavailableError,
    UnsupportedError,
)
from hotshoe.distributed.team import Team

_OWN_NUMBERS = 3
_REFUSALS = {it.__name__: it for it in (ConformanceError, UnavailableError, UnsupportedError)}
_LONGEST_VALUE = 120  # characters of a fact in a message
_serials = itertools.count()


class Header:
    """Fill it in a `with` block. Leaving the block exchanges it, even after an error there."""

    def __init__(self, team: Team, operation: str) -> None:
        self.team = team
        self.facts: dict[str, object] = {"the call": operation}  # every rank must state the same
        self.own: Sequence[int] = ()  # what may differ, such as lengths
        self.everyone: list[list[int]] = []  # afterwards: each of those numbers, by rank
        self.serial = 0  # afterwards: the same on every rank, and for no other call

    def __enter__(self) -> "Header":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None and not isinstance(error, Exception):
            return
        facts = {name: str(value) for name, value in self.facts.items()}
        digest = hashlib.blake2b(json.dumps(facts).encode(), digest_size=7).digest()
        own = [*self.own, *[0] * (_OWN_NUMBERS - len(self.own))]
        numbers = [error is not None, int.from_bytes(digest, "big"), next(_serials), *own]
        everyone = self.team.stacked(torch.tensor(numbers, device="cpu")).T.tolist()
        failed, digests, (self.serial, *_), *self.everyone = everyone
        if any(failed) or len(set(digests)) > 1:
            report = {"rank": dist.get_rank(), "facts": facts, "error": _described(error)}
            _raise(self._reports(report), error)

    def _reports(self, report: Mapping[str, object]) -> list[Any]:
        text = json.dumps(report).encode()
        longest = int(self.team.stacked(torch.tensor([len(text)], device="cpu")).max())
        padded = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8)
        return [json.loads(bytes(row)) for row in self.team.stacked(padded).tolist()]


def _described(error: Exception | None) -> dict[str, object] | None:
    if error is None:
        return None
    if isinstance(error, RefusalError):
        reasons = [asdict(reason) for reason in error.reasons]
        return {"kind": type(error).__name__, "text": error.summary, "reasons": reasons}
    if isinstance(error, InputError):
        return {"kind": "InputError", "text": str(error)}
    return {"kind": "", "text": f"{type(error).__name__}: {error}"}


def _raise(reports: list[Any], own_error: Exception | None) -> NoReturn:
    failures = [report for report in reports if report["error"]]
    if not failures:
        raise InputError(f"the ranks disagree: {'; '.join(_differences(reports))}")
    first = failures[0]["error"]
    alike = [report["rank"] for report in failures if report["error"] == first]
    if own_error is not None and len(alike) == len(reports):
        raise own_error
    text = f"on {_named(alike)}: {first['text']}"
    if others := [report["rank"] for report in failures if report["error"] != first]:
        text += f" (and it failed otherwise on {_named(others)})"
    if first["kind"] in _REFUSALS:
        reasons = [Reason(**reason) for reason in first["reasons"]]
        raise _REFUSALS[first["kind"]](text, reasons) from own_error
    raise (InputError if first["kind"] == "InputError" else HotshoeError)(text) from own_error


def _differences(reports: list[Any]) -> Iterator[str]:
    for name in reports[0]["facts"]:
        holders = defaultdict(list)
        for report in reports:
            holders[report["facts"].get(name, "absent")].append(report["rank"])
        if len(holders) > 1:
            odd_first = sorted(holders.items(), key=lambda held: len(held[1]))
            values = (f"{_short(value)} on {_named(ranks)}" for value, ranks in odd_first)
            yield f"{name} is {', but '.join(values)}"
            if name == "the call":
                return  # different calls state different facts


def _short(value: str) -> str:
    return value if len(value) <= _LONGEST_VALUE else f"{value[:_LONGEST_VALUE]}..."


def _named(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
