"""Interleaved timing. A machine's speed drifts, so only times from one run are compared."""

import math
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from hotshoe.checks.devices import synchronize

_SHORTEST_SAMPLE = 0.01  # seconds; quicker calls are repeated
_SETTLE = 0.02  # one library's threads spin for a while, and would slow the next one's
_HOPELESS = 2.0  # a candidate this many times slower than its group's best is timed no further

_Key = TypeVar("_Key")


def best_times(
    candidates: Mapping[_Key, Callable[[], object]],
    rounds: int,
    device: str = "cpu",
    group: Callable[[_Key], object] = lambda key: key,
) -> dict[_Key, float]:
    """The least seconds per call of each candidate, taking turns for `rounds` rounds."""
    best = {key: _sample(run, 1, device) for key, run in candidates.items()}
    for done in range(rounds):
        for key, run in candidates.items():
            rival = min(seconds for other, seconds in best.items() if group(other) == group(key))
            if done and best[key] > _HOPELESS * rival:
                continue
            time.sleep(_SETTLE)
            repeats = math.ceil(_SHORTEST_SAMPLE / best[key])
            for _ in range(1 if best[key] > 10 * _SHORTEST_SAMPLE else 2):  # the first wakes up
                best[key] = min(best[key], _sample(run, repeats, device))
    return best


def _sample(run: Callable[[], object], repeats: int, device: str) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    synchronize(device)
    return (time.perf_counter() - start) / repeats
