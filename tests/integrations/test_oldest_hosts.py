"""This folder's tests again, on the diffusers and transformers that vLLM-Omni pins."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import lanes
from hotshoe.integrations.refusals import KNOWN_TO_WORK

OLDEST = {host: KNOWN_TO_WORK[host][0] for host in ("diffusers", "transformers")}
PINS = [f"{host}=={version}" for host, version in OLDEST.items()]


@pytest.mark.slow
def test_the_integrations_on_the_oldest_hosts():
    folder = lanes.built_once(
        "oldest-hosts", PINS, lambda folder: lanes.pip("install", "--target", folder, *PINS)
    )
    # The newer huggingface_hub declares a pytest plugin, which the older one hides.
    environment = os.environ | {"PYTHONPATH": str(folder), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    for host, version in OLDEST.items():
        script = f"import {host}; assert {host}.__version__ == {version!r}"
        subprocess.run([sys.executable, "-c", script], check=True, env=environment)
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).parent]
    subprocess.run(command, check=True, env=environment)
