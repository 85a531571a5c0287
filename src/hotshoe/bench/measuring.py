"""Measures time and peak memory. A machine's speed drifts, so rivals are timed in turns."""

import ctypes
import math
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from hotshoe.core.devices import synchronize

_SHORTEST_SAMPLE = 0.01  # seconds; quicker calls are repeated
_SETTLE = 0.02  # one library's threads spin for a while, and would slow the next one's
_HOPELESS = 2.0  # a candidate this many times slower than its group's best is timed no further
_STATUS = Path("/proc/self/status")
KNOWS_MEMORY = _STATUS.exists()  # only Linux reports a peak that can be reset

_Key = TypeVar("_Key")


def best_times(
    candidates: Mapping[_Key, Callable[[], object]],
    rounds: int,
    device: str = "cpu",
    group: Callable[[_Key], object] = lambda key: key,
) -> dict[_Key, float]:
    """Returns each candidate's least seconds per call, over `rounds` rounds of turns."""
    best = {key: mean_time(run, 1, device) for key, run in candidates.items()}
    for done in range(rounds):
        for key, run in candidates.items():
            rival = min(seconds for other, seconds in best.items() if group(other) == group(key))
            if done and best[key] > _HOPELESS * rival:
                continue
            time.sleep(_SETTLE)
            repeats = math.ceil(_SHORTEST_SAMPLE / best[key])
            for _ in range(1 if best[key] > 10 * _SHORTEST_SAMPLE else 2):  # the first warms up
                best[key] = min(best[key], mean_time(run, repeats, device))
    return best


def mean_time(run: Callable[[], object], repeats: int, device: str) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    synchronize(device)
    return (time.perf_counter() - start) / repeats


def reset_peak_memory() -> int:
    """Restarts `peak_memory` from the bytes that are resident now, and returns those."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # or freed memory would be used again without raising the peak
    _STATUS.with_name("clear_refs").write_text("5")
    return _resident("VmRSS")


def peak_memory() -> int:
    return _resident("VmHWM")


def _resident(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+) kB", _STATUS.read_text())
    return 1024 * int(kilobytes)
