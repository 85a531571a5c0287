import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

import hotshoe
from hotshoe.hub import choose_build
from local_hub import INSTALLED, OLD_CLIENTS, client_folder

DATA = Path(__file__).parent.parent / "data"
LISTINGS = json.loads((DATA / "hub-listings.json").read_text())
FA3 = LISTINGS["flash-attn3-v1"]["variants"]
INCIDENT = dict(torch="2.13.0", backend="cu130", cxx11_abi=True, arch="x86_64", os="linux")


def test_agrees_with_every_recorded_choice_of_the_real_clients():
    cases = [json.loads(line) for line in (DATA / "hub-cases.jsonl").read_text().splitlines()]
    assert len(cases) == 600
    for case in cases:
        names, expected = LISTINGS[case.pop("listing")]["variants"], case.pop("selected")
        choice = choose_build(names, **case)
        assert choice.selected == expected, case
        assert set(choice.rejected) == set(names) - {expected}
        assert all(choice.rejected.values())


def generated_case(rng):
    """A machine, and a listing whose names are mostly near misses for it."""
    backends = ["cu126", "cu128", "cu130", "cu132", "rocm70", "rocm72", "xpu20253", "cpu", "metal"]
    spelled = {"cu": "cuda-", "rocm": "rocm-", "xpu": "xpu-"}
    minor, backend = rng.randint(9, 14), rng.choice(backends)
    arch, system = rng.choice(["x86_64", "aarch64"]), rng.choice(["linux"] * 4 + ["windows"])
    system = "darwin" if backend == "metal" else system

    def mostly(value, *others):
        return value if rng.random() < 0.7 else rng.choice(others)

    def name():
        version, tag = mostly(minor, 9, 10, 12, 15), mostly(backend, *backends)
        family = tag.rstrip("0123456789")
        long = f"{spelled[family]}{tag[len(family) : -1]}.{tag[-1]}" if family in spelled else tag
        family = "cuda" if family == "cu" else family
        cxx = rng.choice(["", "-cxx11", "-cxx98"])
        place = f"{mostly(arch, 'x86_64', 'arm64')}-{mostly(system, 'linux', 'darwin')}"
        python = f"cpython-{rng.choice(['3.9', '3.10', '3.15'])}-{mostly('abi3', 'abi3t')}"
        compiled = [
            f"torch2{version}{cxx}-{tag}-{place}",
            f"torch-stable-abi2{version}{mostly('', '-cxx11')}-{tag}-{place}",
            f"torch-2.{version}{cxx}-{long}-{python}-{place}",
            f"torch-stable-abi-2.{version}-{long}-{python}-{place}",
        ]
        rare = [f"torch-{family}", "torch-universal", "sdk", f"sdk-{family}", f"mlx-{family}"]
        rare += [
            f"sdk-{long}-{python}-{place}",
            f"sdk-{python}-{place}",
            f"tvm-ffi01-{tag}-{place}",
        ]
        return rng.choice(compiled if rng.random() < 0.85 else rare)

    machine = dict(torch=f"2.{minor}.1", backend=backend, arch=arch, os=system)
    return sorted({name() for _ in range(rng.randint(1, 9))}), machine | {
        "cxx11_abi": rng.random() < 0.7
    }


@pytest.mark.parametrize(
    "client",
    [
        INSTALLED,
        *OLD_CLIENTS,
        *(pytest.param(v, marks=pytest.mark.slow) for v in ("0.17.2", "0.17.3", "0.18.3")),
    ],
)
def test_agrees_with_a_real_client_on_generated_listings(client):
    rng = random.Random(0)
    cases = [generated_case(rng) for _ in range(3000)]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    if client:
        environment["PYTHONPATH"] = str(client_folder(client))
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("real_resolver.py")],
        input=json.dumps(cases), env=environment, capture_output=True, text=True, check=True,
    )  # fmt: skip
    version, winners = json.loads(done.stdout)
    assert client in (version, INSTALLED)
    assert 500 < sum(map(bool, winners)) < 2900
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    for (names, machine), tied in zip(cases, winners, strict=True):
        selected = choose_build(names, client=version, python=python, **machine).selected
        assert selected in (tied or [None]), (names, machine)


def test_a_rejection_names_every_field_that_differs():
    rejected = choose_build(FA3, client="0.14.1", **INCIDENT).rejected
    codes = {name: [reason.code for reason in reasons] for name, reasons in rejected.items()}
    assert codes["torch-stable-abi29-cu130-x86_64-linux"] == ["build-client"]
    assert codes["torch211-cxx11-cu128-x86_64-linux"] == ["build-torch", "build-backend"]
    (reason,) = rejected["torch212-cxx11-cu130-x86_64-linux"]
    assert reason.message == "the build is for torch 2.12, and the machine has torch 2.13"


def test_a_client_newer_than_the_model_is_flagged():
    assert choose_build(FA3, client="0.19.9", **INCIDENT).client_known
    future = choose_build(FA3, client="0.20.0.dev0", **INCIDENT)
    assert not future.client_known
    assert future.selected == "torch-stable-abi29-cu130-x86_64-linux"


def test_takes_a_machine_as_its_own_tools_spell_it():
    spelled = dict(torch="2.13.0a0+git1f2e", backend="cuda-13.0", arch="AMD64", os="Linux")
    assert choose_build(iter(FA3), client="0.16.1", **spelled).selected


@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        ({"names": "torch-cuda"}, "names"),
        ({"names": [1]}, "names"),
        ({"client": "new"}, "client"),
        ({"client": "0.13.0"}, "starts at kernels 0.14"),
        ({"torch": 2.1}, "torch"),
        ({"backend": "cuda"}, "backend"),
        ({"cxx11_abi": "FALSE"}, "cxx11_abi"),
    ],
)
def test_malformed_arguments_are_named(wrong, named):
    with pytest.raises(hotshoe.InputError, match=named):
        choose_build(**{"names": FA3, "client": "0.16.1", **INCIDENT, **wrong})


def test_is_reachable_from_a_plain_import_and_loads_no_library():
    code = (
        "import sys, hotshoe; hotshoe.hub.choose_build;"
        "assert not {'torch', 'kernels', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
