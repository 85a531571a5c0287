"""Receipts, and the remarks that say what a watch could not count. See docs/receipts.md.

`import hotshoe` imports this module, so it must not import torch.
"""

import json
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from hotshoe.core.request import GEOMETRY, Request

FORMAT_VERSION = 1
REASONS_APART = ". Also, "  # in a note that has several
_UNKNOWN_GEOMETRY: dict[str, Any] = dict(zip(GEOMETRY, ("", "", 0, 0, 0, 0), strict=True))


@dataclass(frozen=True)
class Receipt:
    """A count of the calls that ran one kernel, and differed only in their lengths and values."""

    provider: str
    build: str
    calls: int
    module: str | None  # the caller's path in an attached or a watched model
    device: str
    dtype: str
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    options: dict[str, object]  # those that differ from their defaults
    captured: bool  # into a CUDA graph, whose replays are not counted
    note: str | None = None  # why a slower path was taken, and what to change
    error: float | None = None  # the audit's worst relative L2 error
    component: str | None = None  # a watched model's name in its pipeline, or else its class
    compiled: bool = False  # into generated code, and counted by the runs of its graph
    approximate: bool = False  # the kernel quantised these calls

    def __str__(self) -> str:
        parts = [f"{self.provider} ({self.build}): {counted(self.calls, 'call')}"]
        parts[0] += f" in {self.module}" if self.module else ""
        parts[0] += " captured in a CUDA graph" if self.captured else ""
        parts[0] += " in generated code" if self.compiled else ""
        if self.dtype:
            geometry = (getattr(self, name) for name in GEOMETRY)
            known = {name: it for name, it in self.options.items() if name in Request._fields}
            parts.append(str(Request(*geometry, **known)))
        if self.approximate:
            parts.append("approximate")
        if self.error is not None:
            parts.append(f"error {self.error:.2g}")
        return "; ".join(parts)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def without_geometry(provider: str, build: str, calls: int, module: str | None) -> Receipt:
    """A receipt for calls whose arguments are unknown."""
    return Receipt(provider, build, calls, module, **_UNKNOWN_GEOMETRY, options={}, captured=False)


def worse(a: float | None, b: float | None) -> float | None:
    """The larger of two errors. None is that of a call which was not audited."""
    return b if a is None else a if b is None else max(a, b)


def to_json(document: object) -> str:
    """JSON has no infinity. An error of 1e999 is valid there, and reads back as one."""
    return json.dumps(document).replace('"error": Infinity', '"error": 1e999')


# How the calls of a receipt were seen. The gate's reports hold these.
THIS_PROCESS = "receipts"
OTHER_PROCESS = "receipts of another process"
DISPATCHER = "torch's dispatcher"
PYTHON_CALL = "its Python function"
COMPILER = "torch's compiler"

Seen = list[tuple[str, Receipt]]  # each receipt, after the evidence for it


class Kind:
    """What is equal for the calls of one receipt. Making one is slow, so callers keep theirs."""

    __slots__ = ("evidence", "key", "key_without_module", "receipt")

    def __init__(self, receipt: Receipt, evidence: str = THIS_PROCESS) -> None:
        self.receipt, self.evidence = replace(receipt, calls=0, error=None), evidence
        self.key = repr(vars(self.receipt))
        self.key_without_module = repr(vars(self.receipt) | {"module": None})


class Remark(NamedTuple):
    """Something that a watch found, other than a call.

    fault      the observer itself failed, so calls may be missing
    unseen     code ran that the observer cannot see or count
    unread     a part of a server's folder of receipts could not be read
    softmax    the module `subject`, of a library that we do not know, may attend by hand
    asked      the program asked for the kernel `subject`; `detail` is the error that it got
    installed  the program could have imported the provider `subject`
    python     the Python `subject` imported torch
    failed     an error ended a child of the process `detail`; `subject` is its cause, if known
    """

    code: Literal["fault", "unseen", "unread", "softmax", "asked", "installed", "python", "failed"]
    subject: str
    detail: str = ""
