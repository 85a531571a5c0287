"""Which of a program's calls are computed again, and what error is too much. See docs/watch.md."""

import math
import numbers
from dataclasses import dataclass

from hotshoe.core.environment import audit_setting
from hotshoe.core.errors import ConformanceError, InputError, Reason
from hotshoe.observe.receipts import Kind, Receipt

_PERIOD = 127  # calls in a model. It is a prime, so that the samples go round its layers
_NUMBERS_IN_A_MODEL = frozenset(2**n for n in range(7))
_NUMBERS_IN_A_MODULE = frozenset({1, 32})
_DECODING_STRIDE = 16  # a cache that grows key by key counts as longer after so many
_FEW_QUERIES = 16
# A right kernel stays below these, on real models too. Past them, a report calls it wrong.
_USUAL_ERROR, _INT8_ERROR, _FP8_ERROR = 0.02, 0.1, 0.25
_WORDS = {"": False, "0": False, "false": False, "1": True, "true": True}


def checked_limit(audit: object) -> float | None:
    """The error past which an audit raises, or None for no audit. False defers to HOTSHOE_AUDIT."""
    name = "audit"
    if audit is False or audit is None:
        name, text = "HOTSHOE_AUDIT", audit_setting() or ""
        try:
            audit = _WORDS[text.lower()] if text.lower() in _WORDS else float(text)
        except ValueError:
            audit = text
    if isinstance(audit, bool):
        return math.inf if audit else None
    if not isinstance(audit, numbers.Real) or not float(audit) > 0:
        switch = "True, False" if name == "audit" else "1, 0"
        raise InputError(
            f"{name} must be {switch} or the largest error to allow, such as 0.05, "
            f"got {audit!r:.60}"
        )
    return float(audit)


@dataclass(slots=True)
class _Progress:
    """The calls of one kind so far, and their greatest lengths."""

    calls: int = 0
    keys: int = 0
    sampled_queries: int = 0
    sampled_keys: int = 0


class Audit:
    """The sampling of one log. It keeps a few numbers for each kind of call, and no tensor."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self._progress: dict[str, tuple[list[int], _Progress]] = {}  # by kind
        self._in_model: dict[str, _Progress] = {}  # by kind, whatever its module

    def is_due(self, kind: Kind, queries: int, keys: int) -> bool:
        """Count a call, and say whether to sample it. Kernels go wrong at new lengths."""
        if (known := self._progress.get(kind.key)) is None:
            shared = self._in_model.setdefault(kind.key_without_module, _Progress())
            known = self._progress[kind.key] = [0, 0], shared
        (in_module, model), is_decoding = known, queries <= _FEW_QUERIES
        in_module[is_decoding] = number = in_module[is_decoding] + 1
        model.calls += 1
        is_due = (
            number in _NUMBERS_IN_A_MODULE
            or model.calls in _NUMBERS_IN_A_MODEL
            or not model.calls % _PERIOD
            or queries > model.sampled_queries
            or keys > model.keys + 1
            or keys >= model.sampled_keys + _DECODING_STRIDE
        )
        if keys > model.keys:
            model.keys = keys
        if is_due:
            model.sampled_queries = max(queries, model.sampled_queries)
            model.sampled_keys = max(keys, model.sampled_keys)
        return is_due

    def failure(self, receipt: Receipt, place: str, error: float) -> ConformanceError:
        fault = f"is off by {error:.2g} in the L2 norm, where {self.limit:g} is allowed"
        if error == math.inf:
            fault = "gave an output that is not finite, from finite inputs"
        fix = "use another kernel there, and report this to the kernel's makers"
        if receipt.approximate:
            fix = "these values quantise badly: give that module an exact provider"
        reason = Reason(
            "wrong-output",
            f"a call{f' in {place}' if place else ''} {fault} ({receipt.build})",
            fix,
            receipt.provider,
        )
        return ConformanceError("the audit found a wrong answer", [reason])


def audit_for(limit: float | None) -> Audit | None:
    return None if limit is None else Audit(limit)


def is_wrong(receipt: Receipt) -> bool:
    """Whether rounding cannot explain the receipt's error."""
    return (receipt.error or 0.0) > (quantising_error(receipt) or _USUAL_ERROR)


def quantising_error(receipt: Receipt) -> float:
    """The most that quantising explains. An approximate kernel's build says if it uses fp8."""
    if not receipt.approximate:
        return 0.0
    return _FP8_ERROR if "fp8" in receipt.build else _INT8_ERROR
