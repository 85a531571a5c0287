"""Installing outside the checkout, on the oldest and the newest Python and torch.

Needs python3.10, python3.12 and python3.15 where uv finds them or can download them.
Each torch is a download of about 3 GB, which uv keeps.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lanes import LANES, ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="wheels are built for Linux only"),
]

OLDEST_PYTHON, STABLE_ABI_PYTHON, NEWEST_PYTHON = "3.10", "3.12", "3.15"
OLDEST_TORCH, NEWEST_TORCH = "torch==2.9.*", "torch"
# What depends on torch's version, and needs no other library.
CORE_TESTS = [
    *("blocks", "compile", "derivatives", "gradients", "inputs"),
    *("partials", "receipts", "saved_programs", "scope"),
]
MORE_COMPILED = [
    "tests/compat/test_functions.py",
    "tests/providers/test_adapter.py",
    "tests/providers/test_torch_kernels.py",
]
OPENMP_RUNTIMES = """
import re, hotshoe, torch
q = torch.ones(1, 2000, 1, 64)
hotshoe.attention(q, q, q, backend="cpu")
print(*set(re.findall(r"\\S*lib[gi]?omp\\S*", open("/proc/self/maps").read())))
"""


def run(*command, cwd=None):
    tools = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | {"PATH": tools},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-8000:]
    return done.stdout


def installed(python, torch, hotshoe):
    """The interpreter of a new environment."""
    folder = LANES / f"python-{python}"
    run("uv", "venv", "--clear", "--python", python, folder)
    interpreter = folder / "bin" / "python"
    run("uv", "pip", "install", "-p", interpreter, torch, hotshoe, "numpy", "pytest", "hypothesis")
    return interpreter


def assert_runs_the_main_job(python, elsewhere):
    shutil.copy(ROOT / "examples" / "demo.py", elsewhere)
    assert "receipt:   cpu (" in run(python, "demo.py", cwd=elsewhere)
    assert "cpu" in run(python.with_name("hotshoe"), "doctor", "--require", "cpu", cwd=elsewhere)
    (runtime,) = run(python, "-c", OPENMP_RUNTIMES, cwd=elsewhere).split()
    assert "/torch/" in runtime


def assert_passes_the_core_tests(python):
    files = [f"tests/test_{name}.py" for name in CORE_TESTS]
    command = [python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    run(*command, *files, cwd=ROOT)
    run(*command, "-k", "compile", *MORE_COMPILED, cwd=ROOT)


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run("uv", "build", "--sdist", "--out-dir", folder, ROOT)
    return next(folder.glob("*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    """Repaired by the command that cibuildwheel is configured with."""
    built, repaired = tmp_path_factory.mktemp("built"), tmp_path_factory.mktemp("repaired")
    run("uv", "build", "--wheel", "--python", STABLE_ABI_PYTHON, "--out-dir", built, sdist)
    configuration = (ROOT / "pyproject.toml").read_text()
    command = configuration.partition('repair-wheel-command = "')[2].partition('"')[0]
    run(*command.format(dest_dir=repaired, wheel=next(built.glob("*.whl"))).split())
    return next(repaired.glob("*-abi3-manylinux*.whl"))


@pytest.mark.parametrize(
    ("python", "torch"),
    [(STABLE_ABI_PYTHON, OLDEST_TORCH), (NEWEST_PYTHON, NEWEST_TORCH)],
    ids=["oldest-torch", "newest-torch"],
)
def test_one_wheel_serves_every_torch(python, torch, wheel, tmp_path):
    interpreter = installed(python, torch, wheel)
    assert_runs_the_main_job(interpreter, tmp_path)
    assert_passes_the_core_tests(interpreter)


def test_the_sdist_builds_on_the_oldest_python(sdist, tmp_path):
    interpreter = installed(OLDEST_PYTHON, OLDEST_TORCH, sdist)
    assert_runs_the_main_job(interpreter, tmp_path)
    assert "passed" in run(interpreter.with_name("hotshoe"), "verify", "--backend", "cpu")


def test_a_git_url_installs(tmp_path):
    url = f"hotshoe @ git+{ROOT.as_uri()}@{run('git', 'rev-parse', 'HEAD', cwd=ROOT).strip()}"
    assert_runs_the_main_job(installed(STABLE_ABI_PYTHON, OLDEST_TORCH, url), tmp_path)
