"""Building the package where the compiler is missing, and where it fails."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from lanes import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def source(tmp_path):
    copy = tmp_path / "source"
    for folder in ("src", "csrc"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("*.so"))
    for file in ("pyproject.toml", "CMakeLists.txt", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, copy)
    return copy


def build_wheel(source, **environment):
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", source.parent, source]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_without_a_compiler_it_installs_and_cpu_says_how_to_build_it(source, tmp_path):
    done = build_wheel(source, PATH=str(tmp_path / "no tools"), CMAKE_SYSTEM_IGNORE_PATH="/usr/bin")
    assert done.returncode == 0, done.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert not [name for name in wheel.namelist() if name.endswith(".so")]
        wheel.extractall(tmp_path / "site")
    code = """
import torch, hotshoe
q = torch.ones(1, 2, 1, 8)
print(hotshoe.attention(q, q, q).sum().item(), hotshoe.explain(q, q, q, backend="cpu"))
hotshoe.compat.install()
import importlib.metadata, flash_attn.bert_padding, flash_attn_interface
print(importlib.metadata.version("flash-attn"))
"""
    # -S keeps the editable install of this checkout out of the way.
    path = os.pathsep.join([str(tmp_path / "site"), *(p for p in sys.path if "site-packages" in p)])
    environment = os.environ | {"PYTHONPATH": path}
    done = subprocess.run(
        [sys.executable, "-S", "-c", code], env=environment, capture_output=True, text=True
    )
    assert done.stdout.startswith("16.0 cpu -> no provider"), done.stderr
    assert "the kernel was not built" in done.stdout
    assert "install GCC" in done.stdout
    assert done.stdout.endswith("+hotshoe\n"), done.stderr  # the wheel holds the stand-in's files


def test_a_compile_error_fails_the_install(source):
    (source / "csrc" / "problem.h").write_text("#error planted\n")
    done = build_wheel(source)
    assert done.returncode != 0
    assert "planted" in done.stdout + done.stderr
