"""Helpers for the tests of `hotshoe watch`."""

import importlib
import json
import os
import subprocess
import sys
from collections import Counter
from typing import NamedTuple

import torch

from lanes import ROOT

KERNEL = (ROOT / "tests/hub_kernel.py").read_text()
COMMAND = [sys.executable, "-m", "hotshoe", "watch"]
PROLOGUE = """
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
def attend(times=1, **options):
    for _ in range(times):
        out = sdpa(*[torch.ones(1, 2, 4, 8)] * 3, **options)
    return float(out.sum())
"""


class Watched(NamedTuple):
    status: int
    stdout: str
    stderr: str
    receipts: list

    @property
    def calls(self):
        return calls_by_kernel(self.receipts)


def watched(folder, *arguments, code=None, environment=None, **options):
    """Run `hotshoe watch` in `folder`, where script.py then holds `code`."""
    if code is not None:
        (folder / "script.py").write_text(code)
    output = folder / "receipts.json"
    done = subprocess.run(
        [*COMMAND, "--output", output, *(arguments or ["script.py"])],
        cwd=folder, env=environment or os.environ, capture_output=True, text=True, **options,
    )  # fmt: skip
    assert output.exists(), done.stderr
    report = json.loads(output.read_text())
    assert (report["version"], report["status"]) == (1, done.returncode)
    assert "the observer failed" not in done.stderr or "fault" in (code or ""), done.stderr
    return Watched(done.returncode, done.stdout, done.stderr, report["receipts"])


def calls_by_kernel(receipts):
    calls = Counter()
    for receipt in receipts:
        fields = receipt if isinstance(receipt, dict) else vars(receipt)
        calls[fields["provider"]] += fields["calls"]
    return dict(calls)


def seen(log):
    assert "the observer failed" not in str(log), log
    return [(it.provider, it.calls, it.module) for it in log.receipts]


def imported(monkeypatch, folder, name, code=KERNEL):
    """Write a module and import it, until the test ends."""
    (folder / f"{name}.py").write_text(code)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setitem(sys.modules, name, None)  # so that the import is undone
    del sys.modules[name]
    return importlib.import_module(name)


def profiled_calls(run):
    """An independent count of SDPA's kernels, by torch's profiler."""
    ops = {
        "aten::_scaled_dot_product_flash_attention_for_cpu": "torch-flash",
        "aten::_scaled_dot_product_attention_math": "torch-math",
    }
    with torch.profiler.profile() as profile:
        run()
    return {ops[it.key]: it.count for it in profile.key_averages() if it.key in ops}
