"""The plugin against the real vllm-omni package. `omni_checks.py` runs in a child process."""

import os
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest

from hotshoe.integrations.patches import KNOWN_TO_WORK
from integrations import omni_pins
from local_hub import ANY_TORCH, OLDER_EXACT, LocalHub

CHECKS = Path(__file__).with_name("omni_checks.py")


@pytest.fixture(params=KNOWN_TO_WORK["vllm-omni"])
def omni_path(request):
    """The package, and beside 0.30.0 the transformers, diffusers and kernels that it pins."""
    folders = [omni_pins.package(request.param), CHECKS.parent]
    if request.param == omni_pins.OLDEST:
        folders.append(omni_pins.hosts(omni_pins.TRANSFORMERS[0]))
    return os.pathsep.join(map(str, folders))


def test_a_host_that_cannot_be_plugged_into_is_logged_and_goes_on(caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm_omni", type(sys)("vllm_omni"))
    (plugin,) = entry_points(group="vllm_omni.general_plugins", name="hotshoe")
    plugin.load()()
    assert "known to work: vllm-omni 0.30.0 and 0.32.0rc1" in caplog.text


@pytest.mark.slow
def test_the_hosts_own_layer_runs_on_the_plugin(omni_path):
    command = [sys.executable, "-m", "pytest", "-q", CHECKS]
    subprocess.run(command, check=True, env=omni_pins.environment(omni_path))


@pytest.mark.slow
@pytest.mark.parametrize(("build", "starts"), [(OLDER_EXACT, False), (ANY_TORCH, True)])
def test_a_hub_miss_stops_start_up(build, starts, omni_path, tmp_path):
    with LocalHub() as hub:
        hub.publish("kernels-community/flash-attn3", "v1", [build])
        environment = hub.environment(
            tmp_path, HOTSHOE_BACKEND="hub:kernels-community/flash-attn3@v1", PYTHONPATH=omni_path
        )
        command = [sys.executable, "-c", "import omni_host; omni_host.layer()"]
        child = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (child.returncode == 0) == starts, child.stderr
    if not starts:
        assert "in validate_available" in child.stderr
        assert "UnavailableError" in child.stderr
        assert "torch28" in child.stderr or "torch 2.8" in child.stderr
