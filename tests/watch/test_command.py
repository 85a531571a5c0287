"""`hotshoe watch`, as a user starts it."""

import json
import os
import signal
import subprocess
import sys

import pytest

import hotshoe
from gate_sides import command
from lanes import ROOT
from local_hub import OLDER_EXACT, STABLE_ABI, LocalHub
from watching import COMMAND, KERNEL, PROLOGUE, calls_by_kernel, watched

NOSY = f"""
import os, signal, sys, threading
def libraries():
    names = {{name.partition(".")[0] for name in sys.modules}} - set(sys.stdlib_module_names)
    return sorted(names - {{"hotshoe", "sitecustomize"}})
print(libraries(), __name__, sys.argv, sys.path, input(), os.environ.get("CHAINED"))
os.environ["OMP_NUM_THREADS"] = "1"
{PROLOGUE}
torch.manual_seed(0)
print(attend(dropout_p=0.5), attend(3), torch.rand(2), torch.get_num_threads())
print(libraries(), sorted(it for it in sys.modules if it.startswith("torch")))
print(threading.active_count(), signal.getsignal(signal.SIGTERM), type(torch.__loader__))
sys.exit(7)
"""


@pytest.mark.parametrize("flags", [[], ["--audit"]])
def test_the_program_runs_as_it_would_and_the_report_explains(tmp_path, flags):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import os; os.environ['CHAINED'] = 'yes'")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "PYTHONWARNINGS": "error"}
    own = ["script.py", "--expect", "-m", "--", "a b", ""]
    found = watched(tmp_path, *flags, *own, code=NOSY, environment=environment, input="typed\n")
    options = dict(cwd=tmp_path, env=environment, input="typed\n", text=True, capture_output=True)
    plain = subprocess.run([sys.executable, *own], **options)
    assert (found.status, found.stdout) == (7, plain.stdout)
    assert "typed yes" in plain.stdout
    assert found.calls == {"torch-math": 1, "torch-flash": 3}
    rows = [line.split()[:3] for line in found.stderr.splitlines() if line.startswith("torch-")]
    assert rows == [["torch-flash", "75%", "3"], ["torch-math", "25%", "1"]]
    for words in (
        "has no dropout\n    fix: call model.eval()",
        "watch cannot see",
        "exited with status 7",
    ):
        assert words in found.stderr
    assert ("not audited: 1 call" in found.stderr) == bool(flags)


FAMILY = f"""{PROLOGUE}
import multiprocessing, os, signal, subprocess, sys, threading
torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
def killed():
    attend(10_000)
    os.kill(os.getpid(), signal.SIGKILL)
def family():
    attend()
    for method, times in (("fork", 10), ("spawn", 100)):
        with multiprocessing.get_context(method).Pool(1) as pool:
            pool.map(attend, [times])
    thread = threading.Thread(target=attend, args=[1000])
    for worker in (thread, multiprocessing.get_context("fork").Process(target=killed)):
        worker.start()
        worker.join()
"""


def test_threads_and_children_count_exactly_even_if_they_are_killed(tmp_path):
    found = watched(tmp_path, code=f"{FAMILY}\nif __name__ == '__main__': family()")
    assert (found.status, found.calls) == (0, {"torch-flash": 11_111})


def test_so_they_do_in_a_block_under_a_command(tmp_path):
    block = """
if __name__ == "__main__":
    import hotshoe
    with hotshoe.watch("torch-flash") as log:
        family()
    attend(2)
    print([it.calls for it in log.receipts])
"""
    found = watched(tmp_path, code=FAMILY + block)
    assert (found.stdout, found.calls) == ("[11111]\n", {"torch-flash": 11_113})


def test_a_child_with_an_environment_of_its_own_is_seen_or_remarked_on():
    code = f"{PROLOGUE}\nattend(2)"
    with hotshoe.watch(audit=True) as log:
        subprocess.run(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": ""}, check=True
        )
        subprocess.run([sys.executable, "-c", ""], env={}, check=True)
    assert "not seen: a Python that was given an environment of its own" in str(log)
    assert [(it.provider, it.calls, it.error < 1e-6) for it in log.receipts] == [
        ("torch-flash", 2, True)
    ]


def test_torchrun_ranks_add_up(tmp_path):
    code = f"{PROLOGUE}\nimport os\nattend(1 + 10 * int(os.environ['RANK']))"
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    found = watched(tmp_path, *launcher, "--nproc-per-node=2", "script.py", code=code)
    assert (found.status, found.calls) == (0, {"torch-flash": 12})


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_server_that_is_stopped_is_reported_on(tmp_path, name):
    code = f"""{PROLOGUE}
import signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
print(attend(50), flush=True)
time.sleep(60)"""
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    words = [*COMMAND, "--output", tmp_path / "out.json", "--", sys.executable, "-c", code]
    with subprocess.Popen(words, start_new_session=True, **pipes) as process:
        process.stdout.readline()
        process.send_signal(getattr(signal, name))
        assert "50 attention calls" in process.communicate(timeout=30)[1]
    report = json.loads((tmp_path / "out.json").read_text())
    assert process.returncode == report["status"] == 128 + getattr(signal, name)
    assert calls_by_kernel(report["receipts"]) == {"torch-flash": 50}


def test_more_kinds_than_one_file_holds(tmp_path):
    code = f"{PROLOGUE}\nfor n in [*range(1, 400)] * 2: sdpa(*[torch.ones(1, 1, 1, n)] * 3)"
    found = watched(tmp_path, "--audit", "script.py", code=code)
    assert [(it["head_dim"], it["calls"], it["error"]) for it in found.receipts] == [
        (n, 2, 0.0) for n in range(1, 400)
    ]


