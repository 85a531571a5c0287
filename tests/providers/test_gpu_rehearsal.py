"""`make gpu` with the CPU as its device: offline, on a CUDA torch, with hotshoe not installed."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

import lanes
from gpu import kit, plan
from hotshoe.verify.results import read_runs

pytestmark = pytest.mark.slow

PYTHON = "3.12"
STACK = (
    "torch==2.11.0",
    "transformers==5.17.0",
    "pillow",
    "requests",
)  # the last two for diffusers
OFFLINE = ["unshare", "--map-root-user", "--net"]
# The names in site-packages of torch and of what it depends on.
TORCH_ALONE = (
    *("torch", "functorch", "triton", "nvidia", "cuda", "setuptools", "_distutils_hack"),
    *("filelock", "fsspec", "jinja2", "markupsafe", "mpmath", "networkx", "sympy", "typing_ext"),
)


@pytest.fixture(scope="module")
def python():
    def build(folder):
        uv = [sys.executable, "-m", "uv", "venv", "--seed", "--python", PYTHON, folder]
        subprocess.run(uv, check=True)
        lanes.pip("install", "--no-compile", *STACK, python=folder / "bin/python")

    if not shutil.which("unshare") or subprocess.run([*OFFLINE, "true"]).returncode:
        pytest.skip("the network cannot be taken away here")
    return lanes.built_once("gpu-rehearsal", (PYTHON, *STACK), build) / "bin/python"


@pytest.fixture
def tree(tmp_path):
    unwanted = shutil.ignore_patterns("__pycache__", "*.so", "results")
    for folder in ("src", "gpu"):
        shutil.copytree(lanes.ROOT / folder, tmp_path / folder, ignore=unwanted)
    shutil.copy(lanes.ROOT / "Makefile", tmp_path)
    return tmp_path


def make_gpu(python, *arguments, budget=3600):
    command = [*OFFLINE, "make", "gpu", f"PYTHON={python}", "DEVICE=cpu", f"BUDGET={budget}"]
    return [*command, f"ARGS=--timeout=600 {' '.join(arguments)}"]


def results_in(tree):
    files = list(tree.glob("gpu/results/*.jsonl"))
    assert len(files) <= 1
    return [result for path in files for run in read_runs(path) for result in run.results]


def statuses(results, stage):
    return {(it.provider, it.case): it.finding.status for it in results if it.stage == stage}


def test_without_a_kit_a_run_is_killed_then_runs_out_of_time_and_then_finishes(python, tree):
    with subprocess.Popen(make_gpu(python), cwd=tree, start_new_session=True) as killed:
        while len(results_in(tree)) < 3 and killed.poll() is None:
            time.sleep(0.1)
        os.killpg(killed.pid, signal.SIGKILL)
    first = results_in(tree)
    assert {it.stage for it in first} == {"packed"}

    short = subprocess.run(make_gpu(python, budget=60), cwd=tree, capture_output=True, text=True)
    assert (short.returncode, "The time is up" in short.stdout) == (0, True), short.stdout

    last = subprocess.run(make_gpu(python), cwd=tree, stdout=subprocess.PIPE, text=True)
    assert (last.returncode, "The time is up" in last.stdout) == (0, False), last.stdout
    results = results_in(tree)
    assert results[: len(first)] == first
    assert len({(it.stage, it.provider, it.case) for it in results}) == len(results)
    passed = {it.stage for it in results if it.finding.status == "passed"}
    assert passed == {stage.name for stage in plan.stages("cpu")} - {"capture"}
    assert statuses(results, "model")["auto", "Flux"] == "skipped"
    assert statuses(results, "model")["auto", "Llama, padded, with a cache"] == "passed"


@pytest.mark.parametrize(
    ("name", "provider", "code"),
    [
        ("fa3", "fa3-standalone", "no-cuda-device"),
        ("sage", "sage", "no-cuda-device"),
        ("vllm", "fa2-vllm", "import-failed"),  # its libraries link to the driver's
        ("fa4", "fa4-standalone", "no-cuda-device"),
    ],
)
def test_each_set_unpacks_and_imports_as_far_as_it_can(python, tree, name, provider, code):
    archive = kit.build(name, kit.SETS[name], PYTHON, kit.FOLDER)
    assert archive.stat().st_size <= 60e6
    chosen = f"--backend=auto --backend={provider} --case=packed: --case=Flux"
    subprocess.run([*make_gpu(python, chosen), f"KIT={archive}"], cwd=tree, check=True)
    results = results_in(tree)
    (unavailable,) = (it.finding for it in results if it.provider == provider)
    assert [reason["code"] for reason in unavailable.data["unavailable"]] == [code]
    assert statuses(results, "model") == {("auto", "Flux"): "passed"}


def test_torch_is_all_that_it_needs(python, tree):
    subprocess.run([python, "-m", "venv", "--without-pip", tree / "bare"], check=True)
    packages = f"lib/python{PYTHON}/site-packages"
    for path in (python.parent.parent / packages).iterdir():
        if path.name.lower().startswith(TORCH_ALONE):
            (tree / "bare" / packages / path.name).symlink_to(path)
    command = make_gpu(tree / "bare/bin/python", "--backend=auto")
    subprocess.run(command, cwd=tree, check=True)
    found = statuses(results_in(tree), "model").values()
    assert sorted(found) == ["passed", "skipped", "skipped", "skipped"]
