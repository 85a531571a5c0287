"""The plugin against the real vllm-omni package. `omni_checks.py` runs in a child process."""

import os
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest

import lanes
from hotshoe.integrations.refusals import KNOWN_TO_WORK
from local_hub import ANY_TORCH, OLDER_EXACT, LocalHub

CHECKS = Path(__file__).with_name("omni_checks.py")


def omni_path():
    (version,) = KNOWN_TO_WORK["vllm-omni"]
    host = lanes.overlay("vllm-omni", f"vllm-omni=={version}")
    return os.pathsep.join(map(str, [host, CHECKS.parent]))


def test_a_host_that_cannot_be_plugged_into_is_logged_and_goes_on(caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm_omni", type(sys)("vllm_omni"))
    (plugin,) = entry_points(group="vllm_omni.general_plugins", name="hotshoe")
    plugin.load()()
    assert "known to work: vllm-omni 0.32.0rc1" in caplog.text


@pytest.mark.slow
def test_the_hosts_own_layer_runs_on_the_plugin():
    command = [sys.executable, "-m", "pytest", "-q", CHECKS]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": omni_path()})


@pytest.mark.slow
@pytest.mark.parametrize(("build", "starts"), [(OLDER_EXACT, False), (ANY_TORCH, True)])
def test_a_hub_miss_stops_start_up(build, starts, tmp_path):
    with LocalHub() as hub:
        hub.publish("kernels-community/flash-attn3", "v1", [build])
        environment = hub.environment(
            tmp_path, HOTSHOE_BACKEND="hub:kernels-community/flash-attn3@v1", PYTHONPATH=omni_path()
        )
        command = [sys.executable, "-c", "import omni_host; omni_host.layer()"]
        child = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (child.returncode == 0) == starts, child.stderr
    if not starts:
        assert "in validate_available" in child.stderr
        assert "UnavailableError" in child.stderr
        assert "torch28" in child.stderr or "torch 2.8" in child.stderr
