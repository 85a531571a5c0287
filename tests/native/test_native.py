"""The kernel on other processors, from other compilers and under sanitizers.

Needs Debian's cmake, clang, g++-aarch64-linux-gnu and qemu-user; for AVX-512, see bochs.py.
"""

import platform
import shutil
import struct
import subprocess
import sys
from contextlib import contextmanager
from itertools import cycle, pairwise
from pathlib import Path

import pytest
import torch

import lanes
import rounding
from cases import (
    DTYPES,
    Case,
    assert_accurate,
    assert_accurate_gradients,
    assert_accurate_with_dropout,
    assert_paged_as_dense,
    assert_weights_sum_to_one,
    lengths_for_blocks,
    random_case,
    threads,
    with_blocks,
    with_dropout,
    with_large_scores,
)
from hotshoe.providers import cpu, cpu_int8
from hotshoe.selection import choice

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the toolchains are those of x86-64"),
]

DTYPE_CODES = [*DTYPES, torch.float64, torch.bool]
SANITIZE = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
HERE = Path(__file__).parent
FOR_BOCHS = ["-DHOTSHOE_OPENMP=OFF", f"-DCMAKE_CXX_FLAGS=-include '{HERE / 'bochs.h'}'"]
BUILDS = {
    "gcc": ["-DCMAKE_CXX_COMPILER=g++", "-DHOTSHOE_OPENMP=OFF"],
    "clang": ["-DCMAKE_CXX_COMPILER=clang++"],
    "sanitized": ["-DCMAKE_CXX_COMPILER=g++", f"-DCMAKE_CXX_FLAGS_RELEASE={SANITIZE}"],
    "gcc-bochs": ["-DCMAKE_CXX_COMPILER=g++", *FOR_BOCHS],
    "clang-bochs": ["-DCMAKE_CXX_COMPILER=clang++", *FOR_BOCHS],
    "aarch64": [
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
    ],
}
ARM = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu"]


def tool(name):
    assert shutil.which(name), f"{name} is missing. {__doc__.splitlines()[-1]}"
    return name


def built(name, program="driver"):
    folder = lanes.LANES / f"driver-{name}"
    tool(BUILDS[name][0].partition("=")[2])
    source = ["-S", HERE, "-B", folder, "-DCMAKE_BUILD_TYPE=Release"]
    subprocess.run([tool("cmake"), *source, *BUILDS[name]], check=True)
    subprocess.run(["cmake", "--build", folder, "--target", program, "-j", "2"], check=True)
    return folder / program


