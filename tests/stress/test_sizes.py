"""The largest inputs, and running out of memory."""

import subprocess
import sys

import pytest
import torch

import hotshoe
import oracle
from cases import assert_close

pytestmark = pytest.mark.slow


def test_131072_tokens():
    q, k, v = (torch.randn(1, 2**17, 1, 32) for _ in "qkv")
    out, lse = hotshoe.attention(q, k, v, causal=True, return_lse=True, backend="cpu")
    for row in (0, 95, 96, 2**16, 2**17 - 1):
        exact_out, exact_lse = oracle.dense(q[:, row, None], k[:, : row + 1], v[:, : row + 1])
        assert_close(out[:, row, None], exact_out)
        assert_close(lse[..., row, None], exact_lse)


def test_100000_sequences_of_one_token():
    q, k, v = (torch.randn(100_000, 2, 16, requires_grad=True) for _ in "qkv")
    out, lse = hotshoe.varlen_attention(q, k, v, range(100_001), return_lse=True, backend="cpu")
    assert_close(out, v)
    assert_close(lse.T, (q.double() * k).sum(-1) / 4)
    dq, dv = torch.autograd.grad(out, (q, v), torch.ones_like(out))
    assert_close(dq, torch.zeros_like(q))
    assert_close(dv, torch.ones_like(v))


def test_keys_past_2_to_the_31_elements():
    """Only the last key resembles the query, so the output is its value."""
    k = torch.zeros(1, 2**24 + 5, 1, 128, dtype=torch.bfloat16)
    k[0, -1, 0] = torch.linspace(2, 4, 128)
    assert k.numel() > 2**31
    for queries in (1, 20):
        q = torch.ones(1, queries, 1, 128, dtype=torch.bfloat16)
        assert_close(hotshoe.attention(q, k, k, backend="cpu"), k[:, -1:].expand_as(q), 2e-2)


def test_an_output_past_2_to_the_31_elements():
    q, k, v = (torch.randn(1, length, 1, 128).bfloat16() for length in (1, 3, 3))
    out = hotshoe.attention(q.expand(1, 2**24 + 5, 1, 128), k, v, backend="cpu")
    assert_close(out[:, -1:], oracle.dense(q, k, v)[0], 2e-2)
    assert torch.equal(out.amin(1), out.amax(1))


STARVED = """
import re, resource, threading, torch, hotshoe
one = torch.ones(1, 1, 1, 64)
def attend(batch, queries, keys):
    q, k = one.expand(batch, queries, 1, 64), one.expand(batch, keys, 1, 64)
    try:
        print(hotshoe.attention(q, k, k, backend="cpu").mean().item())
    except (MemoryError, RuntimeError) as error:
        print(type(error).__name__)
attend(2, 300, 300)
go = threading.Event()
newcomer = threading.Thread(target=lambda: (go.wait(), attend(1, 1, 1)))
newcomer.start()
used = int(re.search(r"VmData:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (used + 4 * 2**20, -1))
attend(1, 10**6, 1)  # the output
attend(1000, 8, 10**6)  # the partial results of split keys
go.set(), newcomer.join()  # a new thread's scratch
attend(2, 300, 300)
"""


def test_a_failed_allocation_is_an_exception_and_the_next_call_works():
    done = subprocess.run([sys.executable, "-c", STARVED], capture_output=True, text=True)
    assert done.stdout.split() == ["1.0", "RuntimeError", *["MemoryError"] * 2, "1.0"], done.stderr
