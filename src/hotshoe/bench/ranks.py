"""A gloo group of processes on this machine, one thread each, that stays up for many calls."""

import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

_Result = TypeVar("_Result")


class Ranks:
    """They meet through a file, and talk on the loopback interface only."""

    def __init__(self, size: int, timeout: float = 600.0) -> None:
        self.size = size
        self._folder = tempfile.TemporaryDirectory(prefix="hotshoe-ranks-")
        spawn = multiprocessing.get_context("spawn")
        self._processes = [ProcessPoolExecutor(1, spawn) for _ in range(size)]
        store = str(Path(self._folder.name, "store"))
        try:
            ranks = enumerate(self._processes)
            self._finish([it.submit(_join, store, rank, size, timeout) for rank, it in ranks])
        except BaseException:
            self.close()
            raise

    def start(self, function: Callable[..., _Result], *arguments: Any) -> list[Future[_Result]]:
        return [process.submit(function, *arguments) for process in self._processes]

    def run(self, function: Callable[..., _Result], *arguments: Any) -> list[_Result]:
        """What `function` returns on each rank."""
        return self._finish(self.start(function, *arguments))

    def close(self) -> None:
        """It does not wait for a rank that is itself waiting for one that failed."""
        for process in self._processes:
            for child in (process._processes or {}).values():
                child.kill()
            process.shutdown(cancel_futures=True)
        self._folder.cleanup()

    def __enter__(self) -> "Ranks":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @staticmethod
    def _finish(futures: list[Future[_Result]]) -> list[_Result]:
        for future in as_completed(futures):
            future.result()  # the first error, whichever rank has it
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
