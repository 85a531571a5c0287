import json
import subprocess
import sys

import pytest

from hotshoe.providers.registry import PROVIDERS
from local_hub import KERNEL, OLDER_EXACT, STABLE_ABI, LocalHub

UNDEFINED = "raise ImportError('flash_attn_2_cuda.so: undefined symbol: _ZN3c104cuda9SetDeviceEi')"


@pytest.fixture
def hub():
    with LocalHub() as hub:
        hub.publish("kernels-community/flash-attn3", "v1", [OLDER_EXACT, STABLE_ABI])
        yield hub


@pytest.fixture
def doctor(hub, tmp_path):
    """Runs the command beside `modules`, which stand in for installed packages."""

    def run(*options, modules=None, client=None, **settings):
        for name, code in (modules or {}).items():
            (tmp_path / f"{name}.py").write_text(code)
        environment = hub.environment(tmp_path / "home", client, **settings)
        command = [sys.executable, "-m", "hotshoe", "doctor", "--json", *options]
        done = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True
        )
        assert "Traceback" not in done.stderr
        if done.returncode == 2:
            return done.stderr
        report = json.loads(done.stdout)
        assert done.returncode == (0 if report["holds"] else 1)
        report["providers"] = {status["name"]: status for status in report["providers"]}
        return report

    return run


def errors(report):
    found = report["findings"]
    return {it["provider"]: it["code"] for it in found if it["severity"] == "error"}


def test_the_survey_tells_every_state_apart_and_survives_a_crash(doctor, hub):
    modules = {"flash_attn": UNDEFINED, "aiter": "import os; print('noise'); os.abort()"}
    report = doctor(modules=modules, HOTSHOE_BACKEND="fa9")
    states = {name: status["state"] for name, status in report["providers"].items()}
    assert set(states) == set(PROVIDERS)
    assert states["cpu"] == states["reference"] == states["torch-sdpa"] == "ready"
    assert states["fa3-standalone"] == states["sage"] == states["fa3-fp8"] == "absent"
    assert "; approximate, within" in report["providers"]["cpu-int8"]["detail"]
    assert errors(report).items() >= {
        ("fa2-standalone", "torch-abi-mismatch"),
        ("aiter", "probe-crashed"),
        (None, "unknown-backend"),
    }
    if report["host"]["device"] == "cpu":
        assert states["torch-cudnn"] == "wrong-device"
        assert set(report["auto"].values()) <= {"cpu", "torch-flash"}
    assert len(report["auto"]) == 3
    assert all(it["fix"] for it in report["providers"].values() if it["state"] != "ready")
    assert not hub.requests


def test_require_holds_only_for_a_backend_that_computes(doctor):
    modules = {
        "honest": KERNEL,
        "lying": KERNEL.replace("keys) * scale", "keys) * 2 * scale"),
        "hanging": "import time; time.sleep(600)",
    }
    required = {
        "import:absent,import:honest": "import:honest",
        "import:lying,reference": None,  # a wrong answer raises, even in a list
        "import:hanging": None,
    }
    report = doctor(*(f"--require={it}" for it in required), "--timeout=8", modules=modules)
    assert report["required"] == required
    assert errors(report) == {"import:lying": "wrong-output", "import:hanging": "probe-timed-out"}


@pytest.mark.parametrize(("client", "served"), [("0.14.1", None), ("0.16.1", "fa3-hub")])
def test_require_decides_the_incident(doctor, client, served):
    report = doctor("--require=fa3-hub", client=client)
    assert report["required"] == {"fa3-hub": served}
    assert errors(report) == ({} if served else {"fa3-hub": "hub-client-too-old"})
    assert STABLE_ABI in report["providers"]["fa3-hub"]["detail"]


def test_a_torch_that_will_not_import_is_a_finding(doctor):
    report = doctor(modules={"torch": "raise OSError('libcudnn.so.9: cannot open')"})
    assert errors(report) == {None: "torch-broken"}
    assert "libcudnn.so.9" in report["findings"][0]["message"]


def test_an_unknown_name_is_wrong_usage(doctor):
    assert "did you mean 'fa3-hub'" in doctor("--require=fa3-hbu")
