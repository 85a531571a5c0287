"""Many threads, many processes, many calls."""

import json
import multiprocessing
import resource
import threading
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch

import hotshoe

pytestmark = pytest.mark.slow

BACKENDS = ("cpu", "reference", "torch-flash", "torch-sdpa")


def test_eight_threads_keep_their_own_scopes():
    start = threading.Barrier(8)

    def work(number):
        outer, inner = BACKENDS[number % 4], BACKENDS[(number + 1) % 4]
        q = torch.randn(1, 70, number + 1, 16)
        results = {}
        start.wait(60)
        with hotshoe.record() as log, hotshoe.use(outer):
            for _ in range(1000):
                out = hotshoe.attention(q, q, q)
                assert torch.equal(out, results.setdefault(outer, out))
                with hotshoe.use(inner), hotshoe.record() as nested:
                    out = hotshoe.attention(q, q, q)
                assert torch.equal(out, results.setdefault(inner, out))
                assert [(r.provider, r.calls) for r in nested.receipts] == [(inner, 1)]
        torch.testing.assert_close(results[outer], results[inner])
        found = [(r.provider, r.heads, r.calls) for r in log.receipts]
        assert found == [(outer, number + 1, 1000), (inner, number + 1, 1000)]

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_give_the_same_bits_and_leave_receipts(method, tmp_path, monkeypatch):
    monkeypatch.setenv("HOTSHOE_RECEIPTS", str(tmp_path))
    # Large enough for our threads, and too small for torch's own, which hang after a fork.
    batches = [torch.randn(1, 200, 2, 32).bfloat16() for _ in range(40)]
    attend = partial(hotshoe.attention, causal=True, backend="cpu")
    expected = [attend(q, q, q) for q in batches]
    with ProcessPoolExecutor(3, multiprocessing.get_context(method)) as pool:
        assert all(map(torch.equal, pool.map(attend, batches, batches, batches), expected))
    calls = Counter()
    for file in tmp_path.glob("*.json"):
        stored = json.loads(file.read_text())
        calls[stored["pid"]] += sum(receipt["calls"] for receipt in stored["receipts"])
    del calls[multiprocessing.current_process().pid]
    assert calls.total() == len(batches)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def test_a_million_tiny_calls_leave_memory_flat():
    """Lengths and scopes keep changing, as in a server."""
    tokens = torch.randn(1, 16, 1, 64).bfloat16()
    views = [tokens[:, :length] for length in range(1, 17)]

    def thousands(count):
        for n in range(count * 1000):
            with hotshoe.use("cpu"):
                hotshoe.attention(views[n % 16], tokens, tokens, return_lse=n % 3 == 0)

    with hotshoe.record() as log:
        thousands(100)
        before = resident_bytes()
        thousands(900)
        grown = resident_bytes() - before
    print(f"grew by {grown} bytes")
    assert sum(receipt.calls for receipt in log.receipts) == 10**6
    assert grown < 2**20
