import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from hotshoe.selection import choice

pytest_plugins = ["real_layers"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _same_start(monkeypatch):
    for name in [name for name in os.environ if name.startswith("HOTSHOE_")]:
        monkeypatch.delenv(name)
    torch.manual_seed(0)


@pytest.fixture
def own_imports(monkeypatch):
    """Whatever the test does to `import flash_attn` is undone."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    choice.forget()
    yield
    prefixes = ("flash_attn", "fa3_fwd", "_behind_hotshoe_")
    for name in [name for name in sys.modules if name.startswith(prefixes)]:
        del sys.modules[name]
    choice.forget()


@pytest.fixture(scope="module")
def processes():
    import groups

    started = groups.Processes()
    yield started
    started.close()
