"""`hotshoe run`, as a user starts it."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import oracle
from comparing import tensors
from flash_oracle import assert_close, tables, turned
from lanes import ROOT

COMMAND = [sys.executable, "-m", "hotshoe", "run"]
HOSTS = """
import runpy, torch, models
runpy.run_path({script!r})

from diffusers.utils import is_flash_attn_available, is_flash_attn_3_available
assert is_flash_attn_available() and is_flash_attn_3_available()
wan = models.wan()
stock = wan.run()
for backend in ("flash", "flash_varlen", "_flash_varlen_3"):
    wan.model.set_attention_backend(backend)
    torch.testing.assert_close(wan.run(), stock, atol=1e-4, rtol=1e-4)

import transformers.utils
assert transformers.utils.is_flash_attn_greater_or_equal("2.8.3")
eager, default = (models.decoder(implementation=it).run() for it in ("eager", None))
torch.testing.assert_close(default, eager, atol=1e-4, rtol=1e-4)
"""


@pytest.fixture
def run(tmp_path):
    def run(*arguments, code=None, **environment):
        if code is not None:
            (tmp_path / "script.py").write_text(code)
        return subprocess.run(
            [*COMMAND, *arguments],
            cwd=tmp_path,
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )

    return run


def report_of(done):
    report = json.loads(done.stderr.splitlines()[-1])
    assert (report["version"], report["status"]) == (1, done.returncode)
    return report


def test_a_flash_attn_script_runs_and_the_hosts_work_beside_it(run, tmp_path):
    q, k, v = tensors((3, 12), (3, 12), size=32, dtype=torch.bfloat16)
    cos, sin = tables(12, 16, torch.bfloat16)
    torch.save((q, k, v, cos, sin, torch.tensor([8, 3, 5])), tmp_path / "in.pt")
    code = HOSTS.format(script=str(Path(__file__).with_name("decoder.py")))
    done = run("--json", "script.py", "in.pt", "out.pt", code=code, PYTHONPATH=str(ROOT / "tests"))
    assert done.returncode == 0, done.stderr

    q, k = (turned(it, cos, sin, range(12), False) for it in (q, k))
    made = torch.arange(12) < torch.tensor([[12], [7], [9]])
    expected, _ = oracle.dense(q, k, v, causal=True)
    assert_close(torch.load(tmp_path / "out.pt")[made], expected[made])
    calls = {"bfloat16": 0, "float32": 0}
    for receipt in report_of(done)["receipts"]:
        assert receipt["provider"] in ("cpu", "torch-flash", "torch-sdpa", "eager")
        calls[receipt["dtype"]] += receipt["calls"]
    assert calls["bfloat16"] == 1 + 4
    assert calls["float32"] > 0  # diffusers' own FlashAttention backends


def test_children_have_it_too_and_their_receipts_add_up(run, tmp_path):
    code = """
import subprocess, sys, torch
from flash_attn_interface import flash_attn_func
q = torch.ones(1, 2, 4, 8)
flash_attn_func(q, q, q, window_size=(1, 0))
if len(sys.argv) == 1:
    subprocess.run([sys.executable, __file__, "child"], check=True)
    sys.exit(3)
"""
    folder = tmp_path / "kept"
    folder.mkdir()
    (folder / "receipts-1-earlier.json").write_text("of another run")
    done = run("--backend", "reference", "script.py", code=code, HOTSHOE_RECEIPTS="kept")
    assert done.returncode == 3
    (line,) = done.stderr.splitlines()
    assert line.startswith("hotshoe: reference (")
    assert line.endswith("2 calls; float32 on cpu, 4/4 heads of 8, window_size=(1, 0)")
    assert len(list(folder.iterdir())) == 3


@pytest.mark.parametrize("program", [["script.py"], ["-m", "script"]])
def test_all_that_follows_the_program_is_its_own(run, program):
    own = ["--help", "--backend", "x", "-m", "--", "a b", "$HOME", ""]
    code = """
import json, sys
from importlib.metadata import distributions
versions = [it.version for it in distributions(name="flash-attn-3")]
print(json.dumps([__name__, sys.argv[1:], versions]))
"""
    done = run("--only", "fa2", *program, *own, code=code)
    assert json.loads(done.stdout) == ["__main__", own, []]
    assert (done.returncode, done.stderr) == (
        0,
        "hotshoe: no known attention kernel ran\n",
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "there is no script 'absent.py'"),
        (["--only", "fa9", "script.py"], "only must be 'fa2' or 'fa3'"),
        (["--backend", "cpuu", "script.py"], "did you mean 'cpu'?"),
        ([], "Missing argument"),
    ],
)
def test_wrong_usage_starts_nothing(run, arguments, message):
    done = run(*arguments, code="print('started')")
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_a_damaged_file_of_receipts_does_not_hide_the_status(run):
    folder = "json.loads(os.environ['HOTSHOE_WATCH'])[0][0]"
    code = f"import json, os\nopen({folder} + '/receipts-0.json', 'w'); exit(5)"
    done = run("script.py", code=code)
    assert done.returncode == 5
    assert "receipts-0.json cannot be read as receipts" in done.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such signals")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_reaches_the_program(tmp_path, name):
    code = """
import signal, time
signal.signal(signal.SIGINT, signal.SIG_DFL)
time.sleep(0.3)
print(flush=True)
time.sleep(60)
"""
    (tmp_path / "script.py").write_text(code)
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    command = [*COMMAND, tmp_path / "script.py"]
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        process.stdout.readline()
        process.send_signal(getattr(signal, name))
        assert "no known attention kernel" in process.communicate(timeout=30)[1]
    assert process.returncode == 128 + getattr(signal, name)
