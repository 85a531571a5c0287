"""The real vllm-omni packages, and the versions of the other hosts that the oldest one pins."""

import os
from importlib import metadata

from packaging.requirements import Requirement

import lanes
from hotshoe.integrations.patches import KNOWN_TO_WORK

OLDEST = KNOWN_TO_WORK["vllm-omni"][0]
TRANSFORMERS = KNOWN_TO_WORK["transformers"][:-1]  # the newest is installed


def package(version):
    return lanes.overlay(f"vllm-omni-{version}", f"vllm-omni=={version}")


def pins():
    """Its requirements by name, from the wheel's own metadata."""
    (wheel,) = metadata.distributions(path=[str(package(OLDEST))])
    requirements = map(Requirement, wheel.requires)
    return {it.name: it for it in requirements if it.marker is None}


def hosts(transformers):
    """A folder with this transformers, the pinned diffusers and kernels, and what they need."""
    wanted = [
        f"transformers=={transformers}",
        *(str(pins()[it]) for it in ("diffusers", "kernels")),
    ]

    def build(folder):
        lanes.pip("install", "--no-compile", "--target", folder, *wanted)
        lanes.pip("install", "--no-deps", "--target", folder, pins()["accelerate"], "psutil")

    return lanes.built_once(f"hosts-{transformers}", wanted, build)


def environment(path):
    # The newer huggingface_hub declares a pytest plugin, which the older one hides.
    return os.environ | {"PYTHONPATH": str(path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
