"""hotshoe beside the pins of the oldest vLLM-Omni, and on each older transformers that it names."""

import subprocess
import sys
from pathlib import Path

import pytest

import lanes
from hotshoe.integrations.patches import KNOWN_TO_WORK
from integrations import omni_pins

FOLDER = Path(__file__).parent
ON_TRANSFORMERS = [FOLDER / "test_transformers.py", FOLDER / "test_stock_meaning.py"]

pytestmark = pytest.mark.slow


def test_the_extras_resolve_beside_the_pins_of_vllm_omni():
    pins = omni_pins.pins()
    shared = ("transformers", "diffusers", "kernels", "accelerate", "safetensors", "pydantic")
    wanted = [f"hotshoe[transformers,diffusers,hub] @ {lanes.ROOT.as_uri()}"]
    wanted += [str(pins[name]) for name in shared]
    command = [sys.executable, "-m", "pip", "install", "--dry-run", "--no-color", *wanted]
    resolved = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    names = resolved.partition("Would install ")[2].split()
    versions = dict(name.rsplit("-", 1) for name in names)
    assert "hotshoe" in versions
    for host in ("transformers", "diffusers"):
        assert versions[host] in pins[host].specifier
        assert versions[host] in KNOWN_TO_WORK[host]
    assert versions["kernels"] == "0.16.1"


@pytest.mark.parametrize("transformers", omni_pins.TRANSFORMERS)
def test_the_integrations_on_the_oldest_hosts(transformers):
    environment = omni_pins.environment(omni_pins.hosts(transformers))
    versions = {"transformers": transformers, "diffusers": KNOWN_TO_WORK["diffusers"][0]}
    for host, version in versions.items():
        script = f"import {host}; assert {host}.__version__ == {version!r}"
        subprocess.run([sys.executable, "-c", script], check=True, env=environment)
    files = [FOLDER] if transformers == omni_pins.TRANSFORMERS[0] else ON_TRANSFORMERS
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *files]
    subprocess.run(command, check=True, env=environment)
