"""Each fault is made with real packages. doctor reads its log, and its first command is run."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import lanes
import real_packages

pytestmark = pytest.mark.slow


@pytest.fixture
def shell(tmp_path):
    """Runs commands in a new environment, which also sees the packages of `base`."""

    def over(base, **variables):
        subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
        if base is not None:
            link = f"import site; site.addsitedir({str(base)!r})"  # with its own .pth files
            (next(tmp_path.glob("venv/lib/*/site-packages")) / "base.pth").write_text(link)
        path = os.pathsep.join([str(tmp_path / "venv/bin"), os.environ["PATH"]])
        environment = os.environ | variables | {"PATH": path, "VIRTUAL_ENV": str(tmp_path / "venv")}
        options = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=tmp_path)
        return lambda command: subprocess.run(command, shell=True, env=environment, **options)

    return over


def cuda_packages():
    return next(real_packages.cuda_python().parents[1].glob("lib/*/site-packages"))


def packages_for_cuda_12():
    """PyPI's xformers wheels are built for CUDA 12, as this torch is."""
    stack = ("torch==2.8.0", "numpy")

    def build(folder):
        lanes.pip("install", "--no-compile", "--target", folder, *stack)

    return lanes.built_once("cuda-12-stack", stack, build)


def assert_cured(doctor, run, making, trying, code, is_well=lambda done: done.returncode == 0):
    made = run(making)
    assert made.returncode == 0, made.stdout
    failed = run(trying)
    assert not is_well(failed)
    versions = run("python -m pip list | grep -iE '^(torch|kernels|transformers) '").stdout
    first = doctor(f"$ {trying}\n{failed.stdout}\n{versions}")["findings"][0]
    assert (first["code"], first["severity"]) == (code, "error"), (first, failed.stdout)
    command = re.match(r"[^`]*`([^`]+)`|(.*)", first["fix"])
    fixed = run(re.sub(r" --index-url \S+", "", command[1] or command[2]))  # keep to pip's index
    assert fixed.returncode == 0, fixed.stdout
    assert is_well(after := run(trying)), after.stdout


def is_quiet(done):
    return done.returncode == 0 and "XFORMERS" not in done.stdout


OURS = Path(sysconfig.get_path("purelib"))


def test_xformers_that_was_built_for_another_torch(doctor, shell):
    assert_cured(
        doctor,
        shell(packages_for_cuda_12()),
        "pip install --no-deps xformers==0.0.29.post3",
        "python -c 'import xformers._cpp_lib'",
        "torch-abi-mismatch",
        is_quiet,
    )


def test_a_cuda_extension_beside_a_torch_for_the_cpu(doctor, shell):
    guarded = "from importlib.util import find_spec as has; has('xformers') and __import__"
    assert_cured(
        doctor,
        shell(OURS),
        "pip install --no-deps xformers==0.0.32.post2",
        f"python -c \"{guarded}('xformers._cpp_lib')\"",
        "torch-abi-mismatch",
        is_quiet,
    )


@pytest.mark.parametrize("installer", ["pip", "uv pip"])
def test_a_build_that_cannot_see_torch(doctor, shell, installer, tmp_path):
    """The build is told to compile nothing, which takes hours and a CUDA toolkit."""
    switches = dict(FLASH_ATTENTION_SKIP_CUDA_BUILD="TRUE", FLASH_ATTENTION_FORCE_BUILD="TRUE")
    index = {"UV_INDEX_URL": os.environ["PIP_INDEX_URL"]} if "PIP_INDEX_URL" in os.environ else {}
    # A shared cache would keep the wheel without kernels, and give it to every later install.
    caches = dict(PIP_CACHE_DIR=str(tmp_path / "pip"), UV_CACHE_DIR=str(tmp_path / "uv"))
    run = shell(cuda_packages(), **switches, **index, **caches)
    trying = f"{installer} install flash-attn"
    assert_cured(doctor, run, "pip install uv", trying, "build-isolation")


def test_flash_attn_4_on_another_cutlass(doctor, shell):
    assert_cured(
        doctor,
        shell(cuda_packages()),
        "pip install --no-deps flash-attn-4==4.0.0b17 quack-kernels==0.5.0",
        "python -c 'import flash_attn.cute'",
        "cutlass-dsl-mismatch",
    )


def test_a_kernels_client_that_transformers_cannot_call(doctor, shell):
    assert_cured(
        doctor,
        shell(OURS),
        "pip install transformers==5.12.1 kernels==0.15.2",
        "python -c 'import transformers.models.llama.modeling_llama'",
        "client-pin-conflict",
    )


def test_a_class_that_transformers_removed(doctor, shell):
    assert_cured(
        doctor,
        shell(OURS),
        "true",
        "python -c 'from transformers.models.llama.modeling_llama import LlamaFlashAttention2'",
        "api-changed",
    )
