"""One run of `make gpu`, which continues the results file of its setup and then reports."""

import argparse
import contextlib
import fcntl
import json
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from gpu import plan
from gpu.summary import summary
from hotshoe.child import cores
from hotshoe.core.devices import checked_device
from hotshoe.core.errors import InputError
from hotshoe.selection import names
from hotshoe.verify.results import Result, ResultFile, code_files, describe_setup, digest, read_runs
from hotshoe.verify.runner import providers_of

RESULTS = Path(__file__).with_name("results")

_SOURCE = Path(__file__).parent
_MOST_PROCESSES = 16
_BYTES_A_PROCESS = 2 * 2**30  # device memory for a context, the libraries and small cases


def run(options: argparse.Namespace, sets: Mapping[str, str], deadline: float) -> bool:
    """Returns whether something has passed and nothing has failed, in this run or earlier ones."""
    device = checked_device(options.device)
    if device == "cpu" and not options.device:
        raise InputError(
            f"torch {torch.__version__} finds no accelerator: "
            f"name one with DEVICE=, or rehearse with DEVICE=cpu"
        )
    stages = plan.filtered(plan.stages(device), options.case)
    backends = _named(options.backend, device) if options.backend else plan.backends(device)
    require_same_code = _watch(code_files(_SOURCE))
    setup = {**describe_setup(device, _SOURCE), "kit": sets}
    path = _path_for(setup, options.results or RESULTS)
    with _locked(path):
        earlier = [result for it in read_runs(path) for result in it.results]
        work, file = plan.Plan(stages, backends, device, earlier), ResultFile(path, setup)
        _say(f"{setup['name']}, torch {setup['torch']}: {len(earlier)} earlier results in {path}")

        def record(result: Result) -> None:
            require_same_code()
            file.add(result)
            _say(f"[{deadline - time.monotonic():3.0f} s, {work.cases_left()} left] {result}"[:240])

        work.run(deadline, options.jobs or _processes(device), options.timeout, record)
    print(*summary(work.results), sep="\n")
    if not sets:
        print("skipped: the kit: there is none; `make gpu-kit` gathers third-party kernels")
    if left := work.cases_left():
        print(f"The time is up with {left} cases left. The same command goes on from here.")
    passed = sum(it.finding.status == "passed" for it in work.results)
    failed = sum(not it.finding.holds for it in work.results)
    print(f"{passed} passed and {failed} failed. The results are in {path}")
    return passed > 0 and failed == 0


def _named(backends: list[str], device: str) -> list[str]:
    """A family stands for its providers, and `auto` for itself."""
    parsed = names.parse(",".join(backends))
    found = ([it] if it == names.AUTO else providers_of(it, device) for it in parsed)
    return list(dict.fromkeys(name for providers in found for name in providers))


def _path_for(setup: Mapping[str, Any], folder: Path) -> Path:
    """Each setup has a file of its own. A new one starts as a copy of the tree's, if any."""
    words = (
        "cpu"
        if setup["device"] == "cpu"
        else "-".join(re.findall("[a-z0-9]+", setup["name"].lower()))
    )
    path = folder / f"{words}-{digest([json.dumps(setup).encode()])}.jsonl"
    folder.mkdir(parents=True, exist_ok=True)
    if not path.exists() and (RESULTS / path.name).exists():
        shutil.copyfile(RESULTS / path.name, path)
    return path


def _watch(files: list[Path]) -> Callable[[], None]:
    """Each new process reads the code again, so an edit during a run would mix two versions."""
    times = {path: path.stat().st_mtime_ns for path in files}

    def require_unchanged() -> None:
        for path, time_before in times.items():
            if not path.exists() or path.stat().st_mtime_ns != time_before:
                raise InputError(f"{path} has changed during the run: start it again")

    return require_unchanged


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is writing {path}: wait for it to end") from None
        yield


def _processes(device: str) -> int:
    most = min(cores(), _MOST_PROCESSES)
    properties_of = getattr(torch.get_device_module(device), "get_device_properties", None)
    if properties_of is None:
        return most if device == "cpu" else min(most, 2)
    memory: int = getattr(properties_of(torch.device(device).index), "total_memory", 0)
    return max(1, min(most, memory // _BYTES_A_PROCESS))


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
