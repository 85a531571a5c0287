"""The real provider packages, each fetched once into a lane."""

import os
import subprocess
import sys
import tarfile
import zipfile

import lanes

FA2 = "flash-attn==2.8.3.post2"
VLLM = "vllm==0.35.0"
CUDA_STACK = ("torch==2.14.1", "flash-attn-4[cu13]==4.0.0b43", "numpy", "pytest", "hypothesis")


def fa2_source():
    """The unpacked source release: FA2's Python layer, its old `cute`, and FA3 in hopper/."""

    def build(folder):
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        tools = lanes.overlay("fa2-build-tools", "setuptools", "wheel", "psutil", "ninja")
        # Its setup.py runs for the metadata. With this switch it compiles nothing.
        switches = {"FLASH_ATTENTION_SKIP_CUDA_BUILD": "TRUE", "PYTHONPATH": str(tools)}
        command += ["--no-build-isolation", "--dest", folder, FA2]
        subprocess.run(command, check=True, env=os.environ | switches)
        with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
            wanted = [member for member in archive if member.name.endswith(".py")]
            archive.extractall(folder, wanted, filter="data")

    return next(lanes.built_once("fa2-source", FA2, build).glob("flash_attn-*/setup.py")).parent


def vllm_source():
    """The `vllm` folder with nothing in it but the Python files of its FlashAttention."""

    def build(folder):
        lanes.pip("download", "--no-deps", "--only-binary=:all:", "--dest", folder, VLLM)
        (wheel,) = folder.glob("*.whl")
        with zipfile.ZipFile(wheel) as archive:
            names = (name for name in archive.namelist() if name.endswith(".py"))
            archive.extractall(folder, [name for name in names if "/vllm_flash_attn/" in name])
        wheel.unlink()

    return lanes.built_once("vllm-source", VLLM, build) / "vllm"


def sage_in_the_interpreter():
    """The environment of a process that runs SageAttention 1's Triton kernels on the CPU."""
    packages = lanes.overlay("sage", "sageattention==1.0.6", "triton==3.9.0")
    return os.environ | {"PYTHONPATH": str(packages), "TRITON_INTERPRET": "1"}


def cuda_python():
    """An interpreter with a CUDA build of torch and flash-attn-4. It needs no GPU or driver."""

    def build(folder):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        lanes.pip("install", "--no-compile", *CUDA_STACK, python=folder / "bin/python")

    return lanes.built_once("cuda-stack", CUDA_STACK, build) / "bin/python"


def run_on_a_fake_hopper(script):
    run_on_a_fake_gpu(script, 9)


def run_on_a_fake_gpu(script, generation):
    paths = os.pathsep.join(str(lanes.ROOT / folder) for folder in ("src", "tests"))
    arch = f"sm_{generation}0"
    gpu = dict(FLASH_ATTENTION_ARCH=arch, FLASH_ATTENTION_NUM_SMS="132", PYTHONPATH=paths)
    gpu["CUTE_DSL_ARCH"] = arch + "a" * (generation > 8)
    subprocess.run([cuda_python(), script], check=True, env=os.environ | gpu)
