"""A gloo group of processes on this machine, one thread each, that stays up for many calls."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, as_completed
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from hotshoe.child import Child

_Result = TypeVar("_Result")


class Ranks:
    """The ranks find each other through a file, and talk on the loopback interface only."""

    def __init__(self, size: int, timeout: float = 600.0) -> None:
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="hotshoe-ranks-"))
            self._children = [
                stack.enter_context(Child(reraises=(BaseException,), shows_output=True))
                for _ in range(size)
            ]
            store, ranks = str(Path(folder, "store")), enumerate(self._children)
            _results([child.submit(_join, store, rank, size, timeout) for rank, child in ranks])
            self._cleanup = stack.pop_all()

    def start(self, function: Callable[..., _Result], *arguments: Any) -> list[Future[_Result]]:
        return [child.submit(function, *arguments) for child in self._children]

    def run(self, function: Callable[..., _Result], *arguments: Any) -> list[_Result]:
        """Calls `function` on every rank, and returns the results in the order of the ranks."""
        return _results(self.start(function, *arguments))

    def close(self) -> None:
        """Kills the ranks, since some may be waiting for one that has failed."""
        self._cleanup.close()

    def __enter__(self) -> "Ranks":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _results(futures: list[Future[_Result]]) -> list[_Result]:
    for future in as_completed(futures):
        future.result()  # raises the first error, whichever rank has it
    return [future.result() for future in futures]


def _join(store: str, rank: int, size: int, timeout: float) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(store, size),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=timeout),
    )