def test_a_python_that_escapes_is_not_said_to_run_no_attention(tmp_path):
    found = watched(tmp_path, "--expect", "sdpa", "--", sys.executable, "-I", "-c", "import torch")
    assert found.status == 1
    assert "no known attention kernel ran" in found.stderr
    assert "no watched process imported torch" in found.stderr


def test_a_python_without_hotshoe_is_watched(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "other"], check=True)
    site = next(it for it in sys.path if it.endswith("site-packages"))  # without its .pth files
    code = f"import sys; sys.path.append({site!r})\n{PROLOGUE}\nattend(2)"
    found = watched(tmp_path, "--audit", "--", "other/bin/python", "-c", code)
    assert [(it["provider"], it["calls"], it["error"]) for it in found.receipts] == [
        ("torch-flash", 2, pytest.approx(0, abs=1e-6))
    ]


def test_a_fault_in_the_observer_ends_nothing_and_fails_the_expectation(tmp_path):
    fault = """
attend()
import hotshoe.observe.stock.arguments as faulty
faulty.described = None
print(attend())
"""
    found = watched(tmp_path, "--expect", "torch-flash", "script.py", code=PROLOGUE + fault)
    assert (found.status, found.stdout) == (1, "64.0\n")
    assert "the observer failed, so calls may be missing: TypeError" in found.stderr
    assert "Traceback" not in found.stderr


def test_a_wrong_kernel_is_named(tmp_path):
    (tmp_path / "flash_attn.py").write_text(KERNEL.replace("* scale", "* scale * 1.5"))
    code = "import torch, flash_attn\nflash_attn.flash_attn_func(*torch.randn(3, 1, 9, 2, 8))"
    found = watched(tmp_path, "--audit", "script.py", code=code)
    assert (found.status, found.calls) == (0, {"fa2-standalone": 1})
    assert "wrong answer: fa2-standalone is off by 0." in found.stderr
    assert "never ran" not in found.stderr


def test_an_error_past_the_limit_fails_the_run_even_if_it_is_caught(tmp_path):
    code = f"{PROLOGUE}\ntry: sdpa(*torch.randn(3, 1, 2, 9, 8).half())\nexcept Exception: pass"
    found = watched(tmp_path, code=code, environment=os.environ | {"HOTSHOE_AUDIT": "1e-6"})
    assert (found.status, found.calls) == (1, {"torch-flash": 1})


def test_a_broken_install_that_never_ran_gets_doctors_cause(tmp_path):
    error = "libcudart.so.12: cannot open shared object file: No such file or directory"
    (tmp_path / "flash_attn.py").write_text(f"raise ImportError({error!r})")
    code = f"{PROLOGUE}\ntry: import flash_attn\nexcept ImportError: attend()"
    found = watched(tmp_path, code=code, environment=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert found.status == 0
    assert "never ran: fa2-standalone is installed" in found.stderr
    assert (
        f"cause: flash_attn is installed and will not import: ImportError: {error}" in found.stderr
    )
    assert "    fix: " in found.stderr


PIPELINE = """
import logging, torch, models
from gate_sides import qwen_image
pipeline = models.qwen_image().model.to(torch.bfloat16)
try:
    pipeline.transformer.set_attention_backend("_flash_3_hub")
except Exception:
    logging.warning("FlashAttention 3 is not available")
pipeline.vae.decode = lambda latents, **options: [latents[:, :3]]
qwen_image(pipeline, masked=False)(0)
"""


def test_the_hub_build_that_is_missing_fails_and_the_one_that_loads_passes(tmp_path):
    with LocalHub() as hub:

        def run(build):
            commit = hub.publish("kernels-community/flash-attn3", "v1", [build])
            environment = hub.environment(tmp_path / build, PYTHONPATH=str(ROOT / "tests"))
            arguments = ["--expect", "fa3-hub", "--audit", "script.py"]
            return commit, watched(tmp_path, *arguments, code=PIPELINE, environment=environment)

        _, found = run(OLDER_EXACT)
        assert (found.status, found.calls) == (1, {"torch-flash": 8})
        for words in ("never ran: fa3-hub was asked for", "[hub-variant-missing]", "    fix: "):
            assert words in found.stderr
        assert found.stderr.endswith("FAILED: fa3-hub was expected, and torch-flash ran\n")

        commit, found = run(STABLE_ABI)
    assert (found.status, found.calls) == (0, {"fa3-hub": 8})
    assert all(commit in it["build"] and 0 < it["error"] < 0.01 for it in found.receipts)
    assert "never ran" not in found.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--expect", "fa33", "script.py"], "did you mean 'fa3'"),
        (["--expect", "auto", "script.py"], "allows a fallback"),
        (["absent.py"], "there is no script 'absent.py'"),
        ([""], "there is no script ''"),
        (["-m", "absent"], "there is no module 'absent'"),
        (["-m", "json.absent"], "there is no module 'json.absent'"),
        (["--", "no such command"], "there is no command"),
        (["--output", "no/such/folder.json", "script.py"], "cannot be written"),
        (["--output", ".", "script.py"], "cannot be written"),
        (["--output", "script.py", "script.py"], "would overwrite"),
        ([], "Missing argument"),
    ],
)
def test_wrong_usage_starts_nothing(capsys, monkeypatch, tmp_path, arguments, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "script.py").write_text("open('started', 'w')")
    status, _, error = command(capsys, "watch", *arguments)
    assert (status, words in error) == (2, True), error
    assert [it.name for it in tmp_path.iterdir()] == ["script.py"]
