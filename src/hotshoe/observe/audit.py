"""Which of a program's calls are computed again, and what error is too much. See docs/watch.md."""

import math
import numbers
from collections import Counter
from collections.abc import Hashable

from hotshoe.core.environment import audit_setting
from hotshoe.core.errors import ConformanceError, InputError, Reason
from hotshoe.observe.receipts import Kind, Receipt

_PERIOD = 512  # once the numbers below have grown this far apart, they stay so
_NUMBERS_IN_A_MODEL = frozenset(2**n for n in range(9))
_NUMBERS_IN_A_MODULE = frozenset({1, 8, 64})
_DECODING_STRIDE = 16  # a cache that grows key by key counts as longer after so many
_FEW_QUERIES = 16
# A right kernel stays below these, on real models too. Past them, a report calls it wrong.
_USUAL_ERROR, _QUANTISED_ERROR = 0.02, 0.1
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


class Audit:
    """The sampling of one log. It keeps a few numbers for each kind of call, and no tensor."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self._counts: Counter[Hashable] = Counter()
        self._most: dict[str, tuple[int, int, int]] = {}  # queries and keys sampled; keys seen

    def is_due(self, kind: Kind, queries: int, keys: int) -> bool:
        """Count a call, and say whether to sample it. Kernels go wrong at new lengths."""
        shared, own = kind.key_without_module, (kind.key, queries <= _FEW_QUERIES)
        in_model = self._counts[shared] = self._counts[shared] + 1
        in_module = self._counts[own] = self._counts[own] + 1
        most_queries, most_keys, seen = self._most.get(shared, (0, 0, 0))
        is_due = (
            in_module in _NUMBERS_IN_A_MODULE
            or in_model in _NUMBERS_IN_A_MODEL
            or not (in_module % _PERIOD and in_model % _PERIOD)
            or queries > most_queries
            or keys > seen + 1
            or keys >= most_keys + _DECODING_STRIDE
        )
        if is_due:
            self._most[shared] = max(queries, most_queries), max(keys, most_keys), max(keys, seen)
        elif keys > seen:
            self._most[shared] = most_queries, most_keys, keys
        return is_due

    def failure(self, receipt: Receipt, place: str, error: float) -> ConformanceError:
        fault = f"is off by {error:.2g} in the L2 norm, where {self.limit:g} is allowed"
        if error == math.inf:
            fault = "gave an output that is not finite, from finite inputs"
        reason = Reason(
            "wrong-output",
            f"a call{f' in {place}' if place else ''} {fault} ({receipt.build})",
            "use another kernel there, and report this to the kernel's makers",
            receipt.provider,
        )
        return ConformanceError("the audit found a wrong answer", [reason])


def audit_for(limit: float | None) -> Audit | None:
    return None if limit is None else Audit(limit)


def is_wrong(receipt: Receipt) -> bool:
    """Whether rounding cannot explain the receipt's error."""
    is_quantised = "sage" in receipt.provider or "int8" in receipt.build
    return (receipt.error or 0.0) > (_QUANTISED_ERROR if is_quantised else _USUAL_ERROR)