class Driver:
    """Stands in for the extension module, and passes its calls to driver.cpp."""

    Repeat = None  # it takes addresses, which mean nothing to another process

    def __init__(self, process):
        self.process = process
        self.sets = process.stdout.readline().decode().split()

    def instruction_sets(self):
        return self.sets

    def prefer_huge_pages(self, array):
        pass

    class Call:
        blocks, sizes, may_round = None, (0, 0), False

        def __init__(self, *arguments):
            self.arguments = arguments

        def set_blocks(self, visible, *sizes):
            self.blocks, self.sizes = torch.from_dlpack(visible), sizes

        def allow_rounding(self):
            self.may_round = True

    def Kernel(self, isa):  # noqa: N802
        driver = self

        class Kernel:
            def forward(self, call, *rest):
                driver.exchange(isa, False, False, call, *rest)

            def rounds(self, rows, keys, value_dim, scale):
                return True  # for the receipt alone

            def backward(self, call, *rest):
                *arrays, has_all_keys, thread_count = rest
                driver.exchange(isa, True, has_all_keys, call, *arrays, thread_count)

        return Kernel()

    def exchange(self, isa, is_backward, has_all_keys, call, *rest):
        *capsules, thread_count = rest
        q, k, v, cu_q, cu_k, key_mask, mask, sinks, slopes, table, lengths, *results = (
            None if capsule is None else torch.from_dlpack(capsule)
            for capsule in (*call.arguments[:11], *capsules)
        )
        scale, left, right, softcap, dropout_p, seed = call.arguments[11:]
        if cu_q is None:
            sequences = [(n, 0, 0, q.shape[1], k.shape[1], n, 0, 0) for n in range(len(q))]
        elif lengths is None:
            q, k, v, *results = (None if t is None else t[None] for t in (q, k, v, *results))
            spans = enumerate(zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True))
            sequences = [(0, a, c, b - a, d - c, n, 0, 0) for n, ((a, b), (c, d)) in spans]
        else:
            q, *results = (None if t is None else t[None] for t in (q, *results))
            sequences, size = [], k.shape[1]
            for n, (a, b) in enumerate(pairwise(cu_q.tolist())):
                pages = [n] if table is None else table[n, : -(-lengths[n] // size)].tolist()
                sequences.append((0, a, 0, b - a, int(lengths[n]), n, size, len(pages), *pages))
        sizes = (k.shape[2], q.shape[2] // k.shape[2], q.shape[3], v.shape[3])
        self.send(self.sets.index(isa), is_backward, thread_count, *sizes, left, right)
        self.send(has_all_keys, call.may_round, *call.sizes)
        self.send(len(sequences), *(number for sequence in sequences for number in sequence))
        self.process.stdin.write(struct.pack("qd2f", seed, dropout_p, scale, softcap))
        key_mask = None if key_mask is None else key_mask[:, None, None]
        for tensor in (
            q,
            k,
            v,
            key_mask,
            mask,
            sinks,
            slopes,
            call.blocks,
            *results,
            *[None] * (8 - len(results)),
        ):
            self.send_array(torch.empty(0) if tensor is None else tensor)
        self.process.stdin.flush()
        for tensor in results:
            if tensor is not None and tensor.numel():
                data = bytearray(self.process.stdout.read(tensor.nbytes))
                assert len(data) == tensor.nbytes, "the driver died"
                if is_backward and any(tensor is given for given in results[:3]):
                    continue
                tensor.copy_(torch.frombuffer(data, dtype=tensor.dtype).view(tensor.shape))

    def send(self, *numbers):
        self.process.stdin.write(struct.pack(f"{len(numbers)}q", *numbers))

    def send_array(self, tensor):
        dense = tensor.new_empty(tensor.shape).copy_(tensor)
        steps = zip(dense.shape, dense.stride(), strict=True)
        strides = [0 if size == 1 else step * dense.itemsize for size, step in steps]
        self.send(DTYPE_CODES.index(dense.dtype), *[*strides, 0, 0, 0][:4], dense.nbytes)
        self.process.stdin.write(dense.view(-1).view(torch.uint8).numpy().tobytes())


@contextmanager
def in_place_of_the_extension(command, monkeypatch):
    def forget():
        cpu._kernel_for.cache_clear()
        cpu_int8._kernel_for.cache_clear()
        choice.forget()

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        driver = Driver(process)
        monkeypatch.setattr(cpu, "_extension", lambda: driver)
        monkeypatch.setattr(cpu.CpuKernel, "repeater", lambda kernel, call: kernel.compute)
        forget()
        try:
            yield driver.sets
        finally:
            monkeypatch.undo()
            forget()
            cpu.load()
    assert process.returncode == 0


def assert_all_accurate(cases, sets):
    for dtype in DTYPES:
        for seed in range(cases):
            assert_accurate(random_case(seed, dtype), sets)
            assert_accurate_gradients(random_case(seed, dtype), sets)
            assert_weights_sum_to_one(with_large_scores(random_case(seed, dtype), seed), sets)
            assert_paged_as_dense(random_case(seed, dtype), seed, sets)
            if seed % 3 == 1:
                for check in (assert_accurate, assert_accurate_gradients):
                    check(with_blocks(random_case(seed, dtype, lengths_for_blocks), seed), sets)
            if seed % 3 == 0:
                rounding.assert_close_in_eight_bits(seed, dtype, sets)
            if seed % 2:
                assert_accurate_with_dropout(with_dropout(random_case(seed, dtype), seed), sets)
        # Decoding has its own code for each number of rows.
        for rows, size in zip(range(1, 18), cycle((17, 31, 64, 72, 33)), strict=False):
            inputs = (torch.randn(1, length, 2, size).to(dtype) for length in (rows, 211, 211))
            assert_accurate(Case(*inputs, options=dict(causal=True)), sets)


@pytest.mark.parametrize(
    ("build", "emulator", "sets", "cases"),
    [
        ("sanitized", [], None, 60),
        ("clang", [], None, 40),
        ("gcc", [], None, 15),
        ("gcc", ["qemu-x86_64", "-cpu", "Nehalem"], ["generic"], 5),
        ("gcc", ["qemu-x86_64", "-cpu", "Haswell"], ["avx2", "generic"], 5),
        ("aarch64", [*ARM, "max"], ["neonbf16", "neon", "generic"], 20),
        ("aarch64", [*ARM, "neoverse-n1"], ["neon", "generic"], 5),
    ],
    ids=["sanitized", "clang", "no-openmp", "no-avx", "no-avx512", "arm", "arm-without-bf16"],
)
def test_forward_and_backward_match_the_oracle(build, emulator, sets, cases, monkeypatch):
    command = [*map(tool, emulator[:1]), *emulator[1:], built(build)]
    expected_sets = sets or [*cpu.instruction_sets(), *(["wide"] if build == "clang" else [])]
    with in_place_of_the_extension(command, monkeypatch) as found_sets, threads(3):
        assert found_sets == expected_sets
        assert_all_accurate(cases, found_sets)


@pytest.mark.skipif(not shutil.which("bochs"), reason="Bochs 3.0 is missing: see bochs.py")
@pytest.mark.parametrize("build", ["gcc-bochs", "clang-bochs"])
def test_avx512_matches_the_oracle(build, monkeypatch):
    command = [sys.executable, HERE / "bochs.py", built(build, "guest")]
    with in_place_of_the_extension(command, monkeypatch) as found_sets, threads(3):
        assert found_sets == ["avx512bf16", "avx512", "avx2", "generic"]
        assert_all_accurate(20, ["avx512bf16", "avx512"])
